"""The families of decoder. Each maps its config.json to a `DecoderConfig`."""

from jaxattn.models._architecture import Wrapper
from jaxattn.models._families import gemma, hybrids, llama, mixtures

# Both by config.json's model_type.
DECODERS = llama.FAMILIES | gemma.FAMILIES | mixtures.FAMILIES | hybrids.FAMILIES
WRAPPERS = {
    "gemma3": Wrapper(
        "gemma3_text", "Gemma3ForConditionalGeneration", unapplied=("final_logit_softcapping",)
    ),
    "gemma4": Wrapper("gemma4_text", "Gemma4ForConditionalGeneration"),
    "qwen3_5": Wrapper("qwen3_5_text", "Qwen3_5ForConditionalGeneration", tied=False),
    "lfm2_vl": Wrapper("lfm2", "Lfm2VlForConditionalGeneration"),
}
