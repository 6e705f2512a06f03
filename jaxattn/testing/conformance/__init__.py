"""The cases that every backend must pass, and the float64 attention that judges them.

    @pytest.mark.parametrize("case", conformance.CASES, ids=str)
    def test_my_backend(case):
        conformance.check(case, backend="mine")

Every slot that no query sees holds NaN, and every unused table entry is far out of range.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import jaxattn as ja
from jaxattn.testing.conformance import gradients, recurrent
from jaxattn.testing.conformance._cases import BOTH_PHASES, CASES, FEATURES, Case, can_combine
from jaxattn.testing.conformance._inputs import inputs, options
from jaxattn.testing.conformance._judge import Errors, Inputs, attention, compare

__all__ = [
    "BOTH_PHASES",
    "CASES",
    "FEATURES",
    "Case",
    "Errors",
    "Inputs",
    "attention",
    "call",
    "can_combine",
    "check",
    "compare",
    "inputs",
    "options",
]


def check(
    case: Case,
    *,
    backend: str,
    dtype: Any = jnp.bfloat16,
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
) -> Errors:
    """Runs one case, through `transform` (such as `jax.jit`), and asserts that it is right.

    Raises:
        jaxattn.Unsupported: The backend refuses the case.
    """
    given = inputs(case, dtype)
    return compare(transform(call(case, backend=backend))(*given), given, **options(case))


def worst(case: Case | recurrent.RecurrentCase, **arguments: Any) -> float:
    """Checks a case of any kind. Returns its largest error, over what is allowed."""
    if isinstance(case, gradients.GradientCase):
        return gradients.check(case, **arguments)
    if isinstance(case, Case):
        return max(check(case, **arguments))
    return recurrent.check(case, **arguments)


def call(case: Case, *, backend: str, **others: Any) -> Callable[..., Any]:
    """`paged_attention` with the case's options: from `Inputs` to `(out, lse)`."""

    paged_attention: Callable[..., Any] = ja.paged_attention

    def attend(*arrays: Any) -> Any:
        return paged_attention(
            *arrays,
            **options(case),
            **others,
            max_q_len=case.max_q_len,
            cascade=case.shared > 0,
            batch_invariant=case.batch_invariant,
            return_lse=True,
            backend=backend,
        )

    return attend
