"""Masked means: a sum over the entries that a mask keeps, divided by their count.

The count differs from one part of a batch to the next, so such means do not average to the batch's.
The checker reports where they are averaged all the same, and `gradients` weighs them.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxguard._ir import primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import CAST, Kind

_DEEPEST_COUNT = 24  # Past it two counts are not compared, and so are taken to differ.
_LARGEST_EPSILON = 1e-3
_SAME_ENTRIES = primitives.IDENTITIES | {CAST, "broadcast_in_dim", "reshape", "squeeze"}
_SAME_ENTRIES |= {"transpose", "scan_in", "scan_out", "shard", "unshard"}
_FLOORS = frozenset({"max", "min", "add", "clamp", "mul", "div"})
_TOTALS = primitives.SHARD_SUMS | {"reduce_sum"}
_PARTS = primitives.of_kind(Kind.LAYOUT) | {"dynamic_slice"}
_PLAIN = _SAME_ENTRIES | _PARTS | primitives.ELEMENTWISE
_PLAIN |= {"gather", "cumsum", "cumprod", "cummax", "reduce_or", "reduce_and"}
_DATA = frozenset({"input", "carry", "scan_out"})  # A scan may be the rollout of an agent.
_LOGIC = frozenset({"and", "or", "not", "mul", "min", "max", "sub"})
_SCALING = _SAME_ENTRIES | {"neg", "mul", "div", "select_n", "dot_general", "reduce_sum"}


class Count(NamedTuple):
    """What a denominator counts.

    Attributes:
        value: The count, without the floor or the epsilon that keeps it from zero.
        sums: The sums that give it, from the last to the first.
        mask: What the first of them adds up.
        data: The arguments, or other arrays of data, that the mask is made of.
    """

    value: Value
    sums: tuple[Value, ...]
    mask: Value
    data: frozenset[Value]


@dataclasses.dataclass(frozen=True)
class MaskedMean:
    """`mean` is `division` itself, unless the entries are divided first and summed afterwards."""

    division: Value
    mean: Value
    count: Count


def masked_mean(division: Value) -> MaskedMean | None:
    """The masked mean that this quotient or reciprocal is a step of, if it is one."""
    denominator = denominator_of(division)
    count = None if denominator is None else count_of(denominator)
    if count is None:
        return None
    rank = _rank(count.value)
    for mean in reach([division], lambda value: _scaled_users(value, rank, count)):
        if _rank(mean) == rank and _sums_under(mean, count):
            return MaskedMean(division, mean, count)
    return None


def denominator_of(value: Value) -> Value | None:
    """The `d` of `x / d`, `reciprocal(d)` or `d ** -1`."""
    if value.op == "div":
        return value.inputs[1]
    if value.op == "pow":
        return value.inputs[0] if literal(value.inputs[1]) == -1 else None
    return value.inputs[0] if value.op == "integer_pow" and value.params["y"] == -1 else None


def is_smoothed(denominator: Value) -> bool:
    """Whether it differs from a count that is not 0, as `count + 1` and `maximum(count, 8)` do."""
    for step in steps_to(denominator):
        if step.op in _TOTALS:
            break
        bound = {"add": _LARGEST_EPSILON, "max": 1}.get(step.op)
        if bound and any((literal(operand) or 0) > bound for operand in step.inputs):
            return True
    return False


def count_of(denominator: Value) -> Count | None:
    """What `denominator` counts, if it is a multiple of the sum of a mask that the data decide."""
    sums = [step for step in steps_to(denominator) if step.op in _TOTALS]
    local = [each for each in sums if each.op == "reduce_sum"]
    if not local:
        return None
    mask = local[-1].inputs[0]
    data = mask_data(mask)
    return Count(sums[0], tuple(sums), mask, data) if data else None


def steps_to(denominator: Value) -> Iterator[Value]:
    """`denominator`, and back from it through sums, casts, constant factors and floors."""
    value: Value | None = denominator
    while value is not None:
        yield value
        is_step = value.op in _TOTALS or value.op in _SAME_ENTRIES
        value = value.inputs[0] if is_step else _unfloored(value)


def spelling(count: Value, depth: int = _DEEPEST_COUNT) -> Hashable:
    """What is equal for two counts that are computed alike from the same inputs."""
    value = count
    while value.op in (CAST, "broadcast_in_dim", "reshape", "squeeze"):
        value = value.inputs[0]
    if value.op == "constant" and not value.shape and not isinstance(value.data, jax.Array):
        return complex(value.data)
    if not value.inputs or not depth or len(value.operation.results) > 1:
        return value
    params = () if value.op == "reduce_sum" and not value.shape else str(value.params)
    # The budget is shared out, so that the work stays small however the operands branch.
    operands = (spelling(x, (depth - 1) // len(value.inputs)) for x in value.inputs)
    return value.op, params, *operands


def _unfloored(value: Value) -> Value | None:
    """The `x` of `maximum(x, 1)`, `x + 1e-8`, `x / 4` or `where(x > 0, x, 1)`."""
    if value.op == "select_n":
        operands = value.inputs[1:]
    elif value.op in _FLOORS:
        operands = value.inputs
    else:
        return None
    variables = [operand for operand in operands if not _is_constant(operand)]
    if len(variables) != 1 or (value.op == "div" and variables[0] is not operands[0]):
        return None
    return variables[0]


def _is_constant(value: Value) -> bool:
    return _copied(value).op == "constant"


def mask_data(mask: Value) -> frozenset[Value]:
    """The data behind a mask or weights. There are none if it is no mask, or has a fixed count."""
    data: set[Value] = set()
    for value in reach([mask], _mask_operands):
        if value.op in _DATA:
            data.add(value)
        elif value.op in primitives.COMPARISONS:
            if _is_one_hot(value):
                return frozenset()
            data.update(_data_behind(value))
        elif value.op == "gather" and not _takes_rows(value):
            data.update(_data_behind(value.inputs[1]))  # A weight for each class.
        elif value.op != "constant" and not _mask_operands(value):
            return frozenset()
    return frozenset(data)


def _mask_operands(value: Value) -> Sequence[Value]:
    name, operands = value.op, value.inputs
    if name == "scan_out":
        return ()
    if name == "dynamic_slice" or (name == "gather" and _takes_rows(value)):
        return operands[:1]
    if name == "sub" and not _is_constant(operands[0]):  # Only `1 - mask` is a mask again.
        return ()
    if name == "mul" and operands[0] is operands[1]:  # A sum of squares counts nothing.
        return ()
    if name in _SAME_ENTRIES or name in _PARTS or name in _LOGIC:
        return operands
    return operands if name in ("select_n", "reduce_or", "reduce_and") else ()


def _takes_rows(gather: Value) -> bool:
    """Whether it picks parts of the batch, and does not look each entry up in a table."""
    return bool(gather.params["dimension_numbers"].offset_dims)


def _is_one_hot(comparison: Value) -> bool:
    return comparison.op == "eq" and any(_copied(x).op == "iota" for x in comparison.inputs)


def _data_behind(value: Value) -> Iterator[Value]:
    """The data that `value` follows from with no model, and no sorting, in between."""

    def operands(later: Value) -> Sequence[Value]:
        if later.op == "dynamic_slice":
            return later.inputs[:1]
        return later.inputs if later.op in _PLAIN and later.op != "scan_out" else ()

    sources = [each for each in reach([value], operands) if not operands(each)]
    if not any(each.kind in (Kind.CONTRACTION, Kind.REDUCTION) for each in sources):
        yield from (each for each in sources if each.op in _DATA)


def _scaled_users(value: Value, rank: int, count: Count) -> Iterator[Value]:
    """The way from `mask / count` or `1 / count` on to a sum."""
    is_reciprocal = value.op in ("pow", "integer_pow") or _is_constant(value.inputs[0])
    if _rank(value) > rank or is_reciprocal or value.op in _SAME_ENTRIES:
        for user in value.users:
            if user.op in _SCALING and _rank(user) <= _rank(count.mask) + 1:
                yield user


def _sums_under(mean: Value, count: Count) -> bool:
    """Whether `mean` is a multiple of a sum, each of whose terms has the mask as a factor."""

    def factors(value: Value) -> Sequence[Value]:
        if value.op == "div":
            return value.inputs[:1]
        if value.op == "dot_general" and _rank(value) > _rank(mean):
            return ()  # A layer of the model.
        if value.op in _SCALING or value.op in primitives.SHARD_SUMS:
            return value.inputs
        if value.op == "and":  # The product of two flags, as in `(guesses == labels) * mask`.
            return value.inputs
        is_small_sum = value.op in primitives.SUMS and _rank(value) <= _rank(mean)
        return value.inputs if is_small_sum else ()

    has_mask = has_terms = False
    for value in reach([mean], factors):
        if _rank(value) <= _rank(count.value):
            continue
        if not count.data.isdisjoint(mask_data(value)):
            has_mask = True
        elif not factors(value) and value.op != "constant":
            has_terms = True
    return has_mask and has_terms


def _rank(value: Value) -> int:
    return sum(size != 1 for size in value.shape)


def _copied(value: Value) -> Value:
    while value.op in _SAME_ENTRIES:
        value = value.inputs[0]
    return value
