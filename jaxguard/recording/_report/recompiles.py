"""Recompiles as findings, each with the changes of shape that came with it."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import TensorConflictKind
from jaxguard._core.rendering import listed
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.conflicts import Conflict
from jaxguard.recording._store.records import Cause, Recompile

_MOST_NOTES = 5

_REMEDIES = {
    "shape": "pad it to one shape, or name the axis in Recorder(may_vary=...)",
    "dtype": "cast it to one dtype before the call",
    "weak type": "give it a dtype from the start, as in jnp.asarray(0.0, jnp.float32)",
    "static value": "pass it as an array, or keep it to a few values that compare equal",
    "structure": "give it the same pytree structure on every call",
}
_PLACE_IT = "put it where the step leaves it before the first call, with jax.device_put"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recompiled(Finding):
    """A compilation after a function's first, and the seconds spent tracing and compiling.

    `conflicts` are those of shape that began with it.
    """

    step: int
    function: str
    seconds: float
    causes: tuple[Cause, ...]
    conflicts: tuple[Conflict, ...] = ()


def changes(
    conflicts: Iterable[Conflict], recompiles: Iterable[Recompile], *, has_tracks: bool
) -> Iterator[Finding]:
    """The conflicts and the recompiles. All that one ragged batch sets off is one finding.

    Without tracks, as in version 1, nothing tells which function an observation belongs to.
    """
    shapes: dict[tuple[str, int], list[Conflict]] = collections.defaultdict(list)
    for conflict in conflicts:
        if has_tracks and conflict.kind == TensorConflictKind.SHAPE:
            began = conflict.sightings[1]
            shapes[began.track, began.step].append(conflict)
        else:
            yield conflict
    # Processes run one program, and so recompile together.
    distinct = {(r.step, r.function, r.causes): r for r in recompiles}.values()
    explained = [_recompiled(r, shapes.pop((r.track, r.step), [])) for r in distinct]
    for first, *others in shapes.values():
        yield dataclasses.replace(first, notes=(*first.notes, *_also_changed(others)))
    yield from explained


def _also_changed(conflicts: Sequence[Conflict]) -> list[str]:
    if not conflicts:
        return []
    return [f"with it changed the shape of {listed([str(each.path) for each in conflicts])}"]


def _recompiled(record: Recompile, conflicts: Sequence[Conflict]) -> Recompiled:
    causes = record.causes
    if causes:
        reason, remedy = str(causes[0]), _REMEDIES.get(causes[0].attribute, _PLACE_IT)
    else:
        reason = "no argument changed"
        remedy = (
            "look for a changed JAX setting or mesh, a cleared cache, or a jit made on each call"
        )
    notes = [f"also, {cause}" for cause in causes[1 : 1 + _MOST_NOTES]]
    if causes[1 + _MOST_NOTES :]:
        notes.append("further changes are in `causes`")
    named = {cause.path for cause in causes}
    notes += _also_changed([conflict for conflict in conflicts if conflict.path not in named])
    severity = Severity.NOTE if record.expected else Severity.WARNING
    return Recompiled(
        kind=RunKind.RECOMPILE,
        severity=Severity.ERROR if conflicts else severity,
        message=f"{record.function} compiled again at step {record.step}, "
        f"in {record.seconds:.2f} s: {reason}",
        path=causes[0].path if causes else None,
        source=record.source,
        notes=tuple(notes),
        help=remedy,
        step=record.step,
        function=record.function,
        seconds=record.seconds,
        causes=causes,
        conflicts=tuple(conflicts),
    )
