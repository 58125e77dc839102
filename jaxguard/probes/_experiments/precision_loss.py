"""Run a step beside the same program in float32, and find where the two part.

Rounding alone makes many intermediates differ, harmlessly. So the runs are first compared only
where an error counts: at matmuls, gradients and results. From one that is grossly off, the error is
followed back to the operation at which it jumps.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir import primitives
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value, Wire
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.source.places import place
from jaxguard.probes._experiments.lost_updates import rounded_away
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._lockstep import Lockstep, Runs
from jaxguard.probes._subject import Inputs, Subject, ancestors, descendants
from jaxguard.probes._tapping import has_equation
from jaxguard.probes._widening import is_narrow, widened

# Right programs in bfloat16 are up to a few percent off. Each cast to float8 adds as much.
_HARMFUL, _GROSS, _GROSS_IN_8_BITS = 0.1, 0.2, 0.5
_JUMP = 4
_MASK_FILL = -1e4
_STEPS = frozenset({"round", "floor", "ceil", "sign"})
_DECISIONS = ops.COMPARISONS | _STEPS | {"argmax", "argmin", "top_k", "sort", ops.CAST}


class _Error(NamedTuple):
    """How a value compares with its twin in float32. Magnitudes are root mean squares."""

    size: float
    true: float
    got: float
    nonfinite: int


Errors = Mapping[Value, _Error]


def run(subject: Subject) -> tuple[str, list[Measured]]:
    values = [value for each in subject.graph.operations for value in each.results]
    narrow = [value for value in values if is_narrow(value.dtype) and has_equation(value)]
    if not narrow:
        raise NotApplicableError("it computes nothing in fewer than 32 bits")
    affected = descendants(narrow) - subject.after_callbacks
    checked = [value for value in _checkpoints(subject) if value in affected]
    errors = _compare(subject, checked)
    suspects = [value for value in errors if _is_suspect(subject, value, errors[value])]
    detail = f"{len(errors)} values compared with float32"
    # All that follows a fault is off because of it, so one finding is all that can be trusted.
    finding = _first_jump(subject, suspects, narrow) if suspects else None
    finding = finding or rounded_away(subject)
    return detail, [finding] if finding else []


def _first_jump(subject: Subject, suspects: list[Value], narrow: list[Value]) -> Measured | None:
    errors = _compare(subject, ancestors(suspects))
    has_8_bits = any(jax.dtypes.itemsize_bits(value.dtype) == 8 for value in narrow)
    gross = _GROSS_IN_8_BITS if has_8_bits else _GROSS
    for suspect in suspects:
        trail = _trail(suspect, errors)
        origin = _origin(trail, errors)
        peak = max(errors[value].size for value in trail)
        if origin and peak >= gross and _is_harm(subject, origin, suspect, errors):
            return _finding(subject, origin, suspect, errors)
    return None


def _checkpoints(subject: Subject) -> list[Value]:
    graph, later = subject.graph, subject.after_backward
    layers = [matmul for matmul in graph.values(*ops.MATMULS) if matmul not in later]
    used = ancestors([*graph.outputs, *subject.objectives])
    found = [value for layer in layers if layer in used for value in (*layer.inputs, layer)]
    found += [*subject.objectives, *subject.gradients]
    # An optimizer is looked at only if it keeps narrow moments. Its update doubles the memory.
    roots = graph.values("sqrt", "rsqrt")
    has_narrow_moments = any(is_narrow(x.dtype) and not x.is_backward and x in later for x in roots)
    found += [value for value in graph.outputs if has_narrow_moments or value not in later]
    return [computed for value in found for computed in _computed(value)]


def _computed(value: Value) -> list[Value]:
    """`value`, or what it is on the other side of a loop's or a branch's edge."""
    found = reach([value], lambda each: each.inputs if isinstance(each, Wire) else ())
    return [each for each in found if has_equation(each) and ops.is_float(each.dtype)]


def _compare(subject: Subject, values: Iterable[Value]) -> Errors:
    floats = {value for value in values if has_equation(value) and ops.is_float(value.dtype)}
    ordered = sorted(floats, key=lambda value: value.order)

    def compare(inputs: Inputs) -> list[Any]:
        lockstep = Lockstep(False, True)
        # A near tie falls either way, in a ReLU or a router. That is no loss of precision.
        for operation in subject.graph.named(*_DECISIONS):
            if any(operand in subject.activations for operand in operation.inputs):
                is_step = operation.name in _STEPS
                lockstep.edit_results(operation.results[0], _stepped if is_step else _decided)
        for value in ordered:
            lockstep.tap(value, _sums)
        lockstep.start(subject.body, inputs, inputs)
        kept = lockstep.kept
        return [kept[value] for value in ordered]

    # XLA would otherwise skip roundings, and differently for each set of taps.
    compiled = jax.jit(compare, compiler_options={"xla_allow_excess_precision": False})
    sums = jax.device_get(compiled(subject.inputs))
    return {value: _error(value, each) for value, each in zip(ordered, sums, strict=True)}


def _decided(results: list[Runs]) -> list[Runs]:
    return [runs if ops.is_float(runs[0].dtype) else (runs[0], runs[0]) for runs in results]


def _stepped(results: list[Runs]) -> list[Runs]:
    return [(narrow, widened(narrow)) for narrow, _ in results]


def _sums(runs: Runs) -> Any:
    got, true = (jnp.asarray(array, jnp.float32) for array in runs)
    # What a mask fills in means "never", whether it is -1e9 or has become an infinity.
    counts = jnp.isfinite(true) & ~((true < _MASK_FILL) & (got < 2 * _MASK_FILL))
    is_lost = counts & ~jnp.isfinite(got)
    got, true = jnp.where(counts & ~is_lost, got, 0), jnp.where(counts, true, 0)
    terms = jnp.square(got - true), jnp.square(true), jnp.square(got), is_lost.astype(jnp.float32)
    return jnp.stack([jnp.sum(term) for term in terms])


def _error(value: Value, sums: Any) -> _Error:
    rows = sums.reshape(-1, 4).astype(float)
    gap, true, got, nonfinite = rows.sum(0)
    count = max(len(rows) * ops.size(value.shape), 1)
    size = math.sqrt(gap / true) if true else math.inf * bool(gap)
    if math.isnan(size):
        size = 0
    size = max(size, 1) if nonfinite else size
    return _Error(size, math.sqrt(true / count), math.sqrt(got / count), int(nonfinite))


def _is_suspect(subject: Subject, value: Value, error: _Error) -> bool:
    # A gradient that is 0 in theory, as that of a key's bias, is nothing but rounding.
    is_noise = value in subject.after_backward and error.got > 10 * error.true
    return error.size >= _HARMFUL and not is_noise


def _operands(value: Value, errors: Errors) -> list[Value]:
    return [each for operand in value.inputs for each in _computed(operand) if each in errors]


def _trail(suspect: Value, errors: Errors) -> list[Value]:
    """From `suspect` back along the operands that bring the error, for as long as one does."""
    trail = {suspect: None}
    value = suspect
    while operands := [each for each in _operands(value, errors) if each not in trail]:
        worst = max(operands, key=lambda operand: errors[operand].size)
        if errors[worst].size < min(errors[value].size, 1) / _JUMP:
            break
        trail[value := worst] = None
    return list(trail)


def _origin(trail: list[Value], errors: Errors) -> Value | None:
    """Where the error jumps. One that grows bit by bit is a deep network's nature."""
    if errors[trail[-1]].size >= _HARMFUL / 2:
        return trail[-1]
    # Only underflow sets in gradually, as gradients shrink from layer to layer.
    lost = [value for value in trail if errors[value].size >= _HARMFUL]
    return next((value for value in reversed(lost) if _underflows(value, errors)), None)


def _underflows(value: Value, errors: Errors) -> bool:
    return is_narrow(value.dtype) and errors[value].true < float(jnp.finfo(value.dtype).tiny)


def _remainder(value: Value, errors: Errors) -> float:
    """How much a sum leaves of its terms, where terms of random signs would leave 1."""
    sizes = [errors[operand].true for operand in _operands(value, errors)]
    if not sizes:
        return 1
    if value.op in ops.SUMS:
        expected = max(sizes)
    elif value.op == "reduce_sum":
        terms = ops.size(value.inputs[0].shape) / ops.size(value.shape)
        expected = sizes[0] * math.sqrt(terms)
    elif value.op in ops.MATMULS and len(sizes) == 2:
        expected = math.prod(sizes)
    else:
        return 1
    return errors[value].true / expected if expected else 1


def _is_harm(subject: Subject, origin: Value, suspect: Value, errors: Errors) -> bool:
    remainder, error = _remainder(origin, errors), errors[origin]
    if not error.true or remainder < 1e-6:
        return False  # It extracts a rounding error on purpose, as a compensated sum does.
    if origin in subject.after_backward:
        if error.nonfinite:
            # A dynamic loss scale starts too high, and the step skips what overflows.
            tests = subject.graph.values("is_finite")
            return not any(test in subject.after_backward for test in tests)
        if not origin.is_backward:
            return _underflows(origin, errors)  # Adam amplifies the signs of tiny gradients.
        return remainder > 0.2
    # A mean or a divergence near 0 has few right digits in any precision.
    return ops.size(suspect.shape) > 1 or remainder > 0.2 or bool(error.nonfinite)


def _blamed(origin: Value, errors: Errors) -> Value:
    """The operation that rounds, where `origin` only magnifies what that has lost."""
    value = origin
    magnifies = origin.op in primitives.UNARY and not errors[origin].nonfinite
    magnifies = magnifies and not _underflows(origin, errors)
    while magnifies or not is_narrow(value.dtype) or value.op in ops.RESHAPES:
        operands = [x for x in _operands(value, errors) if errors[x].size and x.order < value.order]
        if not operands:
            break
        value, magnifies = max(operands, key=lambda operand: errors[operand].size), False
    return value


def _finding(subject: Subject, origin: Value, suspect: Value, errors: Errors) -> Measured:
    error, blamed = errors[origin], _blamed(origin, errors)
    what = f"the gradient {origin}" if origin.is_backward else str(origin)
    remedy = "compute this in float32, and cast only the result"
    if error.nonfinite:
        message = f"`{origin.op}` gives {what} with {error.nonfinite:,} entries that are not finite"
        message += ", and none in float32"
    elif _underflows(origin, errors):
        message = f"`{origin.op}` underflows: {what} is {percent(error.size)} off from float32"
        remedy = "scale the loss, or use bfloat16" if origin.is_backward else remedy
    else:
        message = f"`{origin.op}` gives {what}, which is {percent(error.size)} off from float32"

    notes = [f"in float32 its entries are about {error.true:.3g}"]
    if blamed is not origin:
        lost = percent(errors[blamed].size)
        notes.append(f"it magnifies the rounding of `{blamed.op}` to {blamed}, which is {lost}")
    if suspect is not origin:
        reached = "a gradient" if suspect in subject.after_backward else "a later value"
        notes.append(f"{reached}, {suspect}, is then {percent(errors[suspect].size)} off")
    return Measured(
        kind=ProbeKind.PRECISION_LOSS,
        message=message,
        size=error.size,
        source=place(blamed)["source"],
        operation=blamed.op,
        notes=tuple(notes),
        help=remedy,
    )
