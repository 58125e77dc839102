"""An `(N, 1)` array meets an `(N,)` or a `(1, N)` one, and the `(N, N)` result is summed.

The loss then compares every example with every other, and is still a plausible scalar.

Left alone:

- A new axis or a transpose that is written on both sides, or on the line where the arrays meet.
- An array against itself, a parameter such as a bias, and nested `vmap`.
- A ranking loss over a new axis.
- A result that meets a real matrix.
- A result that is reduced along one axis and then goes through a function, as a mixture's does.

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
from typing import Any, NamedTuple

from jaxguard._core import versions
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_OPERATIONS = {
    "add": "adding {1} to {0}",
    "sub": "subtracting {1} from {0}",
    "mul": "multiplying {0} by {1}",
    "div": "dividing {0} by {1}",
}
_LINEAR = ops.COPIES | ops.SUMS | {"mul", "div", "neg", "select_n"}
_SEARCHES = frozenset({"reduce_max", "reduce_min", "argmax", "argmin"})
_SAME_ENTRIES = ops.ENTRYWISE | ops.JOINS | {"merge"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OuterBroadcast(Suspicion):
    shape: tuple[Any, ...]


class _Crossing(NamedTuple):
    """Two operands that each vary along one of two axes of one `length`.

    An operand is flat along the other axis: all its entries there are the same. `axis_sources` are
    the operations that gave each operand that axis.
    """

    first: Value
    second: Value
    length: Any
    axis_sources: tuple[Value, Value]


@rule(RuleKind.OUTER_BROADCAST)
def find(program: Program) -> Iterator[Suspicion]:
    for value in program.graph.values_where(_may_cross, *ops.BINARY, "select_n"):
        for crossing in _crossings(value):
            # Crossings are rare, so this is asked only once there is one.
            if value.is_backward or not is_judged(value):
                break
            if not _is_summed(value, crossing.length):
                continue
            if _is_meant(value, crossing, program) or _is_table(crossing, program):
                continue
            yield _finding(value, crossing, program)


def _may_cross(value: Value) -> bool:
    """Nearly all arithmetic fails this: an operand is a scalar, or has every entry of its own."""
    if len(value.shape) < 2:
        return False
    if value.op == "select_n":
        return True
    first, second = value.inputs
    return _may_be_flat(second) and _may_be_flat(first)


def _finding(value: Value, crossing: _Crossing, program: Program) -> OuterBroadcast:
    first, second = _as_written(crossing.first, value), _as_written(crossing.second, value)
    operation, length = _OPERATIONS.get(value.op, "combining {0} with {1}"), crossing.length
    return OuterBroadcast(
        kind=RuleKind.OUTER_BROADCAST,
        message=f"{operation.format(first, second)} gives {value}",
        path=program.path(first) or program.path(second),
        notes=(f"each of {length} entries meets all {length}, and the result is summed",),
        help="give both the same shape, with `x[..., 0]` or `y[..., None]`",
        shape=value.shape,
        **place(value),
    )


def _crossings(value: Value) -> Iterator[_Crossing]:
    shape = value.shape
    arrays = [operand for operand in value.inputs if _may_be_flat(operand)]
    for first, second in itertools.combinations(arrays, 2):
        for i, j in itertools.permutations(range(len(shape)), 2):
            if shape[i] != shape[j] or shape[i] == 1:
                continue
            # In `(n, 1) - (1, n)` each varies along its own axis, and is flat along the other's.
            if _source_of_flat_axis(first, i) or _source_of_flat_axis(second, j):
                continue
            ours, theirs = _source_of_flat_axis(first, j), _source_of_flat_axis(second, i)
            if ours and theirs:
                yield _Crossing(first, second, shape[i], (ours, theirs))


def _may_be_flat(operand: Value) -> bool:
    """A quick test of whether an array can be the same all along one of its axes."""
    if not operand.shape:
        return False
    return 1 in operand.shape or operand.op in ("broadcast_in_dim", ops.CAST)


def _source_of_flat_axis(value: Value, axis: int) -> Value | None:
    """The operation that gave `value` this axis, if `value` is the same all along the axis."""
    while True:
        if value.op == "broadcast_in_dim":
            kept = list(value.params["broadcast_dimensions"])
            if axis not in kept:
                return value
            value, axis = value.inputs[0], kept.index(axis)
            continue
        if value.shape[axis] != 1 and value.op != ops.CAST:
            return None
        arrays = [operand for operand in value.inputs if operand.shape]
        if value.op not in ops.ELEMENTWISE or not arrays:
            return value
        # Elementwise arithmetic has its shape from its largest operand.
        value = max(arrays, key=lambda operand: ops.size(operand.shape))


def _is_meant(value: Value, crossing: _Crossing, program: Program) -> bool:
    """Whether the way in which the flat axes were written shows that all pairs are wanted."""
    # An axis that the operation added itself is NumPy's broadcasting, and shows no intent.
    earlier = [each for each in crossing.axis_sources if not intent.is_same_call(each, value)]
    explicit = list(filter(_is_explicit, earlier))
    if not earlier:
        return True  # Only `vmap` gives a new axis to both operands.
    if len(explicit) == 2:
        return True  # As in `a[:, None] - b[None]`.
    # The sum of an outer product is a product of sums, which nobody computes this way.
    if value.op == "mul" and any(user.op == "reduce_sum" for user in search.uses(value)):
        return False
    new_axes = [written_at(each) for each in explicit if each.op != "reshape"]
    if not new_axes:
        return False
    # Whoever writes `x[:, None] - y` on one line wants the pairs. One made elsewhere is forgotten.
    return written_at(value) in new_axes or _is_ranking_loss(value, program)


def _is_ranking_loss(difference: Value, program: Program) -> bool:
    """Whether only one sign of `difference` is penalised. An error is penalised either way."""
    if difference.op != "sub":
        return False
    for linear in search.downstream(difference, _LINEAR):
        for user in linear.users:
            if user.op == "logistic":
                return True
            if user.op == "max" and 0 in map(program.ranges.constant, user.inputs):
                return True  # As in `relu(1 - gap)`, or inside `softplus(gap)`.
    return False


def _is_explicit(source: Value) -> bool:
    """Whether someone wrote this new axis, transpose or reshape."""
    functions = intent.jax_functions(source)
    if source.op in ("transpose", "reshape"):
        # JAX's own functions, and `vmap`, move axes unasked.
        return not source.scope.library and versions.BATCHING_FRAMES.isdisjoint(functions)
    return source.op == "broadcast_in_dim" and bool(versions.NEW_AXIS_FRAMES & functions)


def _is_table(crossing: _Crossing, program: Program) -> bool:
    """Whether an array meets itself, a range of positions or a parameter."""
    origins = {ops.original(crossing.first), ops.original(crossing.second)}
    if len(origins) == 1:
        return True  # As in `s - s.T`.
    if any(origin.op == "iota" for origin in origins):
        return True  # As in `labels == arange(n)`.
    trained = [slot.old for slot in program.state]
    # A function that only returns gradients has no state, but they tell its parameters.
    for index, result in enumerate(program.graph.outputs):
        if ops.original(result).is_backward and len(result.shape) == 1:
            trained += program.namesakes(index)
    return not origins.isdisjoint(trained)


def _is_summed(outer: Value, length: Any) -> bool:
    """Whether both axes are summed, and nothing on the way needs a matrix."""
    axes_left = {outer: 2}  # How many of the two axes each value still has.
    queue, is_summed = [outer], False
    for value in queue:
        search.spend(1)
        for user in value.users:
            if user in axes_left or user.is_backward:
                continue
            if _needs_a_matrix(user, outer):
                return False
            left = _axes_left(user, value, axes_left[value], outer, length)
            if left is None:
                continue
            if left > 0:
                axes_left[user] = left
                queue.append(user)
            else:
                is_summed = True  # The search goes on, since another user may need the matrix.
    return is_summed


def _axes_left(user: Value, value: Value, left: int, outer: Value, length: Any) -> int | None:
    """How many of the two axes `user` still has, or `None` if it is no step towards a mean."""
    has_lost_both = len(user.shape) <= len(outer.shape) - 2 and length not in user.shape
    if user.op in ("reduce_sum", "dot_general") and has_lost_both:
        return 0
    if user.op == "reduce_sum":
        return left - [value.shape[axis] for axis in user.params["axes"]].count(length)
    # After one axis is summed, a function such as a mixture's log gives the pairs a meaning.
    allowed = _LINEAR if left == 1 else _SAME_ENTRIES
    if user.op in allowed or user.op == "slice":
        return left
    return None


def _needs_a_matrix(user: Value, outer: Value) -> bool:
    if user.op in _SEARCHES:
        return bool(user.shape)  # The best of each row, as in a search for nearest neighbours.
    return user.op in _SAME_ENTRIES and any(_is_matrix(operand, outer) for operand in user.inputs)


def _is_matrix(value: Value, outer: Value) -> bool:
    """Whether `value` has as many entries of its own as `outer` has by broadcasting."""
    entries = ops.size(outer.shape)

    def parts(whole: Value) -> list[Value]:
        if whole is outer or whole.op not in _SAME_ENTRIES:
            return []
        return [part for part in whole.inputs if ops.size(part.shape) >= entries]

    if not ops.size(value.shape) >= entries > 1:
        return False
    return any(part.op not in _SAME_ENTRIES for part in search.reach([value], parts))


def _as_written(operand: Value, value: Value) -> Value:
    """`operand` before the call that made `value` broadcast or cast it."""
    while operand.op in ops.COPIES and intent.is_same_call(operand, value):
        operand = operand.inputs[0]
    return operand
