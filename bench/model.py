"""The suite of whole models. Each case takes a GPU's memory to itself."""

from bench import peers
from bench.case import Case, Row
from jaxattn.testing.timing import Workload

_DECODE = Workload("decode 64 x 1k", 1, (1024,) * 64)


def _llama() -> list[Row]:
    peers.optional("flax")
    from bench.llama import LLAMA_3_8B, decode_step

    return decode_step("Llama-3-8B", LLAMA_3_8B, _DECODE)


CASES: dict[str, Case] = {f"Llama-3-8B: {_DECODE.name}": _llama}
