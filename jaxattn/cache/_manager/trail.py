"""What is known of one sequence's tokens."""

import dataclasses
from collections.abc import Iterable, Iterator

from jaxattn._core.checks import MAX_SEQ_LEN
from jaxattn._support import undo
from jaxattn.cache._manager.prefix import ID_BYTES, next_key

NEVER = MAX_SEQ_LEN + 1  # A length that no sequence reaches.


@dataclasses.dataclass
class Trail:
    """A sequence's ids, and how many of its pages have been offered."""

    given: bytes  # The prompt's ids, which its forks share.
    keys: list[bytes]  # The key before each page, up to the first that is not offered whole.
    prompt: int
    told: bytearray = dataclasses.field(default_factory=bytearray)  # The ids after `given`.
    prompt_offered: bool = False
    inherited: int = 0  # Tokens that other sequences wrote.
    twins: list[int] = dataclasses.field(default_factory=list)  # Pages that others offered first.
    owed: int = 0  # Up to here, the caller may take ids for told that are not known.
    closed: bool = False  # Later tokens cannot be trusted to match later ids.

    @property
    def known(self) -> int:
        return (len(self.given) + len(self.told)) // ID_BYTES

    def trusted(self, *, recomputable: bool) -> int:
        """How many known tokens are cached as a prompt with their ids would be."""
        return self.known if recomputable else min(self.known, self.prompt)

    def ids(self, start: int, end: int) -> bytes:
        """Those that are known from `start` to `end`."""
        start, end, split = start * ID_BYTES, end * ID_BYTES, len(self.given)
        if end <= split:
            return self.given[start:end]
        return self.given[start:] + self.told[max(start - split, 0) : end - split]

    def pages_ending(self, ends: Iterable[int], page_size: int) -> Iterator[tuple[bytes, bytes]]:
        """For rising lengths: the key before the page with the last token, and its ids so far."""
        column, key = 0, self.keys[0]
        for end in ends:
            last = (end - 1) // page_size
            if column < (known := min(last, len(self.keys) - 1)):
                column, key = known, self.keys[known]
            for start in range(column * page_size, last * page_size, page_size):
                key = next_key(key, self.ids(start, start + page_size))
            column = last
            yield key, self.ids(last * page_size, end)

    def fork(self, length: int) -> "Trail":
        return dataclasses.replace(
            self,
            keys=self.keys.copy(),
            told=self.told.copy(),
            twins=self.twins.copy(),
            inherited=length,
            owed=max(self.owed, length),
        )

    def extend(self, ids: bytes, start: int | None) -> None:
        if start is None and self.known < self.owed:
            undo.keep_attributes(self)
            self.owed = NEVER  # These may be the ids that are owed, or those of later tokens.
            return
        again = b"" if start is None else self.ids(start, start + len(ids) // ID_BYTES)
        if (start or 0) > self.known or not ids.startswith(again):
            raise ValueError(
                f"start={start} leaves a gap after the {self.known} ids known, or tokens differs "
                f"from them. Pass the ids from position {self.known} on."
            )
        undo.keep_end(self.told)
        self.told += ids[len(again) :]

    def cut(self, length: int, pages: int, *, whole_step: bool) -> None:
        """Keeps `length` tokens, which fill that many whole `pages`."""
        told = max(length * ID_BYTES - len(self.given), 0)
        undo.keep_attributes(self)
        undo.keep_end(self.told, told)
        undo.keep_end(self.keys, pages + 1)
        # The rest of a prompt, or a step that is taken back, may come again with no `extend`.
        if whole_step or length < self.prompt:
            self.owed = max(self.owed, self.known)
        elif self.known >= self.owed:
            self.owed = 0
        del self.told[told:], self.keys[pages + 1 :]
        self.given = self.given[: length * ID_BYTES]
        self.twins = [column for column in self.twins if column < pages]
        self.inherited = min(self.inherited, length)

    def close(self) -> None:
        undo.keep_attributes(self)
        self.closed = True
