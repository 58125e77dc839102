"""Keeping the arguments of a function's last calls, within a number of bytes.

Copying the whole state at each call would cost as much as a small step. So only some calls keep
theirs, and that of a later one is computed again from there, with the batches between.
"""

import collections
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard._ir.control import control_of, walk
from jaxguard._ir.evaluator import Evaluator
from jaxguard.recording._capture.updates import FedBack

DEFAULT_BYTES = 2**28
_MOST_CALLS, _LONGEST_CHAIN = 32, 16
# State that cannot be kept whole takes this part of the room, so that a few calls have theirs.
_SHARE_OF_PARTIAL_STATE = 1 / 4

Sizes: TypeAlias = dict[int, int]
"""The bytes of some inputs, by position."""


@dataclasses.dataclass(frozen=True, eq=False)
class MarkedStep:
    """A trace of a step with its probes, and the path of each of its inputs."""

    body: Body
    paths: tuple[str, ...]

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it can run again unnoticed, as one that prints or writes to a `Ref` cannot."""
        operations = (eqn for eqn, _ in walk(self.body.jaxpr) if control_of(eqn) is None)
        return not any(eqn.effects for eqn in operations if eqn.primitive is not markers.marker_p)

    @functools.cached_property
    def compiled(self) -> Callable[[list[Any]], list[Any]]:
        """From its inputs to its results. It donates nothing."""
        body = self.body
        return jax.jit(lambda inputs: Evaluator[Any]().run(body, inputs))


class Inputs:
    """What is kept of one call's inputs.

    Attributes:
        places: For each input that is state, which result of the call before it was.
        is_derived: Whether that state is left to be computed again.
        is_whole: Whether none was left out for want of room.
        bytes: The size of those that are held.
    """

    def __init__(self, places: list[int | None], *, is_derived: bool) -> None:
        self.places, self.is_derived = places, is_derived
        self.is_whole = False
        self.bytes = 0
        self._held: dict[int, tuple[Any, int]] = {}
        self._borrowed: dict[int, weakref.ref[jax.Array]] = {}

    def hold(self, position: int, x: Any, size: int) -> None:
        self._held[position] = x, size
        self.bytes += size

    def borrow(self, position: int, x: jax.Array) -> None:
        """An array that its owner keeps, as a frozen model, takes no room here."""
        self._borrowed[position] = weakref.ref(x)

    def drop_state(self) -> int:
        """Let go of the state, and return the bytes that it took."""
        state = [position for position in self._held if self.places[position] is not None]
        freed = sum(self._held.pop(position)[1] for position in state)
        self.bytes -= freed
        return freed

    def filled(self, earlier_results: Sequence[Any]) -> list[Any]:
        """Each input, or `None` if it is lost. Pass the results of the call before, if known."""
        inputs = list(map(self._get, range(len(self.places))))
        for position, place in enumerate(self.places):
            if earlier_results and place is not None:
                inputs[position] = earlier_results[place]
        return inputs

    def _get(self, position: int) -> Any:
        x = self._held[position][0] if position in self._held else None
        if position in self._borrowed:
            x = self._borrowed[position]()
        is_deleted = isinstance(x, jax.Array) and x.is_deleted()  # Another function took it.
        return None if is_deleted else x


@dataclasses.dataclass(eq=False)
class KeptCall:
    """One call. Its `step` is known once its statistics are in."""

    marked: MarkedStep
    inputs: Inputs
    step: int = 0


class KeptCalls(NamedTuple):
    """The last calls, oldest first, and by path the state as the latest one left it."""

    calls: tuple[KeptCall, ...]
    left: dict[str, Any]

    def inputs_of(self, call: KeptCall) -> list[Any]:
        """Each input of one of the calls, or `None` if it is lost."""
        last = first = self.calls.index(call)
        while first and self.calls[first].inputs.is_derived:
            first -= 1
        results: list[Any] = []
        for earlier in self.calls[first:last]:
            inputs = earlier.inputs.filled(results)
            if any(x is None for x in inputs):
                return call.inputs.filled(())
            results = earlier.marked.compiled(inputs)
        return call.inputs.filled(results)


@jax.jit
def _copied(arrays: list[jax.Array]) -> list[jax.Array]:
    return list(map(jnp.copy, arrays))


class Keeper:
    """Keeps up to `most_bytes` of the inputs of one function's last calls."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._fed_back = FedBack()
        self._calls: collections.deque[KeptCall] = collections.deque(maxlen=_MOST_CALLS)
        self._chain = 0  # How many of the last calls lead from a whole state to the next call's.

    def before(self, arrays: Sequence[Any], donated: Collection[int]) -> Inputs:
        """Take what fits of a call that is about to run."""
        places = list(map(self._fed_back.place, arrays))
        batch = {i: _size(arrays[i]) for i, place in enumerate(places) if place is None}
        if self._can_extend_chain(sum(batch.values())):
            chosen = batch
        else:
            self._chain = 0
            state = {i: _size(arrays[i]) for i, place in enumerate(places) if place is not None}
            chosen = self._fitting(batch, state)
        self._make_room(sum(chosen.values()))

        inputs = Inputs(places, is_derived=self._chain > 0)
        for position, x in _own_copies(arrays, chosen, donated).items():
            inputs.hold(position, x, chosen[position])
        if not inputs.is_derived:
            for position, x in enumerate(arrays):
                if position not in chosen and isinstance(x, jax.Array):
                    inputs.borrow(position, x)
        inputs.is_whole = inputs.is_derived or len(chosen) == len(arrays)
        return inputs

    def after(self, marked: MarkedStep, inputs: Inputs, results: Sequence[Any]) -> KeptCalls:
        self._calls.append(KeptCall(marked, inputs))
        self._chain = self._chain + 1 if inputs.is_whole and marked.is_pure else 0
        self._fed_back = FedBack(results)
        left = {}
        for path, place in zip(marked.paths, inputs.places, strict=True):
            if place is not None and place < len(results):
                left[path] = results[place]
        return KeptCalls(tuple(self._calls), left)

    def _can_extend_chain(self, needed: int) -> bool:
        if not 0 < self._chain < _LONGEST_CHAIN:
            return False
        held = sum(call.inputs.bytes for call in list(self._calls)[-self._chain :])
        return held + needed <= self._most_bytes

    def _fitting(self, batch: Sizes, state: Sizes) -> Sizes:
        """What to keep. State comes last, because the results can stand in for it."""
        if sum(batch.values()) + sum(state.values()) <= self._most_bytes:
            return batch | state
        chosen, room = {}, float(self._most_bytes)
        for sizes, share in ((batch, 1), (state, _SHARE_OF_PARTIAL_STATE)):
            room *= share
            for position in sorted(sizes, key=sizes.__getitem__):
                if sizes[position] <= room:
                    chosen[position] = sizes[position]
                    room -= sizes[position]
        return chosen

    def _make_room(self, needed: int) -> None:
        """The calls before the chain give up their state first, and only then their batches."""
        excess = needed + sum(call.inputs.bytes for call in self._calls) - self._most_bytes
        for call in list(self._calls)[: len(self._calls) - self._chain]:
            if excess <= 0:
                return
            excess -= call.inputs.drop_state()
        while excess > 0:
            excess -= self._calls.popleft().inputs.bytes


def _size(x: Any) -> int:
    return getattr(x, "nbytes", 0)


def _own_copies(arrays: Sequence[Any], chosen: Sizes, donated: Collection[int]) -> dict[int, Any]:
    """The chosen arrays, safe from the step's donation and from a loader that reuses a buffer."""
    own = {i: arrays[i].copy() if isinstance(arrays[i], np.ndarray) else arrays[i] for i in chosen}
    to_copy = [i for i in sorted(chosen) if i in donated and isinstance(arrays[i], jax.Array)]
    if to_copy:
        # In a context of its own, its compilation is not taken for the step's.
        copies = contextvars.Context().run(_copied, [arrays[i] for i in to_copy])
        own.update(zip(to_copy, copies, strict=True))
    return own
