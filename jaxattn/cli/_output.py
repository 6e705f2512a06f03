"""Turns the tokens of several prompts, arriving interleaved, into output in the prompts' order."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxattn.cli._text import StoppedStream, TextStream

Streams = Callable[[int], TextStream | StoppedStream]  # A new one, for the prompt with this index.
Tokens = Iterable[tuple[int, int, bool]]  # (sample, id, last); each prompt has `n` samples.


def as_json(
    tokens: Tokens, streams: Streams, n: int = 1, logprobs: Sequence[list[float]] | None = None
) -> Iterator[str]:
    """One line for each prompt: its first sample and, if there are several, all as "samples"."""
    samples, ids, pieces = [], [], []
    for index, token, piece, last in _decoded(tokens, streams, n):
        ids.append(token)
        pieces.append(piece)
        if last:
            scores = {} if logprobs is None else {"logprobs": logprobs[index]}
            samples.append({"tokens": ids, "text": "".join(pieces), **scores})
            ids, pieces = [], []
        if len(samples) == n:
            yield json.dumps(samples[0] | ({"samples": samples} if n > 1 else {})) + "\n"
            samples = []


def as_text(tokens: Tokens, streams: Streams, prompts: Sequence[str], n: int = 1) -> Iterator[str]:
    """Each sample's text as it grows, under a heading if there are several."""
    current = None
    for index, _, piece, last in _decoded(tokens, streams, n):
        if index != current and len(prompts) * n > 1:
            title = " ".join(prompts[index // n].split(maxsplit=60)[:60])
            title = title if len(title) <= 60 else title[:57] + "..."
            number = f"{index // n + 1}.{index % n + 1}" if n > 1 else index + 1
            yield ("\n" if index else "") + f"==> {number}: {title} <==\n"
        current = index
        if piece or last:
            yield piece + "\n" * last


def _decoded(tokens: Tokens, streams: Streams, n: int) -> Iterator[tuple[int, int, str, bool]]:
    """Yields `(sample, id, its text, last)`, each sample's as soon as those before it are done."""
    waiting = collections.defaultdict[int, list[tuple[int, bool]]](list)
    current, stream = 0, None
    for index, token, last in tokens:
        waiting[index].append((token, last))
        while current in waiting:
            for token, last in waiting.pop(current):
                stream = stream or streams(current // n)
                yield current, token, stream.add(token) + (stream.finish() if last else ""), last
                if last:
                    current, stream = current + 1, None
