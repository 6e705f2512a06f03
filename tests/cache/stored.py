"""The toy model over a manager with a disk tier, in sizes that compile once."""

import contextlib
import sqlite3

import numpy as np

import jaxattn as ja
from jaxattn.cache._manager.store.database import FILE
from tests.cache.toy import Toy

SIZES = {"page_size": 4, "max_seq_len": 64, "max_tokens": 48, "max_step_tokens": 16}


class Stored(Toy):
    def __init__(self, folder=None, windows=(None,), *, sizes=None, placement=None, **options):
        super().__init__(windows, placement=placement, **SIZES | (sizes or {}))
        disk = {} if folder is None else {"disk_path": folder, "disk_bytes": 2**22}
        self.manager = ja.CacheManager(self.spec, **{"model_id": "toy", **disk, **options})

    def feed(self, name, tokens):
        for start in range(0, len(tokens), 16):
            chunk = list(tokens[start : start + 16])
            step = {name: len(chunk)}
            self.cache, meta = self.manager.prepare(self.cache, step, pad_to=16, prefill=True)
            self.tokens[name] += chunk
            outs = self.run(meta, meta.pad(self.rows(self.tokens[name])[-len(chunk) :, None]))
            self.check(name, [np.asarray(out)[len(chunk) - 1] for out in outs])

    def flush(self, **options):
        assert self.manager.flush(self.cache, **options) is None

    def export(self, tokens, **labels):
        return self.manager.export_pages(self.cache, tokens, **labels)

    def bring_in(self, pages, **options):
        self.cache = self.manager.import_pages(self.cache, pages, **options)

    def finish_writes(self):
        self.manager._storage._disk.writer.wait()

    def would_reuse(self, prompt, **options):
        reused = self.manager.add("look", prompt, **options)
        self.manager.release("look")
        return reused


def filled(folder, *prompts, **options):
    """Serves these and flushes, as an earlier process would have."""
    toy = Stored(folder, **options)
    for prompt in prompts:
        toy.serve(prompt)
    toy.flush()
    return toy


@contextlib.contextmanager
def opened(folder):
    with contextlib.closing(sqlite3.connect(folder / FILE, isolation_level=None)) as db:
        yield db
