"""The families of decoder. Each maps its config.json to a `DecoderConfig`."""

from jaxattn.models._architecture import Wrapper
from jaxattn.models._families import gemma, llama, mixtures

# Both by config.json's model_type.
DECODERS = llama.FAMILIES | gemma.FAMILIES | mixtures.FAMILIES
WRAPPERS = {
    "gemma3": Wrapper(
        "gemma3_text", "Gemma3ForConditionalGeneration", unapplied=("final_logit_softcapping",)
    ),
    "gemma4": Wrapper("gemma4_text", "Gemma4ForConditionalGeneration"),
}
