"""Prompts from the command line or a file, and their tokens."""

import argparse
import json
import pathlib
import re
import sys
from typing import Any

from jaxattn._support.text import to_text

_NEWLINE = re.compile(r"\r\n|\r|\n")


def text_argument(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; give it some text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        encoding = sys.getfilesystemencoding()
        raise argparse.ArgumentTypeError(
            f"character {error.start + 1} is not valid {encoding}; convert the text to {encoding}"
        ) from None
    return text


def read_prompts(path: str) -> list[str]:
    """A prompt on each line that is not blank: as it is, or as JSON in a .jsonl file."""
    suffix = pathlib.Path(path).suffix.lower()
    if suffix in (".json", ".csv", ".tsv"):
        raise ValueError(f"{path} is a {suffix} file. Give text or .jsonl, with a prompt per line.")
    data = sys.stdin.buffer.read() if path == "-" else pathlib.Path(path).read_bytes()
    text = to_text(data, path)
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, as UTF-16 or binary files do. Save it as UTF-8.")
    # Files that were joined have a byte order mark at the start of each.
    lines = enumerate((line.lstrip("\ufeff") for line in _NEWLINE.split(text.rstrip("\x1a"))), 1)
    prompts = [
        _from_json(line, f"line {number} of {path}") if suffix in (".jsonl", ".ndjson") else line
        for number, line in lines
        if line.strip()
    ]
    if not prompts:
        raise ValueError(f"{path} has no prompts. Put one on each line.")
    return prompts


def _from_json(line: str, where: str) -> str:
    try:
        value = json.loads(line)
        prompt = value.get("prompt") if isinstance(value, dict) else value
        if not isinstance(prompt, str):
            raise ValueError("it has no prompt")
        return text_argument(prompt)
    except (ValueError, RecursionError, argparse.ArgumentTypeError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f'{where}: {reason}. Write "text" or {{"prompt": "text"}}.') from None


def as_plain(tokenizer: Any, prompt: str) -> list[int]:
    """A text's tokens, with the tokenizer's start and end tokens unless the text has them."""
    own = tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
    marked = tokenizer(prompt, return_special_tokens_mask=True, verbose=False)
    ids, added = marked["input_ids"], marked["special_tokens_mask"]
    start = added.index(0) if 0 in added else 0
    before, after = ids[:start], ids[start + len(own) :]
    if ids != before + own + after:
        return ids
    has_start, has_end = own[: len(before)] == before, own[len(own) - len(after) :] == after
    return before * (not has_start) + own + after * (not has_end)


def as_chat(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    """The tokens of a user's turn in the model's chat template, ready for the reply."""
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template. Leave it out, or use an instruct model.")
    turns = [("system", system), ("user", prompt)]
    messages = [{"role": role, "content": text} for role, text in turns if text is not None]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template may raise anything, as Gemma's does for a system turn.
        raise ValueError(
            f"the model's chat template, from chat_template.jinja or "
            f"tokenizer_config.json, failed: {error}"
        ) from error
    if system is not None and system.strip() not in text:
        raise ValueError("the model's chat template drops the system prompt. Leave out --system.")
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
