"""Arrays that are clipped, and then dropped or only measured."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._program import Program

_LIMITS = frozenset({"min", "max", "clamp"}) | ops.CHOICES
_SCALINGS = ops.COPIES | {"mul", "div"}
_LIMITING = _SCALINGS | _LIMITS
_SUMMING = ops.COPIES | ops.SHARD_SUMS | ops.JOINS | {"add", "reduce_sum", "sqrt", "real"}


class Clip(NamedTuple):
    """A clipped array, and the one that it was made from."""

    clipped: Value
    whole: Value


def unused(dead_ends: Sequence[Value], program: Program) -> Iterator[Clip]:
    """The clips whose results go nowhere, or into a norm that is returned and nowhere else."""
    for end in dead_ends:
        if clip := _clip(end, ()):
            yield clip
    if not program.differentiates:
        return
    for square in filter(None, map(_first_square, program.graph.outputs)):
        measured = _only_measured(square, program)
        if any(map(_replaces_entries, measured)):
            continue  # A metric may leave out the NaNs.
        clip = _clip(square.inputs[0], measured)
        # The metric may repeat what the optimizer does by itself.
        if clip and not _is_limited_again(clip.whole, measured):
            yield clip


def _clip(end: Value, measured: Collection[Value]) -> Clip | None:
    """The clip that ends in `end`, if there is one. The values in `measured` count as unused."""
    if end.op not in _LIMITING or not end.shape or end.phase is not Phase.PLAIN:
        return None

    def is_used(value: Value) -> bool:
        return value.is_live and value not in measured

    def earlier(step: Value) -> Sequence[Value]:
        return () if is_used(step) else _limited_operands(step)

    # The way back ends at the array that the step does use, of which there must be just one.
    steps = list(search.reach([end], earlier))
    wholes = [step for step in steps if is_used(step) and step.shape == end.shape]
    if len(wholes) != 1:
        return None
    is_clipped = any(_limits(step, wholes[0]) for step in steps if not is_used(step))
    return Clip(end, wholes[0]) if is_clipped else None


def _limited_operands(value: Value) -> Sequence[Value]:
    """The operands of which `value` is a clipped, a chosen or a scaled version."""
    if value.op not in _LIMITING:
        return ()
    operands = value.inputs[1:] if value.op in ops.CHOICES else value.inputs
    # A factor comes from a norm, which leads to every other gradient.
    return [x for x in operands if ops.size(ops.original(x).shape) == ops.size(value.shape)]


def _limits(step: Value, whole: Value) -> bool:
    """Whether `step` clips `whole`, or scales it as `g * minimum(1, limit / norm)` does."""
    if step.op in _LIMITS:
        return True
    for factor in step.inputs:
        if factor is whole:
            continue
        if any(part.op in _LIMITS for part in search.upstream(factor, _SCALINGS)):
            return True
    return False


def _first_square(norm: Value) -> Value | None:
    """The square of one of the arrays that `norm` measures. A tree's leaves are clipped alike."""
    if ops.original(norm).op != "sqrt":
        return None
    return next(filter(ops.squared, search.upstream(norm, _SUMMING)), None)


def _only_measured(square: Value, program: Program) -> set[Value]:
    """`square`, and the steps of a clipping before it that nothing else needs."""
    measured, outputs = {square}, set(program.graph.outputs)
    earlier = search.reach([square.inputs[0]], _limited_operands)
    for value in sorted(earlier, key=lambda each: -each.order):  # Users come first.
        if value not in outputs and all(x in measured for x in value.users if x.is_live):
            measured.add(value)
    return measured


def _replaces_entries(step: Value) -> bool:
    """Whether `step` is like `where(isfinite(g), g, 0)`."""
    return step.op in ops.CHOICES and any(map(ops.is_literal, step.inputs[1:]))


def _is_limited_again(whole: Value, measured: Collection[Value]) -> bool:
    """Whether the array is also clipped on its way into the optimizer."""

    def later(value: Value) -> list[Value]:
        users = [user for user in value.users if user.is_live and user not in measured]
        return [user for user in users if user.op in _LIMITING or user.op in ops.SHARD_SUMS]

    return any(_limits(step, whole) for step in search.reach(later(whole), later))
