"""Devices that are described instead of present. JAX compiles for them, but runs nothing there."""

import contextlib
import functools
import importlib
import importlib.util
import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from jaxguard._core import versions
from jaxguard._core.extras import import_extra
from jaxguard.costs._cards import Card, resolve_card, target_config

# Whoever has `jax[cuda12]` already must not install a second plugin beside it.
_PLUGINS = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")
_XLA_LOG_LINE = re.compile(rb"^(?:[IWE]\d{4} \d\d:\d\d:|WARNING: All log messages ).*\n?", re.M)
_stderr_lock = threading.RLock()
_cards: dict[Any, Card] = {}


def described_mesh(
    card: str | Card,
    shape: int | Sequence[int] = 1,
    axis_names: Sequence[str] = ("data",),
    axis_types: tuple[AxisType, ...] | None = None,
) -> Mesh:
    """A mesh of cards that need not be there. `jax.jit` compiles for them what is sharded on it.

    Args:
        card: A name such as `"h100"`, or a `Card`.
        shape: The size of each axis, or of the only one.
        axis_names: Their names.
        axis_types: Their types, which are Auto unless given.
    """
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    devices = described_devices(resolve_card(card), math.prod(sizes))
    return Mesh(np.array(devices).reshape(sizes), tuple(axis_names), axis_types=axis_types)


@functools.cache
def described_devices(card: Card, count: int) -> tuple[Any, ...]:
    """`count` cards, all in one machine."""
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=target_config(card),
        topology=f"1x1x{count}",
    )
    with without_xla_logs():
        # JAX's start comes first, so that it does not take the plugin for a GPU that is present.
        jax.devices()
        try:
            devices = tuple(describe().devices)
        except NotImplementedError:
            _register_plugin()
            devices = tuple(describe().devices)
    first: Any = devices[0]
    _cards[first.client] = card
    return devices


def card_of(device: Any) -> Card | None:
    """The card that `device` was described as, if it was."""
    return _cards.get(device.client)


def has_cuda_plugin() -> bool:
    """Whether programs can be compiled for a card."""
    return _installed_plugin() is not None


def _installed_plugin() -> str | None:
    if importlib.util.find_spec("jax_plugins") is None:
        return None
    return next((name for name in _PLUGINS if importlib.util.find_spec(name)), None)


def _register_plugin() -> None:
    """At JAX's start the plugin gives up for lack of a driver or cuDNN. Compiling needs neither."""
    plugin = import_extra(_installed_plugin() or _PLUGINS[0], "cost")
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        plugin.initialize()
    versions.finish_registration("cuda")


@contextlib.contextmanager
def without_xla_logs() -> Iterator[None]:
    """Drop the log lines of XLA's C++ code, and pass on whatever else is written to stderr.

    The plugin has its own copy of the logging library, whose level Python cannot reach.
    """
    with _stderr_lock, tempfile.TemporaryFile() as held:
        sys.stderr.flush()
        stderr = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            held.seek(0)
            with os.fdopen(stderr, "wb") as restored:
                restored.write(_XLA_LOG_LINE.sub(b"", held.read()))
