"""Hands pages to sequences as they come, grow and go. Runs on the host, never in a trace."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._support import undo
from jaxattn.cache._ahead import reserved_metadata, tokens_written
from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.arguments import CacheCheck, check_priority, new_counts, new_trail
from jaxattn.cache._manager.groups.base import Step
from jaxattn.cache._manager.groups.together import Groups
from jaxattn.cache._manager.prefix import Label, count_ids, encode_ids
from jaxattn.cache._manager.stats import CacheStats, PoolStats
from jaxattn.cache._manager.store.events import CacheEvent
from jaxattn.cache._manager.store.exported import ExportedPages
from jaxattn.cache._manager.store.storage import Storage
from jaxattn.cache._metadata import AttentionMetadata
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._step import bucket, send_edits, send_step

Tokens = Sequence[int] | np.ndarray
_MOST_TOLD = 2**20  # Ids past max_seq_len are of no use, but do no harm.


class CacheManager:
    """Shares a cache's pages among sequences. A call that raises has changed nothing.

    That holds for Ctrl-C too, and the cache that such a call was given is still good.

    Only the methods that take the cache launch work on the device, and only `commit`,
    `export_pages` and `flush` wait for it. Page copies and transfers that other calls make
    necessary wait for the next step.

    Args:
        host_bytes: The size of a tier in host memory, to which evicted pages and those of
            suspended sequences move. It is divided among the pools as the cache's bytes are.
        model_id: Names the weights. Pages pass only between managers for which it is equal.
        disk_path, disk_bytes: The folder of a tier under the host's, and the most that it may
            hold. It outlives the process, and needs a `model_id`.
        max_events: The most that are kept for `events`.

    Attributes:
        spec: What it was made from.
    """

    def __init__(
        self,
        spec: CacheSpec,
        *,
        host_bytes: int = 0,
        model_id: str | None = None,
        disk_path: str | os.PathLike[str] | None = None,
        disk_bytes: int = 0,
        max_events: int = 0,
    ) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
        host_bytes = checks.count("host_bytes", host_bytes, least=0)
        self._groups = Groups(spec, host_bytes, above_disk=disk_path is not None)
        self.spec, self._seqs = spec, self._groups.seqs
        self._pools, self._paged = self._groups.pools, self._groups.paged
        self._tables, self._offers = self._paged.tables, self._paged.offers
        self._storage = Storage(self._groups, model_id, disk_path, disk_bytes, max_events)
        self._check_cache = CacheCheck(spec, self._pools)
        self._prompt_tokens = self._reused_tokens = self._reservations = 0

    @undo.atomic
    def add(
        self,
        seq_id: Hashable,
        tokens: Tokens,
        *,
        encoder_tokens: Tokens | int | None = None,
        adapter: Label = None,
        salt: Label = None,
        max_reuse: int | None = None,
        priority: int = 35,
    ) -> int:
        """Admits a sequence, and returns how many of its prompt's `tokens` are cached already.

        The last token is always left to compute. New pages are taken by `prepare`. With recurrent
        layers, reuse ends at a snapshot of their state.

        Args:
            encoder_tokens: With cross layers, the encoder's input. Pages are shared only where it
                is equal. For an input that is not tokens, pass its length and name it in `salt`.
            adapter, salt: Pages are shared only where both are equal. Together they must name
                all that changes keys and values, other than the tokens.
            max_reuse: Reuse at most this many tokens.
            priority: 0 to 100. Cached pages of lower priority are evicted first.
        """
        trail, encoder_len = new_trail(self.spec, tokens, encoder_tokens, adapter, salt)
        limit = max(trail.prompt - 1, 0)
        if max_reuse is not None:
            limit = min(limit, checks.count("max_reuse", max_reuse, least=0))
        check_priority(priority)
        self._seqs.check_new(seq_id)

        self._offers.settle()
        staged = self._storage.stage(trail, limit, priority)
        found = self._groups.match(trail, limit, priority)
        row = self._seqs.add(seq_id, trail)
        for group in self._groups:
            group.add(seq_id, row, found, encoder_len)
        for pool, blocks in staged:
            pool.release(blocks)
        undo.keep_attributes(self)
        self._prompt_tokens += trail.prompt
        self._reused_tokens += found.length
        return found.length

    @undo.atomic
    def prepare(
        self,
        cache: KVCache,
        new_tokens: Mapping[Any, int],
        *,
        pad_to: int = 0,
        prefill: bool = False,
    ) -> tuple[KVCache, AttentionMetadata]:
        """Makes room for each sequence's number of new tokens, and describes the step.

        The rows of `q`, `k` and `v` are those tokens in the order given, padded to
        `meta.padded_tokens`. Run the step through every layer before the next call on the manager,
        or take it back with `truncate`. `cache` is consumed: use the one returned.

        In a pool with a `prompt_budget`, it first compacts the longer prompts that these sequences
        have finished reading. A count of 0 does just that.

        Args:
            pad_to: Use a bucket of at least this many tokens.
            prefill: Take a prefill step's shape even if no sequence has two new tokens. With
                `pad_to` and no sequence, this gives an empty step of any shape, to compile with.

        Raises:
            CacheFull: There are too few pages. `cache` is still good.
        """
        self._check_cache(cache)
        if not isinstance(new_tokens, Mapping):
            raise TypeError("new_tokens must map each seq_id to its number of new tokens.")
        rows, (counts, total, most) = self._seqs.rows(new_tokens), new_counts(new_tokens)
        lengths = self._groups.grown(new_tokens, rows, counts)
        if total > self.spec.max_step_tokens:
            raise ValueError(
                f"new_tokens asks for {total} tokens, past max_step_tokens="
                f"{self.spec.max_step_tokens}. Prefill in smaller chunks, or raise that."
            )
        tokens = bucket(self.spec.buckets, total, pad_to)
        decode = not checks.flag("prefill", prefill) and most <= 1
        draft, edits, own = self._groups.make_room(cache, Step(new_tokens, rows, counts, lengths))
        meta = send_step(draft, rows, lengths, counts, edits, tokens=tokens, decode=decode, **own)
        self._tables.take_step(rows, lengths)
        self._offers.note_growth(rows)
        return draft.finish(), meta

    @undo.atomic
    def prepare_encoder(
        self, cache: KVCache, seq_ids: Sequence[Hashable], *, pad_to: int = 0
    ) -> tuple[KVCache, AttentionMetadata]:
        """Takes cross pages for these sequences' encoder inputs, and describes the encoder's step.

        Its rows are the whole inputs in the order given, which start at `meta.q_starts`,
        padded to `meta.padded_tokens`. `ja.append` them to every cross layer before the next call
        on the manager. `cache` is consumed: use the one returned.

        Raises:
            CacheFull: There are too few cross pages. `cache` is still good.
        """
        self._check_cache(cache)
        if not (cross := self._groups.cross):
            raise ValueError("The cache has no ja.LayerSpec(cross=True). Use manager.prepare.")
        rows = self._seqs.rows_of_list(seq_ids)
        lengths = cross.lengths_to_encode(seq_ids)
        tokens = bucket(self.spec.encoder_buckets, int(lengths.sum()), pad_to)
        draft = self._groups.begin(cache)
        change = cross.encode(seq_ids, rows, lengths)
        self._groups.transfers[-1].apply(draft, change.moves)
        edits = [*(change.edits[:, :0] for _ in self._pools[:-1]), change.edits]
        options: Any = {"tokens": tokens, "decode": False, "encoding": True}
        meta = send_step(draft, rows, lengths, lengths, edits, encoder_lens=lengths, **options)
        return draft.finish(), meta

    @undo.atomic
    def extend(self, seq_id: Hashable, tokens: Tokens, *, start: int | None = None) -> None:
        """Tells the ids that follow those known, so that their pages can be reused.

        It may come late. `start` is the position of the first one. With it, a gap is refused, and
        ids that are known already may be repeated.
        """
        if (count := count_ids("tokens", tokens)) > max(self.spec.max_seq_len, _MOST_TOLD):
            raise ValueError(f"tokens has {count} ids, past max_seq_len={self.spec.max_seq_len}.")
        ids = encode_ids("tokens", tokens)
        start = None if start is None else checks.count("start", start, least=0)
        self._seqs.trail(seq_id).extend(ids, start)
        if (row := self._seqs.running.get(seq_id)) is not None:
            self._offers.schedule(row)

    @undo.atomic
    def release(self, seq_id: Hashable, *, reusable: bool = True) -> None:
        """Forgets a sequence. Its written pages with known ids stay reusable until needed.

        Args:
            reusable: `False` withdraws the pages that it wrote, those offered earlier too. Pass it
                if its output was not finite, since a later prompt would inherit that.
        """
        trail, reusable = self._seqs.trail(seq_id), checks.flag("reusable", reusable)
        self._offers.settle()
        row = self._seqs.running.get(seq_id)
        if not reusable:
            self._storage.withdraw(self._storage.written(trail, 0, self.length(seq_id)))
            for group in self._groups:
                group.disown(seq_id, row)
        for group in self._groups:
            group.release(seq_id, row)
        self._seqs.remove(seq_id)

    @undo.atomic
    def fork(self, seq_id: Hashable, new_id: Hashable) -> None:
        """Starts `new_id` as a copy of `seq_id`. A shared page is copied when one writes to it."""
        [row] = self._seqs.rows([seq_id])
        self._seqs.check_new(new_id)
        self._offers.settle()
        new_row = self._seqs.add(new_id, self._seqs.trail(seq_id).fork(self.length(seq_id)))
        for group in self._groups:
            group.fork(seq_id, row, new_id, new_row)

    @undo.atomic
    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Keeps a sequence's first `length` tokens, and forgets the rest with their ids.

        Use it for rejected drafts, or straight after `prepare` for a step that will not run.
        After the latter, or a cut into the prompt, `extend` needs `start` to tell those ids again.
        With recurrent layers, it can take back the last step, or up to `max_rollback` tokens.
        """
        [row], length = self._seqs.rows([seq_id]), checks.count("length", length, least=0)
        if length > (now := self._tables.length[row]):
            raise ValueError(f"length={length} is more than the {now} tokens of {seq_id!r}.")
        before = self._storage.written(self._seqs.trails[seq_id], length, int(now))
        for group in self._groups:
            group.cut(seq_id, row, length)
        self._storage.withdraw(before)

    @undo.atomic
    def suspend(self, seq_id: Hashable) -> None:
        """Frees a sequence's row, and lets its pages move to the host tier. None is ever lost."""
        [row] = self._seqs.rows([seq_id])
        self._offers.settle()
        for group in self._groups:
            group.suspend(seq_id, row)
        self._seqs.suspend(seq_id)

    @undo.atomic
    def resume(self, seq_id: Hashable) -> None:
        """Lets a suspended sequence run again. Its next `prepare` brings its pages back."""
        row = self._seqs.resume(seq_id)
        for group in self._groups:
            group.resume(seq_id, row)

    @undo.atomic
    def reserve(
        self, cache: KVCache, seq_ids: Sequence[Hashable], steps: int
    ) -> tuple[KVCache, AttentionMetadata]:
        """Makes room for `steps` decode steps that run with no host in the loop.

        Returns the first step's metadata, in which row `i` is `seq_ids[i]`. `ja.advance` gives
        each later one. Afterwards, pass the last to `commit`. `cache` is consumed.
        """
        self._check_cache(cache)
        rows = self._seqs.rows_to_reserve(seq_ids)
        counts = np.full(rows.size, min(checks.count("steps", steps), checks.INT32_MAX))
        limits = self._groups.grown(seq_ids, rows, counts)
        draft, edits, own = self._groups.make_room(cache, Step(seq_ids, rows, counts, limits, True))
        undo.keep_attributes(self)
        self._reservations += 1
        number, starts = self._reservations, limits - counts
        meta = reserved_metadata(draft, number, rows, starts, limits, edits, **own)
        self._seqs.reserve(seq_ids)
        return draft.finish(), meta

    @undo.atomic
    def commit(self, meta: AttentionMetadata) -> list[int]:
        """Ends a reservation, and returns how many tokens each of its sequences wrote.

        `meta` is the one for the first step that did not run. This waits for the device.
        """
        if not self._seqs.reservation:
            raise ValueError("There is nothing to commit. Call manager.reserve first.")
        written = tokens_written(meta, self._reservations)[: len(self._seqs.reservation)]
        for seq_id, count in zip(self._seqs.reservation, written, strict=True):
            if seq_id in self._seqs.reserved:  # Not released meanwhile.
                for group in self._groups:
                    group.commit(seq_id, self._seqs.running[seq_id], count)
        self._seqs.reserve(())
        return written

    @undo.atomic
    def drop_reusable(self, *, model_id: str | None = None) -> None:
        """Frees every cached page, as is needed after the weights change.

        Sequences keep their pages. One that has any, or has reserved some, offers no more.

        Args:
            model_id: Names the weights from now on. With none, the disk tier rests, and no other
                manager's pages can be imported.
        """
        self._storage.rename(model_id)
        self._offers.settle()
        for group in self._groups:
            group.drop_reusable()
        for seq_id, trail in self._seqs.trails.items():
            row = self._seqs.running.get(seq_id)
            if seq_id in self._seqs.reserved or any(g.length(seq_id, row) for g in self._groups):
                trail.close()

    @undo.atomic
    def export_pages(
        self,
        cache: KVCache,
        tokens: Tokens,
        adapter: Label = None,
        salt: Label = None,
        *,
        encoder_tokens: Tokens | int | None = None,
    ) -> ExportedPages:
        """Copies out the longest reusable prefix of `tokens`, from any tier. `cache` stays good."""
        self._check_cache(cache)
        trail, _ = new_trail(self.spec, tokens, encoder_tokens, adapter, salt)
        return self._storage.export_pages(cache, trail)

    @undo.atomic
    def import_pages(self, cache: KVCache, pages: ExportedPages, priority: int = 35) -> KVCache:
        """Puts `pages` in the prefix cache. `cache` is consumed: use the one returned.

        Raises:
            ValueError: They are of another layout or `model_id`.
            CacheFull: There are too few pages. `cache` is still good.
        """
        self._check_cache(cache)
        check_priority(priority)
        return self._storage.import_pages(cache, pages, priority)

    @undo.atomic
    def flush(self, cache: KVCache, *, wait: bool = True) -> None:
        """Writes the reusable pages to the disk tier. They stay in memory, and `cache` stays good.

        With `wait=False` it only starts that, for as many as the queue of writes has room for.
        """
        self._check_cache(cache)
        self._storage.flush(cache, wait=checks.flag("wait", wait))

    @undo.atomic
    def events(self) -> list[CacheEvent]:
        """What has been stored in each tier, or removed, since the last call. Oldest first."""
        return self._storage.events()

    @undo.atomic
    def warm_up(self, cache: KVCache) -> KVCache:
        """Compiles the table edits, page copies, transfers and compactions that a step may need.

        No page changes. `cache` is consumed: use the one returned.
        """
        self._check_cache(cache)
        draft = Draft(cache)
        for transfers in self._groups.transfers:
            transfers.warm_up(draft)
        for group in self._groups:
            group.warm_up(draft)
        send_edits(draft, [np.zeros((3, 0), np.int32) for _ in self._pools])
        return draft.finish()

    def length(self, seq_id: Hashable) -> int:
        """A sequence's tokens in the cache, those of the step last prepared included."""
        self._seqs.trail(seq_id)
        return self._paged.length(seq_id, self._seqs.running.get(seq_id))

    @undo.atomic
    def stats(self) -> CacheStats:
        """The pools' pages now, and totals since the manager was made."""
        self._offers.settle()
        pools = tuple(map(PoolStats.of, self._pools))
        return CacheStats(pools, self._prompt_tokens, self._reused_tokens)
