"""T5 against transformers, in float32."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.cli import main
from jaxattn.models import Checkpoint, CheckpointError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FLAN = "google/flan-t5-small"
SIZES = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 3, "num_layers": 2}
SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
VERSIONS = {
    "1.0": {},
    "1.1": {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_decoder_layers": 3,
    },
}
INPUTS = [np.random.default_rng(n).integers(2, 64, n).tolist() for n in (19, 1, 7, 12)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each version: a folder, and the model that transformers loads from it."""
    folders = {}
    for version, options in VERSIONS.items():
        torch.manual_seed(0)
        config = transformers.T5Config(**SIZES, **options, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
        if options:
            model.lm_head.weight = torch.nn.Parameter(torch.empty(64, 16))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, float(parameter.ndim == 1), 0.4)
        model.save_pretrained(folder := tmp_path_factory.mktemp("t5"))
        folders[version] = folder, type(model).from_pretrained(folder)
    return folders


def greedy(model, prompt, count):
    # Its cache fails where the decoder has more layers than the encoder.
    options = {"use_cache": model.config.num_decoder_layers <= model.config.num_layers}
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, 1:].tolist()


@pytest.mark.parametrize(("version", "scan"), [("1.0", False), ("1.1", True)])
def test_logits_of_a_fixed_batch(saved, version, scan):
    folder, theirs = saved[version]
    model = Checkpoint(folder).load_model(scan_layers=scan)
    assert model.config.tie_embeddings == model.config.scale_outputs == (version == "1.0")
    spec = ja.CacheSpec(
        model.config.layer_specs, page_size=4, max_seq_len=16, max_encoder_len=19, dtype="float32"
    )
    inputs = np.array([INPUTS[0], [0] * 12 + INPUTS[2], INPUTS[3] + [0] * 7])
    outputs = np.random.default_rng(0).integers(0, 64, (3, 14))

    @jax.jit
    def logits(model):
        cache = ja.KVCache.create(spec, batch=3)
        encoder = ja.encoder_metadata(cache, inputs > 0)
        cache = model.encode(inputs, cache, encoder, backend="reference")
        meta = ja.metadata(cache, [0] * 3, outputs >= 0, encoder_lens=encoder.encoder_lens)
        return model(outputs, cache, meta, backend="reference")[0]

    for got, row, output in zip(np.asarray(logits(model)), inputs, outputs, strict=True):
        want = theirs(torch.tensor(row[row > 0][None]), None, torch.tensor(output[None])).logits
        np.testing.assert_allclose(got, want[0].detach(), atol=1e-4)


@pytest.mark.exhaustive
def test_prompts_wait_for_room_in_both_pools(saved, caplog):
    folder, theirs = saved["1.1"]
    model = Checkpoint(folder).load_model()
    sizes = {"max_cache_tokens": 32, "max_step_tokens": 2, "page_size": 4}
    sampling = engine.Sampling(max_new_tokens=6, n=2)
    spec = engine.size_cache(model.config, INPUTS, sampling, dtype="float32", **sizes)
    spec = dataclasses.replace(spec, max_encoder_len=max(map(len, INPUTS)), max_seqs=3)
    served = engine.Engine(model, spec, end_tokens=[1], start_token=0, backend="reference")
    served.warm_up(persistent=False)
    with jax.log_compiles():
        requests = served.generate(INPUTS, sampling)
    assert not caplog.records
    want = [greedy(theirs, prompt, 6) for prompt in INPUTS]
    assert len(set(map(tuple, want))) > 2
    for sample in range(2):
        assert [request.samples[sample].tokens for request in requests] == want


def test_misuse_is_refused(saved):
    checkpoint = Checkpoint(saved["1.0"][0])
    with pytest.raises(ValueError, match="overflow in dtype=float16"):
        checkpoint.load_model(dtype="float16")
    model, tokens = checkpoint.load_model(), np.zeros((1, 2), int)

    def encoder_step(layers):
        spec = ja.CacheSpec(layers, max_seq_len=4, max_encoder_len=4, dtype="float32")
        cache = ja.KVCache.create(spec, batch=1)
        return cache, ja.encoder_metadata(cache, tokens == 0)

    with pytest.raises(ValueError, match="other half of the model"):
        model(tokens, *encoder_step(model.config.layer_specs))
    with pytest.raises(ValueError, match="Pad them"):
        model.encode(tokens[:, :1], *encoder_step(model.config.layer_specs))
    with pytest.raises(ValueError, match="other layers than the model"):
        model.encode(tokens, *encoder_step(model.config.layer_specs[::-1]))


@pytest.mark.parametrize(
    "setting",
    [
        {"feed_forward_proj": "gated-mish"},
        {"dense_act_fn": "mish"},
        {"architectures": ["T5EncoderModel"]},
        {"relative_attention_max_distance": 16},
        {"decoder_start_token_id": 32128},
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, setting):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"} | setting))
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        Checkpoint(tmp_path)


@pytest.mark.optimised
@pytest.mark.exhaustive
def test_flan_t5_gives_the_same_greedy_tokens(capsys):
    prompts = [
        "translate English to German: The house is wonderful, and the garden is full of roses.",
        "Who wrote Hamlet?",
        "summarize: " + "The river rose overnight, and the town moved its market uphill. " * 12,
    ]
    options = ["--dtype", "float32", "--max-new-tokens", "20", "--json"]
    assert main(["generate", "--model", FLAN, *options, *prompts]) == 0
    got = [json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines()]
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(FLAN)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    assert got == [greedy(theirs, tokenizer.encode(prompt), 20) for prompt in prompts]
