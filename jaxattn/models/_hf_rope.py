"""Reads RoPE's settings from a Hugging Face config.json."""

import dataclasses

from jaxattn.models._errors import CheckpointError
from jaxattn.models._settings import Settings
from jaxattn.nn import LinearScaling, Llama3Scaling, ProportionalScaling, Rope, YarnScaling

_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor", _PARTIAL},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {
        *("factor", "beta_fast", "beta_slow", "truncate", _ORIGINAL),
        *("attention_factor", "mscale", "mscale_all_dim"),
        "finetuned",  # A note, which transformers never reads.
    },
}


def parse_rope(settings: Settings, max_positions: int) -> Rope:
    # transformers 4 writes rope_theta and rope_scaling, and 5 puts both in rope_parameters.
    if not settings.get("rope_scaling"):
        return _parse(settings, "rope_parameters", max_positions)
    rope = _parse(settings, "rope_scaling", max_positions)
    if settings.get("rope_parameters"):
        # Given both, transformers drops rope_parameters, and with it the model's rope_theta.
        other = _parse(settings, "rope_parameters", max_positions)
        if other.theta != rope.theta or other.scaling not in (None, rope.scaling):
            raise CheckpointError(
                f"{settings.file} has both rope_scaling and rope_parameters, and they disagree. "
                "Move the settings of rope_scaling into rope_parameters, beside its rope_theta."
            )
    return rope


def parse_partial_rope(settings: Settings, head_dim: int, max_positions: int) -> Rope:
    """Qwen3.5's. Its three axes of positions are all the same for text, so they change nothing."""
    sections = {key: settings.section(key) for key in ("rope_parameters", "rope_scaling")}
    owner = next((each for each in sections.values() if each.has(_PARTIAL)), settings)
    dim = int(head_dim * owner.number(_PARTIAL, 1))
    if dim % 2 or not 0 < dim <= head_dim:
        raise owner.invalid(_PARTIAL, f"a fraction that leaves an even part of head_dim={head_dim}")
    own = _PARTIAL, "mrope_section", "mrope_interleaved"
    plain = {
        key: {name: value for name, value in section.values.items() if name not in own}
        for key, section in sections.items()
    }
    rest = dataclasses.replace(settings, values={**settings.values, **plain})
    rope = parse_rope(rest, max_positions)
    if isinstance(rope.scaling, ProportionalScaling):
        raise sections["rope_parameters"].not_implemented("rope_type")
    return dataclasses.replace(rope, dim=dim)


def parse_rope_of(kind: str, settings: Settings, theta: object, max_positions: int) -> Rope:
    """For the layers of one type, in a config that has `rope_parameters` for each."""
    by_type = settings.section("rope_parameters")
    others = by_type.values.keys() - {"full_attention", "sliding_attention"}
    by_type.require(dict.fromkeys(sorted(others), ()))
    own = dataclasses.replace(by_type, values={kind: by_type.get(kind), "rope_theta": theta})
    return _parse(own, kind, max_positions)


def _parse(settings: Settings, section: str, max_positions: int) -> Rope:
    rope = settings.section(section)
    rope = rope.with_defaults({"rope_type": rope.get("type", "default")})
    kind = rope.get("rope_type")
    if not isinstance(kind, str) or kind not in _KEYS:
        raise rope.not_implemented("rope_type", tuple(_KEYS))
    unknown = rope.values.keys() - _KEYS[kind] - {"rope_type", "type", "rope_theta"}
    rope.require({key: (1,) if key == _PARTIAL else () for key in sorted(unknown)})

    owner = rope if "rope_theta" in rope.values else settings
    theta = owner.with_defaults({"rope_theta": 10_000.0}).number("rope_theta")
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, LinearScaling(rope.number("factor")))
    if kind == "proportional":
        if (fraction := rope.number(_PARTIAL, 1)) > 1:
            raise rope.invalid(_PARTIAL, "at most 1")
        return Rope(theta, ProportionalScaling(fraction, rope.number("factor", 1)))
    original = settings.length(_ORIGINAL, rope.length(_ORIGINAL, max_positions))
    if kind == "yarn":
        if theta <= 1:
            raise owner.invalid("rope_theta", "above 1")
        return Rope(theta, _yarn(rope, original, max_positions))
    factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise rope.invalid("high_freq_factor", f"above low_freq_factor={low}")
    return Rope(theta, Llama3Scaling(factor, low, high, original))


def _yarn(rope: Settings, original: int, max_positions: int) -> YarnScaling:
    def optional(key: str) -> float | None:
        """transformers takes 0 for "not set" in these."""
        return rope.number(key, 0, zero=True) or None

    fast, slow = optional("beta_fast") or 32, optional("beta_slow") or 1
    if fast < slow:
        raise rope.invalid("beta_slow", f"at most beta_fast={fast}")
    return YarnScaling(
        rope.number("factor", max_positions / original),
        original,
        beta_fast=fast,
        beta_slow=slow,
        truncate=rope.with_defaults({"truncate": True}).flag("truncate"),
        attention_factor=rope.number("attention_factor") if rope.has("attention_factor") else None,
        mscale=optional("mscale"),
        mscale_all_dim=optional("mscale_all_dim"),
    )
