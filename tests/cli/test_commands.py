"""The subcommands, their errors, and how the process ends."""

import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxattn as ja
from jaxattn import engine
from jaxattn.cli import main
from jaxattn.models import Checkpoint
from tests.models.checkpoints import (
    tiny_tensors,
    write_byte_tokenizer,
    write_llama_2_tokenizer,
    write_tiny,
)
from tests.models.test_adapters import write_adapter

# A child must not compete with this process for a GPU's memory.
CHILD = {
    "env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
    "stderr": subprocess.PIPE,
    "text": True,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(write_byte_tokenizer(write_tiny(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture
def run(capsys):
    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_version(run, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"jaxattn": "1.2.3"}.get)
    assert run("--version") == (0, "jaxattn 1.2.3\n", "")


def test_a_checkout_runs_without_being_installed(run, monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert run("--version") == (0, "jaxattn (not installed)\n", "")


def test_backends(run):
    assert run("backends") == (0, ja.backends.describe() + "\n", "")


def test_text_and_json_agree_however_small_the_cache(run, tiny):
    common = ["generate", "--model", tiny, "--max-new-tokens", "6", "--backend", "reference"]
    common += ["--dtype", "float32", "héllo", "there"]
    status, out, err = run(*common, "--json")
    assert f"Loading {tiny} in float32" in err and "Compiling" in err
    assert re.search(
        r"12 tokens .* tokens/s, median time to first token .*\nCache: .* hit rate", err
    )
    first, second = map(json.loads, out.splitlines())
    assert status == 0 and len(first["tokens"]) == len(second["tokens"]) == 6
    status, out, _ = run(*common, "--max-cache-tokens", "16")
    assert status == 0
    assert out == f"==> 1: héllo <==\n{first['text']}\n\n==> 2: there <==\n{second['text']}\n"


def test_the_flags_reach_the_engine(run, tiny, tmp_path, monkeypatch):
    made = []

    class Recorded(engine.Engine):
        def add(self, *args, **options):
            made.append((self.spec, super().add(*args, **options)))
            return made[-1][1]

    monkeypatch.setattr(engine, "Engine", Recorded)
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    flags = "--json --logprobs -n 2 --seed 3 --top-k 9 --top-p 0.9 --max-new-tokens 4"
    flags += " --kv-dtype int8 --backend reference --dtype float32 --min-p 0.01"
    files = "--prompts-file", tmp_path / "prompts.txt", "--adapter", write_adapter(tmp_path)
    sparse = "--sparse", '{"algorithm": "streaming", "sink_tokens": 2, "window_size": 8}'
    status, out, _ = run("generate", "--model", tiny, *flags.split(), *map(str, files), *sparse)
    assert status == 0 and len(made) == 2
    for line, (spec, request) in zip(map(json.loads, out.splitlines()), made, strict=True):
        assert spec.kv_dtype == "int8" and spec.sparse.window_size == 8 and request.adapter
        assert request.sampling == engine.Sampling(
            max_new_tokens=4,
            temperature=1,
            top_k=9,
            top_p=0.9,
            seed=3,
            n=2,
            stop_tokens=(),
            min_p=0.01,
        )
        printed = [(sample["tokens"], sample["logprobs"]) for sample in line["samples"]]
        assert printed == [(sample.tokens, sample.logprobs) for sample in request.samples]
        assert line["tokens"] == request.tokens


@pytest.mark.exhaustive
def test_a_stop_string_cuts_the_text_and_a_draft_changes_none(run, tiny, tmp_path):
    def result(*flags):
        common = "generate", "--model", tiny, "--max-new-tokens", "24", "--backend", "reference"
        status, out, err = run(*common, "--json", "--repetition-penalty", "0.8", *flags, "hello")
        return json.loads(out) if status == 0 else None, err

    (whole, _), (drafted, err) = result(), result("--draft", tiny, "--draft-tokens", "20")
    assert drafted == whole and re.search(r"Draft: [1-9]\d* of \d+ accepted", err)
    stop = re.search("[^\0\ufffd]{2}", whole["text"][3:])[0]
    cut, _ = result("--draft", "ngram", f"--stop={stop}", "--stop", "never")
    assert cut["text"] == whole["text"][: whole["text"].index(stop)]
    assert cut["tokens"] == whole["tokens"][: len(cut["tokens"])] != whole["tokens"]
    other = write_llama_2_tokenizer(write_tiny(tmp_path))
    assert "another vocabulary" in result("--draft", str(other))[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["PROMPT"]),
        (["hi", ""], ["PROMPT", "empty"]),
        (["caf\udce9"], ["PROMPT", "character 4"]),
        (["x" * 129], ["prompt 1", "limit of 128", "Shorten"]),
        (["x" * 100], ["prompt 1", "--max-new-tokens to 29"]),
        (["--max-new-tokens", "0", "hi"], ["--max-new-tokens", "at least 1"]),
        (["--max-cache-tokens", "-5", "hi"], ["--max-cache-tokens", "at least 1"]),
        (["--max-cache-tokens", "lots", "hi"], ["--max-cache-tokens", "whole number"]),
        (["--max-cache-tokens", "79", "hi"], ["--max-cache-tokens", "Raise it to 80"]),
        (["--temperature", "nan", "hi"], ["--temperature", "finite"]),
        (["--top-p", "90", "hi"], ["--top-p", "at most 1"]),
        (["--min-p", "2", "hi"], ["--min-p", "from 0 to 1"]),
        (["--repetition-penalty", "0", "hi"], ["--repetition-penalty", "above 0"]),
        (["--stop", "", "hi"], ["--stop", "empty"]),
        (["--draft", "./no/such/folder", "hi"], ["--draft", "not a folder"]),
        (["--draft-tokens", "3", "hi"], ["--draft-tokens", "--draft ngram"]),
        (["--seed", "-1", "hi"], ["--seed", "at least 0"]),
        (["--logprobs", "hi"], ["--logprobs", "--json"]),
        (["--chat", "hi"], ["--chat", "no chat template"]),
        (["--prompts-file", "missing.txt"], ["--prompts-file", "missing.txt"]),
        (["--prompts-file", __file__, "hi"], ["either", "--prompts-file"]),
        (["--adapter", os.path.dirname(__file__), "hi"], ["--adapter", "adapter_config.json"]),
        (["--sparse", '{"algorithm": "roket"}', "hi"], ["--sparse", "rocket"]),
        (["--sparse", '{"algorithm": "dsa"}', "hi"], ["dsa", "latent"]),
        (["--dtype", "int8", "hi"], ["--dtype", "bfloat16"]),
        (["--backend", "flash", "hi"], ["--backend", "flash", "xla"]),
        (["--backend", "mosaic", "--dtype", "float32", "hi"], ["--backend", "mosaic"]),
        (["--model", "./no/such/folder", "hi"], ["--model", "not a folder"]),
        (["--model", __file__, "hi"], ["--model", "not a folder"]),
        (["--model", os.path.dirname(__file__), "hi"], ["--model", "no config.json"]),
    ],
)
def test_bad_input_gets_one_line_before_weights_load(run, tiny, monkeypatch, arguments, words):
    monkeypatch.delattr(Checkpoint, "load_model")
    status, out, err = run("generate", "--model", tiny, *arguments)
    assert status in (1, 2) and out == ""
    (line,) = err.splitlines()
    assert line.startswith("jaxattn: error: ")
    assert [word for word in words if word not in line] == []


def test_an_adapter_beside_the_weights_applies(run, tiny, tmp_path):
    both = str(write_adapter(write_byte_tokenizer(write_tiny(tmp_path))))
    flags = "--json", "--logprobs", "--max-new-tokens", "1", "h"
    beside, named, without = (
        run("generate", "--model", *model, *flags)[:2]
        for model in ([both], [tiny, "--adapter", both], [tiny])
    )
    assert beside == named != without and beside[0] == 0


def test_a_name_that_the_hub_does_not_supply(run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, err = run("generate", "--model", "nobody/nothing", "hi")
    (line,) = err.splitlines()
    assert status == 1 and "--model: 'nobody/nothing' is not a folder" in line


def start(tiny, *program):
    command = [sys.executable, *program, "generate", "--model", tiny, "--backend=reference", "hi"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, **CHILD)


def only_progress(err):
    # Before 0.12, JAX's CUDA plugin writes two lines of its own when there is no driver.
    plugin = re.compile(r"WARNING: All log messages before|.*Could not find cuda drivers")
    lines = (line for line in err.splitlines() if not plugin.match(line))
    return all(line.startswith(("Loading", "Compiling")) for line in lines)


def test_a_closed_pipe_is_quiet_and_torch_is_never_imported(tiny):
    program = (
        "import sys, jaxattn.cli; status = jaxattn.cli.main(); "
        "assert 'torch._C' not in sys.modules; sys.exit(status)"
    )
    with start(tiny, "-c", program) as child:
        child.stdout.close()
        assert only_progress(child.stderr.read())
    assert child.returncode == 141


def test_ctrl_c_is_quiet(tiny):
    # A shell's background job ignores Ctrl-C, and would hand that down.
    program = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "runpy.run_module('jaxattn', run_name='__main__')"
    )
    with start(tiny, "-c", program) as child:
        assert any(line.startswith("Compiling") for line in child.stderr)
        child.send_signal(signal.SIGINT)
        assert only_progress(child.stderr.read())
    assert child.returncode in (130, -signal.SIGINT)


def test_a_gpu_plugin_that_cannot_start_prints_no_traceback(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/driverless.py").write_text("def initialize():\n    raise OSError\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    command = [sys.executable, "-m", "jaxattn", "backends"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "mosaic" in done.stdout and "did not start" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_chat_ends_at_the_tokenizer_s_end_token_and_dropped_settings_are_named(run, tmp_path):
    tensors = tiny_tensors()
    tensors["model.embed_tokens.weight"][:, 0] = 1e3  # So that the head's first column decides.
    tensors["lm_head.weight"][:, 0] = 100 * (np.arange(256) == 2)
    folder = write_llama_2_tokenizer(write_tiny(tmp_path, tensors, eos_token_id=0))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 2, "do_sample": true}')
    argv = "generate", "--model", str(folder), "--json", "--backend", "reference", "--chat", "a"
    status, out, err = run(*argv, "--max-new-tokens", "3", "--temperature", "0")
    assert (status, json.loads(out)["tokens"]) == (0, [2])
    [warning] = [line for line in err.splitlines() if "warning" in line]
    assert warning.startswith("jaxattn: warning: generation_config.json has repetition_penalty=2")
