"""Adds exports, imports, a disk tier, restarts and events to a manager's state machine."""

import contextlib
import hashlib
import pathlib
import sqlite3
import tempfile

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

import jaxattn as ja
from jaxattn.cache._manager.prefix import next_key
from jaxattn.cache._manager.store.database import FILE
from tests.cache.machine import Dense, pick
from tests.support import fill_with_nan

LABELS = st.sampled_from([(None, None, 13)] * 4 + [("x", None, 3), (None, "x", 16)])


class Router:
    """Knows only what the events say."""

    def __init__(self):
        self.cached, self.serial = set(), 0

    def hear(self, events):
        for event in events:
            assert event.serial == self.serial
            self.serial += 1
            if event.parent is not None:
                ids = np.array(event.tokens, "<i8").tobytes()
                assert event.key == hashlib.sha256(b"page" + event.parent + ids).digest()
            place = event.pool, event.tier, event.key
            assert (place in self.cached) == (event.kind == "removed")
            self.cached ^= {place}


def folder_bytes(folder):
    return sum(path.stat().st_size for path in pathlib.Path(folder).iterdir())


def rows_on_disk(folder, query="SELECT owner, pool, parent, ids FROM blocks"):
    if not (path := pathlib.Path(folder, FILE)).exists():
        return []
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


def travelling(base):
    """A subclass of the machine `base`."""

    class Travelling(base):
        def __init__(self, spec, host_bytes, run_step, seen, disk_bytes):
            super().__init__(spec, host_bytes, run_step, seen)
            self.folder, self.host_bytes = tempfile.TemporaryDirectory(), host_bytes
            self.disk_bytes, self.exports = disk_bytes, []
            self.start()

        def start(self):
            self.model, self.router = f"weights {self.version}", Router()
            disk = {"disk_path": self.folder.name, "disk_bytes": self.disk_bytes}
            self.cache = fill_with_nan(ja.KVCache.create(self.spec))
            self.manager = ja.CacheManager(
                self.spec, host_bytes=self.host_bytes, model_id=self.model, max_events=10**6, **disk
            )

        def finish_writes(self):
            """So that what Hypothesis draws does not depend on a thread's timing."""
            self.manager._storage._disk.writer.wait()

        def attempt(self, call, *args, **options):
            self.finish_writes()
            done = super().attempt(call, *args, **options)
            if any(pool.staged for pool in self.manager._pools):
                self.seen.add("read from disk")
            return done

        def options(self, labels):
            cross = {"encoder_tokens": [0] * labels[2]} if self.spec.max_encoder_len else {}
            return {"adapter": labels[0], "salt": labels[1], **cross}

        def check_reuse(self, labels, prompt, limit, reused):
            assert reused <= limit

        def reuse(self, prompt, labels):
            """Adds a prompt, and takes a step that checks what it reused."""
            name = next(self.names)
            if not (done := self.attempt(self.manager.add, name, prompt, **self.options(labels))):
                return None
            self.seqs[name] = seq = Dense(labels, [*prompt], [], len(prompt), len(prompt))
            for position in range(done[0]):
                seq.rows.append(self.row(seq, position))
            self.step({name: 1}, filler=0)
            self.release(len(self.seqs) - 1)
            return done[0]

        @rule(base=pick, cut=st.integers(0, 3), labels=LABELS)
        def export(self, base, cut, labels):
            known = [*self.past, *(seq.ids for seq in self.seqs.values())]
            ids = known[-1 - base % len(known)][: 24 - cut]
            [pages] = self.attempt(
                self.manager.export_pages, self.cache, ids, **self.options(labels)
            )
            if pages.length:
                self.exports.append((self.model, labels, ids[: pages.length], pages.to_bytes()))

        @precondition(lambda self: self.exports)
        @rule(index=pick, priority=st.sampled_from([10, 35, 90]))
        def bring_in(self, index, priority):
            model, labels, ids, data = self.exports[index % len(self.exports)]
            call = (
                self.manager.import_pages,
                self.cache,
                ja.ExportedPages.from_bytes(data),
                priority,
            )
            if model != self.model:
                assert not self.attempt(*call, error=ValueError)
            elif done := self.attempt(*call):
                self.cache = done[0]
                if (reused := self.reuse([*ids, 1], labels)) is not None:
                    assert reused == len(ids)
                    self.seen.add("imported")

        @rule(wait=st.booleans(), restart=st.sampled_from([False, False, True]))
        def flush(self, wait, restart):
            assert self.attempt(self.manager.flush, self.cache, wait=wait) == [None]
            self.finish_writes()
            if keeps_all := self.disk_bytes > 2**20 and isinstance(self.model, str):
                truth = self.truth()
                assert {(pool, "disk", key) for pool, _, key in truth} <= truth
            if restart:
                self.past += [seq.ids for seq in self.seqs.values()]
                before, self.seqs = self.reusable_lengths(), {}
                self.start()
                assert not keeps_all or self.reusable_lengths() == before

        def reusable_lengths(self):
            options = self.options((None, None, 13))
            exports = (
                self.manager.export_pages(self.cache, ids, **options) for ids in self.past[-3:]
            )
            return [pages.length for pages in exports]

        @rule(chance=st.integers(0, 9))
        def update_weights(self, chance):
            """They may also stay as they are, go back to earlier ones, or have no name."""
            if chance >= 6:
                self.version = chance % 2
                name = None if chance == 9 else f"weights {self.version}"
                self.attempt(self.manager.drop_reusable, model_id=name)
                self.model = name or object()

        @rule()
        def hear_events(self):
            self.router.hear(self.attempt(self.manager.events)[0])
            truth = self.truth()
            assert self.router.cached == truth
            self.seen.update(f"heard of {tier}" for _, tier, _ in truth)

        def truth(self):
            """From the manager's own indexes and the file, and not from what sends the events."""
            manager, blocks = self.manager, []
            for (parent, ids), node in manager._paged.reuse.tree._nodes.items():
                key = next_key(parent, ids)
                blocks += [(pool, b, key) for pool, b in enumerate(node.blocks) if b >= 0]
            for pool in (i for i, kind in enumerate(self.spec.pools) if kind.recurrent):
                named = manager._storage._catalogs[pool]._entries
                blocks += [
                    (pool, b, named[b][0].key) for b in manager._groups.offered[pool]._key_of
                ]
            found = {
                (pool, "device" if manager._pools[pool].page[block] >= 0 else "host", key)
                for pool, block, key in blocks
                if block not in manager._pools[pool].staged
            }
            return found | {
                (pool, "disk", next_key(parent, ids))
                for owner, pool, parent, ids in rows_on_disk(self.folder.name)
                if owner == manager._storage._disk.owner
            }

        @invariant()
        def the_folder_is_within_its_limit(self):
            self.finish_writes()
            assert folder_bytes(self.folder.name) <= self.disk_bytes
            assert not self.manager._storage._disk.writer.failures

        def teardown(self):
            self.finish_writes()
            with self.folder:
                super().teardown()
                assert not any(pool.staged for pool in self.manager._pools)
                self.finish_writes()

    return Travelling


def reached_by_travel(hosted):
    reached = {"read from disk", "imported", "heard of device", "heard of disk", "evictions"}
    reached |= {"flush interrupted", "export_pages interrupted"}
    return reached | ({"heard of host"} if hosted else set())
