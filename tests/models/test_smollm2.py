"""SmolLM2-135M-Instruct. The recorded tokens are transformers', greedy and in float32."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine, testing
from jaxattn.cli import main
from jaxattn.models import Checkpoint
from tests.models.checkpoints import SMOL

pytestmark = pytest.mark.optimised

FILLER = (
    "The lighthouse keeper climbed the stairs every evening to light the lamp. From the top she "
    "could see the fishing boats coming home, and the weather gathering in the west. "
)
PROMPTS = [
    "<|im_start|>user\nWhat is the capital of Italy?<|im_end|>\n<|im_start|>assistant\n",
    f"The boat is called Marigold 7391. {FILLER * 16}The boat is called",
    "def fibonacci(n):",
    "日本の首都は",
]
RECORDED = json.loads(Path(__file__).with_name("smollm2_greedy.json").read_text())
NEW_TOKENS = 16
ON_GPU = jax.default_backend() == "gpu"


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(SMOL)


@pytest.fixture(scope="module")
def prompts(checkpoint):
    tokenizer = checkpoint.load_tokenizer()
    return [tokenizer.encode(prompt) for prompt in PROMPTS]


def generate(capsys, *options):
    common = ["--model", SMOL, "--max-new-tokens", str(NEW_TOKENS), "--json"]
    assert main(["generate", *common, *options, *PROMPTS]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_greedy_tokens_equal_the_recorded_ones(checkpoint, prompts, capsys):
    spec = engine.size_cache(checkpoint.config, prompts, engine.Sampling(), dtype=jnp.float32)
    assert len(prompts[1]) > spec.max_step_tokens
    assert RECORDED[0]["tokens"][-1] in checkpoint.end_tokens
    assert generate(capsys, "--dtype", "float32", "--backend", "xla") == RECORDED


@pytest.mark.exhaustive
def test_the_recorded_tokens_are_those_of_transformers():
    torch = pytest.importorskip("torch")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    results = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        out = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        new = out[0, inputs.input_ids.shape[1] :].tolist()
        results.append({"tokens": new, "text": tokenizer.decode(new, skip_special_tokens=True)})
    assert results == RECORDED, f"transformers gives {json.dumps(results)}"


def first_layers(checkpoint, dtype, count):
    model = checkpoint.load_model(dtype=dtype)
    model.layers = jax.tree.map(lambda stacked: stacked[:count], model.layers)
    model.config = dataclasses.replace(model.config, layers=count)
    return model


def prefill_and_decode_logits(model, prompts, backend):
    """The logits of two prompts: all but their last tokens in one step, then those in another."""
    layers = model.config.layer_specs
    spec = ja.CacheSpec(layers=layers, page_size=16, max_seq_len=32, max_seqs=2, dtype=model.dtype)
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    step = jax.jit(lambda model, *args: model(*args, backend=backend))
    for index, prompt in enumerate(prompts):
        manager.add(index, prompt)
    results = []
    for parts in ([prompt[:-1] for prompt in prompts], [prompt[-1:] for prompt in prompts]):
        cache, meta = manager.prepare(cache, dict(enumerate(map(len, parts))))
        tokens = np.concatenate(parts, dtype=np.int32)
        logits, cache = step(model, meta.pad(tokens), cache, meta)
        results.append(np.asarray(logits)[: len(tokens)])
    return results


@pytest.mark.exhaustive
def test_interpreted_mosaic_is_as_close_to_float32_as_xla(checkpoint, prompts):
    pytest.importorskip("jax", minversion="0.12")
    prompts = [prompts[1][:21], prompts[2]]
    with jax.default_device(jax.devices("cpu")[0]):
        exact = prefill_and_decode_logits(first_layers(checkpoint, jnp.float32, 2), prompts, "xla")
        model = first_layers(checkpoint, jnp.bfloat16, 2)
        xla = prefill_and_decode_logits(model, prompts, "xla")
        with testing.interpret_gpu():
            mosaic = prefill_and_decode_logits(model, prompts, "mosaic")
    for wanted, plain, kernel in zip(exact, xla, mosaic, strict=True):
        assert np.linalg.norm(plain - wanted) < 0.05 * np.linalg.norm(wanted)
        assert np.linalg.norm(kernel - wanted) < 1.5 * np.linalg.norm(plain - wanted)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_whole_model_generates_through_mosaic(checkpoint, prompts, capsys):
    """Rounding may flip a near tie, so each token must be nearly the best in float32."""
    results = [line["tokens"] for line in generate(capsys, "--backend", "mosaic")]
    texts = [prompt + result for prompt, result in zip(prompts, results, strict=True)]
    width = max(map(len, texts))
    tokens = np.array([text + [0] * (width - len(text)) for text in texts], np.int32)
    valid = np.array([np.arange(width) < len(text) for text in texts])
    layers = checkpoint.config.layer_specs
    spec = ja.CacheSpec(layers=layers, max_seq_len=width, max_seqs=len(texts), dtype=jnp.float32)

    @jax.jit
    def score(model):
        cache = ja.KVCache.create(spec, batch=len(texts))
        meta = ja.metadata(cache, jnp.zeros(len(texts), jnp.int32), valid)
        return model(tokens, cache, meta, backend="xla")[0]

    logits = np.asarray(score(checkpoint.load_model()))
    for row, prompt, result in zip(logits, prompts, results, strict=True):
        assert len(result) == NEW_TOKENS or result[-1] in checkpoint.end_tokens
        for scores, token in zip(row[len(prompt) - 1 :], result, strict=False):
            assert scores[token] > scores.max() - 1.0
