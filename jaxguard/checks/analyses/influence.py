"""What stands between each value and the loss. One search serves all parameters."""

import functools
from collections.abc import Iterable, Iterator

from jaxguard._core import versions
from jaxguard._core.markers import GUARD_SCOPE
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Graph, Value, reach

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "sign", "argmax", "argmin"})


class Influence:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def is_smooth(self, value: Value) -> bool:
        """Whether a scalar at the end of a forward pass is a smooth function of `value`."""
        return value in self._behind_losses

    def is_frozen(self, value: Value) -> bool:
        """Whether `stop_gradient` cuts it off, and no more likely an accident does."""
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

        def is_end(value: Value) -> bool:
            leaves = any(not user.is_under(versions.FORWARD_PASS) for user in value.users)
            return leaves or value in outputs or not value.users

        computed = self._graph.values(*(op for op in self._graph.ops if op != "constant"))
        scalars = (value for value in computed if not value.shape and _has_derivative(value))
        return _behind(value for value in scalars if value.is_forward and is_end(value))

    @functools.cached_property
    def _behind_stops(self) -> dict[Value, Value]:
        return _behind(filter(_freezes, self._graph.values("stop_gradient")))

    @functools.cached_property
    def _behind_steps(self) -> dict[Value, Value]:
        casts = [cast for cast in self._graph.values(ops.CAST) if ops.is_integer(cast.dtype)]
        return _behind(v for v in self._graph.values(*_STEP_FUNCTIONS) + casts if v.is_forward)

    @functools.cached_property
    def _behind_tests(self) -> dict[Value, Value]:
        choices = self._graph.values(*ops.COMPARISONS, "sort", "top_k")
        return _behind(value for value in choices if value.is_forward)


def _freezes(value: Value) -> bool:
    """A softmax also stops the gradient of its maximum, and `guard` that of what it inspects."""
    if value.op != "stop_gradient" or value.is_under(GUARD_SCOPE):
        return False
    return all(each.op != "reduce_max" for each in ops.ancestry(value, 6))


def _has_derivative(value: Value) -> bool:
    is_cut = value.op in _STEP_FUNCTIONS or value.op == "stop_gradient"
    return ops.is_float(value.dtype) and not is_cut


def _behind(ends: Iterable[Value]) -> dict[Value, Value]:
    """Each value that one of `ends` is computed from by smooth operations, with that end."""
    found: dict[Value, Value] = {}

    def operands(value: Value) -> Iterator[Value]:
        new = (operand for operand in value.inputs if operand not in found)
        return (operand for operand in new if _has_derivative(operand) and not operand.is_backward)

    for end in ends:
        found.update(dict.fromkeys(reach([end], operands), end))
    return found
