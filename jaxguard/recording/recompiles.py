"""A recompile as a finding."""

import dataclasses

from jaxguard._core.findings import Finding, Severity
from jaxguard.recording.kinds import RunKind
from jaxguard.recording.records import Cause, Recompile

_MOST_NOTES = 5

_REMEDIES = {
    "shape": "pad it to one shape, or to a few",
    "dtype": "cast it to one dtype before the call",
    "weak type": "give it a dtype from the start, as in jnp.asarray(0.0, jnp.float32)",
    "static value": "pass it as an array, or keep it to a few values that compare equal",
    "structure": "give it the same pytree structure on every call",
}
_PLACE_IT = "put it where the step leaves it before the first call, with jax.device_put"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recompiled(Finding):
    """A compilation after a function's first, and the seconds spent tracing and compiling."""

    step: int
    function: str
    seconds: float
    causes: tuple[Cause, ...]


def recompiled(record: Recompile) -> Recompiled:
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
    return Recompiled(
        kind=RunKind.RECOMPILE,
        severity=Severity.NOTE if record.expected else Severity.WARNING,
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
    )
