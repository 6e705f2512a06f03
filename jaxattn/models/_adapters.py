"""LoRA adapters in a model's slots, by name."""

import contextlib
import hashlib
import math
import numbers
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

from jaxattn._support import memory, undo
from jaxattn.models._config import DecoderConfig
from jaxattn.models._decoder import Decoder
from jaxattn.models._errors import CheckpointError
from jaxattn.models._hf_layout import projections_of
from jaxattn.models._peft import Update, read_adapter
from jaxattn.models._slots import slot_shapes, write_slot
from jaxattn.nn import Linear, LoraSlots

Source = str | os.PathLike[str]


class Adapter(NamedTuple):
    """A loaded adapter.

    Attributes:
        slot: What its tokens have in the model's `adapter_slots=`.
        key: A hash of its weights, for `manager.add(adapter=)`.
    """

    slot: int
    key: str


class Adapters(Mapping[str, Adapter]):
    """Gives a model slots for LoRA adapters, and maps the names of those loaded to `Adapter`s.

    The slots are arrays in the model's state, so create this before a step is compiled. `load` and
    `unload` then compile nothing. They consume the slots' arrays: if you took the model apart with
    `nnx.split`, take its state again.

    Any thread may call any method, and one that raises has changed nothing.

    Args:
        slots: The most adapters at once.
        max_rank: The highest rank of any of them.
        modules: The projections that they may adapt, such as "q_proj". By default all of those in
            attention and the MLP.

    Attributes:
        model: As it was given.
    """

    @undo.atomic
    def __init__(
        self, model: Decoder, *, slots: int, max_rank: int, modules: Collection[str] | None = None
    ) -> None:
        projections = _projections(model)
        for name, count in ("slots", slots), ("max_rank", max_rank):
            if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 1:
                raise ValueError(f"{name} must be a whole number from 1; got {count!r}.")
        kinds = sorted({_kind(names[0]) for names in projections})
        self.modules = frozenset(kinds if modules is None else modules)
        if not self.modules or not self.modules.issubset(kinds):
            raise ValueError(f"modules must be a list of some of {kinds}; got {modules!r}.")
        if model.slot_count:
            raise ValueError("model has slots already. Use the Adapters that made them.")
        self.slots, self.max_rank = int(slots), int(max_rank)
        self.model = model
        self._loaded: dict[str, Adapter] = {}
        self._lock = threading.RLock()
        self._arrays: list[jax.Array] | None = None
        adapted = [
            linear for names, linear in projections.items() if _kind(names[0]) in self.modules
        ]
        shapes = [slot_shapes(linear, self.slots, self.max_rank) for linear in adapted]
        nbytes = jnp.dtype(model.dtype).itemsize * sum(math.prod(s) for two in shapes for s in two)
        memory.check_fits("The slots", nbytes, "Lower slots or max_rank.", get_default_device())
        self._pins = [0] * self.slots
        for linear, two in zip(adapted, shapes, strict=True):
            undo.record(setattr, linear, "lora", None)
            linear.lora = LoraSlots(*(jnp.zeros(shape, model.dtype) for shape in two))
        undo.record(setattr, model, "slot_count", 0)
        model.slot_count = self.slots
        self._write(0, {})  # Compiles the writes.

    @classmethod
    @undo.atomic
    def holding(cls, model: Decoder, sources: Mapping[str, Source]) -> "Adapters":
        """Loads each of `sources` under its name, into slots that are just large enough."""
        if not sources:
            raise ValueError("sources is empty. Give at least one adapter.")
        read = {name: _read(model, source) for name, source in sources.items()}
        updates = [item for adapter in read.values() for item in adapter.items()]
        adapters = cls(
            model,
            slots=len(read),
            max_rank=max(len(update.down) for _, update in updates),
            modules={_kind(module) for module, _ in updates},
        )
        for name, adapter in read.items():
            adapters._place(name, adapter, _key(adapter))
        return adapters

    @staticmethod
    def check(config: DecoderConfig, source: Source, *, dtype: DTypeLike = jnp.float32) -> None:
        """Refuses an adapter that does not suit a model, before that model's weights are loaded."""
        if not isinstance(config, DecoderConfig):
            raise CheckpointError("Only a decoder takes adapters, and this model has an encoder.")
        _read(nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0))), source)

    def load(self, name: str, source: Source) -> Adapter:
        """Loads a PEFT folder or Hub repository. If `name` is loaded, this takes over its slot.

        An adapter that is pinned can be neither replaced nor unloaded.
        """
        self._slot_for(name)  # Refused before the files are read.
        updates = _read(self.model, source)
        if (rank := max(len(update.down) for update in updates.values())) > self.max_rank:
            raise CheckpointError(
                f"{source} has rank {rank}, past max_rank={self.max_rank}. Make Adapters with "
                f"max_rank={rank}."
            )
        if others := set(map(_kind, updates)) - self.modules:
            raise CheckpointError(
                f"{source} adapts {sorted(others)}, which have no slots. Add them to the modules "
                "of Adapters."
            )
        key = _key(updates)
        with self._lock:
            return self._place(name, updates, key)

    def unload(self, name: str) -> None:
        """Frees an adapter's slot."""
        with self._lock:
            self._remove(name)

    @undo.atomic
    def pin(self, name: str) -> Adapter:
        """Marks an adapter as in use by one more request, until `unpin`."""
        with self._lock:
            try:
                adapter = self[name]
            except KeyError as error:
                raise ValueError(*error.args) from None
            self._add_pins(adapter.slot, 1)
            return adapter

    @undo.atomic
    def unpin(self, adapter: Adapter) -> None:
        with self._lock:
            self._add_pins(adapter.slot, -min(self._pins[adapter.slot], 1))

    @contextlib.contextmanager
    def arrays(self) -> Iterator[list[jax.Array]]:
        """The leaves of the model's `nnx.LoRAParam`s, which no thread consumes meanwhile."""
        with self._lock:
            if self._arrays is None:
                self._arrays = jax.tree.leaves(nnx.state(self.model, nnx.LoRAParam))
            yield self._arrays

    def __getitem__(self, name: str) -> Adapter:
        if (adapter := self._loaded.get(name)) is None:
            raise KeyError(f"No adapter is loaded as {name!r}. Use one of {[*self]}, or load it.")
        return adapter

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    def __len__(self) -> int:
        return len(self._loaded)

    def _add_pins(self, slot: int, count: int) -> None:
        """Undone by a count, since other threads may have added theirs by then."""
        added = 0

        def take_back() -> None:
            with self._lock:
                self._pins[slot] -= added

        undo.record(take_back)
        self._pins[slot], added = self._pins[slot] + count, count

    def _slot_for(self, name: str) -> int:
        loaded = self._loaded
        if name in loaded:
            return loaded[name].slot
        if len(loaded) == self.slots:
            raise ValueError(
                f"No slot is free for {name!r}. Unload one of {[*loaded]}, or make Adapters with "
                f"more than slots={self.slots}."
            )
        return min(set(range(len(loaded) + 1)) - {adapter.slot for adapter in loaded.values()})

    # `_loaded` is replaced and never changed, so that it can be read with no lock.

    @undo.atomic
    def _place(self, name: str, updates: Mapping[str, Update], key: str) -> Adapter:
        adapter = Adapter(self._slot_for(name), key)
        self._write(adapter.slot, updates)
        self._loaded = self._loaded | {name: adapter}
        return adapter

    @undo.atomic
    def _remove(self, name: str) -> None:
        self._write(self[name].slot, {})
        self._loaded = {other: each for other, each in self._loaded.items() if other != name}

    def _write(self, slot: int, updates: Mapping[str, Update]) -> None:
        """Overwrites the whole slot, with zeros wherever there is no update."""
        if self._pins[slot]:
            [user] = (name for name, adapter in self.items() if adapter.slot == slot)
            raise ValueError(
                f"The adapter {user!r} is in use by {self._pins[slot]} request(s). Finish or "
                "cancel them first, or load under another name."
            )
        self._arrays = None
        undo.keep_attributes(self)
        linears, halves = [], list[np.ndarray]()
        for names, linear in _projections(self.model).items():
            if linear.lora is None:
                continue
            down, up = (
                np.zeros((len(names), self.max_rank, size), self.model.dtype)
                for size in linear.kernel.shape[-2:]
            )
            for layer, name in enumerate(names):
                if update := updates.get(name):
                    rank = len(update.down)
                    down[layer, :rank], up[layer, :rank] = update
            linears.append(linear)
            halves += down, up
        write_slot(linears, slot, halves)


def _key(updates: Mapping[str, Update]) -> str:
    digest = hashlib.sha256()
    for module, (down, up) in sorted(updates.items()):
        digest.update(f"{module} {down.dtype} {down.shape} {up.shape}".encode())
        digest.update(down.tobytes() + up.tobytes())
    return digest.hexdigest()


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


def _projections(model: Decoder) -> dict[tuple[str, ...], Linear]:
    """The blocks' projections by their names in checkpoints: one for each layer, if stacked."""
    if not isinstance(model, Decoder):
        raise TypeError(f"model must be a Decoder to take adapters, got {type(model).__name__}.")
    return projections_of(model)


def _read(model: Decoder, source: Source) -> dict[str, Update]:
    """An adapter's updates, in the model's dtype."""
    sizes = {
        name: linear.kernel.shape[-2:]
        for names, linear in _projections(model).items()
        for name in names
    }
    with np.errstate(over="ignore", invalid="ignore"):
        updates = {
            name: Update(*(half.astype(model.dtype) for half in update))
            for name, update in read_adapter(source, sizes).items()
        }
    for name, update in updates.items():
        # One such value would reach the tokens of every other adapter too, as 0 * inf.
        if not all(np.isfinite(half).all() for half in update):
            raise CheckpointError(
                f"{source} has weights for {name} that are NaN, or infinite in {model.dtype}. "
                "Use an adapter from before training diverged, or a wider dtype."
            )
    return updates
