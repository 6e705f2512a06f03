"""The cases: batches, shapes and features."""

import dataclasses
from typing import Any, Literal, Self

import jaxattn as ja


@dataclasses.dataclass(frozen=True)
class Case:
    """A batch, a shape and some features. `seqs` holds each sequence's `(new tokens, kv_len)`."""

    name: str
    seqs: tuple[tuple[int, int], ...]
    mask: ja.Causal | ja.Full = dataclasses.field(default_factory=ja.Causal)
    group: int = 2
    kv_heads: int = 1
    head_dim: int = 64
    v_dim: int | None = None
    page_size: int = 16
    padding: tuple[int, int] = (0, 0)  # Rows before the first sequence and after the last.
    scale: float | None = None
    max_q_len: int | None = None
    q_gain: float = 1.0  # Multiplies the random queries.
    special: Literal["spans", "tree", "cached", "custom"] | None = (
        None  # With `mask`'s window and chunk.
    )
    soft_cap: float | None = None
    sinks: bool = False
    bias: Literal["alibi", "relative", "bidirectional", "custom"] | None = None
    kv_dtype: Literal["float8_e4m3fn", "int8", "float4_e2m1fn"] | None = None
    latent: bool = False
    shared: int = 0  # Sequences with this many cached tokens share them, and cascade is on.
    batch_invariant: bool = False
    needle: int | None = None  # A key that matches the last query far better than the others.

    def __str__(self) -> str:
        return self.name

    def using(self, *features: str) -> Self:
        """The same case with some of `FEATURES` turned on."""
        changes = {name: value for each in features for name, value in FEATURES[each].items()}
        if "window" in features and "chunk" in features:
            changes["mask"] = ja.Causal(window=150, chunk=200)
        return dataclasses.replace(self, name="+".join((self.name, *features)), **changes)


FEATURES: dict[str, dict[str, Any]] = {
    "window": {"mask": ja.Causal(window=150)},
    "chunk": {"mask": ja.Causal(chunk=200)},
    "spans": {"special": "spans"},
    "tree": {"special": "tree"},
    "cached": {"special": "cached"},
    "soft_cap": {"soft_cap": 3.0},
    "sinks": {"sinks": True},
    "alibi": {"bias": "alibi"},
    "relative_bias": {"bias": "relative"},
    "fp8": {"kv_dtype": "float8_e4m3fn"},
    "int8": {"kv_dtype": "int8"},
    "latent": {"latent": True, "kv_heads": 1, "head_dim": 576, "v_dim": 512},
    "cascade": {"shared": 160},
    "batch_invariant": {"batch_invariant": True},
    "nvfp4": {"kv_dtype": "float4_e2m1fn"},
    "custom_mask": {"special": "custom"},
    "custom_score": {"bias": "custom"},
}


def can_combine(first: str, second: str) -> bool:
    """Whether two features can be on together: a call has one mask, one bias and one dtype."""
    clashes = FEATURES[first].keys() & FEATURES[second].keys() - {"mask"}
    return not clashes and {first, second} != {"cascade", "batch_invariant"}


# Both phases, an empty sequence, padding, and prefill steps that need no mask.
BOTH_PHASES = Case(
    "both",
    ((1, 400), (6, 330), (70, 460), (1, 170), (2, 0), (0, 9), (12, 12)),
    group=3,
    kv_heads=2,
    head_dim=128,
    padding=(2, 3),
)
DRAFTS = Case("drafts", ((7, 395), (7, 407), (1, 200), (5, 5)), group=4, kv_heads=2, max_q_len=7)
_MIXED = ((1, 70), (40, 40), (1, 200), (30, 170))
_DECODE = ((1, 1), (1, 300), (1, 16), (1, 129))

CASES = (
    Case("mixed", _MIXED, kv_heads=2, head_dim=128, padding=(0, 8)),
    Case("decode", _DECODE, group=4, kv_heads=2, head_dim=128, max_q_len=1, padding=(0, 2)),
    Case("short-drafts", ((3, 140), (0, 9), (4, 4), (1, 260)), group=4, max_q_len=4),
    Case("one-long-among-short", ((1, 5), (1, 1500), (1, 40)), kv_heads=2, max_q_len=1),
    Case("192-tokens", ((192, 192),), group=1),
    Case("chunk-after-long-prefix", ((70, 700),), group=4, head_dim=128, page_size=64),
    Case("32-keys-in-a-page-of-128", ((1, 32), (20, 32)), page_size=128),
    Case("empty-sequences", ((5, 20), (2, 0), (0, 30), (0, 0), (1, 0), (1, 9))),
    Case("nothing-but-padding", ((0, 0), (0, 7)), padding=(0, 5)),
    Case("padding-on-both-sides", ((9, 20), (1, 3)), padding=(3, 70)),
    Case("9-queries-over-4-keys", ((9, 4),)),
    Case("mean-of-77-values", ((3, 77),), mask=ja.Full(), q_gain=0.0),
    Case("full-mask", ((70, 300), (1, 50), (9, 4)), mask=ja.Full()),
    Case("window-5", ((20, 43), (1, 23), (3, 3)), mask=ja.Causal(window=5)),
    Case("window-1", ((1, 128), (1, 129)), mask=ja.Causal(window=1), max_q_len=1),
    Case("window-over-many-tiles", ((150, 800),), mask=ja.Causal(window=450), group=1),
    Case("window-4095", ((1, 4352),), mask=ja.Causal(window=4095), page_size=32, max_q_len=1),
    Case("window-128-over-32k", ((1, 32768), (7, 32001)), mask=ja.Causal(window=128)),
    Case("large-logits", ((40, 300), (1, 300)), q_gain=30.0),
    Case("given-scale", ((20, 50),), scale=0.3),
    Case("negative-scale", ((20, 50), (1, 9)), scale=-0.2),
    Case("zero-scale", ((20, 50), (1, 9)), scale=0.0),
    *(Case(f"group-{n}", ((1, 140), (45, 60)), group=n, kv_heads=2) for n in (1, 3, 5, 7, 16)),
    Case("group-71", ((1, 140), (3, 60)), group=71),
    Case("group-71-decode", ((1, 140), (1, 60)), group=71, max_q_len=1),
    *(
        Case(f"head-{n}", ((1, 150), (50, 140)), group=3, head_dim=n)
        for n in (16, 32, 80, 96, 256, 512)
    ),
    Case("keys-192-values-128", ((1, 150), (50, 140)), head_dim=192, v_dim=128),
    *(Case(f"page-{n}", ((1, 530), (30, 270)), page_size=n) for n in (24, 32, 48, 64, 256)),
    *(BOTH_PHASES.using(feature) for feature in FEATURES),
    DRAFTS.using("tree", "window", "relative_bias", "sinks", "cascade"),
    DRAFTS.using("tree", "chunk", "alibi", "soft_cap", "int8"),
    Case("tree-in-a-window-of-2", ((9, 40), (3, 3)), mask=ja.Causal(window=2), special="tree"),
    Case("chunks-of-5", ((20, 43), (1, 20), (1, 21)), mask=ja.Causal(chunk=5)),
    Case("soft-cap-50", ((40, 300), (1, 300), (1, 1)), soft_cap=50.0, q_gain=20.0),
    Case("t5-encoder", ((300, 300), (1, 1)), ja.Full(), scale=0.2, bias="bidirectional"),
    Case("fp8-needle-in-32k", ((1, 32768),), kv_dtype="float8_e4m3fn", needle=20011, max_q_len=1),
    Case("mla-16-heads", _DECODE, group=16, max_q_len=1).using("latent"),
    Case("mla-128-heads", _DECODE, group=128, max_q_len=1).using("latent", "fp8"),
    Case("mla-in-4-bits", _DECODE, group=16, max_q_len=1).using("latent", "nvfp4"),
    Case("small-latent", ((1, 150), (50, 140)), head_dim=192, v_dim=128, latent=True),
    Case(
        "32-share-a-prefix",
        tuple((1, 513 + i) for i in range(32)),
        group=4,
        max_q_len=1,
        shared=512,
    ),
)
