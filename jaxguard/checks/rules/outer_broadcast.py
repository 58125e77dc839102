"""An `(N, 1)` array meets an `(N,)` or a `(1, N)` one, and the `(N, N)` result is summed.

The loss then compares every example with every other, and is still a plausible scalar.

Left alone: a new axis or a transpose on both sides or on the same line, an array against itself,
nested `vmap`, a parameter such as a bias, a ranking loss over a new axis, and a result that meets a
real matrix, or is reduced along one axis and then goes through a function, as a mixture's does.

Bad:

```python
def loss(w, x, y):
    return jnp.mean((x @ w - y) ** 2)

report = jg.check(jax.grad(loss), jnp.ones((3, 1)), jnp.ones((8, 3)), jnp.ones(8))
```

Good:

```python
def loss(w, x, y):
    return jnp.mean(((x @ w)[:, 0] - y) ** 2)

report = jg.check(jax.grad(loss), jnp.ones((3, 1)), jnp.ones((8, 3)), jnp.ones(8))
```
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jaxguard._core import versions
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_OPERATIONS = {
    "add": "adding {1} to {0}",
    "sub": "subtracting {1} from {0}",
    "mul": "multiplying {0} by {1}",
    "div": "dividing {0} by {1}",
}
_LINEAR = ops.COPIES | ops.SUMS | {"mul", "div", "neg", "select_n"}
_SEARCHES = frozenset({"reduce_max", "reduce_min", "argmax", "argmin"})
_AVERAGED = ops.ELEMENTWISE | ops.COPIES | ops.JOINS | {"merge", "reduce_sum"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OuterBroadcast(Suspicion):
    shape: tuple[Any, ...]


@rule(RuleKind.OUTER_BROADCAST)
def find(program: Program) -> Iterator[Suspicion]:
    for value in program.graph.values(*ops.BINARY, "select_n"):
        if len(value.shape) < 2 or sum(map(_may_be_flat, value.inputs)) < 2 or value.is_backward:
            continue
        for first, second, length in _accidents(value, program):
            if _is_summed(value, length):
                first, second = _as_written(first, value), _as_written(second, value)
                operation = _OPERATIONS.get(value.op, "combining {0} with {1}")
                yield OuterBroadcast(
                    kind=RuleKind.OUTER_BROADCAST,
                    message=f"{operation.format(first, second)} gives {value}",
                    source=value.source,
                    path=program.path(first) or program.path(second),
                    notes=(
                        f"each of {length} entries meets all {length}, and the result is summed",
                    ),
                    help="give both the same shape, with `x[..., 0]` or `y[..., None]`",
                    shape=value.shape,
                )


def _may_be_flat(operand: Value) -> bool:
    return 1 in operand.shape or (
        bool(operand.shape) and operand.op in ("broadcast_in_dim", ops.CAST)
    )


def _accidents(value: Value, program: Program) -> Iterator[tuple[Value, Value, int]]:
    """Operands that each vary along one of two axes of one length, and were not meant to."""
    arrays = [operand for operand in value.inputs if operand.shape]
    axes = [axis for axis, length in enumerate(value.shape) if length != 1]
    flat = {operand: {axis: _flattener(operand, axis) for axis in axes} for operand in arrays}
    for (a, b), (i, j) in itertools.product(
        itertools.combinations(arrays, 2), itertools.permutations(axes, 2)
    ):
        if value.shape[i] != value.shape[j] or flat[a][i] or flat[b][j]:
            continue
        by_a, by_b = flat[a][j], flat[b][i]
        if not (by_a and by_b) or _is_meant(value, (by_a, by_b), program):
            continue
        if not _is_table(a, b, program):
            yield a, b, value.shape[i]


def _flattener(value: Value, axis: int) -> Value | None:
    """Where `axis` came from, if `value` is the same all along it."""
    while True:
        if value.op == "broadcast_in_dim":
            kept = list(value.params["broadcast_dimensions"])
            if axis not in kept:
                return value
            value, axis = value.inputs[0], kept.index(axis)
        elif value.shape[axis] != 1 and value.op != ops.CAST:
            return None
        elif value.op in ops.ELEMENTWISE:
            arrays = [operand for operand in value.inputs if operand.shape]
            if not arrays:
                return value
            value = max(arrays, key=lambda operand: ops.size(operand.shape))
        else:
            return value


def _is_same_call(first: Value, second: Value) -> bool:
    a, b = intent.written(first), intent.written(second)
    return a is not None and b is not None and a.source_info.traceback is b.source_info.traceback


def _is_meant(value: Value, flatteners: tuple[Value, Value], program: Program) -> bool:
    earlier = [each for each in flatteners if not _is_same_call(each, value)]
    explicit = list(filter(_is_explicit, earlier))
    if not earlier or len(explicit) == 2:  # Only vmap gives a new axis to both operands.
        return True
    # The sum of an outer product is a product of sums, which nobody computes this way.
    if value.op == "mul" and any(user.op == "reduce_sum" for user, _ in ops.uses(value)):
        return False
    new_axes = [each.source for each in explicit if each.op != "reshape"]
    return value.source in new_axes or (bool(new_axes) and _is_ranked(value, program))


def _is_ranked(difference: Value, program: Program) -> bool:
    """Whether only one sign of it costs, as in a hinge or a softplus. An error costs either way."""
    near = reach([difference], lambda each: each.users if each.op in _LINEAR else (), 12)
    return difference.op == "sub" and any(
        each.op == "logistic"
        or (each.op == "max" and 0 in map(program.ranges.constant, each.inputs))
        for each in near
    )


def _is_explicit(flattener: Value) -> bool:
    """Whether someone wrote this new axis, transpose or reshape."""
    functions = intent.jax_functions(flattener)
    if flattener.op in ("transpose", "reshape"):
        return not flattener.scope.library and versions.BATCHING_FRAMES.isdisjoint(functions)
    return flattener.op == "broadcast_in_dim" and bool(versions.NEW_AXIS_FRAMES & functions)


def _is_table(a: Value, b: Value, program: Program) -> bool:
    """Whether an array meets itself, a range of positions or a parameter."""
    origins = {ops.original(a), ops.original(b)}
    if len(origins) == 1 or any(origin.op == "iota" for origin in origins):
        return True
    trained = [slot.old for slot in program.state]
    for place, result in enumerate(program.graph.outputs):
        if result.is_backward and len(result.shape) == 1:
            trained += program.namesakes(place)
    return not origins.isdisjoint(trained)


def _is_summed(outer: Value, length: Any) -> bool:
    """Whether both axes are summed, and nothing on the way needs a matrix."""
    queue, axes_left, is_summed = [outer], {outer: 2}, False
    for value in queue:
        for user in value.users:
            if user in axes_left or user.is_backward:
                continue
            is_search = user.op in _SEARCHES and bool(user.shape)
            if is_search or (
                user.op in _AVERAGED and any(_is_matrix(x, outer) for x in user.inputs)
            ):
                return False
            left = axes_left[value]
            has_lost_both = len(user.shape) <= len(outer.shape) - 2 and length not in user.shape
            if user.op in ("reduce_sum", "dot_general") and has_lost_both:
                left = 0
            elif user.op == "reduce_sum":
                left -= [value.shape[axis] for axis in user.params["axes"]].count(length)
            elif user.op != "slice" and user.op not in (_LINEAR if left == 1 else _AVERAGED):
                continue
            is_summed |= left <= 0
            if left > 0:
                axes_left[user] = left
                queue.append(user)
    return is_summed


def _is_matrix(value: Value, outer: Value) -> bool:
    """Whether `value` has as many entries of its own as `outer` has by broadcasting."""
    through = _AVERAGED - {"reduce_sum"}
    parts = reach([value], lambda v: v.inputs if v.op in through and v is not outer else (), 32)
    return any(
        p.op not in through and ops.size(p.shape) >= ops.size(outer.shape) > 1 for p in parts
    )


def _as_written(operand: Value, value: Value) -> Value:
    while operand.op in ops.COPIES and _is_same_call(operand, value):
        operand = operand.inputs[0]
    return operand
