"""RocketKV: evicts most of a long prompt for good, and then picks pages at each decode step."""

import dataclasses

from jaxattn.sparse._params import Call, Params, Result


@dataclasses.dataclass(frozen=True)
class RocketParams(Params):
    window_size: int
    kernel_size: int
    prompt_budget: int
    topr: int
    topk: int
    page_size: int
    kt_cache_dtype: str

    recomputable = False

    def attend(self, call: Call) -> Result:
        raise NotImplementedError("rocket")
