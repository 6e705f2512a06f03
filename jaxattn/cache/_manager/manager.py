"""Hands pages to sequences as they come, grow and go. Runs on the host, never in a trace."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._support import undo
from jaxattn.cache._ahead import reserved_metadata, tokens_written
from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._manager.arguments import CacheCheck, new_counts
from jaxattn.cache._manager.blocks import MAX_PRIORITY, BlockPool
from jaxattn.cache._manager.groups.base import GroupManager, Step
from jaxattn.cache._manager.groups.cross import CrossGroup, encoder_input
from jaxattn.cache._manager.groups.paged import PagedGroup
from jaxattn.cache._manager.groups.prompt_budget import BudgetedGroup
from jaxattn.cache._manager.groups.recurrent import RecurrentGroup
from jaxattn.cache._manager.groups.tables import Holding
from jaxattn.cache._manager.host import host_pages_for
from jaxattn.cache._manager.prefix import Label, count_ids, encode_ids, root_key
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.stats import CacheStats, PoolStats
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._manager.transfers import Transfers
from jaxattn.cache._metadata import AttentionMetadata
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._step import bucket, send_edits, send_step

Tokens = Sequence[int] | np.ndarray
_MOST_TOLD = 2**20  # Ids past max_seq_len are of no use, but do no harm.


class CacheManager:
    """Shares a cache's pages among sequences. A call that raises has changed nothing.

    That holds for Ctrl-C too, and the cache that such a call was given is still good.

    Only the methods that take the cache launch work on the device, and only `commit` reads a step's
    result. Page copies and transfers that other calls make necessary wait for the next step.

    Args:
        host_bytes: The size of a tier in host memory, to which evicted pages and those of
            suspended sequences move. It is divided among the pools as the cache's bytes are.

    Attributes:
        spec: What it was made from.
    """

    def __init__(self, spec: CacheSpec, *, host_bytes: int = 0) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a ja.CacheSpec, got {type(spec).__name__}.")
        host_pages = host_pages_for(spec, checks.count("host_bytes", host_bytes, least=0))
        self.spec = spec
        self._pools = [BlockPool(p.pages, n) for p, n in zip(spec.pools, host_pages, strict=True)]
        self._transfers = [
            Transfers(spec, i, pool.host_pages, pool.just_freed)
            for i, pool in enumerate(self._pools)
        ]
        self._seqs = Sequences(spec.max_seqs)
        self._paged = (  # A sequence's length is its length in this group.
            BudgetedGroup(spec, self._pools, self._seqs, self._transfers)
            if any(pool.prompt_budget for pool in spec.pools)
            else PagedGroup(spec, self._pools, self._seqs)
        )
        self._tables, self._offers = self._paged.tables, self._paged.offers
        self._groups: list[GroupManager] = [self._paged]  # In the order of their pools.
        for kind, pool in zip(spec.pools, self._pools, strict=True):
            if kind.recurrent:
                self._groups.append(RecurrentGroup(spec, pool, self._seqs))
            elif kind.cross:
                self._groups.append(CrossGroup(spec, pool))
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
        if (prompt := count_ids("tokens", tokens)) > self.spec.max_seq_len:
            raise ValueError(
                f"tokens has {prompt} ids, past max_seq_len={self.spec.max_seq_len}. "
                "Shorten the prompt, or raise max_seq_len."
            )
        ids = encode_ids("tokens", tokens)
        encoder_len, encoder = encoder_input(self.spec, encoder_tokens, salt)
        trail = Trail(ids, [root_key(adapter=adapter, salt=salt, encoder=encoder)], prompt)
        limit = max(trail.prompt - 1, 0)
        if max_reuse is not None:
            limit = min(limit, checks.count("max_reuse", max_reuse, least=0))
        if checks.count("priority", priority, least=0) > MAX_PRIORITY:
            raise ValueError(f"priority must be at most {MAX_PRIORITY}, got {priority}.")
        self._seqs.check_new(seq_id)

        self._offers.settle()
        found = self._match(trail, limit, priority)
        row = self._seqs.add(seq_id, trail)
        for group in self._groups:
            group.add(seq_id, row, found, encoder_len)
        undo.keep_attributes(self)
        self._prompt_tokens += prompt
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
        lengths = self._grown(new_tokens, rows, counts)
        if total > self.spec.max_step_tokens:
            raise ValueError(
                f"new_tokens asks for {total} tokens, past max_step_tokens="
                f"{self.spec.max_step_tokens}. Prefill in smaller chunks, or raise that."
            )
        tokens = bucket(self.spec.buckets, total, pad_to)
        decode = not checks.flag("prefill", prefill) and most <= 1
        draft, edits, own = self._make_room(cache, Step(new_tokens, rows, counts, lengths))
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
        if not isinstance(cross := self._groups[-1], CrossGroup):
            raise ValueError("The cache has no ja.LayerSpec(cross=True). Use manager.prepare.")
        rows = self._seqs.rows_of_list(seq_ids)
        lengths = cross.lengths_to_encode(seq_ids)
        tokens = bucket(self.spec.encoder_buckets, int(lengths.sum()), pad_to)
        draft = self._begin(cache)
        change = cross.encode(seq_ids, rows, lengths)
        self._transfers[-1].apply(draft, change.moves)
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
        self._seqs.trail(seq_id)
        reusable = checks.flag("reusable", reusable)
        self._offers.settle()
        row = self._seqs.running.get(seq_id)
        for group in () if reusable else self._groups:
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
        for group in self._groups:
            group.cut(seq_id, row, length)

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
        limits = self._grown(seq_ids, rows, counts)
        draft, edits, own = self._make_room(cache, Step(seq_ids, rows, counts, limits, True))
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
    def drop_reusable(self) -> None:
        """Frees every cached page, as is needed after the weights change.

        Sequences keep their pages. One that has any, or has reserved some, offers no more.
        """
        self._offers.settle()
        for group in self._groups:
            group.drop_reusable()
        for seq_id, trail in self._seqs.trails.items():
            row = self._seqs.running.get(seq_id)
            if seq_id in self._seqs.reserved or any(g.length(seq_id, row) for g in self._groups):
                trail.close()

    @undo.atomic
    def warm_up(self, cache: KVCache) -> KVCache:
        """Compiles the table edits, page copies, transfers and compactions that a step may need.

        No page changes. `cache` is consumed: use the one returned.
        """
        self._check_cache(cache)
        draft = Draft(cache)
        for transfers in self._transfers:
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

    def _match(self, trail: Trail, limit: int, priority: int) -> Holding:
        """The longest start of a prompt whose pages are cached, at which every group can resume."""
        stops = [group.reusable(trail, limit) for group in self._groups]
        if not (some := [{0, *lengths} for lengths in stops if lengths is not None]):
            return self._paged.match(trail, limit, priority)
        while True:  # A window pool may serve a length, and miss a shorter one.
            limit = max(length for length in set.intersection(*some) if length <= limit)
            if (found := self._paged.match(trail, limit, priority)).length == limit:
                return found
            limit = found.length

    def _begin(self, cache: KVCache) -> Draft:
        """Starts a call that takes pages."""
        draft = Draft(cache)
        for pool, transfers in zip(self._pools, self._transfers, strict=True):
            pool.begin_call()
            transfers.catch_up(draft)
        for group in self._groups:
            group.catch_up(draft)
        return draft

    def _grown(
        self, seq_ids: Collection[Hashable], rows: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        lengths = self._tables.length[rows] + counts
        if np.count_nonzero(lengths > self.spec.max_seq_len):
            raise ValueError(
                f"The step takes seq_id={list(seq_ids)[lengths.argmax()]!r} to {lengths.max()} "
                f"tokens, past max_seq_len={self.spec.max_seq_len}. Stop it, or raise that."
            )
        return lengths

    def _make_room(
        self, cache: KVCache, step: Step
    ) -> tuple[Draft, list[np.ndarray], dict[str, Any]]:
        """Returns the cache, each pool's table edits, and the groups' fields of the metadata."""
        for group in self._groups:
            group.check_step(step)
        draft, changes, fields = self._begin(cache), [], dict[str, Any]()
        for group in self._groups:
            changes += group.apply_step(draft, step)
            fields |= group.describe(step.rows)
        for transfers, change in zip(self._transfers, changes, strict=True):
            transfers.apply(draft, change.moves)
            fields |= change.fields
        return draft, [change.edits for change in changes], fields
