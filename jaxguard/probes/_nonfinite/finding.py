"""The search for the first origin of a NaN or an infinity, and its finding."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import OriginKind
from jaxguard._core.meta import TensorMeta
from jaxguard._core.rendering import listed
from jaxguard._core.report import Report
from jaxguard._core.source import equation_source
from jaxguard._core.tracing import Trace, trace
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Phase, Value, phase_of
from jaxguard.probes._nonfinite.measuring import (
    NOT_MEASURED,
    Contents,
    Measurement,
    Measuring,
    on_the_first_device,
)
from jaxguard.probes._nonfinite.stamping import FOREIGN_REFERENCE, Stamping
from jaxguard.probes._nonfinite.timing import END_OF_TIME, Moment, Timetable
from jaxguard.probes._tapping import experimenting

is_inspecting = contextvars.ContextVar("is_inspecting", default=False)
"""Whether a watched function is traced on purpose now, so that needs no warning."""

_MOST_INPUTS = 3
# XLA would otherwise leave out a cast to a narrow type and back, and with it the overflow.
_COMPILER_OPTIONS = {"xla_allow_excess_precision": False}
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
class FiniteRange:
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
    inputs: tuple[FiniteRange, ...]
    results: tuple[str, ...]


def find_nonfinite(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Report:
    """Run `fn(*args, **kwargs)` again, and name the first operation that spoils a result.

    Values that are masked away before they reach a result are passed over. The report is empty if
    all results are finite. The arguments are left intact, even if `fn` donates them.

    Where two origins meet in one entry the earlier is blamed, unless that one is a mask: minus
    infinity, or an infinity that was written as a constant.

    It runs the call up to three times, compiled and with the callbacks that return something, and
    keeps four more bytes for each entry of a float array. XLA fuses that program differently, so a
    value at the very edge of overflow can differ from the step's. Through a sort, a window or a
    solve it follows whole axes, not single entries. It runs in one process, and refuses a `jax.Ref`
    that the function did not make.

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
    with experimenting():
        return _OriginSearch(body, inputs, targets).origin(paths)


class _Made(NamedTuple):
    """How many entries of an array are not finite."""

    nans: int
    infinities: int
    size: int

    @classmethod
    def of(cls, array: Any) -> "_Made":
        return cls(int(jnp.isnan(array).sum()), int(jnp.isinf(array).sum()), np.size(array))

    def __str__(self) -> str:
        if self.size <= 1:
            return "NaN" if self.nans else "infinity"
        counts = {"NaN": self.nans, "infinity": self.infinities}
        parts = " and ".join(f"{name} in {count}" for name, count in counts.items() if count)
        return f"{parts} of {self.size} entries"


class _OriginSearch:
    """Two compiled programs: one stamps the call, and one measures the operation that it finds."""

    def __init__(
        self, body: Body, inputs: Sequence[Any], targets: Sequence[str] | Mapping[int, str]
    ) -> None:
        self._timetable, self._inputs, self._targets = Timetable(body), list(inputs), targets
        self._names: list[str] = []
        self._constants: dict[int, Any] = {}
        self._stamp = jax.jit(self._earliest_stamps, compiler_options=_COMPILER_OPTIONS)

    def _earliest_stamps(self, inputs: list[Any], only_nans: Any) -> list[Any]:
        targets = self._targets
        run = Stamping(self._timetable, targets if isinstance(targets, Mapping) else (), only_nans)
        times, self._constants = run.earliest_in_results(inputs), run.constants
        if not isinstance(targets, Mapping):
            self._names = list(targets)
            return times
        self._names = [targets[site[-1]] for site in run.kept]
        return [END_OF_TIME - jnp.max(kept) for kept in run.kept.values()]

    def _times(self, *, only_nans: bool) -> list[tuple[str, int]]:
        """The earliest stamp in each target."""
        times = jax.device_get(self._stamp(self._inputs, np.bool_(only_nans)))
        return list(zip(self._names, map(int, times), strict=True))

    def _measure(self, moment: Moment) -> Measurement:
        def run(inputs: list[Any]) -> Any:
            measuring = Measuring(self._timetable, moment)
            measuring.run(self._timetable.body, inputs)
            return measuring.kept.get(moment.time, NOT_MEASURED)

        measured = jax.jit(run, compiler_options=_COMPILER_OPTIONS)(self._inputs)
        return on_the_first_device(jax.device_get(measured))

    def origin(self, paths: Sequence[str]) -> NonfiniteOrigin | None:
        times = self._times(only_nans=False)
        first = min((time for _, time in times), default=END_OF_TIME)
        if first == END_OF_TIME:
            return None
        results = tuple(dict.fromkeys(name for name, time in times if time == first))
        if first < len(paths):
            made = _Made.of(self._inputs[first])
            found = _finding(f"{paths[first]} already holds {made}", "argument", path=paths[first])
        else:
            found, made = self._of_equation(self._timetable.moment(first))
        notes = list(found.notes)
        if not made.nans:
            notes += self._where_it_became_nan(max(first, len(paths) - 1), results)
        notes.append(f"it reaches {listed(results)}")
        return dataclasses.replace(found, notes=tuple(notes), results=results)

    def _where_it_became_nan(self, after: int, results: Sequence[str]) -> list[str]:
        time = min(time for name, time in self._times(only_nans=True) if name in results)
        if not after < time < END_OF_TIME:
            return []
        moment = self._timetable.moment(time)
        place = f" at {source}" if (source := _source(moment)) else ""
        return [f"{moment.eqn.primitive.name} makes NaN of it{place}"]

    def _of_equation(self, moment: Moment) -> tuple[NonfiniteOrigin, _Made]:
        phase = "backward" if _is_in_derivative(self._timetable.body, moment) else "forward"
        place: Any = {"phase": phase, "source": _source(moment), "turns": moment.turns}
        eqn, constants = moment.eqn, self._constants
        measured = NOT_MEASURED if moment.is_constant else self._measure(moment)
        # A constant that a jaxpr returns has the time of whatever came just before.
        if moment.is_constant or (not measured.happened and id(None) in constants):
            made = _Made.of(constants.get(id(eqn), constants.get(id(None))))
            return _finding(f"a constant holds {made}", "constant", **place), made

        operation, made = versions.primitive_name(eqn), _Made(0, 0, 0)
        # XLA fuses the two runs differently, so an overflow by a hair may not come back.
        if measured.happened:
            for each, atom in zip(measured.results, eqn.outvars or eqn.invars, strict=False):
                if each and not made.nans + made.infinities:
                    size = math.prod(versions.held_aval(atom.aval).shape)
                    made = _Made(int(each.nans), int(each.infinities), size)
            place["turns"] = tuple(map(int, measured.turns))
            place["device"] = tuple((axis, int(i)) for axis, i in measured.device.items())
            place["inputs"] = tuple(map(_range, (x.aval for x in eqn.invars), measured.inputs))
        return _finding(f"{operation} gives {made}", operation, **place), made


def _arrays(traced: Trace) -> list[Any]:
    for path, x in zip(traced.input_paths, traced.inputs, strict=True):
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(f"find_nonfinite replays a call on real values, but {path} has none")
        if isinstance(x, jax.Ref):
            raise TypeError(FOREIGN_REFERENCE)
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in traced.inputs]


def _source(moment: Moment) -> Source | None:
    return equation_source(moment.eqn, *moment.enclosing)


def _is_in_derivative(body: Body, moment: Moment) -> bool:
    """Whether it is part of a derivative, wherever JAX computes it.

    It computes some parts during the forward pass, such as the `0.5 / y` of a square root.
    """
    phase = phase_of(*moment.enclosing, moment.eqn)
    if phase is Phase.PLAIN or phase is Phase.BACKWARD:
        return phase is Phase.BACKWARD
    graph = Graph(body)
    alike = graph.values(versions.primitive_name(moment.eqn))
    if phase is Phase.FORWARD:
        values = [value for value in alike if value.eqn is moment.eqn]
        return bool(values) and not _ends_forward(values, graph)
    # What remat computes again belongs to the forward pass if that computed it too.
    source = _source(moment)
    twins = [value for value in alike if not value.is_backward and value.source == source]
    return not _ends_forward(twins, graph)


def _ends_forward(values: Sequence[Value], graph: Graph) -> bool:
    """Whether they lead to a result, or to the loss that `jax.grad` drops, by no backward pass."""
    outputs = set(graph.outputs)
    later = reach(values, lambda value: [user for user in value.users if not user.is_backward])
    return any(value in outputs or not value.users for value in later)


def _finding(
    message: str,
    operation: str,
    *,
    path: str | None = None,
    source: Source | None = None,
    phase: str = "forward",
    turns: tuple[int, ...] = (),
    device: tuple[tuple[str, int], ...] = (),
    inputs: tuple[FiniteRange, ...] = (),
) -> NonfiniteOrigin:
    notes = [f"in loop turn {', then '.join(map(str, turns))}"] if turns else []
    if device:
        notes.append("on the device at " + ", ".join(f"{axis}={i}" for axis, i in device))
    notes += [f"input {index} is {operand}" for index, operand in enumerate(inputs[:_MOST_INPUTS])]
    remedy = _REMEDIES.get(operation, "keep its inputs in a range where it is finite")
    return NonfiniteOrigin(
        kind=OriginKind.NONFINITE,
        message=message if path else f"{message}, in the {phase} pass",
        path=path,
        source=source,
        notes=tuple(notes),
        help=_BACKWARD_REMEDY if phase == "backward" else remedy,
        operation=operation,
        phase=phase,
        turns=turns,
        device=device,
        inputs=inputs,
        results=(),
    )


def _range(aval: Any, held: Contents | None) -> FiniteRange:
    aval = versions.held_aval(aval)
    name = str(TensorMeta(aval.dtype, aval.shape))
    if held is None:
        return FiniteRange(name, None, None, 0)
    low, high = (float(held.low), float(held.high)) if held.low <= held.high else (None, None)
    return FiniteRange(name, low, high, int(held.nans + held.infinities))
