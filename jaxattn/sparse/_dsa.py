"""DeepSeek Sparse Attention: each token attends to the keys that a small indexer scores highest.

Scoring is cut into *items*: a tile of one sequence's queries, against one block of the keys that
they see. The items of all sequences are laid end to end, and a *round* takes the next few of them.
So a round is as full with one long sequence as with many short ones, and the number of rounds
follows the tokens that are present.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core import checks
from jaxattn._core.batch import Pages
from jaxattn._core.formats import PlaneSpec
from jaxattn._core.layer_spec import LayerSpec
from jaxattn.sparse._params import Call, Params
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import bucket_of, cdiv, query_tiles, running_total
from pallas_kernels.sight import Sight

LARGEST_TILE = 64
_FEW_TOKENS = 4  # Up to here, each new token of a sequence is a tile of its own.
_BLOCK = 512
# The most keys, and pairs of a query and a key, in one round.
_ROUNDS = {"cpu": (2**12, 2**16), "default": (2**17, 2**20)}
_FP8 = jnp.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class DSAParams(Params):
    """Key `j` scores `sum over h of weights[h] * relu(q[h] . k[j])`. The earlier key wins a tie.

    The inputs are `index_q`, `[tokens, heads, dim]`; `index_k`, `[tokens, dim]`; and
    `index_weights`, `[tokens, heads]`. A positive factor on the scores would change nothing.
    """

    heads: int
    dim: int
    topk: int
    skip_short: bool = True
    tile: int = LARGEST_TILE
    fp8: bool = False

    input_names = ("index_q", "index_k", "index_weights")

    def for_layer(self, index: int, layer: LayerSpec, spec: Any) -> Params:
        if not layer.latent:
            raise ValueError(
                f"dsa needs latent (MLA) layers with a trained indexer, and layer {index} is not "
                "latent. For this model, choose rocket, skip_softmax or streaming."
            )
        return self

    def planes(self, layer: LayerSpec) -> tuple[PlaneSpec, ...]:
        if not self.fp8:
            return (PlaneSpec("index_key", 1, self.dim),)
        bits, scale = jnp.dtype(jnp.uint8), jnp.dtype(jnp.float32)
        return PlaneSpec("index_key", 1, self.dim, bits), PlaneSpec("index_scale", 1, 1, scale)

    def write(self, call: Call) -> Pages:
        self.check_inputs(call)
        key = call.inputs["index_k"][:, None]
        rows = {"index_key": key}
        if self.fp8:
            key, largest = key.astype(jnp.float32), float(jnp.finfo(_FP8).max)
            scale = jnp.maximum(jnp.abs(key).max(axis=-1, keepdims=True), 1e-30) / largest
            bits = lax.bitcast_convert_type((key / scale).astype(_FP8), jnp.uint8)
            rows = {"index_key": bits, "index_scale": scale}
        return call.pages.append(call.batch, None, None, rows)

    def attend(self, call: Call) -> Partial:
        self.check_inputs(call)
        sight = call.sight
        if not self.skip_short:
            return call.over_keys(self.select(call, sight))
        if _capacity(call) <= self.topk:
            return call.dense()
        short = sight.stop - sight.start <= self.topk
        best = self.select(call, sight.within(0, jnp.where(short, 0, sight.stop)))
        # A dense pass for the short ones would hold a second output, of 1 GB in a large step.
        every = sight.start[:, None] + jnp.arange(self.topk, dtype=jnp.int32)[None]
        return call.over_keys(jnp.where(short[:, None], every, best))

    def select(self, call: Call, sight: Sight) -> jax.Array:
        """int32 `[tokens, n]`: the best keys that each token sees, and then -1."""
        tokens, seqs, counts = len(call.q), call.batch.kv_lens.size, call.batch.spans.tokens
        few = min(_FEW_TOKENS, call.max_q_len)
        # Each kind of sequence: which they are, a tile's rows, and the most tiles there can be.
        kinds = [(counts <= few, 1, min(tokens, seqs * few))]
        if call.max_q_len > few:
            rows = min(self.tile, call.max_q_len)
            kinds.append((counts > few, rows, tokens // rows + min(seqs, tokens // few)))

        def with_rounds(limits: tuple[int, int]) -> jax.Array:
            chosen = jnp.full((tokens, min(self.topk, _capacity(call))), -1, jnp.int32)
            for kind in kinds:
                chosen = self._select_tiles(call, sight, chosen, *kind, limits)
            return chosen

        return lax.platform_dependent(
            **{name: functools.partial(with_rounds, limits) for name, limits in _ROUNDS.items()}
        )

    def _select_tiles(
        self,
        call: Call,
        sight: Sight,
        chosen: jax.Array,
        seqs: jax.Array,
        rows: int,
        bound: int,
        limits: tuple[int, int],
    ) -> jax.Array:
        """Fills in the rows of `chosen` that belong to `seqs`."""
        (tokens, topk), page_size = chosen.shape, call.pages.k.shape[2]
        block = cdiv(min(_BLOCK, _capacity(call)), page_size) * page_size
        spans = call.batch.spans._replace(tokens=jnp.where(seqs, call.batch.spans.tokens, 0))
        tiles = query_tiles(spans, sight, group=1, rows=rows, keys=block, bound=bound)
        steps = jnp.where(tiles.live_start < tiles.live_stop, tiles.steps, 0)
        ends = running_total(steps)
        # With the keys carried over, a round's sort stays within a power of two.
        room = max(min(limits[0], limits[1] // rows) - topk, topk)
        lanes = min(max(room // block, 1), bound * cdiv(_capacity(call), block))
        row = jnp.arange(rows, dtype=jnp.int32)[:, None]
        slot = jnp.arange(block, dtype=jnp.int32)[None]
        place = jnp.arange(topk + lanes * block, dtype=jnp.int32)
        lane_at = jnp.maximum(place - topk, 0) // block  # What is carried goes with the first lane.

        def one_round(index: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            chosen, *carried = state
            item = index * lanes + jnp.arange(lanes, dtype=jnp.int32)
            number = bucket_of(ends, item)  # Past the last item it is `bound`, with no rows.
            seq, first, count, first_step, first_item = (
                x.at[number].get(mode="fill", fill_value=0)
                for x in (tiles.seq, tiles.first_row, tiles.rows, tiles.first_step, ends - steps)
            )
            token = jnp.where(row < count[None], first[None] + row, tokens)  # [rows, lanes]
            own = jnp.minimum(token, tokens - 1)
            key = (first_step + item - first_item)[:, None] * block + slot  # [lanes, block]
            score = self._scores(call, own.T, seq, key[:, ::page_size] // page_size)

            key = jnp.tile(key, (rows, 1))
            seen = jax.tree.map(lambda x: x[own.ravel()], sight).look(key)[0]
            score = score.transpose(1, 0, 2).reshape(key.shape)
            cost = jnp.where(jnp.isnan(score), -jnp.inf, -score)
            cost, key = (
                jnp.concatenate(
                    [
                        jnp.where(item[0] > first_item[0], old, none),
                        jnp.where(seen, new, none).reshape(rows, -1),
                    ],
                    axis=1,
                )
                for old, new, none in zip(carried, (cost, key), (jnp.inf, -1), strict=True)
            )
            # The tiles are in order already, so each one's keys are sorted where they stand.
            owner = number[lane_at]
            _, cost, key = lax.sort(
                (jnp.broadcast_to(owner[None], key.shape), cost, key), is_stable=False, num_keys=3
            )
            lead = jnp.sum(number[None] < number[:, None], axis=1, dtype=jnp.int32)
            start = jnp.where(lead > 0, topk + lead * block, 0)
            rank = place - start[lane_at]
            chosen = chosen.at[token[:, lane_at], rank[None]].set(key, mode="drop")
            last = start[-1] + place[:topk]
            return (
                chosen,
                cost.at[:, last].get(mode="fill", fill_value=float("inf")),
                key.at[:, last].get(mode="fill", fill_value=-1),
            )

        empty = jnp.zeros((rows, topk), jnp.float32), jnp.zeros((rows, topk), jnp.int32)
        return lax.fori_loop(0, (ends[-1] + lanes - 1) // lanes, one_round, (chosen, *empty))[0]

    def _scores(self, call: Call, token: jax.Array, seq: jax.Array, columns: jax.Array) -> Any:
        """float32 `[lanes, rows, keys]`: each lane's tokens against the keys of its pages."""
        ids, dtype = call.pages.ids(seq[:, None], columns), call.q.dtype

        def take(role: str) -> jax.Array:
            pages = call.pages.extra[role].at[ids].get(mode="clip")
            return pages.reshape(len(seq), -1, pages.shape[-1])

        keys = take("index_key")
        if self.fp8:
            keys = lax.bitcast_convert_type(keys, _FP8).astype(dtype)
        logits = jnp.einsum(
            "lrhd,lkd->lrhk",
            call.inputs["index_q"][token],
            keys,
            precision=lax.Precision.HIGHEST if dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )
        weights = call.inputs["index_weights"][token].astype(jnp.float32)
        scores = jnp.sum(jnp.maximum(logits, 0) * weights[..., None], axis=2)
        return scores * take("index_scale").transpose(0, 2, 1) if self.fp8 else scores

    def check_inputs(self, call: Call) -> None:
        shapes = (self.heads, self.dim), (self.dim,), (self.heads,)
        why = f"the config has index_n_heads={self.heads} and index_head_dim={self.dim}"
        for name, shape in zip(self.input_names, shapes, strict=True):
            x, label = call.inputs[name], f"sparse_inputs[{name!r}]"
            checks.same_shape(label, x, (len(call.q), *shape), why)
            if name == "index_weights":
                checks.float_dtype(label, x.dtype)
            else:
                checks.same_dtype(label, x, "q", call.q.dtype)


def _capacity(call: Call) -> int:
    """The most keys that a sequence can have."""
    return call.pages.table.shape[1] * call.pages.k.shape[2]
