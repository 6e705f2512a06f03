"""The generation loop and the jitted step, on a tiny random model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.models import Checkpoint
from tests.models.checkpoints import write_tiny

PROMPTS = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (3, 41, 1, 17, 9)]
NEW_TOKENS = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint(write_tiny(tmp_path_factory.mktemp("tiny"))).load_model()


def size(model, prompts=PROMPTS, **options):
    options = {"max_new_tokens": NEW_TOKENS, "dtype": jnp.float32} | options
    return engine.size_cache(model.config, prompts, **options)


@pytest.fixture(scope="module")
def compiled():
    return []


@pytest.fixture(scope="module")
def step(model, compiled):
    return engine.GreedyStep(model, backend="reference", on_compile=compiled.append)


def run(model, step, *, end_tokens=(), **options):
    spec = size(model, max_step_tokens=4, **options)
    return list(
        engine.generate(step, spec, PROMPTS, max_new_tokens=NEW_TOKENS, end_tokens=end_tokens)
    )


def by_prompt(tokens):
    return [[token.id for token in tokens if token.prompt == i] for i in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def expected(model):
    """Each prompt alone, with its whole text read again for every token."""
    spec = ja.CacheSpec(
        layers=model.config.layer_specs, max_seq_len=64, max_seqs=1, dtype="float32"
    )

    @jax.jit
    def next_token(tokens, length):
        cache = ja.KVCache.create(spec, batch=1)
        meta = ja.metadata(cache, jnp.zeros(1, jnp.int32), jnp.arange(64)[None] < length)
        return model(tokens, cache, meta, backend="reference")[0][0, length - 1].argmax()

    texts = [list(prompt) for prompt in PROMPTS]
    for text in texts * NEW_TOKENS:
        text.append(int(next_token(np.int32([text + [0] * (64 - len(text))]), len(text))))
    return [text[-NEW_TOKENS:] for text in texts]


def test_chunked_prefill_mixes_with_decode(model, step, compiled, expected):
    compiled.clear()
    tokens = run(model, step)
    assert by_prompt(tokens) == expected
    assert [token.prompt for token in tokens[:3]] == [0, 0, 0]  # while prompt 1 is being read
    assert len(compiled) <= 3


def test_prompts_wait_for_room(model, step, expected):
    tokens = run(model, step, max_cache_tokens=48)
    assert by_prompt(tokens) == expected
    assert [token.prompt for token in tokens[:16]] == [0] * 8 + [1] * 8


def test_an_end_token_is_the_last(model, step, expected):
    end = expected[1][2]
    tokens = run(model, step, end_tokens={end})
    wanted = [ids[: ids.index(end) + 1] if end in ids else ids for ids in expected]
    assert by_prompt(tokens) == wanted
    assert by_prompt([token for token in tokens if token.last]) == [ids[-1:] for ids in wanted]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "prompts is empty"),
        ([[1], []], {}, "prompt 2 has no tokens"),
        ([[256]], {}, "token id 256"),
        ([[1] * 129], {}, "129 tokens, past the limit of 128"),
        ([[1] * 122], {}, "lower max_new_tokens to 7"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        (PROMPTS, {"max_cache_tokens": 47}, "too small for prompt 2 .* Raise it to 48"),
    ],
)
def test_prompts_that_cannot_run_are_refused(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        size(model, prompts, **options)


def one_step(model):
    spec = size(model, max_step_tokens=4)
    manager = ja.CacheManager(spec)
    manager.add(0, PROMPTS[0])
    cache, meta = manager.prepare(ja.KVCache.create(spec), {0: 3})
    return cache, meta, np.zeros(meta.padded_tokens, np.int32)


def test_the_step_donates_the_cache(model, step):
    cache, meta, tokens = one_step(model)
    step(cache, meta, tokens)
    assert max(jax.tree.leaves(cache), key=lambda leaf: leaf.size).is_deleted()


def test_no_float32_product_may_round_to_tf32(model):
    step = engine.GreedyStep(model, backend="xla")
    lines = step.jitted.lower(step.weights, *one_step(model)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


def test_tokens_must_be_padded(model):
    cache, meta, tokens = one_step(model)
    with pytest.raises(ValueError, match="Pad the tokens"):
        model(tokens[:3], cache, meta, backend="xla")
