"""The examples in the docs run, each page from top to bottom."""

import pathlib
import re

import jax
import pytest

from jaxattn.backends._describe import markdown

ROOT = pathlib.Path(__file__).parent.parent
PAGES = ["README.md", "docs/attention.md", "docs/cache.md", "docs/manager.md", "docs/backends.md"]
PAGES += ["docs/tour.md", "docs/names.md"]
PAGES += ["docs/lora.md", "docs/engine.md", "docs/encoder-decoder.md"]
PAGES += ["docs/errors.md", "docs/features.md", "docs/devices.md"]
PAGES += ["docs/sparse.md", "docs/rocket.md", "docs/streaming.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_the_feature_table_is_what_the_backends_say():
    assert f"-->\n{markdown()}\n<!--" in (ROOT / "docs/backends.md").read_text()
