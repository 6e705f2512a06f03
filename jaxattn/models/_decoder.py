"""One decoder for every family."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxattn as ja
from jaxattn.models._block import Block, LayerInputs
from jaxattn.models._config import DecoderConfig, blocks_of
from jaxattn.models._fold import checked_unroll, embed, fold, logits_of, new_mixed_blocks
from jaxattn.models._mlps import stream_norm
from jaxattn.nn import Linear, SharedKeys

Carry = tuple[jax.Array, Any]


def _traits(layers: Sequence[Any], longest: int) -> dict[str, list[object]]:
    """What of a cache's layers a model's result depends on. A mesh may have split the heads."""
    paged = [x for x in layers if isinstance(x, ja.LayerSpec)]
    return {
        "kinds": [*map(_kind, layers)],
        "windows": [min(x.window or longest, longest) for x in paged],
        "chunks": [x.chunk if x.chunk and x.chunk < longest else None for x in paged],
        "head sizes": [(x.head_dim, x.v_dim or x.head_dim) for x in paged],
        "extra planes": [len(x.extra) for x in paged],
    }


def _kind(layer: object) -> str:
    if not isinstance(layer, ja.LayerSpec):
        return "recurrent"
    return "cross" if layer.cross else "latent" if layer.latent else "self"


class Decoder(nnx.Module):
    """A decoder with random weights. `Checkpoint.load_model` gives a trained one.

    Args:
        scan_layers: Whether the weights of layers of one kind are stacked, or `layers` is a list.
        unroll: Whether stacked layers run as straight code, or in a `lax.scan`, which compiles
            faster. By default they are unrolled if the default device is a GPU. A list always is.

    Attributes:
        config, dtype: As they were given.
    """

    def __init__(
        self,
        config: DecoderConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        scan_layers: bool = True,
        unroll: bool | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.scan_layers = scan_layers
        self.unroll = checked_unroll(unroll, scan_layers)
        self.slot_count = 0  # `Adapters` adds them.
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.features, param_dtype=dtype, rngs=rngs
        )
        self.layers = new_mixed_blocks(
            lambda kind, rngs: Block(kind[0], kind[1], config, dtype, rngs),
            blocks_of(config),
            scan=scan_layers,
            rngs=rngs,
        )
        self.norm = stream_norm(config, dtype)
        wanted = config.layer_input_features
        self.layer_inputs = LayerInputs(config, dtype, rngs) if wanted else None
        if not config.tie_embeddings:
            self.lm_head = Linear(
                config.features, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs
            )

    def __call__(
        self,
        tokens: jax.Array,
        cache: ja.KVCache | None,
        meta: ja.AttentionMetadata,
        *,
        rows: jax.Array | None = None,
        backend: str = "auto",
        adapter_slots: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs one step on `tokens`, which has the shape of `meta.positions`.

        Returns float32 logits and the new cache. The logits are `[*tokens.shape, vocab]`, or
        `[len(rows), vocab]` for `rows` of the flattened tokens, such as `meta.last_rows`.

        `adapter_slots` is int32, like `tokens`: each token's slot in this model's `Adapters`, or
        -1 for none. A slot that does not exist is an error or, inside `jit`, gives NaN.

        To train, pass `cache=None` and a `meta` from `ja.uncached`.
        """
        self._check_cache(cache, meta)
        if adapter_slots is not None:
            adapter_slots = self._checked_slots(adapter_slots, meta.positions.shape)
        config = self.config
        sinks = jnp.zeros(config.heads, jnp.float32) if config.sinks else None
        meta = ja.plan(
            cache, meta, heads=config.heads, soft_cap=config.soft_cap, sinks=sinks, backend=backend
        )
        x = embed(self.embed_tokens, tokens)
        if config.embedding_scale is not None:
            x *= jnp.asarray(config.embedding_scale, x.dtype)
        inputs = None if self.layer_inputs is None else self.layer_inputs(tokens, x)

        def run(carry: Carry, block: Block, layer: jax.Array) -> Carry:
            options: Any = {"adapter_slots": adapter_slots, "layer_inputs": inputs}
            return block(*carry, meta, layer=layer, backend=backend, **options)

        sources = {mixer.reads for mixer, _ in blocks_of(config) if mixer.reads is not None}
        held = SharedKeys.of(meta, sources) if cache is None and sources else cache
        x, held = fold(self.layers, run, (x, held), self.unroll)
        if rows is not None:
            x = x.reshape(-1, self.config.features)[rows]
        return self._logits(self.norm(x)), None if cache is None else held

    def _check_cache(self, cache: ja.KVCache | None, meta: ja.AttentionMetadata) -> None:
        """The masks come from the spec alone, so other ones would give other logits."""
        if isinstance(cache, ja.KVCache):
            spec, longest = cache.spec, cache.spec.max_seq_len
        elif cache is None and isinstance(meta, ja.AttentionMetadata) and meta.uncached:
            spec, longest = meta.spec, meta.max_q_len
        else:
            raise TypeError(
                f"cache must be a ja.KVCache, got {type(cache).__name__}. It may be None with a "
                "meta from ja.uncached."
            )
        own = self.config.layer_specs
        given, needed = (_traits(layers[: len(own)], longest) for layers in (spec.layers, own))
        for name in given:
            if given[name] != needed[name]:
                raise ValueError(
                    f"cache has layers with {name} of {given[name]}, but the model needs "
                    f"{needed[name]}. Make its CacheSpec with layers=model.config.layer_specs."
                )
        trained = self.config.sparse
        if trained is not None and not isinstance(spec.sparse, type(trained.lower())):
            raise ValueError(
                f"This model was trained with {trained.algorithm}, and runs with nothing else. "
                "Make its CacheSpec with sparse=model.config.sparse."
            )

    def _checked_slots(self, adapter_slots: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not self.slot_count:
            raise ValueError(
                "adapter_slots was given, but the model has no slots. Add them with "
                "jaxattn.models.Adapters(model, ...) before the step is made."
            )
        dtype = getattr(adapter_slots, "dtype", type(adapter_slots).__name__)
        if not isinstance(dtype, np.dtype) or dtype.kind != "i":
            raise TypeError(f"adapter_slots must be an int32 array of slots, got {dtype}.")
        if adapter_slots.shape != shape:
            raise ValueError(
                f"adapter_slots has shape {adapter_slots.shape}, but meta describes tokens of "
                f"shape {shape}. Give a slot for each token, and pad with -1."
            )
        if not isinstance(adapter_slots, jax.core.Tracer):
            slots = np.asarray(adapter_slots)
            if (wrong := slots[(slots < -1) | (slots >= self.slot_count)]).size:
                raise ValueError(
                    f"adapter_slots has slot {wrong[0]}. Use 0 to {self.slot_count - 1}, or -1."
                )
        return jnp.asarray(adapter_slots, jnp.int32)

    def _logits(self, x: jax.Array) -> jax.Array:
        logits = logits_of(x, self.embed_tokens if self.config.tie_embeddings else self.lm_head)
        scale, cap = self.config.logit_scale, self.config.logit_soft_cap
        logits = logits if scale is None else logits * scale
        return logits if cap is None else cap * jnp.tanh(logits / cap)
