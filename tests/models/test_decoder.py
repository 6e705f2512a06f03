"""Random checkpoints that transformers saved give transformers' logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.models import Checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VARIANTS = {
    "plain": {"num_key_value_heads": 4},
    "biases_tied_head_dim": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 16,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
    },
    "llama3_sharded_bfloat16": {
        "num_key_value_heads": 1,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,  # A frequency falls in each of the three bands.
        },
    },
}
LENGTHS = (37, 9)


# A fixed batch takes the other layout, so each variant and each kind of metadata meets both.
SCANNED_WITH_MANAGER = {
    "plain": True,
    "biases_tied_head_dim": False,
    "llama3_sharded_bfloat16": True,
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def case(variant, tmp_path_factory):
    """A checkpoint, two sequences, and their logits."""
    sizes = {
        "vocab_size": 100,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | VARIANTS[variant]))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    folder = tmp_path_factory.mktemp(variant)
    if "sharded" in variant:
        model.bfloat16().save_pretrained(folder, max_shard_size="20KB")
        assert len(list(folder.glob("*.safetensors"))) > 1
    else:
        model.save_pretrained(folder)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sequences = [torch.randint(100, (length,)) for length in LENGTHS]
    with torch.no_grad():
        logits = [model(tokens[None]).logits[0].numpy() for tokens in sequences]
    return Checkpoint(folder), [tokens.numpy() for tokens in sequences], logits


def spec_for(checkpoint):
    layers = checkpoint.config.layer_specs
    return ja.CacheSpec(layers=layers, page_size=16, max_seq_len=48, max_seqs=2, dtype=jnp.float32)


def test_chunks_and_decode_through_the_manager(case, variant):
    scan_layers = SCANNED_WITH_MANAGER[variant]
    checkpoint, sequences, expected = case
    model, spec = checkpoint.load_model(scan_layers=scan_layers), spec_for(checkpoint)
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    step = jax.jit(lambda model, *args: model(*args, backend="xla"))
    for index, tokens in enumerate(sequences):
        manager.add(index, tokens.tolist())
    for spans in ({0: slice(0, 18), 1: slice(0, 8)}, {1: slice(8, 9), 0: slice(18, 37)}):
        cache, meta = manager.prepare(cache, {i: s.stop - s.start for i, s in spans.items()})
        tokens = np.concatenate([sequences[i][span] for i, span in spans.items()])
        padded = np.pad(tokens, (0, meta.padded_tokens - len(tokens))).astype(np.int32)
        logits, cache = step(model, padded, cache, meta)
        wanted = np.concatenate([expected[i][span] for i, span in spans.items()])
        np.testing.assert_allclose(logits[: len(tokens)], wanted, atol=5e-5)


def test_left_padded_batch_inside_one_jit(case, variant):
    scan_layers = not SCANNED_WITH_MANAGER[variant]
    checkpoint, sequences, expected = case
    width = max(LENGTHS)
    tokens = np.stack([np.pad(s, (width - len(s), 0)) for s in sequences]).astype(np.int32)
    valid = np.stack([np.arange(width) >= width - length for length in LENGTHS])

    @jax.jit
    def prefill_then_decode(model, tokens, valid):
        cache = ja.KVCache.create(spec_for(checkpoint), batch=2)
        meta = ja.metadata(cache, jnp.zeros(2, jnp.int32), valid[:, :-1])
        prefill, cache = model(tokens[:, :-1], cache, meta, backend="reference")
        meta = ja.metadata(cache, valid[:, :-1].sum(1, dtype=jnp.int32), valid[:, -1:])
        decode, _ = model(tokens[:, -1:], cache, meta, rows=meta.last_rows, backend="reference")
        return jnp.concatenate([prefill, decode[:, None]], axis=1)

    logits = prefill_then_decode(checkpoint.load_model(scan_layers=scan_layers), tokens, valid)
    np.testing.assert_allclose(np.asarray(logits)[valid], np.concatenate(expected), atol=5e-5)
