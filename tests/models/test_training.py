"""Every family trains as it is, with transformers' gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn as ja
from jaxattn import nn
from jaxattn.models import Checkpoint
from tests.gradients.dense import pull, randoms
from tests.models.families import FAMILIES, save
from tests.models.oracle import load, torch
from tests.support import EXHAUSTIVE, MATRIX

DOCUMENTS = np.split(np.random.default_rng(0).integers(3, 256, 30, np.int32), [19])
TOKENS, IDS = np.concatenate([[0] * 2, *DOCUMENTS])[None], np.int32([np.arange(32) >= 21])
VALID = np.arange(32)[None] >= 2


def loss_of(model):
    sizes = {"max_seq_len": 32, "dtype": "float32", "sparse": model.config.sparse}
    meta = ja.uncached(ja.CacheSpec(model.config.layer_specs, **sizes), VALID, IDS)
    logits, cache = model(TOKENS, None, meta)
    assert cache is None
    return (jax.nn.log_softmax(logits)[..., 7] * VALID).sum()


ALIKE = "gemma3_text", "qwen3_moe"  # Other families have their kinds of layer.


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=MATRIX if name in ALIKE else EXHAUSTIVE) for name in FAMILIES],
)
def test_two_packed_documents(family, tmp_path):
    """The embedding's gradient has passed back through every layer."""
    model = Checkpoint(save(tmp_path, family)).load_model(dtype="float32")
    if family == "deepseek_v32":
        with pytest.raises(ja.Unsupported, match="has no gradient"):
            nnx.eval_shape(loss_of, model)
        return
    loss, gradients = nnx.jit(nnx.value_and_grad(loss_of))(model)
    theirs = load(tmp_path).eval()
    logits = (theirs(torch.tensor(np.int64(x))[None], use_cache=False).logits for x in DOCUMENTS)
    wanted = sum(x.log_softmax(-1)[..., 7].sum() for x in logits)
    wanted.backward()
    np.testing.assert_allclose(loss, wanted.item(), rtol=1e-5)
    want = theirs.get_input_embeddings().weight.grad.numpy()
    got = gradients["embed_tokens"]["embedding"][...]
    np.testing.assert_allclose(got[3:], want[3:], atol=2e-4 * abs(want).max())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


@pytest.mark.exhaustive
def test_latent_attention_has_one_gradient_expanded_or_absorbed():
    sizes = {"q_rank": 12, "kv_rank": 16, "nope_dim": 8, "rope_dim": 4, "v_dim": 6}
    layer = nn.LatentAttention(20, heads=2, **sizes, rope=nn.Rope(), rngs=nnx.Rngs(0))
    spec = ja.CacheSpec([layer.layer_spec], max_seq_len=32, dtype=jnp.float32)
    x, d_out = randoms("float32", *[(1, 32, 20)] * 2)

    def run(invariant):
        meta = ja.with_options(None, ja.uncached(spec, VALID, IDS), batch_invariant=invariant)
        return pull(lambda x: layer(x, None, meta, layer=0)[0], (x,), d_out)

    for expanded, absorbed in zip(run(False), run(True), strict=True):
        assert expanded.any()
        np.testing.assert_allclose(expanded, absorbed, atol=1e-5)
