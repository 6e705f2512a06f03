"""Layers of several kinds run in order, and those that repeat are compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.models._fold import Stacks, fold


def calls_in(jaxpr):
    """Of the layer, each counted once however often its loop turns."""
    loops = (calls_in(eqn.params["jaxpr"]) for eqn in jaxpr.eqns if eqn.primitive.name == "scan")
    return sum(loops) + sum(eqn.params.get("name") == "layer" for eqn in jaxpr.eqns)


@pytest.mark.parametrize(
    ("pattern", "compiled"),
    [
        ("a", 1),
        ("ab", 2),
        ("aaaaab" * 4 + "aa", 3),  # Gemma 3
        ("aaabbbbbbb", 2),  # DeepSeek-V3.2
        ("aaaaabaaaa" * 4, 3),  # Granite 4
        ("aabaabaababababa", 5),  # LFM2
        ("aab" * 2 + "ccd" * 3, 4),  # Gemma 4
    ],
)
def test_every_layer_gets_its_own_weights_in_order(pattern, compiled):
    kinds = [ord(letter) - ord("a") for letter in pattern]
    stacks = [np.flatnonzero(np.equal(kinds, kind)) for kind in range(max(kinds) + 1)]

    def layer(carry, block, index):
        seen, count = carry
        return seen.at[count].set(jnp.stack([block, index])), count + 1

    def run(unroll):
        blocks = Stacks(jax.tree.map(jnp.asarray, stacks), kinds)
        return fold(blocks, layer, (jnp.zeros((len(kinds), 2), int), jnp.int32(0)), unroll)[0]

    for unroll in False, True:
        traced = jax.jit(run, static_argnums=0).trace(unroll)
        assert calls_in(traced.jaxpr) == (len(kinds) if unroll else compiled)
        assert traced.lower().compile()().tolist() == [[i, i] for i in range(len(kinds))]
