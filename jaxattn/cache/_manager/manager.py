"""Hands pages to sequences as they come, grow and go. Runs on the host, never in a trace."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxattn._core import checks
from jaxattn._core.errors import Unsupported
from jaxattn._support import undo
from jaxattn.cache._ahead import reserved_metadata, tokens_written
from jaxattn.cache._draft import Draft
from jaxattn.cache._kv_cache import KVCache, check_cache, check_managed, is_new
from jaxattn.cache._manager.blocks import MAX_PRIORITY, BlockPool
from jaxattn.cache._manager.groups.cross import CrossPool, encoder_input
from jaxattn.cache._manager.groups.offers import Offers
from jaxattn.cache._manager.groups.prompt_budget import PromptBudget
from jaxattn.cache._manager.groups.reuse import Reuse
from jaxattn.cache._manager.groups.tables import Holding, Tables
from jaxattn.cache._manager.host import host_pages_for
from jaxattn.cache._manager.prefix import Label, count_ids, encode_ids, root_key
from jaxattn.cache._manager.sequences import Sequences
from jaxattn.cache._manager.stats import CacheStats, PoolStats
from jaxattn.cache._manager.trail import Trail
from jaxattn.cache._manager.transfers import Transfers
from jaxattn.cache._metadata import AttentionMetadata, Prompts
from jaxattn.cache._spec import CacheSpec
from jaxattn.cache._step import bucket, send_edits, send_step

Tokens = Sequence[int] | np.ndarray
_MOST_TOLD = 2**20  # Ids past max_seq_len are of no use, but do no harm.


class CacheManager:
    """Shares a cache's pages among sequences. A call that raises has changed nothing.

    That holds for Ctrl-C too, and the cache that such a call was given is still good.

    Only `prepare`, `prepare_encoder` and `reserve` touch the device. Page copies and transfers that
    other calls make necessary wait for them.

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
        own = {i: pool for i, pool in enumerate(self._pools) if not spec.pools[i].cross}
        self._reuse = Reuse(spec, list(own.values()))
        self._tables = Tables(spec, own, self._reuse.withdraw)
        self._cross = CrossPool(spec, self._pools[-1]) if spec.pools[-1].cross else None
        budgeted = [i for i, pool in enumerate(spec.pools) if pool.prompt_budget]
        self._budget = (
            PromptBudget(spec, budgeted[0], self._tables, self._transfers) if budgeted else None
        )
        # These keep more about each sequence, and follow it from row to row.
        self._followers = [part for part in (self._cross, self._budget) if part is not None]
        self._seqs = Sequences(spec.max_seqs)
        self._offers = Offers(self._reuse, self._tables, self._seqs)
        self._types: list[Any] = []  # Of a cache that passed: comparing is faster than checking.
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

        The last token is always left to compute. New pages are taken by `prepare`.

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
        if self._budget:
            limit = min(limit, self._budget.most_reuse(trail.prompt))
        if max_reuse is not None:
            limit = min(limit, checks.count("max_reuse", max_reuse, least=0))
        if checks.count("priority", priority, least=0) > MAX_PRIORITY:
            raise ValueError(f"priority must be at most {MAX_PRIORITY}, got {priority}.")
        self._seqs.check_new(seq_id)

        self._offers.settle()
        if self._reuse.lost_stand_in:
            undo.keep_attributes(self._reuse)
            self._reuse.lost_stand_in = False
            for other, its_trail in self._seqs.trails.items():
                if its_trail.twins:
                    self._reuse.offer_twins(its_trail, self._holding(other))
        reused, blocks, branch = self._reuse.match(trail, limit)
        holding = Holding(reused, priority, blocks, prompt, reused=reused, branch=branch)
        row = self._start(seq_id, trail, holding)
        if self._cross:
            self._cross.add(seq_id, row, encoder_len, priority)
        undo.keep_attributes(self)
        self._prompt_tokens += prompt
        self._reused_tokens += reused
        return reused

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
        rows, (counts, total, most) = self._seqs.rows(new_tokens), _counts(new_tokens)
        lengths = self._grown(new_tokens, rows, counts)
        if total > self.spec.max_step_tokens:
            raise ValueError(
                f"new_tokens asks for {total} tokens, past max_step_tokens="
                f"{self.spec.max_step_tokens}. Prefill in smaller chunks, or raise that."
            )
        tokens = bucket(self.spec.buckets, total, pad_to)
        decode = not checks.flag("prefill", prefill) and most <= 1
        draft, edits, encoder_lens = self._make_room(cache, new_tokens, rows, counts, lengths)
        meta = send_step(
            draft,
            rows,
            lengths,
            counts,
            edits,
            tokens=tokens,
            decode=decode,
            encoder_lens=encoder_lens,
            prompts=self._prompts(rows),
        )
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
        if self._cross is None:
            raise ValueError("The cache has no ja.LayerSpec(cross=True). Use manager.prepare.")
        rows = self._seqs.rows_of_list(seq_ids)
        lengths = self._cross.lengths_to_encode(seq_ids)
        tokens = bucket(self.spec.encoder_buckets, int(lengths.sum()), pad_to)
        draft = self._begin(cache)
        [change] = self._cross.tables.grow(rows, lengths, lengths)
        self._cross.mark_encoded(seq_ids, rows, lengths)
        self._transfers[-1].apply(draft, change.moves)
        edits = [*(change.edits[:, :0] for _ in self._tables.pools), change.edits]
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
        holding, suspended = self._holding(seq_id), seq_id in self._seqs.suspended
        if (row := self._seqs.running.get(seq_id)) is not None:
            self._tables.vacate(row)
        if not reusable:
            self._reuse.disown(trail, holding)
        self._reuse.offer(trail, holding, last_page=True)
        stand_ins = self._reuse.offer_twins(trail, holding)
        for pool, own, others in zip(self._tables.pools, holding.blocks, stand_ins, strict=True):
            pool.release(own, suspended=suspended)
            # The stand-ins are its pages' parents, so they must outlive them.
            pool.touch(others, holding.priority)
        for follower in self._followers:
            follower.release(seq_id, row)
        self._seqs.remove(seq_id)

    @undo.atomic
    def fork(self, seq_id: Hashable, new_id: Hashable) -> None:
        """Starts `new_id` as a copy of `seq_id`. A shared page is copied when one writes to it."""
        [row] = self._seqs.rows([seq_id])
        self._seqs.check_new(new_id)
        self._offers.settle()
        holding = self._holding(seq_id)
        new_row = self._start(new_id, self._seqs.trail(seq_id).fork(holding.length), holding)
        for follower in self._followers:
            follower.fork(seq_id, row, new_id, new_row)

    @undo.atomic
    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Keeps a sequence's first `length` tokens, and forgets the rest with their ids.

        Use it for rejected drafts, or straight after `prepare` for a step that will not run.
        After the latter, or a cut into the prompt, `extend` needs `start` to tell those ids again.
        """
        [row], length = self._seqs.rows([seq_id]), checks.count("length", length, least=0)
        if length > (now := self._tables.length[row]):
            raise ValueError(f"length={length} is more than the {now} tokens of {seq_id!r}.")
        if self._budget:
            self._budget.check_cut(seq_id, row, length)
        if not self._tables.can_cut(row, length):
            raise ValueError(
                f"length={length} needs tokens that a window pool has given back, with "
                f"max_rollback={self.spec.max_rollback}. Raise that to {now - length}."
            )
        trail, whole_step = self._seqs.trail(seq_id), length == self._tables.step_start.item(row)
        self._reuse.truncate(trail, self._holding(seq_id), length, whole_step=whole_step)
        self._tables.cut(row, length)
        self._offers.schedule(row)

    @undo.atomic
    def suspend(self, seq_id: Hashable) -> None:
        """Frees a sequence's row, and lets its pages move to the host tier. None is ever lost."""
        [row] = self._seqs.rows([seq_id])
        self._offers.settle()
        holding = self._holding(seq_id)
        self._tables.vacate(row)
        for pool, blocks in zip(self._tables.pools, holding.blocks, strict=True):
            pool.suspend(blocks)
        for follower in self._followers:
            follower.suspend(seq_id, row)
        self._seqs.suspend(seq_id, holding)

    @undo.atomic
    def resume(self, seq_id: Hashable) -> None:
        """Lets a suspended sequence run again. Its next `prepare` brings its pages back."""
        row, holding = self._seqs.resume(seq_id)
        for pool, blocks in zip(self._tables.pools, holding.blocks, strict=True):
            pool.resume(blocks)
        for follower in self._followers:
            follower.resume(seq_id, row)
        self._tables.write(row, holding)
        self._offers.schedule(row)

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
        draft, edits, encoder_lens = self._make_room(cache, seq_ids, rows, counts, limits)
        undo.keep_attributes(self)
        self._reservations += 1
        fixed = encoder_lens, self._prompts(rows)
        meta = reserved_metadata(
            draft, self._reservations, rows, limits - counts, limits, *fixed, edits
        )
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
                row = self._seqs.running[seq_id]
                self._tables.cut(row, self._tables.length[row] + count)
                self._offers.note_growth(np.array([row]))
        self._seqs.reserve(())
        return written

    @undo.atomic
    def drop_reusable(self) -> None:
        """Frees every cached page, as is needed after the weights change.

        Sequences keep their pages. One that has any, or has reserved some, offers no more.
        """
        self._offers.settle()
        self._reuse.withdraw_all()
        for seq_id, trail in self._seqs.trails.items():
            encoded = self._cross is not None and seq_id not in self._cross.waiting
            if encoded or self.length(seq_id) > 0 or seq_id in self._seqs.reserved:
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
        if self._budget:
            self._budget.warm_up(draft)
        send_edits(draft, [np.zeros((3, 0), np.int32) for _ in self._pools])
        return draft.finish()

    def length(self, seq_id: Hashable) -> int:
        """A sequence's tokens in the cache, those of the step last prepared included."""
        self._seqs.trail(seq_id)
        if seq_id in self._seqs.suspended:
            return self._seqs.suspended[seq_id].length
        return int(self._tables.length[self._seqs.running[seq_id]])

    @undo.atomic
    def stats(self) -> CacheStats:
        """The pools' pages now, and totals since the manager was made."""
        self._offers.settle()
        pools = tuple(map(PoolStats.of, self._pools))
        return CacheStats(pools, self._prompt_tokens, self._reused_tokens)

    def _check_cache(self, cache: KVCache) -> None:
        check_managed(cache, self.spec)
        arrays = [*cache.tables, *(array for own in cache.planes for array in own.values())]
        if (types := [(array.shape, array.dtype) for array in arrays]) != self._types:
            # Scalars may stand in for the pages, where only metadata is wanted to compile with.
            if any(shape for shape, _ in types[len(cache.tables) :]):
                check_cache(cache)
            self._types = types
        if self._pools[0].host_pages and not cache.tables[0].is_fully_addressable:
            raise Unsupported("A host tier needs its cache in one process. Leave host_bytes out.")
        if is_new(cache) and any(pool.free < pool.pages for pool in self._pools):
            raise ValueError(
                "cache is new, but this manager has pages in another. Pass that one, or start "
                "again with a new CacheManager too."
            )

    def _begin(self, cache: KVCache) -> Draft:
        """Starts a call that takes pages."""
        draft = Draft(cache)
        for pool, transfers in zip(self._pools, self._transfers, strict=True):
            pool.begin_call()
            transfers.catch_up(draft)
        if self._budget:
            self._budget.catch_up(draft)
        self._offers.settle(lazily=True)
        return draft

    def _start(self, seq_id: Hashable, trail: Trail, holding: Holding) -> int:
        row = self._seqs.add(seq_id, trail)
        for pool, blocks in zip(self._tables.pools, holding.blocks, strict=True):
            pool.hold(blocks, holding.priority)
        self._tables.write(row, holding)
        self._offers.schedule(row)
        return row

    def _holding(self, seq_id: Hashable) -> Holding:
        return self._seqs.suspended.get(seq_id) or self._tables.read(self._seqs.running[seq_id])

    def _grown(self, seq_ids: Any, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        lengths = self._tables.length[rows] + counts
        if np.count_nonzero(lengths > self.spec.max_seq_len):
            raise ValueError(
                f"The step takes seq_id={list(seq_ids)[lengths.argmax()]!r} to {lengths.max()} "
                f"tokens, past max_seq_len={self.spec.max_seq_len}. Stop it, or raise that."
            )
        return lengths

    def _make_room(
        self,
        cache: KVCache,
        seq_ids: Collection[Hashable],
        rows: np.ndarray,
        counts: np.ndarray,
        lengths: np.ndarray,
    ) -> tuple[Draft, list[np.ndarray], np.ndarray | None]:
        """Returns the cache, each pool's table edits, and the lengths of any encoder inputs."""
        if self._cross:
            self._cross.check_encoded(seq_ids)
        draft = self._begin(cache)
        if self._budget:
            for row in self._budget.due(seq_ids, rows, counts):
                self._compact(draft, self._budget, row)
        changes, encoder_lens = self._tables.grow(rows, counts, lengths), None
        if self._cross:
            encoder_lens = self._cross.tables.length[rows]
            changes += self._cross.tables.grow(rows, 0 * counts, encoder_lens)
        for transfers, change in zip(self._transfers, changes, strict=True):
            transfers.apply(draft, change.moves)
        return draft, [change.edits for change in changes], encoder_lens

    def _compact(self, draft: Draft, budget: PromptBudget, row: int) -> None:
        self._offers.settle()
        trail = self._seqs.trail_at[row]
        self._reuse.offer_twins(trail, self._tables.view(row))
        trail.close()  # The dense pages stay on offer, and no later one joins them.
        budget.compact(draft, row)

    def _prompts(self, rows: np.ndarray) -> Prompts | None:
        if self.spec.recomputable:
            return None
        return Prompts(self._tables.prompt[rows], self._tables.evicted[rows])


def _counts(new_tokens: Mapping[Any, int]) -> tuple[np.ndarray, int, int]:
    """The counts, their sum and the largest."""
    values = list(new_tokens.values())
    if set(map(type, values)) != {int} or min(distinct := set(values)) < 0 or max(distinct) > 2**31:
        checked = (checks.count(f"new_tokens[{k!r}]", v, least=0) for k, v in new_tokens.items())
        values = [min(value, 2**31) for value in checked]
        distinct = {0, *values}
    return np.fromiter(values, np.int64, len(values)), sum(values), max(distinct)
