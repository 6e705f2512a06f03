"""The examples in the docs run, each page from top to bottom."""

import pathlib
import re
import shlex

import jax
import pytest

from jaxattn.backends._describe import markdown
from jaxattn.cli._main import make_parser
from tests.support import needs_compiler, needs_interpreter

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SLOW = pytest.mark.exhaustive
# A section that is named here runs apart from the rest of its page, with its own marks.
MARKS = {
    "cache.md#Encoder-decoders": [SLOW],
    "engine.md": [SLOW],
    "kernels.md": [SLOW, needs_interpreter, needs_compiler],
    "models.md": [SLOW],
    "models.md#LoRA adapters": [],
    "sampling.md": [SLOW],
    "sparse.md": [SLOW],
    "sparse.md#Streaming": [],
}


def programs():
    """The Python blocks that run together, by page or by section."""
    found = {name: [] for name in MARKS}
    for page, path in PAGES.items():
        for section in re.split(r"^## ", path.read_text(), flags=re.MULTILINE):
            name = f"{page}#{section.splitlines()[0]}"
            for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
                found.setdefault(name if name in MARKS else page, []).append(block)
    return found


PROGRAMS = programs()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in PROGRAMS])
def test_examples_run(name):
    assert PROGRAMS[name]
    exec("\n".join(PROGRAMS[name]), {"__name__": "example"})


def test_commands_parse():
    """The tests of the command line and of the real models run their like."""
    text = "".join(path.read_text() for path in PAGES.values()).replace("\\\n", "")
    blocks = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"^(?:\$ )?jaxattn (.*?)(?: 2?>.*)?$", blocks, re.MULTILINE)
    assert len(commands) >= 7
    for command in commands:
        assert callable(make_parser().parse_args(shlex.split(command, comments=True)).run)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_the_feature_table_is_what_the_backends_say():
    assert f"-->\n{markdown()}\n<!--" in (ROOT / "docs/backends.md").read_text()
