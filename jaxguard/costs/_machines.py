"""What a step is compiled for: the present back end, cards, or a TPU topology."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import topologies

from jaxguard._core import versions
from jaxguard.costs._cards import CARDS, Card, resolve_card
from jaxguard.costs._devices import card_of, described_devices, without_xla_logs

_TPU_TOPOLOGY = re.compile(r"(v\w+|tpu\w+):\d+(x\d+)*")
# The memory of what JAX shows as one device.
_TPU_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Devices of one kind.

    Attributes:
        name: What reports call them.
        platform: What JAX lowers for.
        memory: The bytes that each may use.
        devices: Gives a number of them to compile for.
        is_present: Whether this process could run a program on such a device.
        card: Their rates of arithmetic and memory, if those are known.
    """

    name: str
    platform: str
    memory: int
    devices: Callable[[int], Sequence[Any]]
    is_present: bool
    card: Card | None = None

    def libraries(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to trace and lower for it."""
        if self.card is None:
            return contextlib.nullcontext()
        return versions.assuming_gpu_libraries(self.card.compute_capability)


def resolve_machine(on: str | Card | None, device: Any = None) -> Machine:
    """With no `on`, that is the kind of `device`, or else JAX's default back end."""
    if on is None:
        device = device or jax.devices()[0]
        card = card_of(device)
        return _cards(card) if card else _present(device)
    if isinstance(on, str) and on.lower() == "cpu":
        return _present(jax.devices("cpu")[0])
    if isinstance(on, str) and _TPU_TOPOLOGY.fullmatch(on):
        return _tpus(on)
    return _cards(resolve_card(on))


def _cards(card: Card) -> Machine:
    devices = functools.partial(described_devices, card)
    return Machine(card.name, "cuda", card.memory, devices, is_present=False, card=card)


def _present(device: Any) -> Machine:
    if device.platform == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Machine("cpu", "cpu", memory, versions.cpu_devices, is_present=True)
    name, memory = device.device_kind, device.memory_stats()["bytes_limit"]
    devices = functools.partial(_first, device.client.devices(), name)
    card = next((card for card in CARDS.values() if card.name.upper() in name), None)
    platform = jax.export.default_export_platform()
    return Machine(name, platform, memory, devices, is_present=True, card=card)


def _tpus(topology: str) -> Machine:
    generation = topology.partition(":")[0]
    if generation not in _TPU_GIB:
        raise ValueError(f"unknown TPU {generation!r}: choose from {', '.join(_TPU_GIB)}")
    with without_xla_logs():
        described = topologies.get_topology_desc(topology, "tpu").devices
    devices = functools.partial(_first, described, topology)
    return Machine(generation, "tpu", _TPU_GIB[generation] * 2**30, devices, is_present=False)


def _first(devices: Sequence[Any], name: str, count: int) -> Sequence[Any]:
    if count > len(devices):
        raise ValueError(
            f"the step is sharded over {count} devices, but {name} has {len(devices)}: "
            "name what to compile for with `on=`"
        )
    return devices[:count]
