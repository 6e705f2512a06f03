"""The examples in the docs run, each page from top to bottom."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = ["README.md", "docs/attention.md", "docs/cache.md", "docs/manager.md", "docs/backends.md"]
PAGES += ["docs/lora.md", "docs/encoder-decoder.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})
