"""Turns the tokens of several prompts, arriving interleaved, into output in the prompts' order."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

Decode = Callable[[list[int]], str]
Tokens = Iterable[tuple[int, int, bool]]  # (prompt, id, last)


def as_json(tokens: Tokens, decode: Decode) -> Iterator[str]:
    """One line for each prompt."""
    for _, ids, last in _in_order(tokens):
        if last:
            yield json.dumps({"tokens": ids, "text": decode(ids)}) + "\n"


def as_text(tokens: Tokens, decode: Decode, prompts: Sequence[str]) -> Iterator[str]:
    """Each prompt's new text as it grows, under a heading if there are several prompts."""
    current, written = None, 0
    for index, ids, last in _in_order(tokens):
        if index != current and len(prompts) > 1:
            title = " ".join(prompts[index].split())
            title = title if len(title) <= 60 else title[:57] + "..."
            yield ("\n" if index else "") + f"==> {index + 1}: {title} <==\n"
        if index != current:
            current, written = index, 0
        # A character split across tokens decodes as U+FFFD until its last byte comes.
        text = decode(ids) + "\n" if last else decode(ids).rstrip("\ufffd")
        if len(text) > written:
            yield text[written:]
            written = len(text)


def _in_order(tokens: Tokens) -> Iterator[tuple[int, list[int], bool]]:
    """Yields `(prompt, its ids so far, finished)` of the first unfinished prompt, as it grows."""
    ids: dict[int, list[int]] = {}
    finished = set()
    current = 0
    for index, token, last in tokens:
        ids.setdefault(index, []).append(token)
        if last:
            finished.add(index)
        if index != current:
            continue
        while current in finished:
            yield current, ids.pop(current), True
            current += 1
        if current in ids:
            yield current, ids[current], False
