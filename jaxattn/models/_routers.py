"""How a token chooses its experts, and weighs them."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxattn.nn import matmul_precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routing:
    """The `top_k` of a softmax over all the experts. With `normalise`, their weights sum to 1."""

    experts: int
    top_k: int
    normalise: bool = True
    use_bias: bool = False

    def build(self, features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> "Router":
        return Router(self, features, dtype, rngs)


class Router(nnx.Module):
    def __init__(self, routing: Routing, features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.routing = routing
        random = jax.nn.initializers.lecun_normal()
        self.kernel = nnx.Param(random(rngs.params(), (features, routing.experts), dtype))
        self.bias = nnx.Param(jnp.zeros(routing.experts, dtype)) if routing.use_bias else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, int32 `[..., top_k]`, and their float32 weights."""
        logits = self.logits(x)
        best, chosen = lax.top_k(logits, self.routing.top_k)
        among = best if self.routing.normalise else logits
        return chosen, jnp.exp(best - jax.nn.logsumexp(among, axis=-1, keepdims=True))

    def logits(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        logits = jnp.dot(
            x.astype(kernel.dtype),
            kernel,
            precision=matmul_precision(kernel.dtype),
            preferred_element_type=jnp.float32,
        )
        if self.bias is None:
            return logits
        return logits + jnp.broadcast_to(self.bias[...].astype(jnp.float32), logits.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedRouting(Routing):
    """DeepSeek's: sigmoid scores, among the `top_groups` groups whose best two score most.

    A learned correction takes part in the choice, but not in the weights, which `scale` multiplies.
    """

    groups: int
    top_groups: int
    scale: float

    def build(self, features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Router:
        return GroupedRouter(self, features, rngs)


class GroupedRouter(Router):
    routing: GroupedRouting

    def __init__(self, routing: GroupedRouting, features: int, rngs: nnx.Rngs) -> None:
        super().__init__(routing, features, jnp.float32, rngs)  # As it is trained.
        self.e_score_correction_bias = nnx.Param(jnp.zeros(routing.experts, jnp.float32))

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        routing, scores = self.routing, jax.nn.sigmoid(self.logits(x))
        corrected = scores + jnp.broadcast_to(self.e_score_correction_bias[...], scores.shape)
        grouped = corrected.reshape(*scores.shape[:-1], routing.groups, -1)
        _, groups = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), routing.top_groups)
        open_ = jax.nn.one_hot(groups, routing.groups, dtype=bool).any(axis=-2)
        eligible = jnp.where(open_[..., None], grouped, -jnp.inf).reshape(scores.shape)
        _, chosen = lax.top_k(eligible, routing.top_k)
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if routing.normalise:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, weights * routing.scale
