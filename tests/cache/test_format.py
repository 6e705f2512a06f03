"""Every later release must open format_v1/. Never write those files again: add a version.

They hold `PROMPT` as the recurrent toy computes it, under `SPEC`, `LABELS` and `MODEL_ID`.
"""

import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxattn as ja
from jaxattn.cache._manager.store.layout import Layout
from tests.cache.test_export import PLANES, spec_of
from tests.recurrent import toy as recurrent

SAMPLES = pathlib.Path(__file__).parent / "format_v1"
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
SIZES = {"page_size": 4, "max_seq_len": 16, "max_step_tokens": 16, "snapshot_tokens": 8}
SPEC = recurrent.spec_of(["attention", "window", "mamba"], **SIZES)
LABELS, MODEL_ID = {"adapter": "lora", "salt": (7, b"salt")}, "sample"
LAYOUTS = {
    "bfloat16": "ae47266fb2a0",
    "fp8": "1588577db4c6",
    "int8": "f2b4ee0a7564",
    "nvfp4": "17bda4c65760",
    "latent": "12b62eaa4178",
    "extra": "e27a11c0e103",
    "windows": "b68cecc97ed6",
    "sinks": "092041eb9e35",
    "rocket": "75554c7ae760",
    "evicting rocket": "9cd48186465f",
    "dsa": "70a820e89eb0",
}


def started(**options):
    toy = recurrent.Toy(SPEC)
    toy.manager = ja.CacheManager(SPEC, model_id=MODEL_ID, **options)
    return toy


def test_the_export_opens():
    data, toy = (SAMPLES / "export.safetensors").read_bytes(), started()
    toy.cache = toy.manager.import_pages(toy.cache, ja.ExportedPages.from_bytes(data))
    assert toy.serve([*PROMPT, 5], **LABELS) == 10
    keys = safetensors.numpy.load(data)["0/4/0.key"].view("<f4").reshape(4, 4, 2)
    np.testing.assert_allclose(keys.swapaxes(0, 1), recurrent.embed(PROMPT[:4]), atol=1e-6)


def test_the_folder_opens(tmp_path):
    shutil.copytree(SAMPLES / "folder", tmp_path / "folder")
    toy = started(disk_path=tmp_path / "folder", disk_bytes=2**17)
    assert [toy.serve([*PROMPT, 5], **LABELS), toy.serve(PROMPT, **LABELS)] == [10, 8]


@pytest.mark.parametrize("kind", PLANES)
def test_a_layout_keeps_its_name(kind):
    """A new one would make all stored pages misses. So might a change to a default of `sparse`."""
    assert Layout(spec_of(**PLANES[kind])).digest[:12] == LAYOUTS[kind]
