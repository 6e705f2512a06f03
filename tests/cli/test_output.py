"""Streaming text and progress."""

import io
import json
import sys
import types

import pytest

from jaxattn.cli._output import as_json, as_text
from jaxattn.cli._status import Status
from jaxattn.cli._text import StoppedStream, TextStream, detokenizer
from jaxattn.models import Checkpoint
from tests.models.checkpoints import write_llama_2_tokenizer, write_tiny

A, B, C, SPACE_B, SPACE_C = 4, 5, 6, 8, 9
INTERLEAVED = [(1, C, False), (0, A, False), (1, A, True), (2, 49, False), (0, B, True)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_llama_2_tokenizer(write_tiny(tmp_path_factory.mktemp("llama")))
    return Checkpoint(folder).load_tokenizer()


def after(tokenizer, prompt):
    return lambda index: TextStream(tokenizer, tokenizer.encode(prompt))


def one_prompt(ids):
    return [(0, token, i == len(ids) - 1) for i, token in enumerate(ids)]


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["日本", "aéé"], ["aé", "aé", "日"]),
        (["éaé", "é日"], ["a"]),
        (["日本"], ["a", "é", "a", "é", "日"]),
    ],
)
def test_what_may_begin_a_stop_string_is_held_back(tokenizer, stops, pieces):
    stream = StoppedStream(after(tokenizer, "a")(0), stops)
    printed = [*map(stream.add, "aéaé日".encode()), stream.finish()]
    assert [*filter(None, printed)] == pieces


def test_stop_strings_see_the_space_that_is_printed(tokenizer):
    assert detokenizer(tokenizer, True)([SPACE_B, C]) == " bc"
    assert detokenizer(tokenizer, False)([SPACE_B, C]) == "bc"


def test_characters_split_across_tokens_are_held_back(tokenizer):
    pieces = as_text(one_prompt("aé日🙂".encode()), after(tokenizer, "a"), ["prompt"])
    assert list(pieces) == ["a", "é", "日", "🙂\n"]


@pytest.mark.parametrize(
    ("prompt", "ids", "text"),
    [
        ("a", [SPACE_B, SPACE_C], " b c"),
        ("a", [SPACE_B, 2], " b"),
        ("a", [1, SPACE_B], " b"),
        ("a 日", [*"本".encode(), SPACE_B], "本 b"),
        ("a\ufffd", [SPACE_B, C], " bc"),
        ("a", [B, 0xE6], "b\ufffd"),  # A character that is cut off still shows.
        ("a 日", [0xE6, SPACE_B, SPACE_C], "\ufffd b c"),
    ],
)
def test_text_is_what_the_tokens_add_to_the_prompt(tokenizer, prompt, ids, text):
    streams = after(tokenizer, prompt)
    assert "".join(as_text(one_prompt(ids), streams, [prompt])) == text + "\n"
    assert json.loads(*as_json(one_prompt(ids), streams)) == {"tokens": ids, "text": text}


def test_a_tokenizer_with_no_stream_decoder_gives_its_text_at_the_end(tokenizer):
    plain = types.SimpleNamespace(encode=tokenizer.encode, decode=tokenizer.decode)
    assert [*as_text(one_prompt([SPACE_B, SPACE_C]), after(plain, "a"), ["a"])] == [" b c\n"]


def test_no_token_is_decoded_again_and_again(tokenizer, monkeypatch):
    decode, counts = tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **o: counts.append(len(ids)) or decode(ids, **o)
    )
    assert "".join(as_text(one_prompt([SPACE_B] * 500), after(tokenizer, "a"), ["a"]))[:4] == " b b"
    assert sum(counts) < 10
    streams = after(tokenizer, "日" * 500 + "<s>" * 20)
    assert "".join(as_text(one_prompt([*"本".encode(), SPACE_B]), streams, ["a"])) == "本 b\n"
    assert sum(counts) < 400


def test_several_prompts_stream_in_order_under_headings(tokenizer):
    pieces = as_text(INTERLEAVED, after(tokenizer, "a"), ["one", "two\nlines", "x" * 61])
    third = f"==> 3: {'x' * 57}... <=="
    assert "".join(pieces) == f"==> 1: one <==\nab\n\n==> 2: two lines <==\nca\n\n{third}\n1"


def test_json_lines_come_in_order(tokenizer):
    assert [json.loads(line) for line in as_json(INTERLEAVED, after(tokenizer, "a"))] == [
        {"tokens": [A, B], "text": "ab"},
        {"tokens": [C, A], "text": "ca"},
    ]


def test_progress_on_a_terminal_leaves_no_line(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    status = Status()
    status.update("Loading")
    status.clear()
    shown = terminal.getvalue()
    assert "Loading" in shown and "\n" not in shown and shown.endswith("\x1b[K")


def test_progress_in_a_log_never_breaks_a_line(capsys):
    status = Status()
    for message, text in [("one", "a"), ("two", "b\n"), ("three", "c")]:
        status.show(message)
        status.output(text)
    assert capsys.readouterr() == ("ab\nc", "one...\nthree...\n")
