"""`repeated_batch`: a loop builds the same batch anew for each step."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.files import is_plumbing_file
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import LoopKind
from jaxguard.checks._registry import Suspicion
from jaxguard.cli._loops.calls import CallSite, RunningCall, frames
from jaxguard.cli._loops.readings import (
    LeafReading,
    Portrait,
    Sameness,
    digests,
    identity,
    on_one_device,
)
from jaxguard.cli._loops.variables import variables_of

_LEAST_CALLS = 8
_MOST_BYTES = 2**28
_MOST_BYTES_IN_PLACE = 2**20
_MOST_ITEMS = 64


class _BatchOrigin(Enum):
    """What the arrays around the loop say of its batch."""

    WHOLE = auto()
    """It is all of the data, converted or scaled for each step."""
    PART = auto()
    UNKNOWN = auto()


@dataclasses.dataclass
class Batches:
    """The batches of one run. Reading ends as soon as two differ, which is at the third call.

    Attributes:
        kept: The leaves that were the same array at each call so far, by their places.
    """

    series: Sameness = dataclasses.field(default_factory=Sameness)
    kept: dict[int, LeafReading] = dataclasses.field(default_factory=dict)
    _latest: Portrait = ()
    _rebuilt: dict[int, str] = dataclasses.field(default_factory=dict)
    _around: list[weakref.ref[Any]] | None = None
    _origin: _BatchOrigin | None = None
    _site: CallSite | None = None

    @property
    def vary(self) -> bool:
        self.series.settle()
        return self.series.differs

    def see(self, call: RunningCall, *, may_wait: bool) -> None:
        if not self.series.is_due():
            return
        anatomy = call.step.anatomy
        leaves = call.inputs(anatomy.batch)
        before, self._latest = self._latest, list(map(identity, leaves))
        if len(before) != len(leaves):  # Only a second call shows which are frozen weights.
            self.kept = dict(enumerate(self._latest))
            return
        self.kept = {i: old for i, old in self.kept.items() if old.anchor is self._latest[i].anchor}
        self._rebuilt = {
            i: anatomy.paths[anatomy.batch[i]]
            for i in range(len(leaves))
            if before[i].anchor is not self._latest[i].anchor
        }
        self.series.add(self._portrait(call, leaves, may_wait))
        if self._rebuilt and self._origin is None and self.series.is_constant(2):
            self._site = call.site
            self._look_around(leaves)

    def _portrait(self, call: RunningCall, leaves: Sequence[Any], may_wait: bool) -> Portrait:
        portrait = list(self._latest)
        rebuilt = call.reader.read([leaves[i] for i in self._rebuilt], _MOST_BYTES, wait=may_wait)
        for i, reading in zip(self._rebuilt, rebuilt, strict=True):
            portrait[i] = reading
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray) and i not in self._rebuilt:  # A loader may refill it.
                (portrait[i],) = call.reader.read([leaf], _MOST_BYTES_IN_PLACE)
        return portrait

    def _look_around(self, leaves: Sequence[Any]) -> None:
        """It takes two looks to tell the arrays that last from those of one turn."""
        if self._around is None:
            self._around = list(map(weakref.ref, _arrays_in_scope()))
            return
        lasting = [x for reference in self._around if (x := reference()) is not None and x.shape]
        self._origin = _origin([leaves[i] for i in self._varied()], lasting)
        self._around = []

    def _varied(self) -> list[int]:
        """The leaves that are built anew, less those like `ones`, which hold no examples."""
        first = self.series.first
        return [i for i in self._rebuilt if i < len(first) and first[i].is_varied]

    def finding(self, name: str) -> Finding | None:
        calls = self.series.occasions
        if calls < _LEAST_CALLS or not self.series.is_constant(3) or not self._varied():
            return None
        if self._site is None or self._origin in (None, _BatchOrigin.WHOLE):
            return None
        paths = tuple(self._rebuilt[i] for i in self._varied())
        may_be_a_benchmark = self._site.is_timed and self._origin is _BatchOrigin.UNKNOWN
        return Suspicion(
            kind=LoopKind.REPEATED_BATCH,
            severity=Severity.NOTE if may_be_a_benchmark else Severity.WARNING,
            message=f"the loop builds the same batch anew for each of {calls} calls of {name}",
            source=self._site.source,
            path=paths[0],
            paths=paths,
            notes=("the model fits these examples, and never sees the others",),
            help="make the iterator or the random generator once, before the loop; "
            "if this is all of the data, build it once",
        )


def findings(name: str, runs: Sequence[Batches]) -> Iterator[Finding]:
    """Runs that each have a batch of their own are tasks, or epochs over one rollout."""
    if any(batches.vary for batches in runs):
        return
    found = [(batches, finding) for batches in runs if (finding := batches.finding(name))]
    if len({digests(batches.series.first) for batches, _ in found}) == 1:
        yield found[0][1]


def _origin(batch: Sequence[Any], lasting: Sequence[Any]) -> _BatchOrigin:
    if any(_is_cut_from_one(leaf, lasting) for leaf in batch):
        return _BatchOrigin.PART
    shapes = {array.shape for array in lasting}
    # It may have been given an axis of one sequence, or one for the devices.
    forms = {(array.size, array.shape[-1]) for array in lasting}
    forms |= {(array.size, 1) for array in lasting}
    if forms.issuperset((leaf.size, leaf.shape[-1]) for leaf in batch):
        return _BatchOrigin.WHOLE
    if any(_has_more_rows(array, leaf) for leaf in batch for array in lasting):
        return _BatchOrigin.PART
    # Labels may be encoded anew, and a tenth of the rows held out.
    for leaf, shape in itertools.product(batch, shapes):
        if shape[0] == len(leaf) or (shape[1:] == leaf.shape[1:] and shape[0] > len(leaf)):
            return _BatchOrigin.WHOLE
    return _BatchOrigin.UNKNOWN


def _has_more_rows(array: Any, leaf: Any) -> bool:
    return bool(array.shape[1:] == leaf.shape[1:] and len(array) >= 2 * len(leaf))


def _is_cut_from_one(leaf: Any, lasting: Sequence[Any]) -> bool:
    """Whether its first example is in a larger array, and in none of its own size."""
    if leaf.ndim < 2:  # A single label is in any array of labels.
        return False
    example = _on_host(leaf)
    alike = [array for array in lasting if array.shape[1:] == leaf.shape[1:]]
    holders = [array for array in alike if _holds(_on_host(array), example)]
    return bool(holders) and all(_has_more_rows(array, leaf) for array in holders)


def _holds(rows: Any, examples: Any) -> bool:
    if rows is None or examples is None or rows.shape[1:] != examples.shape[1:]:
        return False
    with np.errstate(all="ignore"):
        is_equal = rows.astype(examples.dtype, copy=False) == examples[0]
    return bool(is_equal.reshape(len(rows), -1).all(axis=1).any())


def _on_host(leaf: Any) -> Any:
    array = on_one_device(leaf)
    if array is None or not 0 < array.nbytes <= _MOST_BYTES:
        return None
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.kind not in "iu":
        return None
    with jax.transfer_guard("allow"):
        return np.asarray(array)


def _arrays_in_scope() -> Iterator[Any]:
    for frame in frames():
        if is_plumbing_file(frame.f_code.co_filename):  # A library's loop holds its data itself.
            continue
        values = [*variables_of(frame).values(), *frame.f_globals.values()]
        yield from _arrays_among(values, depth=2)


def _arrays_among(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        kind = type(value)  # `isinstance` would ask a proxy for its class, which runs its code.
        if issubclass(kind, np.ndarray | jax.Array):
            yield value
        elif depth:
            yield from _arrays_among(itertools.islice(_contents(value), _MOST_ITEMS), depth - 1)


def _contents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is dict:
        return list(itertools.islice(value.values(), _MOST_ITEMS))
    if issubclass(kind, tuple | list):
        return list(itertools.islice(value, _MOST_ITEMS))
    if issubclass(kind, type | ModuleType):
        return ()
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return _contents(attributes) if type(attributes) is dict else ()
