"""Which GPU a kernel is traced for."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.backend import backends, get_default_device

# The most shared memory that one block may ask for, by architecture.
SMEM_BYTES = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_89": 99 * 1024,
    "sm_90a": 227 * 1024,
    "sm_100a": 227 * 1024,
    "sm_103a": 227 * 1024,
    "sm_120a": 99 * 1024,
}


@dataclasses.dataclass(frozen=True)
class Target:
    """An NVIDIA architecture, such as "sm_90a", and the card's number of SMs."""

    arch: str
    sms: int

    @property
    def has_tma(self) -> bool:
        return self.arch.endswith("a")

    @property
    def has_fp8(self) -> bool:
        return self.arch not in ("sm_80", "sm_86")

    @property
    def has_tcgen05(self) -> bool:
        return self.arch in ("sm_100a", "sm_103a")

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"


H100 = Target("sm_90a", sms=132)

_assumed = jax.make_user_context(default_value=None)


def assume_arch(arch: str, *, sms: int = 3) -> AbstractContextManager[None]:
    """Traces kernels for `arch` whatever the device is, in order to interpret them.

    An interpreter runs one block after another, so the default GPU is small: just large enough
    to split a sequence.
    """
    if arch not in SMEM_BYTES:
        raise ValueError(f"arch={arch!r} is unknown. Use one of {', '.join(SMEM_BYTES)}.")
    return _assumed(Target(arch, sms))


def current_target() -> Target | None:
    """The assumed GPU if there is one, else the default device if that is an NVIDIA GPU."""
    return _assumed.value or target_of(get_default_device())


def on_a_card() -> bool:
    """Whether kernels are being traced for a real GPU."""
    return _assumed.value is None and current_target() is not None


def other_device() -> Any:
    """Where else a call's arrays may be: a CPU if the default is a GPU, and the other way round.

    `None` if this process has no such device, or a GPU is assumed.
    """
    if _assumed.value is not None:
        return None
    client = backends().get("cpu" if current_target() else "cuda")
    return client and client.local_devices()[0]


def target_of(device: Any) -> Target | None:
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not dot:
        return None
    return Target(f"sm_{major}{minor}{'a' if int(major) >= 9 else ''}", device.core_count)
