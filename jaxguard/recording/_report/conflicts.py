"""Which observations of one id disagree."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import TensorConflictKind as Kind
from jaxguard.recording._store.records import Observation

MOST_VALUES = 32
"""How many distinct values of one attribute are kept."""
_MOST_CONTEXTS = 64
_MOST_IN_HEADLINE = 4

_HELP = {
    Kind.DTYPE: "cast it to one dtype where it is made",
    Kind.DEVICE: "put it where the step leaves it before the first call, with jax.device_put",
    Kind.SHAPE: "pad it to one shape, or name the axis in Recorder(may_vary=...)",
    Kind.LAYOUT: "give it one layout with jax.device_put",
    Kind.REQUIRES_GRAD: "look for a stop_gradient; if it is meant to be frozen at some steps,"
    ' pass Recorder(ignore=["requires_grad"])',
}


@dataclasses.dataclass(frozen=True)
class Sighting:
    """A value of an attribute, and where it was first seen."""

    value: Any
    step: int
    source: Source | None
    process: int
    track: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conflict(Finding):
    """The distinct values of one attribute of the id in `path`, in order of appearance."""

    sightings: tuple[Sighting, ...]

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(sighting.value for sighting in self.sightings)


class Ledger:
    """The distinct values of each attribute of each id, among the sightings that compare."""

    def __init__(self) -> None:
        self.may_vary: dict[str, tuple[int, ...]] = {}
        self.ignore: set[str] = set()
        self.sightings: dict[str, dict[tuple[Kind, Hashable], list[Sighting]]] = {}

    def add(self, observation: Observation, process: int) -> list[Kind]:
        """Enter an observation, and return the attributes of which it told something new."""
        contexts = self.sightings.setdefault(observation.id, {})
        news = []
        for kind in Kind:
            value, context = getattr(observation, kind), (kind, _context(observation, kind))
            is_too_many = context not in contexts and len(contexts) == _MOST_CONTEXTS
            if value is None or is_too_many:
                continue
            known = contexts.setdefault(context, [])
            if known and known[0].value == value and known[0].step <= observation.step:
                continue
            new = Sighting(value, observation.step, observation.source, process, observation.track)
            if self._enter(observation.id, kind, known, new):
                news.append(kind)
        return news

    def _enter(self, id_: str, kind: Kind, known: list[Sighting], new: Sighting) -> bool:
        for index, old in enumerate(known):
            if self.agree(id_, kind, old.value, new.value):
                # Another process's file may go back to an earlier step.
                first = new if new.step < old.step and new.track == old.track else old
                learned = kind == Kind.DEVICE and not old.value.devices and new.value.devices
                known[index] = dataclasses.replace(first, value=(new if learned else old).value)
                return known[index] != old
        if len(known) < MOST_VALUES:
            known.append(new)
            return True
        return False

    def agree(self, id_: str, kind: Kind, first: Any, second: Any) -> bool:
        """Whether two values are the same in all that both know."""
        match kind:
            case Kind.SHAPE:
                return shapes_agree(first, second, varying_axes(self.may_vary, id_, len(first)))
            case Kind.DEVICE if not (first.devices and second.devices):
                return bool(first.splits == second.splits)
        return bool(first == second)

    def conflicts(self, ids: Iterable[str] | None = None, *, processes: bool) -> list[Conflict]:
        """The conflicts of `ids`, or all, earliest first. `processes` names those in the notes."""
        found = [
            _conflict(id_, kind, _in_order(known), processes)
            for id_ in (self.sightings if ids is None else ids)
            for (kind, _), known in self.sightings[id_].items()
            if len(known) > 1 and kind not in self.ignore
        ]
        return sorted(found, key=lambda conflict: conflict.sightings[1].step)


def _context(observation: Observation, kind: Kind) -> Hashable:
    """What two observations must share for this attribute of theirs to be compared."""
    if kind in (Kind.SHAPE, Kind.REQUIRES_GRAD):
        return observation.track  # An evaluation has batches of its own, and no gradients.
    if kind == Kind.LAYOUT:
        return observation.shape  # A TPU picks the default layout from the shape.
    return None


def _in_order(sightings: list[Sighting]) -> list[Sighting]:
    if len({sighting.track for sighting in sightings}) > 1:  # Their steps do not compare.
        return sightings
    return sorted(sightings, key=lambda sighting: sighting.step)


def varying_axes(may_vary: Mapping[str, tuple[int, ...]], id_: str, ndim: int) -> set[int]:
    """The axes of `id_` that may vary. A pytree's name stands for all its leaves, `*` for all ids.

    >>> varying_axes({"batch": (0,), "batch['x']": (-1,), "bat": (1,)}, "batch['x']", 3)
    {0, 2}
    """
    return {
        axis % ndim
        for name, axes in may_vary.items()
        if name in ("*", id_) or id_.startswith((f"{name}[", f"{name}."))
        for axis in axes
        if -ndim <= axis < ndim
    }


def shapes_agree(first: tuple[Any, ...], second: tuple[Any, ...], varying: Collection[int]) -> bool:
    return len(first) == len(second) and all(
        a == b or None in (a, b) or axis in varying
        for axis, (a, b) in enumerate(zip(first, second, strict=True))
    )


def _conflict(id_: str, kind: Kind, sightings: list[Sighting], processes: bool) -> Conflict:
    def note(sighting: Sighting) -> str:
        process = f" in process {sighting.process}" if processes else ""
        line = f", at {sighting.source}" if sighting.source else ""
        track = f" of {sighting.track}" if sighting.track else ""
        return f"{sighting.value} from step {sighting.step}{track}{process}{line}"

    notes = [note(sighting) for sighting in sightings]
    if len(sightings) == MOST_VALUES:
        notes.append(f"only the first {MOST_VALUES} values are kept")
    values = ", then ".join(str(sighting.value) for sighting in sightings[:_MOST_IN_HEADLINE])
    return Conflict(
        kind=kind,
        message=f"the {kind} of {id_} was {values}{', ...' * (len(sightings) > _MOST_IN_HEADLINE)}",
        path=id_,
        source=sightings[1].source,
        notes=tuple(notes),
        help=_HELP[kind],
        sightings=tuple(sightings),
    )
