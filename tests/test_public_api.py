"""The public names, signatures and flags are pinned, and the reference follows the docstrings."""

import inspect

from scripts import api


def test_names_and_signatures_are_as_pinned():
    """Add to them freely, and run `python scripts/api.py --pin`. Never take one away."""
    assert api.signatures() == (api.ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert api.reference() == (api.ROOT / "docs/api.md").read_text(), "Run python scripts/api.py"


def test_every_public_function_and_class_has_a_docstring():
    bare = [
        f"{module}.{entry.name}"
        for module in api.MODULES
        for entry in api.entries(module)
        if entry.signature and not entry.member and not entry.doc
    ]
    assert bare == []


def test_a_renamed_argument_would_show(monkeypatch):
    import jaxattn as ja

    before = api.signatures()
    signature = inspect.signature(ja.advance)
    first, second = signature.parameters.values()
    renamed = signature.replace(parameters=[first, second.replace(name="alive")])
    monkeypatch.setattr(ja.advance, "__signature__", renamed, raising=False)
    assert set(before) - set(api.signatures()) == {"jaxattn.advance(meta, active=None)"}
