"""Searches of the graph.

A search ends where the structure ends it, never after some number of steps. So that a strange
program cannot make a check take for ever, each rule has an allowance of steps that grows with the
program. A rule that spends it gives up aloud.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from jaxguard._ir import graph
from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value, Wire
from jaxguard.checks._analyses import ops

Answers = TypeVar("Answers")

_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and"})
_WITHIN_AN_EXPRESSION = ops.ENTRYWISE | ops.PICKS | ops.JOINS | _REDUCTIONS
_OF_ONE_VARIABLE = ops.ENTRYWISE | _REDUCTIONS | {"bitcast_convert_type"}


class GaveUpError(Exception):
    """A rule's searches have spent its allowance."""


@dataclasses.dataclass
class _Allowance:
    steps: float = math.inf
    answers: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextlib.contextmanager
def allowing(steps: int) -> Iterator[None]:
    token = _allowance.set(_Allowance(steps))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend(steps: int) -> None:
    """Count the steps of a search that does not go through `reach`."""
    if allowance := _allowance.get(None):
        allowance.steps -= steps
        if allowance.steps < 0:
            raise GaveUpError


def remembered(make: Callable[[], Answers]) -> Answers:
    """What `make()` gave earlier in this rule: a table that all its searches share."""
    allowance = _allowance.get(None)
    if allowance is None:
        return make()
    if make not in allowance.answers:
        allowance.answers[make] = make()
    answers: Answers = allowance.answers[make]
    return answers


def reach(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """`starts`, and all that repeated `step`s lead to, nearest first."""
    for value in graph.reach(starts, step):
        spend(1)
        yield value


def downstream(value: Value, through: Collection[str]) -> Iterator[Value]:
    """`value`, and what is computed from it by these operations alone."""
    return reach([value], lambda each: [user for user in each.users if user.op in through])


def upstream(value: Value, through: Collection[str]) -> Iterator[Value]:
    """`value`, and the operands of each of these operations on the way back from it."""
    return reach([value], lambda each: each.inputs if each.op in through else ())


def uses(value: Value, through: Collection[str] = ops.COPIES) -> Iterator[Value]:
    """Each user of `value`, or of a copy that these operations make of it."""
    for copy in downstream(value, through):
        for user in copy.users:
            if user.op not in through:
                yield user


def is_read(value: Value) -> bool:
    """Whether a differentiated function uses it, as it does a parameter."""
    return any(user.is_forward for user in uses(value))


def expression(value: Value) -> Iterator[Value]:
    """`value` and what it is computed from, back to the arguments, the loops and the matmuls.

    Literal numbers are left out, and so is the index of what is looked up in an argument.
    """

    def operands(later: Value) -> Sequence[Value]:
        if later.op in ops.PICKS and ops.original(later.inputs[0]).op == "input":
            return later.inputs[:1]
        return later.inputs if later.op in _WITHIN_AN_EXPRESSION else ()

    return (each for each in reach([value], operands) if not ops.is_literal(each))


def chain(value: Value) -> Iterator[Value]:
    """`value`, and back from it for as long as each step has one variable, as in `abs(x) * 2`."""
    while True:
        yield value
        if value.op not in _OF_ONE_VARIABLE:
            return
        variables = {operand for operand in value.inputs if not ops.is_literal(operand)}
        if len(variables) != 1:
            return
        spend(1)
        (value,) = variables


def are_twins(first: Value, second: Value) -> bool:
    """Whether they are one value, or the same operations make both from the same arguments.

    A network that is called twice on one input leaves two copies of itself in the graph.
    """
    pairs = [(first, second)]
    seen = set(pairs)
    for pair in pairs:
        spend(1)
        ours, theirs = map(_without_stop_gradient, pair)
        if ours is theirs:
            continue
        if not _are_same_step(ours, theirs):
            return False
        operands = set(zip(ours.inputs, theirs.inputs, strict=True)) - seen
        seen |= operands
        pairs += operands
    return True


def _without_stop_gradient(value: Value) -> Value:
    while value.op == "stop_gradient":
        value = value.inputs[0]
    return value


def _are_same_step(ours: Value, theirs: Value) -> bool:
    if (ours.op, ours.shape, len(ours.inputs)) != (theirs.op, theirs.shape, len(theirs.inputs)):
        return False
    if ours.op == "constant":
        return ours.data is theirs.data if ours.shape else literal(ours) == literal(theirs)
    if ours.op == "input":
        return False
    if isinstance(ours, Wire):  # Its parameters only name the loop that it lies in.
        return True
    if ours.operation.results.index(ours) != theirs.operation.results.index(theirs):
        return False
    # Parameters may hold arrays, which `==` cannot compare.
    return str(ours.params) == str(theirs.params)


def is_maximum(value: Value) -> bool:
    """Whether it is the `max(x)` that a softmax or a log-sum-exp takes off."""
    *steps, last = chain(value)
    if any(step.op == "reduce_max" for step in steps):
        return True
    # JAX replaces a maximum that is not finite, and an online softmax keeps a running one.
    if last.op in ("select_n", "max"):
        return any(step.op == "reduce_max" for case in last.inputs for step in chain(case))
    return False


def is_shifted_by_maximum(value: Value) -> bool:
    """Whether it is `x - max(x)`."""
    return value.op == "sub" and is_maximum(value.inputs[1])


def is_guarded(value: Value, cause: Value) -> bool:
    """Whether a condition on what `cause` is computed from can skip or discard `value`."""
    conditions = [scope.condition for scope in value.scope.chain if not scope.is_loop]
    for later in downstream(value, ops.ENTRYWISE):
        # A `where` inside the same function of JAX's is not the user's guard.
        is_own = value.scope.library is not None and later.scope.library is value.scope.library
        if later.op == "select_n" and not is_own:
            conditions.append(later.inputs[0])
        elif later.op == "mul":
            # `x * mask` discards as a `where` does.
            conditions += [mask for mask in later.inputs if ops.original(mask).dtype == bool]

    related = set(expression(cause))
    for condition in filter(None, conditions):
        tested = set(expression(condition))
        # A test of the result itself comes too late.
        if value not in tested and not related.isdisjoint(tested):
            return True
    return False
