"""Turns the tokens of several prompts, arriving interleaved, into output in the prompts' order."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

Decode = Callable[[list[int]], str]
Tokens = Iterable[tuple[int, int, bool]]  # (sample, id, last); each prompt has `n` samples.


def as_json(
    tokens: Tokens, decode: Decode, n: int = 1, logprobs: Sequence[list[float]] | None = None
) -> Iterator[str]:
    """One line for each prompt: its first sample and, if there are several, all as "samples"."""
    samples = []
    for index, ids, last in _in_order(tokens):
        if last:
            scores = {} if logprobs is None else {"logprobs": logprobs[index]}
            samples.append({"tokens": ids, "text": decode(ids), **scores})
        if len(samples) == n:
            yield json.dumps(samples[0] | ({"samples": samples} if n > 1 else {})) + "\n"
            samples = []


def as_text(tokens: Tokens, decode: Decode, prompts: Sequence[str], n: int = 1) -> Iterator[str]:
    """Each sample's text as it grows, under a heading if there are several."""
    current, written = None, 0
    for index, ids, last in _in_order(tokens):
        if index != current and len(prompts) * n > 1:
            title = " ".join(prompts[index // n].split())
            title = title if len(title) <= 60 else title[:57] + "..."
            number = f"{index // n + 1}.{index % n + 1}" if n > 1 else index + 1
            yield ("\n" if index else "") + f"==> {number}: {title} <==\n"
        if index != current:
            current, written = index, 0
        # A character split across tokens decodes as U+FFFD until its last byte comes.
        text = decode(ids) + "\n" if last else decode(ids).rstrip("\ufffd")
        if len(text) > written:
            yield text[written:]
            written = len(text)


def _in_order(tokens: Tokens) -> Iterator[tuple[int, list[int], bool]]:
    """Yields `(sample, its ids so far, finished)` of the first unfinished sample, as it grows."""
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
