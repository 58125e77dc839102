"""`find_nonfinite`: the operation at which a NaN or an infinity began."""

import bisect
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.body import Body
from jaxguard._core.findings import Finding
from jaxguard._core.meta import TensorMeta
from jaxguard._core.report import Report
from jaxguard._core.source import equation_source
from jaxguard._core.tracing import Trace, trace
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._replay.replay import Origin, Replay
from jaxguard.recording._report.wording import listed

is_inspecting = contextvars.ContextVar("is_inspecting", default=False)
"""Whether a watched function is traced on purpose now, so that needs no warning."""

_MOST_INPUTS = 3
_REMEDIES = {
    "argument": "look at what made it: the data, or an earlier step",
    "constant": "use a large finite number, or keep one entry unmasked",
    "log": "keep its input above zero, or use log_softmax or log_sigmoid",
    "exp": "subtract the maximum first, or use logsumexp or softplus",
    "div": "keep the divisor away from zero",
    "sqrt": "keep its input from going below zero",
    "gather": "keep its indices in bounds: outside them it gives NaN",
    "rsqrt": "add an epsilon that its dtype can hold",
    "convert_element_type": "scale the value into the narrower dtype's range, or keep the wider",
}
_BACKWARD_REMEDY = (
    "keep this operation's input where its derivative is finite; "
    "a jnp.where on its result does not protect the gradient"
)


@dataclasses.dataclass(frozen=True)
class Range:
    """An array's type, the range of its finite entries, and how many are not finite."""

    type: str
    min: float | None
    max: float | None
    nonfinite: int

    def __str__(self) -> str:
        span = "" if self.min is None else f" in [{self.min:.6g}, {self.max:.6g}]"
        return self.type + span + (f", {self.nonfinite} not finite" if self.nonfinite else "")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NonfiniteOrigin(Finding):
    """The first operation whose NaN or infinity reaches a result.

    Attributes:
        operation: The primitive's name, `"constant"`, or `"argument"` for the one in `path`.
        phase: `"forward"` or `"backward"`.
        turns: The turn of each loop around it, outermost first. In a scan, the slice's index.
        device: Inside a `shard_map`, the first device that it fails on: its index on each axis.
        inputs: The operands of the operation, on that device.
        results: The paths of the results that it reaches.
    """

    operation: str
    phase: str
    turns: tuple[int, ...]
    device: tuple[tuple[str, int], ...]
    inputs: tuple[Range, ...]
    results: tuple[str, ...]


def find_nonfinite(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Report:
    """Replay `fn(*args, **kwargs)`, and name the first operation that spoils a result.

    Values that are masked away before they reach a result are passed over. The report is empty if
    all results are finite. The arguments are left intact, even if `fn` donates them.

    >>> report = find_nonfinite(lambda x: jnp.log(x - 1).sum(), jnp.arange(3.0))
    >>> print(report.findings[0].message)
    log gives NaN in 1 and infinity in 1 of 3 entries, in the forward pass
    """
    outer = is_inspecting.set(True)
    try:
        traced = trace(fn, args, kwargs, static_argnums)
    finally:
        is_inspecting.reset(outer)
    origin = first_origin(traced.body, traced.input_paths, _arrays(traced), traced.result_paths)
    return Report([origin] if origin else [])


def first_origin(
    body: Body,
    paths: Sequence[str],
    inputs: Sequence[Any],
    targets: Sequence[str] | Mapping[int, str],
) -> NonfiniteOrigin | None:
    """The first operation that spoils a target.

    `targets` names the results of `body`, or else some of its markers, by their equations' `id`.
    """
    compiled: dict[Any, Any] = {}

    @functools.cache
    def replay(chosen: int) -> tuple[Replay, tuple[str, ...], bool]:
        run = Replay(chosen, compiled, targets if isinstance(targets, Mapping) else {})
        with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
            results = run.results(body, paths, inputs)
        probed, run.probed = run.probed, []  # Replays are kept, and their arrays must not be.
        named = probed if isinstance(targets, Mapping) else list(zip(targets, results, strict=True))
        reached = dict.fromkeys(path for path, x in named if x.is_reached)
        return run, tuple(reached), any(x.shadow is not None for _, x in named)

    first, reached, spoiled = replay(0)
    if not spoiled:
        return None
    # With the last origin the shadows are the real values, so some origin is always found.
    last = first.count - 1
    chosen = (
        0 if reached else bisect.bisect(range(last), False, lo=1, key=lambda n: bool(replay(n)[1]))
    )
    return _finding(*replay(chosen)[:2])


def _arrays(traced: Trace) -> list[Any]:
    for path, x in zip(traced.input_paths, traced.inputs, strict=True):
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(f"find_nonfinite replays a call on real values, but {path} has none")
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in traced.inputs]


def _finding(run: Replay, results: tuple[str, ...]) -> NonfiniteOrigin:
    origin = run.origin
    assert origin is not None
    phase, operation = "backward" if run.in_derivative(origin) else "forward", origin.operation
    if origin.argument:
        message = f"{origin.argument} already holds {_amount(origin.made)}"
    else:
        subject = "a constant holds" if operation == "constant" else f"{operation} gives"
        message = f"{subject} {_amount(origin.made)}, in the {phase} pass"
    remedy = _REMEDIES.get(operation, "keep its inputs in a range where it is finite")
    inputs = tuple(map(_range, origin.operands or ()))
    return NonfiniteOrigin(
        kind=RunKind.NONFINITE,
        message=message,
        path=origin.argument,
        source=origin.source,
        notes=_notes(run, origin, inputs, results),
        help=_BACKWARD_REMEDY if phase == "backward" else remedy,
        operation=operation,
        phase=phase,
        turns=origin.turns,
        device=origin.device,
        inputs=inputs,
        results=results,
    )


def _notes(
    run: Replay, origin: Origin, inputs: Sequence[Range], results: Sequence[str]
) -> tuple[str, ...]:
    notes = [f"in loop turn {', then '.join(map(str, origin.turns))}"] if origin.turns else []
    if origin.device:
        notes.append("on the device at " + ", ".join(f"{axis}={i}" for axis, i in origin.device))
    notes += [f"input {index} is {operand}" for index, operand in enumerate(inputs[:_MOST_INPUTS])]
    if run.first_nan and not np.isnan(origin.made).any():
        *enclosing, eqn = run.first_nan
        source = equation_source(eqn, *enclosing)
        notes.append(f"{eqn.primitive.name} makes NaN of it" + (f" at {source}" if source else ""))
    return (*notes, f"it reaches {listed(results)}")


def _amount(x: Any) -> str:
    counts = {"NaN": np.isnan(x).sum(), "infinity": np.isinf(x).sum()}
    if x.size == 1:
        return "NaN" if counts["NaN"] else "infinity"
    parts = " and ".join(f"{name} in {count}" for name, count in counts.items() if count)
    return f"{parts} of {x.size} entries"


def _range(x: Any) -> Range:
    meta = TensorMeta.of(x)
    if not jnp.issubdtype(meta.dtype, jnp.number):
        return Range(str(meta), None, None, 0)
    host = np.asarray(x)
    host = np.abs(host) if np.iscomplexobj(host) else host.astype(np.float64)
    finite = host[np.isfinite(host)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    return Range(str(meta), low, high, host.size - finite.size)
