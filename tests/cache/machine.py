"""Drives every operation of the manager against a plain dense model.

A token's key and value follow from the weights' version, the adapter, the salt and every token up
to it, as in a real model. So a page that is wrongly shared, stale or unwritten changes the output.
"""

import dataclasses
import hashlib
import os

import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import jaxattn as ja
from tests.interrupts import interrupted_at, state_of
from tests.support import fill_with_nan

DIM, WINDOW, ROLLBACK, MAX_LEN, SINKS, BUDGET = 2, 5, 2, 40, 3, 6
TAG = ja.PlaneSpec("tag", 1, DIM)
SPEC = ja.CacheSpec(
    [ja.LayerSpec(1, DIM, extra=[TAG]), ja.LayerSpec(1, DIM, window=WINDOW), ja.LayerSpec(1, DIM)],
    page_size=4,
    max_seq_len=MAX_LEN,
    max_seqs=3,
    max_tokens=48,
    max_step_tokens=16,
    max_rollback=ROLLBACK,
    dtype="float32",
)


@dataclasses.dataclass(frozen=True)
class KeepEnds(ja.sparse.Params):
    """Evicts the middle of a long prompt."""

    def keeps(self):
        return ja.sparse.Keeps(prompt_budget=BUDGET)

    def choose_kept(self, pages, state, length):
        place = jnp.arange(BUDGET, dtype=jnp.int32)
        return jnp.where(place < SINKS, place, length - BUDGET + place)[None]

    def attend(self, call):
        return call.dense()


STREAMING = ja.sparse.StreamingConfig(sink_tokens=SINKS, window_size=WINDOW + 1)
CROSS = {"layers": [*SPEC.layers, ja.LayerSpec(1, DIM, cross=True)], "max_encoder_len": 24}
KINDS = {
    "plain": {},
    "roomy": {"max_tokens": 4096},  # Nothing is evicted, so how much is reused is known.
    "int8 cross": {"kv_dtype": jnp.int8, **CROSS},
    "fp8 streaming": {"kv_dtype": jnp.float8_e4m3fn, "sparse": STREAMING},
    "evicting": {"sparse": KeepEnds()},
}
tokens = st.lists(st.integers(0, 1), max_size=12)
pick = st.integers(0, 99)


class TagAsValue(ja.backends.Backend):
    """Reads the extra plane, so that it is checked through every copy and transfer too."""

    def run(self, problem, plan, batch, q, pages, scale):
        pages = dataclasses.replace(pages, v=pages.extra.get("tag", pages.v))
        return ja.backends.get("reference").run(problem, plan, batch, q, pages, scale)


def step(cache, meta, x):
    if meta.encoding:
        return None, ja.append(cache, meta, x, x + 3, layer=3)
    outs = []
    for layer, spec in enumerate(cache.spec.layers):
        if isinstance(spec, ja.RecurrentSpec):  # These come last, and are left to the caller.
            break
        new = (None, None) if spec.cross else (x, x + layer)
        extra = {"tag": -x} if spec.extra else None
        backend = "tag" if cache.spec.kv_dtype is None else "reference"
        out, cache = ja.attend(cache, meta, x, *new, layer=layer, extra=extra, backend=backend)
        outs.append(out[:, 0])
    return outs, cache


def vector(*anything):
    return [byte / 128 - 1 for byte in hashlib.sha256(repr(anything).encode()).digest()[:DIM]]


def shared_length(a, b):
    return len(os.path.commonprefix([[*a], [*b]]))  # noqa: RUF071


def stored(x, kv_dtype):
    if kv_dtype == jnp.int8:
        scale = np.maximum(np.abs(x).max(axis=-1, keepdims=True), 1e-9) / 127
        return np.round(x / scale) * scale
    return x if kv_dtype is None else x.astype(kv_dtype).astype(float)


@dataclasses.dataclass
class Dense:
    labels: tuple
    ids: list  # Of the tokens in the cache, and then of the prompt's rest.
    rows: list  # One for each token in the cache.
    told: int
    prompt: int
    encoded: list | None = None  # A row for each of the encoder's tokens, once they are written.
    suspended: bool = False
    offers: bool = True  # Nothing has happened to keep its prompt from being reused.


class Machine(RuleBasedStateMachine):
    def __init__(self, spec, host_bytes, run_step, seen):
        super().__init__()
        self.spec, self.cache = spec, fill_with_nan(ja.KVCache.create(spec))
        self.manager = ja.CacheManager(spec, host_bytes=host_bytes)
        self.run_step, self.seen, self.settle_first = run_step, seen, False
        self.seqs, self.past, self.version, self.names = {}, [[]], 0, iter(range(10**6))
        self.reusable, self.interruptions = set(), []

    def row(self, seq, position):
        return vector(self.version, seq.labels, seq.ids[: position + 1], seq.rows[:position][-1:])

    def visible(self, seq, layer, rows):
        sparse = self.spec.sparse
        if layer == 1:
            return rows[-WINDOW:]
        if isinstance(sparse, KeepEnds) and len(rows) > seq.prompt > BUDGET:
            return np.concatenate([rows[:SINKS], rows[seq.prompt - BUDGET + SINKS :]])
        if sparse == STREAMING.lower():
            return np.concatenate([rows[:SINKS], rows[SINKS:][-WINDOW - 1 :]])
        return rows

    def choose(self, index, suspended=False):
        names = [name for name, seq in self.seqs.items() if seq.suspended == suspended]
        return names[index % len(names)] if names else None

    def running(self):
        return [name for name, seq in self.seqs.items() if not seq.suspended]

    def stats(self):
        """Read from the pools, since `manager.stats` would count the last step as written."""
        return ja.CacheStats(tuple(map(ja.PoolStats.of, self.manager._pools)), 0, 0)

    def attempt(self, call, *args, error=ja.CacheFull, **options):
        """Returns `None` if the call is refused, which must change nothing."""
        if self.settle_first:
            self.manager.stats()
        before = state_of(self.manager)
        try:
            if self.interruptions:
                with interrupted_at(self.interruptions.pop()) as raised:
                    result = [call(*args, **options)]
                if not raised:
                    return result
                assert state_of(self.manager) == before
                self.seen.add(f"{call.__name__} interrupted")
            return [call(*args, **options)]
        except error:
            assert state_of(self.manager) == before
            self.seen.add(f"{call.__name__} refused")
            return None

    def run(self, meta, places, filler):
        """Runs a step in which row `i` is the next token of `places[i]`, and checks it."""
        x = np.zeros((meta.padded_tokens, 1, DIM), np.float32)
        expected = {}
        for i, name in places.items():
            seq = self.seqs[name]
            assert meta.positions[i] == len(seq.rows)
            seq.ids += [filler] * (len(seq.rows) + 1 - len(seq.ids))
            seq.rows.append(self.row(seq, len(seq.rows)))
            x[i], expected[i] = seq.rows[-1], np.array(seq.rows)
        outs, self.cache = self.run_step(self.cache, meta, x)
        for layer, out in enumerate(map(np.asarray, outs)):
            for i, rows in expected.items():
                want = self.expected(self.seqs[places[i]], layer, rows)
                # A value that is halfway between two of int8's may round either way.
                atol = 0.04 if self.spec.kv_dtype == "int8" else 1e-5
                np.testing.assert_allclose(out[i], want, atol=atol)
        for seq in (self.seqs[name] for name in places.values()):
            if seq.offers:
                self.reusable.add((seq.labels, tuple(seq.ids[: min(len(seq.rows), seq.prompt)])))

    def expected(self, seq, layer, rows):
        kv_dtype = self.spec.kv_dtype
        keys = np.array(seq.encoded) if layer == 3 else self.visible(seq, layer, rows)
        values = -keys if layer == 0 and kv_dtype is None else keys + layer
        weights = np.exp(stored(keys, kv_dtype) @ rows[-1] / DIM**0.5)
        return weights @ stored(values, kv_dtype) / weights.sum()

    def encode(self, name):
        """Whether the sequence can take a step."""
        seq = self.seqs[name]
        if self.spec.max_encoder_len is None or seq.encoded:
            return True
        if done := self.attempt(self.manager.prepare_encoder, self.cache, [name], pad_to=16):
            self.cache, meta = done[0]
            seq.encoded = [vector(self.version, seq.labels, i) for i in range(seq.labels[2])]
            x = meta.pad(np.float32(seq.encoded)[:, None])
            _, self.cache = self.run_step(self.cache, meta, x)
        return bool(done)

    def check_reuse(self, labels, prompt, limit, reused):
        assert reused <= limit
        if self.spec.max_tokens == KINDS["roomy"]["max_tokens"]:
            own = [ids for theirs, ids in self.reusable if theirs == labels]
            shared = max((shared_length(ids, prompt) for ids in own), default=0)
            assert reused >= min(shared, limit) // 4 * 4
            self.seen.add("promised hit" if min(shared, limit) >= 8 else "miss")

    @rule(points=st.lists(st.integers(0, 40) | st.integers(0, 900), min_size=1, max_size=6))
    def interrupt_the_next_calls(self, points):
        self.interruptions = points

    @rule(
        base=pick,
        cut=st.integers(0, 3),
        more=tokens,
        labels=st.sampled_from([(None, None, 13)] * 4 + [("x", None, 3), (None, "x", 16)]),
        max_reuse=st.sampled_from([None, 4, None, 0, 8, 6]),
        priority=st.sampled_from([10, 35, 35, 90]),
        then=st.sampled_from(["serve", "abandon", "prefill", "wait"]),
    )
    def add(self, base, cut, more, labels, max_reuse, priority, then):
        known = [*self.past, *(seq.ids for seq in self.seqs.values())]
        start = known[-1 - base % len(known)]
        prompt, name = (start[: len(start) - cut] + more + [0])[:24], next(self.names)
        options = {"adapter": labels[0], "salt": labels[1], "priority": priority}
        if self.spec.max_encoder_len:
            options["encoder_tokens"] = [0] * labels[2]
        if done := self.attempt(self.manager.add, name, prompt, max_reuse=max_reuse, **options):
            limit = min(len(prompt) - 1, MAX_LEN if max_reuse is None else max_reuse)
            self.check_reuse(labels, prompt, limit, done[0])
            self.seqs[name] = seq = Dense(labels, prompt, [], len(prompt), len(prompt))
            for position in range(done[0]):
                seq.rows.append(self.row(seq, position))
            self.seen.add("partial hit" if done[0] % 4 else "hit" if done[0] else "miss")
            if then != "wait":  # Left to chance, few prompts would ever be finished.
                left = (len(prompt) - done[0]) // (2 if then == "abandon" else 1)
                self.step({name: min(left, SPEC.max_step_tokens)}, filler=0)
            if then in ("serve", "abandon"):
                self.release(len(self.seqs) - 1)

    def pending(self, seq):
        """A step must end with a prompt that is to be compacted."""
        return isinstance(self.spec.sparse, KeepEnds) and len(seq.rows) < seq.prompt > BUDGET

    def counts(self, wanted):
        counts, budget = {}, SPEC.max_step_tokens
        for name, count in zip(self.running(), wanted, strict=False):
            seq = self.seqs[name]
            end = seq.prompt if self.pending(seq) else MAX_LEN
            counts[name] = min(count, budget, end - len(seq.rows))
            budget -= counts[name]
        return counts

    @precondition(running)
    @rule(wanted=st.lists(st.integers(0, 12), min_size=3), filler=st.integers(0, 1))
    def prepare(self, wanted, filler):
        self.step(dict(reversed(self.counts(wanted).items())), filler)

    def prepared(self, counts):
        shape = {"pad_to": 16, "prefill": True} if self.spec != SPEC else {}  # It saves compiling.
        ready = all(map(self.encode, counts))
        return ready and self.attempt(self.manager.prepare, self.cache, counts, **shape)

    def step(self, counts, filler):
        if done := self.prepared(counts):
            self.cache, meta = done[0]
            self.run(meta, dict(enumerate(n for n, c in counts.items() for _ in range(c))), filler)

    @precondition(running)
    @rule(wanted=st.lists(st.integers(0, 9), min_size=3))
    def prepare_and_take_back(self, wanted):
        if done := self.prepared(self.counts(wanted)):
            self.cache = done[0][0]
            for name in self.running():
                self.manager.truncate(name, len(self.seqs[name].rows))
                self.cut(name, len(self.seqs[name].rows))

    @precondition(running)
    @rule(stops=st.lists(st.integers(1, 6), min_size=3, max_size=3), steps=st.integers(1, 5))
    def decode_ahead(self, stops, steps):
        names = [n for n in self.running() if len(self.seqs[n].rows) + steps <= MAX_LEN]
        names = [n for n in names if not self.pending(self.seqs[n]) and self.encode(n)]
        if names and (done := self.attempt(self.manager.reserve, self.cache, names, steps)):
            self.cache, meta = done[0]
            for i in range(steps):
                self.run(meta, {j: n for j, n in enumerate(names) if i < stops[j]}, i % 2)
                meta = ja.advance(meta, (i + 1 < np.array(stops))[: meta.padded_tokens])
            assert self.manager.commit(meta) == [min(steps, n) for n in stops[: len(names)]]

    @precondition(lambda self: self.seqs)
    @rule()
    def extend(self):
        for name, seq in self.seqs.items():
            self.manager.extend(name, seq.ids[seq.told :])
            seq.told = len(seq.ids)

    @precondition(running)
    @rule(index=pick)
    def fork(self, index):
        name, new = self.choose(index), next(self.names)
        if self.attempt(self.manager.fork, name, new):
            seq = self.seqs[name]
            self.seqs[new] = dataclasses.replace(seq, ids=seq.ids.copy(), rows=seq.rows.copy())

    def cut(self, name, length):
        seq = self.seqs[name]
        self.reusable = {
            (labels, ids[:length] if ids[:length] == (*seq.ids[:length],) else ids)
            for labels, ids in self.reusable
        }
        seq.offers = False
        seq.ids, seq.rows, seq.told = seq.ids[:length], seq.rows[:length], min(seq.told, length)

    @precondition(running)
    @rule(index=pick, back=st.integers(0, 9))
    def truncate(self, index, back):
        name = self.choose(index)
        length = max(len(self.seqs[name].rows) - back, 0)
        if self.attempt(self.manager.truncate, name, length, error=ValueError):
            self.cut(name, length)

    @rule(index=pick, suspended=st.booleans())
    def suspend_or_resume(self, index, suspended):
        call = self.manager.resume if suspended else self.manager.suspend
        if (name := self.choose(index, suspended)) is not None and self.attempt(call, name):
            self.seqs[name].suspended = not suspended

    @precondition(lambda self: self.seqs)
    @rule(index=pick)
    def release(self, index):
        name = list(self.seqs)[index % len(self.seqs)]
        self.attempt(self.manager.release, name)
        self.past.append(self.seqs.pop(name).ids)

    @rule(chance=st.integers(0, 5))
    def update_weights(self, chance):
        if chance == 5:
            self.version += 1
            self.attempt(self.manager.drop_reusable)
            self.reusable.clear()
            for seq in self.seqs.values():
                seq.offers = False
            assert all(pool.cached == 0 for pool in self.manager.stats().pools)

    @rule()
    def switch_between_settling_and_not(self):
        self.settle_first = not self.settle_first

    @invariant()
    def pages_add_up(self):
        for pool, spec in zip(self.stats().pools, self.spec.pools, strict=True):
            assert pool.free + pool.cached + pool.used == spec.pages
            self.seen.update(n for n in ("evictions", "offloads", "restores") if getattr(pool, n))
        assert all(self.manager.length(n) == len(seq.rows) for n, seq in self.seqs.items())

    def teardown(self):
        for name in self.seqs:
            self.manager.release(name)
        self.manager.drop_reusable()
        for pool, spec in zip(self.manager.stats().pools, self.spec.pools, strict=True):
            assert (pool.free, pool.on_host) == (spec.pages, 0)


def explore(machine, examples, unreached):
    """Goes on with other seeds while `unreached()` names anything.

    Hypothesis draws on the constants of every module that is loaded, so a seed alone fixes little.
    """
    options = settings(
        max_examples=examples,
        stateful_step_count=120,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    for turn in range(24):
        run_state_machine_as_test(seed(turn)(machine), settings=options)
        if not unreached():
            break
    assert not unreached(), unreached()
