"""The checkpoints that the model and command-line tests load. Nothing here needs torch."""

import json

import numpy as np
import safetensors.numpy

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": None,
}


def tiny_tensors():
    shapes = {
        "model.embed_tokens.weight": (256, 32),
        "model.norm.weight": (32,),
        "lm_head.weight": (256, 32),
    }
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (32,),
            "post_attention_layernorm": (32,),
            "self_attn.q_proj": (32, 32),
            "self_attn.k_proj": (16, 32),
            "self_attn.v_proj": (16, 32),
            "self_attn.o_proj": (32, 32),
            "mlp.gate_proj": (48, 32),
            "mlp.up_proj": (48, 32),
            "mlp.down_proj": (32, 48),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_tiny(folder, tensors=None, **settings):
    """A random Llama. `settings` override its config."""
    (folder / "config.json").write_text(json.dumps(TINY | settings))
    safetensors.numpy.save_file(tensors or tiny_tensors(), folder / "model.safetensors")
    return folder


def write_byte_tokenizer(folder):
    """One token per byte, so that every non-ASCII character is split."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def write_llama_2_tokenizer(folder):
    """Spaces are "▁", a first one is dropped, and other characters fall back to their bytes."""
    import tokenizers
    from tokenizers import decoders, normalizers

    pieces = ["<unk>", "<s>", "</s>", "▁", *"abc", "▁a", "▁b", "▁c"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    vocabulary |= {f"<0x{byte:02X}>": byte for byte in range(len(pieces), 256)}
    merges = [("▁", letter) for letter in "abc"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    spaces = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([*spaces])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = template
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
