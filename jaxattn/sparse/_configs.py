"""The built-in algorithms' configs. Their fields have TensorRT-LLM's names and defaults."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxattn._core import checks
from jaxattn.sparse import _fields
from jaxattn.sparse._calibration import MOST_LAYERS, calibrated_fields
from jaxattn.sparse._config import Config, register
from jaxattn.sparse._dsa import LARGEST_TILE, DSAParams
from jaxattn.sparse._params import Params
from jaxattn.sparse._rocket import RocketParams
from jaxattn.sparse._skip_softmax import SkipSoftmaxParams
from jaxattn.sparse._streaming import StreamingParams

_FORMULA = "a * exp(b * target_sparsity)"
_OFFLOAD_SIZES = "gpu_cache_factor", "host_history_size"


def _set(config: Any, check: Callable[..., Any], *names: str, **options: Any) -> None:
    """Replaces each field by its checked form. `None` stands for the default."""
    for name in names:
        value = getattr(config, name)
        value = getattr(type(config), name) if value is None else value
        object.__setattr__(config, name, None if value is None else check(name, value, **options))


def _refuse(config: Any, **reasons: str) -> None:
    """Raises for each of these flags that is set."""
    for name, reason in reasons.items():
        if getattr(config, name):
            raise ValueError(f"{name} cannot be set here, as {reason}.")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RocketConfig(Config):
    """RocketKV: evicts most of a long prompt for good, then reads a few pages at each decode step.

    Attributes:
        window_size: The prompt's last tokens, which are kept, and whose queries choose the others.
        kernel_size: The width of the max-pool over their votes.
        prompt_budget: The tokens of a prompt that each KV head keeps.
        topr: The channels of the query that score a block.
        topk: The blocks whose pages a decode step reads.
        page_size: The keys in a block. It is not the cache's page size.
        kt_cache_dtype: Of the blocks' bounds: "float8_e5m2" or "bfloat16".
        seq_len_threshold: Has no effect.
    """

    algorithm: ClassVar[str] = "rocket"

    window_size: int = 32
    kernel_size: int = 63
    prompt_budget: int = 2048
    topr: int = 128
    topk: int = 64
    page_size: int = 4
    kt_cache_dtype: str = "float8_e5m2"
    seq_len_threshold: int | None = None

    def __post_init__(self) -> None:
        _set(self, _fields.whole, "window_size", "kernel_size", "prompt_budget")
        _set(self, _fields.whole, "topr", "topk", "page_size")
        _set(self, _fields.whole, "seq_len_threshold", least=0)
        _set(self, _fields.one_of, "kt_cache_dtype", choices=("float8_e5m2", "bfloat16"))
        if self.prompt_budget < self.window_size:
            raise ValueError(
                f"prompt_budget={self.prompt_budget} must be at least "
                f"window_size={self.window_size}, whose tokens are always kept."
            )

    def lower(self) -> Params:
        fields = dataclasses.asdict(self)
        del fields["seq_len_threshold"]
        return RocketParams(**fields)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class DSAConfig(Config):
    """DeepSeek Sparse Attention: a trained indexer chooses each token's keys, in latent layers.

    The default sizes are DeepSeek-V3.2's. The fields after `indexer_rope_interleave` pick among
    TensorRT-LLM's kernels, and have no effect. Those of its offloading and MTP must be off.

    Attributes:
        index_n_heads, index_head_dim: The sizes of the model's indexer.
        index_topk: The keys that each token attends to.
        skip_indexer_for_short_seqs: Whether a token that sees no more than that goes unscored.
        indexer_max_chunk_size: A bound on the queries of a sequence that are scored together.
        indexer_k_dtype: "fp8" stores each index key as e4m3 with a scale; `None`, as it is.
        indexer_rope_interleave: Must be false. The rotation is the indexer's own setting.
    """

    algorithm: ClassVar[str] = "dsa"

    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 2048
    skip_indexer_for_short_seqs: bool = True
    indexer_max_chunk_size: int = 32768
    indexer_k_dtype: str | None = None
    indexer_rope_interleave: bool = False
    seq_len_threshold: int | None = None
    q_split_threshold: int = 8192
    use_cute_dsl_topk: bool = False
    use_cute_dsl_paged_mqa_logits: bool = False
    enable_heuristic_topk: bool = False
    use_self_sampling_topk: bool = True
    use_gvr_emission: bool = False
    gvr_deterministic_topk: bool = False
    index_share_for_mtp_iteration: bool = False
    enable_kv_cache_offload: bool = False
    kv_cache_offload_config: Mapping[str, Any] | None = dataclasses.field(
        default=None, compare=False
    )

    def __post_init__(self) -> None:
        _set(self, _fields.whole, "index_n_heads", "index_head_dim", "index_topk")
        _set(self, _fields.whole, "indexer_max_chunk_size")
        _set(self, _fields.whole, "seq_len_threshold", least=0)
        _set(self, _fields.whole, "q_split_threshold", least=-checks.MAX_SEQ_LEN)
        _set(self, _fields.one_of, "indexer_k_dtype", choices=("fp8",))
        _set(self, checks.flag, *(f.name for f in dataclasses.fields(self) if f.type is bool))
        _set(self, _fields.mapping, "kv_cache_offload_config", keys=_OFFLOAD_SIZES)
        _refuse(
            self,
            indexer_rope_interleave="the model does the rotating. Leave it out, and give "
            "jaxattn.nn.Indexer a Rope(interleaved=True)",
            index_share_for_mtp_iteration="every step chooses its own keys. Leave it out",
            enable_kv_cache_offload="a running sequence's pages stay on the device. Leave it out; "
            "CacheManager(host_bytes=) takes those of the others",
        )

    @classmethod
    def checkpoint_fields(
        cls, checkpoint: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """The indexer's sizes, and `index_topk`."""
        return {
            key: checkpoint.get(key) for key in ("index_n_heads", "index_head_dim", "index_topk")
        }

    def lower(self) -> Params:
        return DSAParams(
            heads=self.index_n_heads,
            dim=self.index_head_dim,
            topk=self.index_topk,
            skip_short=self.skip_indexer_for_short_seqs,
            tile=min(self.indexer_max_chunk_size, LARGEST_TILE),
            fp8=self.indexer_k_dtype == "fp8",
        )


class Phases(NamedTuple):
    """A setting for each phase. `None` is off."""

    prefill: Any
    decode: Any


class Curve(NamedTuple):
    a: float
    b: float


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class SkipSoftmaxConfig(Config):
    """Skip-softmax (BLASST): leaves out each block of keys whose weights would all be slight.

    Attributes:
        threshold_scale_factor: A block is slight if its weights, beside the largest so far, are
            below this over the number of keys. One number, or `{"prefill": ..., "decode": ...}`,
            where a phase that is left out skips nothing.
        target_sparsity: In the same forms. It is used only if there is no factor.
        calibration: `{"prefill": {"a": ..., "b": ...}, "decode": ...}`, which turns a target into
            the factor `a * exp(b * target_sparsity)`. One curve, alone or as "coefficients", serves
            both phases.
        dense_layers: Layers that skip nothing.
        uses_spcompress: Must be false.
    """

    algorithm: ClassVar[str] = "skip_softmax"

    threshold_scale_factor: float | Mapping[str, float | None] | Phases | None = None
    target_sparsity: float | Mapping[str, float | None] | Phases | None = None
    calibration: Mapping[str, Any] | Phases | None = None
    dense_layers: Sequence[int] = ()
    uses_spcompress: bool = False

    def __post_init__(self) -> None:
        _set(self, _phases, "threshold_scale_factor")
        _set(self, _phases, "target_sparsity", most=1)
        _set(self, _curves, "calibration")
        _set(self, _layers, "dense_layers")
        _set(self, checks.flag, "uses_spcompress")
        _refuse(self, uses_spcompress="no backend compresses the weights. Leave it out")
        self.lower()

    @classmethod
    def checkpoint_fields(
        cls, checkpoint: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """The layers that a calibration ignores and, unless a factor is given, all else of it."""
        fields = calibrated_fields(checkpoint)
        needed = ["dense_layers"] if "threshold_scale_factor" in given else fields
        return {key: fields[key] for key in needed}

    def lower(self) -> Params:
        factors: Any = self.threshold_scale_factor or map(self._calibrated, Phases._fields)
        prefill, decode = factors
        return SkipSoftmaxParams(prefill or None, decode or None, tuple(self.dense_layers))

    def _calibrated(self, phase: str) -> float | None:
        if self.target_sparsity is None:
            raise ValueError("skip_softmax needs threshold_scale_factor, or target_sparsity.")
        if (target := getattr(self.target_sparsity, phase)) is None:
            return None
        if (curve := getattr(self.calibration, phase, None)) is None:
            raise ValueError(
                f"target_sparsity needs the model's calibration for {phase}. Use a checkpoint "
                f"whose config.json has one, add calibration: {{{phase}: {{a: ..., b: ...}}}}, or "
                "set threshold_scale_factor."
            )
        return curve.a * math.exp(curve.b * target)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamingConfig(Config):
    """StreamingLLM: each token sees the first `sink_tokens` keys and the last `window_size`."""

    algorithm: ClassVar[str] = "streaming"

    sink_tokens: int = 4
    window_size: int = 1024

    def __post_init__(self) -> None:
        _set(self, _fields.whole, "sink_tokens", least=0)
        _set(self, _fields.whole, "window_size")

    def lower(self) -> Params:
        return StreamingParams(self.sink_tokens, self.window_size)


def _by_phase(name: str, value: Any, check: Callable[[str, Any], Any], *others: str) -> Phases:
    value = value._asdict() if isinstance(value, Phases) else value
    given = map(_fields.mapping(name, value, (*Phases._fields, *others)).get, Phases._fields)
    pairs = zip(Phases._fields, given, strict=True)
    phases = Phases(*(None if x is None else check(f"{name}.{phase}", x) for phase, x in pairs))
    if phases == (None, None):
        raise ValueError(f"{name} must have prefill, decode or both.")
    return phases


def _phases(name: str, value: Any, most: float = math.inf) -> Phases:
    if isinstance(value, Mapping | Phases):
        return _by_phase(name, value, lambda name, x: _fields.number(name, x, most=most))
    return Phases(*[_fields.number(name, value, most=most)] * 2)


def _curves(name: str, value: Any) -> Phases:
    formula = value.get("formula", _FORMULA) if isinstance(value, Mapping) else _FORMULA
    if str(formula).replace(" ", "") != _FORMULA.replace(" ", ""):
        raise ValueError(
            f"{name}.formula can only be {_FORMULA!r}. For another, work out "
            "threshold_scale_factor and set that."
        )
    if not isinstance(value, Mapping) or not value.keys() & {*Curve._fields, "coefficients"}:
        return _by_phase(name, value, _curve, "formula")
    if value.keys() & {*Phases._fields}:
        raise ValueError(f"{name} has a curve for both phases, and one for a phase. Keep one kind.")
    curve = {key: each for key, each in value.items() if key != "formula"}
    if "coefficients" in curve:
        _fields.mapping(name, value, ("formula", "coefficients"))
        name, curve = f"{name}.coefficients", curve["coefficients"]
    return Phases(*[_curve(name, curve)] * 2)


def _curve(name: str, value: Any) -> Curve:
    value = value._asdict() if isinstance(value, Curve) else value
    _fields.mapping(name, value, (*Curve._fields, "min_observed_sparsity", "max_observed_sparsity"))
    a = _fields.number(f"{name}.a", value.get("a"), most=1e30)
    return Curve(a, _fields.number(f"{name}.b", value.get("b"), least=-100, most=100))


def _layers(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range | set):
        raise TypeError(f"{name} must be a list of layer numbers, got {value!r}.")
    if len(value) > MOST_LAYERS:
        raise ValueError(f"{name} lists {len(value)} layers, past the limit of {MOST_LAYERS}.")
    return tuple(sorted({_fields.whole(f"Each of {name}", x, least=0) for x in value}))
