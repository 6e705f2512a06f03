"""Streaming text and progress."""

import io
import json
import sys

from jaxattn.cli._output import as_json, as_text
from jaxattn.cli._status import Status

INTERLEAVED = [(1, 120, False), (0, 97, False), (1, 121, True), (2, 49, False), (0, 98, True)]


def decode(ids):
    return bytes(ids).decode(errors="replace")


def one_prompt(data):
    return [(0, byte, i == len(data) - 1) for i, byte in enumerate(data)]


def test_characters_split_across_tokens_are_held_back():
    pieces = as_text(one_prompt("aé日🙂".encode()), decode, ["prompt"])
    assert list(pieces) == ["a", "é", "日", "🙂\n"]


def test_a_character_that_is_cut_off_still_shows():
    assert "".join(as_text(one_prompt(b"a\xe6\x97"), decode, ["prompt"])) == "a\ufffd\n"


def test_several_prompts_stream_in_order_under_headings():
    pieces = as_text(INTERLEAVED, decode, ["one", "two\nlines", "x" * 61])
    third = f"==> 3: {'x' * 57}... <=="
    assert "".join(pieces) == f"==> 1: one <==\nab\n\n==> 2: two lines <==\nxy\n\n{third}\n1"


def test_json_lines_come_in_order():
    assert [json.loads(line) for line in as_json(INTERLEAVED, decode)] == [
        {"tokens": [97, 98], "text": "ab"},
        {"tokens": [120, 121], "text": "xy"},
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
