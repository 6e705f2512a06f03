"""The public names, signatures and flags are pinned, and the reference follows the docstrings."""

import ast
import collections
import dataclasses
import importlib
import inspect
import re

import pytest

from jaxattn import engine
from scripts import api


def test_names_and_signatures_are_as_pinned():
    """Add to them freely, and run `python scripts/api.py --pin`. Never take one away."""
    assert api.signatures() == api.PINNED.read_text().splitlines()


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


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("f(a, b=1, *, c=<factory>)", False),
        ("f(a, b=1, c=<factory>, *, d=None)", False),
        ("f(a=0, b=1, *rest, c=<factory>)", False),
        ("g(a, b=1, *, c=<factory>)", True),
        ("f(a, b=2, *, c=<factory>)", True),
        ("f(a, *, b=1, c=<factory>)", True),
        ("f(a, d=0, b=1, *, c=<factory>)", True),
        ("f(a, b=1, *, c=<factory>, d)", True),
        ("f(a, b=1)", True),
    ],
)
def test_pinning_refuses_only_what_would_break_a_caller(new, breaks):
    assert bool(api.breaks(["f(a, b=1, *, c=<factory>)"], [new])) == breaks


def broken_names():
    broken = api.breaks(api.PINNED.read_text().splitlines(), api.signatures())
    return [line.partition("(")[0] for line in broken]


@pytest.mark.parametrize(
    ("field", "given", "broken"),
    [
        ({"default": 0.0}, {}, []),
        ({"default_factory": tuple}, {}, []),
        ({"default": 0.0}, {"novel": 0.5}, ["Engine.add", "Engine.generate"]),
        ({"default": 0.0}, {"n": 2}, ["Engine.add", "Engine.generate"]),
        ({}, {"novel": 0.0}, ["Engine.add", "Engine.generate", "Sampling"]),
    ],
)
def test_sampling_may_gain_only_an_optional_field(monkeypatch, field, given, broken):
    """`given` makes the engine's default, whose fields are part of its methods' signatures."""
    fields = [("novel", object, dataclasses.field(**field))]
    grown = dataclasses.make_dataclass(
        "Sampling", fields, bases=(engine.Sampling,), frozen=True, kw_only=True
    )
    monkeypatch.setattr(engine, "Sampling", grown)
    for method in engine.Engine.add, engine.Engine.generate:
        monkeypatch.setattr(inspect.unwrap(method), "__defaults__", (grown(**given),))
    assert sum("novel" in line for line in api.signatures()) == 3
    assert broken_names() == [f"jaxattn.engine.{name}" for name in broken]


@pytest.mark.parametrize("default", ["C()", "C(y=0)", "D(x=1)", "None"])
def test_a_default_object_keeps_its_class_and_its_fields(default):
    classes = ["m.C(x=0, y=0)", "m.D(x=0)"]
    assert api.breaks(["f(a=C(x=1))"], [*classes, f"f(a={default})"]) == ["f(a=C(x=1))"]


@pytest.mark.parametrize(
    "name", ["engine.Token", "backends.Scoring", "backends.Batch", "sparse.Keeps"]
)
def test_a_named_tuple_may_not_gain_even_an_optional_field(monkeypatch, name):
    module, _, own = f"jaxattn.{name}".rpartition(".")
    old = getattr(importlib.import_module(module), own)
    defaults = [*old._field_defaults.values(), None]
    grown = collections.namedtuple(own, [*old._fields, "novel"], defaults=defaults)
    methods = dict(api._members(old))
    monkeypatch.setattr(f"jaxattn.{name}", type(own, (grown,), methods))
    assert broken_names() == [f"jaxattn.{name} unpacks as {', '.join(old._fields)}"]


def test_every_listed_attribute_exists():
    for module in api.MODULES:
        for entry in api.entries(module):
            for name in api.attributes(entry):
                cls = getattr(importlib.import_module(module), entry.name)
                assigned = re.search(rf"self\.{name}\b", inspect.getsource(cls))
                declared = any(name in inspect.get_annotations(each) for each in cls.__mro__)
                assert assigned or declared or hasattr(cls, name), f"{entry.name}.{name}"


def private_uses(source):
    """What code takes from levels 1 and 2, by import or by attribute, that is not pinned."""
    pinned = "\n".join(api.signatures())
    kinds = {"cache": "KVCache", "meta": "AttentionMetadata", "manager": "CacheManager"}
    kinds |= {"spec": "CacheSpec", "pool": "Pool(Spec|Stats)"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            private = r"pallas_kernels|jaxattn\.(_(?!support)|cache|(backends|sparse)\.)"
            if re.match(private, node.module):
                yield node.module
            elif node.module == "jaxattn":
                yield from (alias.name for alias in node.names if alias.name.startswith("_"))
        elif isinstance(node, ast.Attribute):
            kind = kinds.get(ast.unparse(node.value).rpartition(".")[2])
            if kind and not re.search(rf"jaxattn\.{kind}(\.|\(.*)\b{node.attr}\b", pinned):
                yield ast.unparse(node)


def test_layers_models_engine_and_examples_use_only_public_names():
    folders = "jaxattn/nn", "jaxattn/models", "jaxattn/engine", "examples"
    sources = (path.read_text() for name in folders for path in (api.ROOT / name).glob("*.py"))
    assert [*private_uses("\n".join(sources))] == []
    sly = "from jaxattn._core.batch import Batch\nself.meta.padding, meta.positions, spec.page_size"
    assert [*private_uses(sly)] == ["jaxattn._core.batch", "self.meta.padding"]
