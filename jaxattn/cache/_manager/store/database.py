"""A disk tier's SQLite file: its tables, its size, and which rows leave when it is full.

Each use opens a connection of its own, so no handle is held, and the file may be replaced at any
time. It has a rollback journal and is not mapped, since a cut or full mapped file kills a process.
"""

import contextlib
import os
import pathlib
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.store.envelope import VERSION

T = TypeVar("T")
FILE = f"pages-v{VERSION}.sqlite"  # So that no version opens, or repairs, another's.
_SCHEMA = (
    "CREATE TABLE blocks(id INTEGER PRIMARY KEY, address UNIQUE, owner, pool, parent, ids, rank, "
    "priority, used)",
    "CREATE INDEX leaving ON blocks(rank, priority, used)",
    "CREATE TABLE contents(id INTEGER PRIMARY KEY, value)",  # Apart, so a use does not rewrite it.
    # A row for each change: an insertion's serial is the block's id, and a removal names one.
    "CREATE TABLE log(serial INTEGER PRIMARY KEY, removed)",
)
_EPOCH_BITS = 36  # The bits of a serial above these are random, and tell a new file from the old.
_TREE_PAGES = 24  # The pages of the trees above that one row's change may touch or add.
# Errors that are no sign of damage.
_CIRCUMSTANCES = "BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "PERM", "TOOBIG"


class Worth(NamedTuple):
    """The lowest leaves first."""

    rank: int
    priority: int
    used: int  # In nanoseconds since 1970.


class Row(NamedTuple):
    address: bytes
    owner: bytes  # The layout and the weights.
    name: Name
    worth: Worth
    value: bytes


class News(NamedTuple):
    serial: int
    added: list[Any]  # Each is a block's id, address, pool, parent and ids, unless it is damaged.
    removed: list[int] | None  # `None` if `added` is all that there is.


def is_damage(error: BaseException) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes a damaged schema.
        return True
    code = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return isinstance(error, sqlite3.DatabaseError) and not code.startswith(_CIRCUMSTANCES)


def is_locked(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def same_file(serial: int, other: int) -> bool:
    return serial >> _EPOCH_BITS == other >> _EPOCH_BITS


def least_bytes(value_bytes: int) -> int:
    """A limit under which a file can hold a value of this size."""
    return 2**16 + value_bytes * 5 // 4


class Database:
    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self._path = folder, folder / FILE

    def news(self, owner: bytes, since: int, timeout: float) -> News:
        """What has happened after the change with this serial."""
        if not self._path.exists():
            return News(0, [], None)
        return self._reading(timeout, lambda db: _news(db, owner, since))

    def read(self, wanted: Sequence[tuple[bytes, int]], timeout: float) -> list[bytes | None]:
        """The value at each address, or `None` if there is none within that many bytes."""
        query = (
            "SELECT value FROM blocks JOIN contents USING (id) "
            "WHERE address = ? AND typeof(value) = 'blob' AND length(value) <= ?"
        )
        return self._reading(timeout, lambda db: [_one(db, query, *each) for each in wanted])

    @contextlib.contextmanager
    def editing(self, limit: int, timeout: float) -> Iterator["Editor"]:
        """The folder stays within `limit` bytes, with the journal and any other files."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with os.scandir(self.folder) as entries:
            others = [each for each in entries if not each.name.startswith(FILE)]
        room = max(limit - sum(each.stat().st_size for each in others if each.is_file()), 0)
        if room < least_bytes(0):
            self.discard()
            raise OSError(f"other files leave {room} of disk_bytes={limit}")
        with contextlib.closing(self._open(timeout, "rwc")) as db, self._writable():
            _careful(db).execute("PRAGMA journal_mode = DELETE")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA cache_spill = OFF")  # Readers are then shut out only by a commit.
            db.execute("PRAGMA secure_delete = OFF")  # It would copy each value to the journal.
            if _is_empty(db):
                _create(db, room)
            yield Editor(db, room)

    def discard(self) -> None:
        for suffix in "", "-journal", "-wal", "-shm":
            self._path.with_name(FILE + suffix).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writable(self) -> Iterator[None]:
        """One wrong byte in its header makes SQLite take a file for read-only."""
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname == "SQLITE_READONLY" and os.access(self._path, os.W_OK):
                raise sqlite3.DatabaseError("the file's header forbids writing") from error
            raise

    def _reading(self, timeout: float, query: Callable[[sqlite3.Connection], T]) -> T:
        """Not a context manager: Ctrl-C can skip its exit, and the traceback would keep a lock."""
        db = self._open(timeout, "rw")
        try:
            _careful(db).execute("BEGIN")  # So that it waits for a lock only once.
            return query(db)
        finally:
            db.close()

    def _open(self, timeout: float, mode: str) -> sqlite3.Connection:
        address = f"{self._path.as_uri()}?mode={mode}"
        return sqlite3.connect(address, timeout=timeout, isolation_level=None, uri=True)


class Editor:
    """Changes a few rows in each transaction, so that the journal fits in the room kept for it.

    The journal gets the old content of each page that changes, but not of a free page that is
    used again. So values are removed in one transaction, and others inserted in a later one.
    """

    def __init__(self, db: sqlite3.Connection, room: int) -> None:
        self._db, self._page_size = db, _one(db, "PRAGMA page_size")
        if (pages := room // self._page_size) < 256 and self._page_size > 512:
            raise sqlite3.DatabaseError("the file's pages are too large for its new limit")
        journal = min(pages // 16 + 2 * _TREE_PAGES, pages // 2 + 2)
        self._most_pages = min(pages - journal, 2**31 - 2)
        self._at_once = max(min(journal // (2 * _TREE_PAGES), 256), 1)
        self._shrink()
        db.execute(f"PRAGMA max_page_count = {self._most_pages}")

    def remove(self, addresses: Sequence[bytes]) -> None:
        for start in range(0, len(addresses), self._at_once):
            with self._transaction():
                for address in addresses[start : start + self._at_once]:
                    self._delete(self._id_at(address))

    def touch(self, uses: Sequence[tuple[bytes, Worth]]) -> None:
        query = (
            "UPDATE blocks SET rank = ?, priority = max(priority, ?), used = max(used, ?) "
            "WHERE address = ?"
        )
        for start in range(0, len(uses), self._at_once):
            with self._transaction():
                some = uses[start : start + self._at_once]
                self._db.executemany(query, [(*worth, address) for address, worth in some])

    def insert(self, rows: Sequence[Row]) -> None:
        """The best come first. One that is worth less than all that it could replace is dropped."""
        done = 0
        while done < len(rows):
            some, before = rows[done : done + self._at_once], done
            with self._transaction():
                for row in some:
                    if self._free_pages() < self._pages_for(row) + _TREE_PAGES:
                        break
                    self._insert(row)
                    done += 1
                if done == before and not self._evict_for(some):
                    done += 1

    def _insert(self, row: Row) -> None:
        self._delete(self._id_at(row.address))
        fields = (serial := self._log(None)), row.address, row.owner, *row.name, *row.worth
        self._db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", fields)
        self._db.execute("INSERT INTO contents VALUES (?, ?)", [serial, row.value])

    def _evict_for(self, rows: Sequence[Row]) -> int:
        wanted, evicted = _TREE_PAGES, 0
        for row in rows:
            wanted += self._pages_for(row)
            while self._free_pages() < wanted:
                lowest = self._lowest(row.worth)
                if lowest is None or evicted == self._at_once or wanted > self._most_pages:
                    return evicted
                self._delete(lowest)
                evicted += 1
        return evicted

    def _shrink(self) -> None:
        """The file may have been filled under a higher limit."""
        while (excess := _one(self._db, "PRAGMA page_count") - self._most_pages) > 0:
            with self._transaction():
                for _ in range(256):
                    if self._free_pages() < 0:
                        self._delete(self._lowest(Worth(2**62, 0, 0)))
            self._db.executescript(f"PRAGMA incremental_vacuum({excess})")
            if _one(self._db, "PRAGMA page_count") - self._most_pages == excess:
                raise sqlite3.DatabaseError("the file cannot shrink")

    def _lowest(self, below: Worth) -> int | None:
        query = (
            "SELECT id FROM blocks WHERE (rank, priority, used) < (?, ?, ?) "
            "ORDER BY rank, priority, used LIMIT 1"
        )
        return _one(self._db, query, *below)

    def _id_at(self, address: bytes) -> int | None:
        return _one(self._db, "SELECT id FROM blocks WHERE address = ?", address)

    def _delete(self, block: int | None) -> None:
        if block is None:
            return
        if not self._db.execute("DELETE FROM blocks WHERE id = ?", [block]).rowcount:
            raise sqlite3.DatabaseError("an index names a row that is not there")
        self._db.execute("DELETE FROM contents WHERE id = ?", [block])
        self._log(block)

    def _log(self, removed: int | None) -> int:
        serial = self._db.execute("INSERT INTO log(removed) VALUES (?)", [removed]).lastrowid or 0
        oldest = serial - min(self._most_pages // 4, 2**16)
        self._db.execute("DELETE FROM log WHERE serial < ?", [oldest])
        return serial

    def _free_pages(self) -> int:
        used = _one(self._db, "PRAGMA page_count") - _one(self._db, "PRAGMA freelist_count")
        return self._most_pages - used

    def _pages_for(self, row: Row) -> int:
        """A page has a link of 4 bytes, and an entry of 5 in the map that lets the file shrink."""
        return (len(row.value) + len(row.name.ids)) // (self._page_size - 10) + 1

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield


def _careful(db: sqlite3.Connection) -> sqlite3.Connection:
    """Sets what SQLite advises for a file that may be damaged."""
    db.text_factory = bytes
    for setting in "mmap_size = 0", "cell_size_check = ON", "trusted_schema = OFF":
        db.execute(f"PRAGMA {setting}").fetchall()
    return db


def _news(db: sqlite3.Connection, owner: bytes, since: int) -> News:
    if _is_empty(db):
        return News(0, [], None)
    first, last = (_one(db, f"SELECT {end}(serial) FROM log") for end in ("min", "max"))
    if not (isinstance(first, int) and isinstance(last, int)):
        raise sqlite3.DatabaseError("the log is empty")
    removed = None
    if first <= since <= last:
        query = "SELECT removed FROM log WHERE serial > ? AND removed NOT NULL"
        removed = [each for (each,) in db.execute(query, [since]).fetchall()]
    query = "SELECT id, address, pool, parent, ids FROM blocks WHERE id > ? AND owner = ?"
    return News(
        last, db.execute(query, [0 if removed is None else since, owner]).fetchall(), removed
    )


def _create(db: sqlite3.Connection, room: int) -> None:
    db.execute(f"PRAGMA page_size = {4096 if room >= 2**22 else 512}")
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("BEGIN IMMEDIATE")
    with db:
        if _is_empty(db):  # Another process may have come first.
            for statement in _SCHEMA:
                db.execute(statement)
            epoch = (1 + secrets.randbits(24)) << _EPOCH_BITS
            db.execute("INSERT INTO log(serial) VALUES (?)", [epoch])


def _is_empty(db: sqlite3.Connection) -> bool:
    return not _one(db, "SELECT count(*) FROM sqlite_master")


def _one(db: sqlite3.Connection, query: str, *arguments: Any) -> Any:
    rows = db.execute(query, arguments).fetchall()
    return rows[0][0] if rows else None
