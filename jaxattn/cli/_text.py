"""Turns a sample's tokens into text as they come."""

import functools
from collections.abc import Callable
from typing import Any

_REPLACEMENT = "\ufffd"


class TextStream:
    """The text that new tokens add to a prompt's, without special tokens.

    What a token reads as depends on those before it: a first one loses its leading space, and a
    character may take several. So the tokenizers library's stream decoder is given the prompt.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self._held: list[int] = []  # Those that have given no text yet.
        # The decoder would take a prompt that ends so for an unfinished character, and repeat it.
        end = len(prompt)
        while end and self._decode(prompt[max(end - 8, 0) : end]).endswith(_REPLACEMENT):
            end -= 1
        # Its last whole characters are all that matters, and a sample should not cost its length.
        for size in ((16 << power) + more for power in range(28) for more in range(4)):
            tail = prompt[max(end - size, 0) : end]
            if size >= end or self._decode(tail)[:1] not in ("", _REPLACEMENT):
                break
        self._start(tail)

    def add(self, token: int) -> str:
        self._held.append(token)
        if self._backend is None:  # A tokenizer that is written in Python has no stream decoder.
            return ""
        if self._backend.decode([token], True) != self._backend.decode([token], False):
            self._held.pop()  # It is special. The decoder would keep each, and read them all again.
            return ""
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # Stray bytes have spoilt a character that is printed already.
            text = self._decode(self._held)
            self._start([] if text.endswith(_REPLACEMENT) else [token])
        if text:
            self._held = []
        return text or ""

    def finish(self) -> str:
        """What is left, such as a character that was cut off."""
        if self._backend is not None:
            return self._decode(self._held)
        before, whole = map(self._decode, (self._context, self._context + self._held))
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._held)

    def _start(self, context: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self._context, self._stream = context, DecodeStream(context, skip_special_tokens=True)

    def _decode(self, ids: list[int]) -> str:
        return _decode(self._tokenizer, ids)


class StoppedStream:
    """Text up to the first stop string. What may be the start of one is held back."""

    def __init__(self, stream: TextStream, stops: list[str]) -> None:
        self._stream, self._stops, self._held, self._stopped = stream, stops, "", False

    def add(self, token: int) -> str:
        text = self._up_to_stop(self._stream.add(token))
        ends = (
            end for end in range(len(text)) if any(s.startswith(text[end:]) for s in self._stops)
        )
        end = len(text) if self._stopped else next(ends, len(text))
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        return self._up_to_stop(self._stream.finish())

    def _up_to_stop(self, more: str) -> str:
        text = "" if self._stopped else self._held + more
        found = [text.index(stop) for stop in self._stops if stop in text]
        self._stopped |= bool(found)
        return text[: min(found, default=None)]


def detokenizer(tokenizer: Any, continues: bool) -> Callable[[list[int]], str]:
    """Reads new tokens as they are printed: after a prompt, the first keeps its leading space."""
    decode = functools.partial(_decode, tokenizer)
    before = tokenizer.encode("a", add_special_tokens=False) if continues else []
    return lambda ids: decode(before + ids).removeprefix(decode(before))


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
