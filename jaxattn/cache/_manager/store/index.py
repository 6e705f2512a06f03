"""What a manager knows to be on its disk, so that a prompt that is not there never waits for it."""

from collections.abc import Iterator

from jaxattn._support import undo
from jaxattn.cache._manager.prefix import ID_BYTES, Name, place_of
from jaxattn.cache._manager.store.events import EventLog
from jaxattn.cache._manager.store.writer import Item

_NEIGHBOURS = 8


class Index:
    """Blocks that are stored, by their rows' ids, and those that are `pending`."""

    def __init__(self, events: EventLog) -> None:
        self._events = events
        self.names: dict[int, Name] = {}
        self.pending: dict[Name, Item] = {}
        self._rows: dict[Name, int] = {}
        self._children: dict[tuple[int, bytes], list[bytes]] = {}  # Sorted ids, by pool and parent.

    def __contains__(self, name: Name) -> bool:
        return name in self._rows or name in self.pending

    def around(self, name: Name) -> list[bytes]:
        """The ids of its siblings that begin most like its own."""
        siblings = self._children.get(name[:2], [])
        place = place_of(siblings, name.ids).start
        return siblings[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]

    def within(self, name: Name) -> Iterator[Name]:
        """The blocks that hold its first ids, or all of them."""
        for size in range(name.tokens) if name[:2] in self._children else ():
            if (shorter := name._replace(ids=name.ids[: (size + 1) * ID_BYTES])) in self:
                yield shorter

    def store(self, row: int, name: Name) -> None:
        if self.names.get(row, name) != name:  # The row is of another file.
            self.remove(self.names[row])
        if name in self._rows:
            undo.keep(self.names, self._rows[name])
            del self.names[self._rows[name]]
        else:
            self._events.add("stored", "disk", name)
        undo.keep(self._rows, name)
        undo.keep(self.names, row)
        self._rows[name], self.names[row] = row, name
        self._refile(name)

    def remove(self, name: Name) -> None:
        """It may still be pending."""
        if name in self._rows:
            undo.keep(self.names, self._rows[name])
            undo.keep(self._rows, name)
            del self.names[self._rows.pop(name)]
            self._events.add("removed", "disk", name)
            self._refile(name)

    def expect(self, name: Name, item: Item | None) -> None:
        """With `None`, it is no longer pending."""
        undo.keep(self.pending, name)
        if item is None:
            self.pending.pop(name, None)
        else:
            self.pending[name] = item
        self._refile(name)

    def _refile(self, name: Name) -> None:
        siblings = self._children.get(name[:2], [])
        undo.record(self._file, name, bool(siblings[place_of(siblings, name.ids)]))
        self._file(name, name in self)

    def _file(self, name: Name, present: bool) -> None:
        siblings = self._children.setdefault(name[:2], [])
        siblings[place_of(siblings, name.ids)] = [name.ids] * present
        if not siblings:
            del self._children[name[:2]]
