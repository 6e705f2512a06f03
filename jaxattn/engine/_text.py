"""A sample's text, and where a stop string ends it."""

from collections.abc import Callable, Sequence

Detokenize = Callable[[list[int]], str]


def first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)


class Reader:
    def __init__(self, detokenize: Detokenize) -> None:
        self._detokenize = detokenize

    def text(self, ids: list[int], stops: Sequence[str]) -> str:
        text = self._read(ids)
        return text[: first_stop(text, stops)]

    def has_stop(self, ids: list[int], stops: Sequence[str]) -> bool:
        """Whether the last token completes a match. Unless it does, only the end is read.

        An end may begin otherwise than it does in the whole, with a broken character or with no
        space. So it is taken long enough for a match to lie past that.
        """
        needed, size = max(map(len, stops)) + 2, 8
        while size < len(ids) and len(self._read(ids[-size:-1]).replace("\ufffd", "")) < needed:
            size *= 2
        return all(first_stop(self._read(some), stops) is not None for some in (ids[-size:], ids))

    def _read(self, ids: list[int]) -> str:
        if not isinstance(text := self._detokenize(ids.copy()), str):
            raise TypeError(f"detokenize must return a str; got {type(text).__name__}.")
        return text
