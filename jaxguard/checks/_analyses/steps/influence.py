"""What stands between each value and the loss: a smooth path, a `stop_gradient` or a step.

One search back from all the losses serves all parameters.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

from jaxguard._core.markers import GUARD_SCOPE
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Backward
from jaxguard.checks._analyses import ops, search

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "sign", "argmax", "argmin"})


def has_derivative(value: Value) -> bool:
    """Whether a gradient that reaches `value` goes on to its operands."""
    is_cut = value.op in _STEP_FUNCTIONS or value.op == "stop_gradient"
    return ops.is_float(value.dtype) and not is_cut


class _SmoothPaths(Backward[Value]):
    """For each value, one of the seeds that is computed from it by smooth operations."""

    def primitive(
        self, operation: Operation, results: Sequence[Value | None]
    ) -> Iterator[tuple[Value, Value]]:
        end = next(filter(None, results))
        for operand in operation.inputs:
            if has_derivative(operand) and not operand.is_backward:
                yield operand, end

    def join(self, first: Value, second: Value) -> Value:
        return first  # One seed is enough to point a finding at.

    def decides(self, fact: Value) -> None:
        return None


class Influence:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def is_smooth(self, value: Value) -> bool:
        """Whether a scalar at the end of a forward pass is a smooth function of `value`."""
        return value in self._behind_losses

    def is_frozen(self, value: Value) -> bool:
        """Whether `stop_gradient` cuts `value` off, and no accident explains its zero gradient."""
        if any(map(_freezes, value.users)):
            return True
        is_lost_otherwise = self.is_smooth(value) or value in self._behind_steps
        return value in self._behind_stops and not is_lost_otherwise

    def obstacle(self, value: Value) -> Value | None:
        """An operation with no derivative that `value` leads to."""
        return self._behind_steps.get(value) or self._behind_tests.get(value)

    @functools.cached_property
    def _behind_losses(self) -> dict[Value, Value]:
        outputs = set(self._graph.outputs)

        def is_loss(value: Value) -> bool:
            if value.shape or not has_derivative(value) or not value.is_forward:
                return False
            # `jax.grad` drops the loss, while `jax.value_and_grad` hands it out of the pass.
            if not value.users or value in outputs:
                return True
            return any(not (user.is_forward or user.is_backward) for user in value.users)

        computed = self._graph.values(*(op for op in self._graph.ops if op != "constant"))
        return _behind(filter(is_loss, computed))

    @functools.cached_property
    def _behind_stops(self) -> dict[Value, Value]:
        return _behind(filter(_freezes, self._graph.values("stop_gradient")))

    @functools.cached_property
    def _behind_steps(self) -> dict[Value, Value]:
        steps = self._graph.values(*_STEP_FUNCTIONS)
        steps += [cast for cast in self._graph.values(ops.CAST) if ops.is_integer(cast.dtype)]
        return _behind(step for step in steps if step.is_forward)

    @functools.cached_property
    def _behind_tests(self) -> dict[Value, Value]:
        choices = self._graph.values(*ops.COMPARISONS, "sort", "top_k")
        return _behind(choice for choice in choices if choice.is_forward)


def _freezes(value: Value) -> bool:
    """Whether `value` is a `stop_gradient` that the user wrote to freeze something."""
    # `guard` also stops the gradient of what it inspects, and a softmax that of its maximum.
    if value.op != "stop_gradient" or value.is_under(GUARD_SCOPE):
        return False
    return not search.is_maximum(value)


def _behind(ends: Iterable[Value]) -> dict[Value, Value]:
    """Each value of which one of `ends` is a smooth function, with that end."""
    return _SmoothPaths().solve({end: end for end in ends})
