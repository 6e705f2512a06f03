"""A sparse algorithm of your own: decode reads the first page, and ever fewer further back."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxattn as ja


@dataclasses.dataclass(frozen=True)
class ThinningParams(ja.sparse.Params):
    distances: tuple[int, ...]  # In pages, from the newest.

    def attend(self, call: ja.sparse.Call) -> tuple[jax.Array, jax.Array]:
        _, kv_heads, page_size, _ = call.pages.k.shape
        newest = (call.batch.kv_lens[:, None] - 1) // page_size
        columns = jnp.hstack([0 * newest, newest - jnp.array([self.distances], jnp.int32)])
        columns = jnp.stack([columns] * kv_heads, axis=1)
        return call.when_decoding(lambda decoding: decoding.over_pages(columns))


@ja.sparse.register
@dataclasses.dataclass(frozen=True)
class ThinningConfig(ja.sparse.Config):
    algorithm = "thinning"
    levels: int = 8

    def lower(self) -> ja.sparse.Params:
        return ThinningParams(tuple(2**level - 1 for level in range(self.levels)))


config = ja.sparse.load('{"algorithm": "thinning", "levels": 3}')
spec = ja.CacheSpec([ja.LayerSpec(2, 64)], max_seq_len=128, max_seqs=1, sparse=config)
cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
q, k, v = jax.random.normal(jax.random.key(0), (3, 256, 2, 64), spec.dtype)

manager.add("a", range(120))
for start, count in (0, 120), (120, 1):  # The prompt, then one decode step.
    cache, meta = manager.prepare(cache, {"a": count})
    new = slice(start, start + meta.padded_tokens)
    out, cache = ja.attend(cache, meta, q[new], k[new], v[new], layer=0)
print("From pages 0, 4, 6 and 7:", out[0, 0, :4])
