"""The manager's state machine, on models with recurrent layers."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxattn as ja
from tests.cache import machine
from tests.cache.machine import KINDS, ROLLBACK, SPEC
from tests.cache.travel_machine import reached_by_travel, travelling
from tests.recurrent import toy
from tests.support import EXHAUSTIVE, MATRIX

DELTA, MAMBA, CUSTOM = (toy.LAYERS[name] for name in ("delta", "mamba", "custom"))
HYBRID = {"layers": [*SPEC.layers, DELTA], "snapshot_tokens": 4}
CROSS = KINDS["int8 cross"]
CHANGES = {
    "hybrid": HYBRID | {"max_snapshots": 2},
    "roomy": HYBRID | KINDS["roomy"],
    "no attention": {"layers": [MAMBA, DELTA], "snapshot_tokens": 3, "max_snapshots": 3},
    "custom": {"layers": [CUSTOM, MAMBA], "snapshot_tokens": 2, "max_snapshots": 3},
    "cross": HYBRID | CROSS | {"layers": [*CROSS["layers"], MAMBA], "max_snapshots": 4},
    "evicting": HYBRID | KINDS["evicting"] | {"max_snapshots": 4},
}


def widened(x):
    """From the machine's `[tokens, 1, DIM]` to the toy's heads."""
    return x * (1 / (1 + jnp.arange(toy.HEADS, dtype="float32")))[None, :, None]


def step(cache, meta, x):
    outs, cache = machine.step(cache, meta, x)
    for layer, kind in enumerate(() if meta.encoding else cache.spec.layers):
        if isinstance(kind, ja.RecurrentSpec):
            out, cache = toy.mix(cache, meta, widened(x), kind, layer)
            outs.append(out)
    return outs, cache


class Machine(machine.Machine):
    """It also knows the lengths to which each sequence can be cut, and checks those."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stops = {}

    def expected(self, seq, layer, rows):
        if isinstance(kind := self.spec.layers[layer], ja.RecurrentSpec):
            return toy.cold(kind, widened(rows[:, None].astype("float32")))[-1]
        return super().expected(seq, layer, rows)

    def attempt(self, call, *args, **options):
        name, seq = call.__name__, args[0] if args else None
        done = super().attempt(call, *args, **options)
        if name == "truncate" and self.spec.pools[0].recurrent:  # A window may refuse too.
            assert bool(done) == (args[1] in self.stops[seq])
        if done and name == "add":
            self.stops[seq] = {done[0]}
        elif done and name == "fork":
            self.stops[args[1]] = self.stops[seq]
        elif done and name == "prepare":
            for seq, count in args[1].items():
                self.move(seq, count)
        return done

    def move(self, name, count):
        start, stops = max(self.stops[name]), self.stops[name]
        new = [start + count] if CUSTOM in self.spec.layers else range(start, start + count + 1)
        kept = {n for n in (*stops, *new) if n >= start + count - ROLLBACK}
        self.stops[name] = kept | {start} if count else stops

    def run(self, meta, places, filler):
        super().run(meta, places, filler)
        for name in () if meta.reservation is None else places.values():
            self.move(name, 1)

    def cut(self, name, length):
        super().cut(name, length)
        self.stops[name] = {n for n in self.stops[name] if n <= length}


@pytest.fixture(scope="module")
def run_step():
    ja.backends.register("tag", machine.TagAsValue())
    yield jax.jit(step, donate_argnums=0)
    ja.backends.unregister("tag")


@pytest.mark.parametrize(
    ("kind", "hosted", "examples"),
    [
        ("hybrid", True, 12),
        pytest.param("no attention", False, 12, marks=EXHAUSTIVE),
        *(pytest.param(kind, kind != "roomy", 30, marks=MATRIX) for kind in list(CHANGES)[1:3]),
        *(pytest.param(kind, True, 30, marks=EXHAUSTIVE) for kind in list(CHANGES)[3:]),
        *(pytest.param(kind, False, 100, marks=MATRIX) for kind in ("hybrid", "custom")),
    ],
)
def test_against_a_cold_model(run_step, kind, hosted, examples):
    seen, spec = set(), dataclasses.replace(SPEC, **CHANGES[kind])
    reached = {"hit", "partial hit", "truncate refused", "prepare interrupted"}
    reached |= {"promised hit"} if kind == "roomy" else {"evictions"}
    reached |= {"offloads", "restores"} if hosted else set()
    arguments = spec, hosted * spec.nbytes // 2, run_step, seen
    machine.explore(lambda: Machine(*arguments), examples, lambda: reached - seen)


@pytest.mark.parametrize(
    ("kind", "hosted", "disk_bytes", "examples"),
    [
        pytest.param("hybrid", True, 2**22, 8, marks=EXHAUSTIVE),
        pytest.param("no attention", False, 70_000, 8, marks=MATRIX),
        *(pytest.param(kind, False, 2**17, 30, marks=MATRIX) for kind in [*CHANGES][3:]),
    ],
)
def test_with_states_that_travel(run_step, kind, hosted, disk_bytes, examples):
    seen, spec = set(), dataclasses.replace(SPEC, **CHANGES[kind])
    arguments = spec, hosted * spec.nbytes // 2, run_step, seen, disk_bytes
    own = travelling(Machine)
    machine.explore(lambda: own(*arguments), examples, lambda: reached_by_travel(hosted) - seen)
