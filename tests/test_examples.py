"""Every file in examples/ runs. Each asserts its own result."""

import difflib
import functools
import pathlib
import runpy
import sys

import jax
import numpy as np
import pytest

from jaxattn.testing import conformance
from tests.models.checkpoints import SMOL
from tests.support import EXHAUSTIVE

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"
PORT = "port_before.py", "port_after.py"
SLOW = dict.fromkeys([*PORT, "grpo.py"], EXHAUSTIVE) | {
    "json_schema.py": [*EXHAUSTIVE, pytest.mark.optimised]
}
TESTED_APART = "evaluate.py", "disaggregated.py"


@pytest.fixture(autouse=True)
def _as_a_script(monkeypatch):
    """Each example finds its neighbours, imports them afresh, and leaves no setting behind."""
    before = jax.config.jax_default_matmul_precision
    monkeypatch.syspath_prepend(EXAMPLES)
    yield
    forget_the_toy()
    jax.config.update("jax_default_matmul_precision", before)


def forget_the_toy():
    for name in "toy_model", "toy_paged":
        sys.modules.pop(name, None)


@functools.cache
def results(name):
    """The NumPy arrays that an example leaves behind."""
    forget_the_toy()
    names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {name: value for name, value in names.items() if isinstance(value, np.ndarray)}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=SLOW.get(name, ()))
        for name in sorted(path.name for path in EXAMPLES.glob("*.py") if "toy" not in path.name)
        if name not in TESTED_APART
    ],
)
def test_runs(name):
    results(name)


def test_moving_a_dense_decoder_changes_few_lines_and_no_token():
    names = "dense_decoder.py", "paged_decoder.py"
    dense, paged = ((EXAMPLES / name).read_text().splitlines() for name in names)
    removed_or_added = [line for line in difflib.ndiff(dense, paged) if line[0] in "-+"]
    assert 0 < len(removed_or_added) < 30
    assert not any("import jaxattn" in line for line in dense)
    np.testing.assert_array_equal(*(results(name)["generated"] for name in names))


@pytest.mark.exhaustive
@pytest.mark.optimised
def test_the_evaluation_equals_that_of_transformers():
    from tests.models.oracle import load, torch

    names, model = runpy.run_path(str(EXAMPLES / "evaluate.py")), load(SMOL)

    def scores(ids, start):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, start - 1 : -1]
        return logits.log_softmax(-1)[range(len(logits)), ids[start:]].numpy()

    encode, ids = names["tokenizer"].encode, names["ids"]
    for (question, choices, _), ours in zip(
        names["QUESTIONS"], names["choice_scores"], strict=True
    ):
        context = f"{names['PREAMBLE']}Question: {question}\nAnswer:"
        theirs = [scores(encode(f"{context} {x}"), len(encode(context))).sum() for x in choices]
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert len(ids) == 83
    theirs = np.r_[scores(ids[:64], 1), scores(ids[16:80], 48), scores(ids[19:], 61)]
    np.testing.assert_allclose(names["token_scores"], theirs, atol=1e-3)


def test_the_porting_page_shows_the_whole_diff():
    before, after = ((EXAMPLES / name).read_text().splitlines()[1:] for name in PORT)
    lines = [*difflib.unified_diff(before, after, n=1, lineterm="")][3:]
    shown = "\n".join("@@" if line.startswith("@@") else line.rstrip() for line in lines)
    assert f"```diff\n{shown}\n```" in (EXAMPLES.parent / "docs/porting.md").read_text()


@pytest.mark.exhaustive
def test_the_port_changes_no_token_and_no_gradient():
    before, after = map(results, PORT)
    np.testing.assert_array_equal(after["tokens"], before["tokens"])
    size = abs(before["gradient"]).max()
    np.testing.assert_allclose(after["gradient"], before["gradient"], atol=1e-5 * size)


@pytest.mark.exhaustive
def test_the_example_backend_passes_or_refuses_every_case():
    refused = runpy.run_path(str(EXAMPLES / "own_backend.py"))["refusals"](conformance.CASES)

    def is_listed(case):
        others = case.sinks, case.bias, case.kv_dtype, case.latent, case.batch_invariant
        return case.head_dim <= 256 and case.special not in ("tree", "custom") and not any(others)

    assert refused.keys() == {case.name for case in conformance.CASES if not is_listed(case)}


MISTAKES = [
    ("grpo.py", "    engine.set_weights(model)\n", ""),
    ("paged_decoder.py", "layer=index", "layer=0"),
    ("rollout.py", "prompt[reused:-1]", "prompt[reused:]"),
    ("speculative.py", "cache = keep_path(", "_ = ja.keep_path("),
    ("speculative.py", "mask=tree", "mask=ja.Causal()"),
    ("long_sequence.py", "*pages, table, lens, np.", "*pages, table, lens - new, np."),
    ("own_backend.py", "sight.start, sight.stop", "sight.start + 1, sight.stop"),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "right", "wrong"), MISTAKES)
def test_an_example_notices_a_mistake(name, right, wrong):
    source = (EXAMPLES / name).read_text()
    assert source.count(right) == 1
    with pytest.raises(AssertionError):
        exec(source.replace(right, wrong), {"__name__": "__main__"})
