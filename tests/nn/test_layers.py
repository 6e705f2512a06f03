"""The layers give the outputs of transformers' GPT-OSS and DeepSeek-V3 attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn as ja
from jaxattn import nn
from tests.models.oracle import randomise, torch, transformers
from tests.models.stepping import LENGTHS, spec_for, through_fixed_batch, through_manager

pytestmark = pytest.mark.strict

FEATURES = 32
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}
RNG = np.random.default_rng(0)
SEQUENCES = [RNG.normal(size=(length, FEATURES)).astype(np.float32) for length in LENGTHS]


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def theirs(model_type, *, window=None, **settings):
    """The weights of a model's first attention layer, and its outputs for `SEQUENCES`."""
    sizes = {"vocab_size": 8, "hidden_size": FEATURES, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    layer, outputs = randomise(model.layers[0].self_attn), []
    for sequence in SEQUENCES:
        x, positions = torch.tensor(sequence)[None], torch.arange(len(sequence))
        behind = positions[:, None] - positions
        mask = torch.where((behind >= 0) & (behind < (window or len(sequence))), 0, -torch.inf)
        with torch.no_grad():
            angles = model.rotary_emb(x, positions[None])
            mask = own_mask(model, x) if model_type == "deepseek_v32" else mask[None, None]
            outputs.append(layer(x, angles, mask)[0][0].numpy())
    return {name: t.numpy() for name, t in layer.state_dict().items()}, np.concatenate(outputs)


def own_mask(model, x):
    """What a model passes to its first attention layer, in a form that is its own."""
    given = {}
    with model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
    ):
        model(inputs_embeds=x, use_cache=False)
    return given["attention_mask"]


def with_weights(make, weights):
    graph, state = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    unused = dict(weights)

    def stored(path, _):
        name = ".".join(key.key for key in path[:-1])
        return jnp.asarray(
            unused.pop(name.replace("kernel", "weight").replace("scale", "weight")).T
        )

    layer = nnx.merge(graph, jax.tree.map_with_path(stored, state))
    assert not unused
    return layer


def step_of(layer, backend="xla", **options):
    @jax.jit
    def step(x, cache, meta):
        return layer(x, cache, ja.with_options(cache, meta, **options), layer=0, backend=backend)

    return step


@pytest.mark.parametrize("window", [5, None])
def test_gpt_oss(window):
    weights, expected = theirs(
        "gpt_oss",
        window=window,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=4,
        rope_parameters=YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    )
    rope = nn.Rope(100, nn.YarnScaling(4, 64, beta_fast=8, beta_slow=2, truncate=False))
    options = {
        "heads": 4,
        "kv_heads": 2,
        "head_dim": 16,
        "qkv_bias": True,
        "out_bias": True,
        "sinks": True,
    }
    make = functools.partial(nn.Attention, FEATURES, rope=rope, **options)
    spec = spec_for([ja.LayerSpec(kv_heads=2, head_dim=16, window=window)])
    run = through_manager if window else through_fixed_batch
    out = run(step_of(with_weights(make, weights)), spec, SEQUENCES)
    np.testing.assert_allclose(out, expected, atol=5e-5)


@functools.cache
def deepseek(q_rank=12, interleaved=True, window=None, max_absorbed=1, **yarn):
    weights, expected = theirs(
        "deepseek_v3",
        window=window,
        num_key_value_heads=4,
        q_lora_rank=q_rank,
        kv_lora_rank=24,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=12,
        attention_bias=True,
        rope_interleave=interleaved,
        rope_parameters=YARN | yarn,
    )
    sizes = {
        "heads": 4,
        "q_rank": q_rank,
        "kv_rank": 24,
        "nope_dim": 16,
        "rope_dim": 8,
        "v_dim": 12,
    }
    rope = nn.Rope(100, nn.YarnScaling(4, 64, **yarn), interleaved)
    options = {"rope": rope, "use_bias": True, "max_absorbed": max_absorbed}
    make = functools.partial(nn.LatentAttention, FEATURES, **sizes, **options)
    return with_weights(make, weights), expected


@pytest.fixture
def expansions(monkeypatch):
    """The sizes of keys and values, each time that new tokens attend to each other expanded."""
    sizes, ragged_attention = [], ja.ragged_attention

    def spy(q, k, v, *args, **options):
        sizes.append((k.shape[-1], v.shape[-1]))
        return ragged_attention(q, k, v, *args, **options)

    monkeypatch.setattr(ja, "ragged_attention", spy)
    return sizes


@pytest.mark.parametrize(
    ("options", "expanded"),
    [
        ({"mscale": 0.7, "mscale_all_dim": 1.3}, [(24, 12)]),
        ({"q_rank": None, "interleaved": False, "attention_factor": 1.5, "max_absorbed": 64}, []),
    ],
    ids=["expanded", "absorbed"],
)
@pytest.mark.parametrize("few", [0, 256], ids=["weights split", "weights whole"])
def test_deepseek(monkeypatch, expansions, options, expanded, few):
    monkeypatch.setattr("jaxattn.nn._latent.FREE_ROWS", few)
    layer, expected = deepseek(**options)
    out = through_manager(step_of(layer), spec_for([layer.layer_spec]), SEQUENCES)
    np.testing.assert_allclose(out, expected, atol=5e-5)
    assert expansions == expanded


def test_deepseek_v32_beyond_index_topk():
    sizes = {"q_rank": 12, "rope_dim": 8}
    index = {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 6}
    settings = {"q_lora_rank": 12, "kv_lora_rank": 24, "num_key_value_heads": 4, "v_head_dim": 12}
    settings |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "rope_parameters": YARN}
    weights, expected = theirs("deepseek_v32", **settings, **index)
    rope = nn.Rope(100, nn.YarnScaling(4, 64))

    def make(rngs):
        indexer = nn.Indexer(FEATURES, **sizes, heads=16, dim=12, rope=rope, rngs=rngs)
        own = {"heads": 4, "kv_rank": 24, "nope_dim": 16, "v_dim": 12, "indexer": indexer}
        paired = dataclasses.replace(rope, interleaved=True)
        return nn.LatentAttention(FEATURES, **sizes, **own, rope=paired, rngs=rngs)

    layer = with_weights(make, weights)
    spec = spec_for([layer.layer_spec], sparse=ja.sparse.DSAConfig(**index))
    out = through_manager(step_of(layer), spec, SEQUENCES)
    np.testing.assert_allclose(out, expected, atol=5e-5)
    with pytest.raises(ValueError, match="go together"):
        through_manager(step_of(layer), spec_for([layer.layer_spec]), SEQUENCES)


def test_deepseek_in_a_fixed_batch():
    layer, expected = deepseek()
    spec = spec_for([layer.layer_spec])
    out = through_fixed_batch(step_of(layer, "reference"), spec, SEQUENCES)
    np.testing.assert_allclose(out, expected, atol=5e-5)


def test_deepseek_with_a_window():
    layer, expected = deepseek(window=5)
    spec = spec_for([dataclasses.replace(layer.layer_spec, window=5)])
    out = through_manager(step_of(layer, "reference"), spec, SEQUENCES, [{0: 37, 1: 9}])
    np.testing.assert_allclose(out, expected, atol=5e-5)


@pytest.mark.parametrize(
    ("options", "kv_dtype", "expands"),
    [
        ({"cascade": True}, None, True),
        ({"batch_invariant": True}, None, False),
        ({"mask": ja.Full()}, None, False),
        ({"mask": ja.ImageSpans(np.zeros(16, np.int32))}, None, False),
        ({}, jnp.int8, False),
    ],
)
def test_only_plain_steps_are_expanded(expansions, options, kv_dtype, expands):
    layer, _ = deepseek()
    spec = spec_for([layer.layer_spec], kv_dtype=kv_dtype)
    manager = ja.CacheManager(spec)
    manager.add(0, range(16))
    cache, meta = manager.prepare(ja.KVCache.create(spec), {0: 16})
    jax.eval_shape(step_of(layer, **options), SEQUENCES[0][:16], cache, meta)
    assert bool(expansions) == expands


def test_deepseek_follows_the_mask_of_the_step():
    """With `Full()`, all rows see the keys that the last one sees under a causal mask."""
    layer, expected = deepseek()
    step = step_of(layer, "reference", mask=ja.Full())
    out = through_manager(step, spec_for([layer.layer_spec]), SEQUENCES[:1], [{0: 16}])
    np.testing.assert_allclose(out[15], expected[15], atol=5e-5)
    assert np.abs(out[0] - expected[0]).max() > 0.1
