"""How a function's results on microbatches make up its result on the whole batch.

The function is traced at two numbers of rows, one twice the other. An axis that doubles is the
batch's, and a constant that doubles is its length. From there each operation tells whether a value
is a sum over rows, a mean, a ratio of two sums, or something that no microbatch can give.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, Flag, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._ir import means, primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Subgraph, Value
from jaxguard._ir.primitives import Kind
from jaxguard._ir.solver import Forward

_MOVES = primitives.of_kind(Kind.IDENTITY, Kind.LAYOUT) | {
    "scan_in",
    "scan_out",
    "shard",
    "unshard",
}
_LINEAR = _MOVES | primitives.SUMS | primitives.SHARD_SUMS | {"neg", "reduce_sum", "cumsum"}
_PRODUCTS = primitives.MATMULS | {"mul"}
_RISING = frozenset({"add", "max", "min", "floor", "ceil", "sqrt", "tanh", "logistic"})
_RISING |= {"exp", "exp2", "expm1", "log", "log1p"}
_LOOKUPS = frozenset({"gather", "dynamic_slice"})
_REORDERING = frozenset({"sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})


class Form(Enum):
    ZERO = auto()
    SHARED = auto()
    """It does not depend on what the rows hold."""
    ROWS = auto()
    """It has entries for each row."""
    TOTAL = auto()
    """A sum over the rows."""
    RATIO = auto()
    """One such sum over another, as a masked mean is."""
    ROOT = auto()
    """The square root of a sum over the rows, as a norm is. Its `degree` is that of the sum."""
    MAX = auto()
    MIN = auto()
    OTHER = auto()


class Trait(Flag):
    NONE = 0
    POSITION = auto()
    """It follows from a row's place, which differs in a microbatch. That only serves to index."""
    INTERLEAVED = auto()
    """The batch is merged into an axis as its inner factor, so joining would change the order."""
    ONE_ROW = auto()
    """It belongs to the row that a scan over the batch has reached."""


_EXTREMES = {
    Form.MAX: ("reduce_max", "reduce_or", "max", "or"),
    Form.MIN: ("reduce_min", "reduce_and", "min", "and"),
}


@dataclasses.dataclass(frozen=True)
class BatchDependence:
    """How a value depends on the batch.

    Attributes:
        degree: It is multiplied by this power of the number of rows. A mean is a `TOTAL` of -1.
        count: For a `RATIO`, what tells its denominator from others.
        mixes: Whether rows that meet it are no longer computed as they would be in a larger batch.
            A batch norm's statistics are let through, since taking them by microbatch is usual.
        is_rescaled: For a `MAX` or a `MIN`, whether it is only a monotone function of one.
        traits: What else has to be known of it.
    """

    form: Form
    degree: int = 0
    count: Hashable = None
    mixes: bool = False
    is_rescaled: bool = False
    traits: Trait = Trait.NONE

    @property
    def combination(self) -> str | None:
        """How microbatches' values give the whole batch's, if they do so without weights."""
        if self.form is Form.ROWS:
            return None if self.mixes or self.degree or self.traits else "concatenate"
        return _COMBINATIONS.get((self.form, self.degree))


_COMBINATIONS = {
    (Form.ZERO, 0): "first",
    (Form.SHARED, 0): "first",
    (Form.SHARED, 1): "sum",
    (Form.TOTAL, 0): "sum",
    (Form.TOTAL, -1): "mean",
    (Form.MAX, 0): "max",
    (Form.MIN, 0): "min",
}
_OTHER = BatchDependence(Form.OTHER)


class Separability(Forward[BatchDependence]):
    """Index it with a value of `small`. Use `of`, which checks that the graphs are alike."""

    def __init__(self, twins: dict[Value, Value]) -> None:
        super().__init__()
        self._twins = twins
        self.counts: dict[Hashable, Value] = {}
        """The value behind each `BatchDependence.count` that has been found."""

    @classmethod
    def of(cls, small: Graph, large: Graph) -> "Separability | None":
        """`None` if the function runs other operations on more rows, as a Python loop does."""
        first, second = list(_operations(small)), list(_operations(large))
        if [each.name for each in first] != [each.name for each in second]:
            return None
        twins: dict[Value, Value] = {}
        for one, other in zip(first, second, strict=True):
            if [len(x.shape) for x in one.results] != [len(x.shape) for x in other.results]:
                return None
            twins.update(zip(one.results, other.results, strict=True))
        return cls(twins)

    def batch_axes(self, value: Value) -> list[int]:
        pairs = zip(value.shape, self._twins[value].shape, strict=True)
        return [axis for axis, (size, twin) in enumerate(pairs) if size != twin]

    def is_statistic(self, value: Value) -> bool:
        """Whether it sums up what the rows hold."""
        return self[value].form not in (Form.ZERO, Form.SHARED, Form.ROWS)

    def join(self, first: BatchDependence, second: BatchDependence) -> BatchDependence:
        if Form.ROWS in (first.form, second.form):
            return _rows("add", [first, second])
        return _added([first, second])

    def widen(self, earlier: BatchDependence, later: BatchDependence) -> BatchDependence:
        return BatchDependence(Form.ROWS, mixes=True) if later.form is Form.ROWS else _OTHER

    def decided(self, fact: BatchDependence, predicate: BatchDependence) -> BatchDependence:
        is_plain = predicate.form in (Form.ZERO, Form.SHARED) or fact.form is Form.ROWS
        return fact if is_plain else _OTHER

    def transfer(
        self, operation: Operation, operands: Sequence[BatchDependence]
    ) -> list[BatchDependence]:
        traits = functools.reduce(operator.or_, (each.traits for each in operands), Trait.NONE)
        results = []
        for value, fact in zip(
            operation.results, super().transfer(operation, operands), strict=True
        ):
            # What a scan over the batch carries takes one row's values to the next.
            mixes = fact.mixes or (operation.name == "carry" and Trait.ONE_ROW in traits)
            own = self._traits(value, operands, traits)
            results.append(dataclasses.replace(fact, mixes=mixes, traits=own))
        return results

    def _traits(self, value: Value, operands: Sequence[BatchDependence], inherited: Trait) -> Trait:
        axes = self.batch_axes(value)
        if not axes:
            is_one_row = value.op == "scan_in" and operands[0].form is Form.ROWS
            return Trait.ONE_ROW if is_one_row else inherited & Trait.ONE_ROW
        if value.op == "iota":
            return Trait.POSITION if value.params["dimension"] in axes else Trait.NONE
        if value.op == "gather":
            return operands[0].traits
        if value.op in primitives.SCATTERS:
            return operands[0].traits | operands[2].traits
        if value.op == "reshape" and (before := self.batch_axes(value.inputs[0])):
            outer = value.inputs[0].shape[: before[0]]
            if math.prod(outer) != math.prod(value.shape[: axes[0]]):
                inherited |= Trait.INTERLEAVED
        return inherited & ~Trait.ONE_ROW

    def primitive(
        self, operation: Operation, operands: Sequence[BatchDependence]
    ) -> list[BatchDependence]:
        return [self._dependence(value, operands) for value in operation.results]

    def _dependence(self, value: Value, operands: Sequence[BatchDependence]) -> BatchDependence:
        if self.batch_axes(value):
            rows = _rows(value.op, operands)
            return (
                dataclasses.replace(rows, mixes=True) if self._mixes_rows(value, operands) else rows
            )
        if value.op == "constant":
            return _constant(value.data, self._twins[value].data)
        if any(each.form is Form.ROWS for each in operands):
            return _reduced(value, operands)
        is_quotient = value.op == "div" and operands[0].form is Form.TOTAL
        if is_quotient and not means.is_smoothed(value.inputs[1]):
            count = self._count(value.inputs[1])
            if self[count].form is Form.TOTAL and self[count].degree == operands[0].degree:
                spelling = means.spelling(count)
                self.counts[spelling] = count
                return BatchDependence(Form.RATIO, count=spelling, mixes=True)
        result = _combined(value, operands)
        return dataclasses.replace(result, mixes=any(each.mixes for each in operands))

    def _mixes_rows(self, value: Value, operands: Sequence[BatchDependence]) -> bool:
        """Whether it pairs rows with each other, or moves them along the batch."""
        axis, *others = self.batch_axes(value)
        if others or self._twins[value].shape[axis] != 2 * value.shape[axis]:
            return True
        params = value.params
        if value.op == "gather" and Trait.POSITION not in operands[1].traits:
            indexed = params["dimension_numbers"].start_index_map
            is_chosen_by_data = operands[1].form is Form.ROWS
            return is_chosen_by_data and not set(indexed).isdisjoint(
                self.batch_axes(value.inputs[0])
            )
        moved = params.get("dimensions", [params.get("dimension", params.get("axis"))])
        return value.op in _REORDERING and axis in moved

    def _count(self, denominator: Value) -> Value:
        """A denominator without the floor or the epsilon that keeps it from zero."""
        while denominator.op in _MOVES | {primitives.CAST, "max", "min", "add", "clamp"}:
            unshared = [
                x for x in denominator.inputs if self[x].form not in (Form.SHARED, Form.ZERO)
            ]
            if len(unshared) != 1:
                break
            denominator = unshared[0]
        return denominator


def _operations(graph: Graph) -> Iterator[Operation]:
    pending, seen = [graph], {graph}
    while pending:
        for operation in pending.pop().operations:
            yield operation
            if isinstance(operation, Subgraph) and operation.graph not in seen:
                seen.add(operation.graph)
                pending.append(operation.graph)


def _constant(data: Any, twin: Any) -> BatchDependence:
    if data is twin or isinstance(data, jax.Array) or np.ndim(data):
        is_zero = not isinstance(data, jax.Array) and not np.ndim(data) and data == 0
        return BatchDependence(Form.ZERO if is_zero else Form.SHARED)
    if data == twin == 0:
        return BatchDependence(Form.ZERO)
    small, large = complex(data), complex(twin)
    for degree in (0, 1, -1):
        if np.isclose(small * 2.0**degree if degree else small, large, atol=0, equal_nan=True):
            return BatchDependence(Form.SHARED, degree)
    return BatchDependence(Form.OTHER, mixes=True)


def _rows(name: str, operands: Sequence[BatchDependence]) -> BatchDependence:
    """What an operation gives that keeps the batch axis."""
    # Taking off the largest of all entries only keeps an exponential in range.
    shifts = [x for x in operands if name == "sub" and x.form is Form.MAX and not x.is_rescaled]
    mixes = any(each.mixes for each in operands if each not in shifts)
    scaled = (Form.SHARED, Form.ROWS)
    degrees = [each.degree if each.form in scaled else 0 for each in operands]
    if name == "div":
        # Weights that are normalized over the microbatch: `mask / mask.sum(0)`.
        mixes |= operands[1].form is Form.TOTAL and operands[1].degree == 0
        return BatchDependence(Form.ROWS, degrees[0] - degrees[1], mixes=mixes)
    if name in _PRODUCTS:
        return BatchDependence(Form.ROWS, sum(degrees), mixes=mixes)
    terms = zip(degrees, operands, strict=True)
    distinct = {degree for degree, each in terms if each.form is not Form.ZERO} or {0}
    if name in _LINEAR | {primitives.CAST} and len(distinct) == 1:
        return BatchDependence(Form.ROWS, distinct.pop(), mixes=mixes)
    # Indexing compares with the length and wraps round by it, which changes no row's result.
    if name in primitives.COMPARISONS | {"add", "select_n", "clamp", "min"}:
        distinct.discard(1)
    return BatchDependence(Form.ROWS, mixes=mixes or any(distinct))


def _reduced(value: Value, operands: Sequence[BatchDependence]) -> BatchDependence:
    """What an operation gives that takes rows, and leaves no batch axis."""
    is_sum = value.op in ("reduce_sum", "dot_general")
    if value.op == "scatter-add" and operands[0].form is Form.ZERO:  # A histogram.
        is_sum, operands = True, operands[1:]
    is_scalar_sum = is_sum and not value.shape
    is_mixed = any(each.mixes or Trait.POSITION in each.traits for each in operands)
    if is_mixed or any(each.form not in (Form.ROWS, Form.SHARED) for each in operands):
        return BatchDependence(Form.OTHER, mixes=is_scalar_sum)
    degree = sum(each.degree for each in operands)
    if is_sum:
        return BatchDependence(Form.TOTAL, degree, mixes=is_scalar_sum)
    forms = (form for form, names in _EXTREMES.items() if value.op in names and not degree)
    return BatchDependence(
        next(forms, Form.OTHER), mixes=not value.shape and value.op.startswith("reduce_")
    )


def _combined(value: Value, operands: Sequence[BatchDependence]) -> BatchDependence:
    """What an operation gives that has no batch axis, nor have its operands."""
    name, forms = value.op, {each.form for each in operands}
    if name == primitives.CAST:
        is_rounding = _is_float(value.inputs[0]) and not _is_float(value)
        is_linear = not is_rounding and value.dtype != bool
        if value.dtype == bool and value.inputs[0].dtype != bool and forms & _EXTREMES.keys():
            return _OTHER  # Zero may lie between the smallest and the largest.
        return (
            operands[0] if is_linear or not forms & {Form.TOTAL, Form.RATIO, Form.ROOT} else _OTHER
        )
    for form, names in _EXTREMES.items():
        if forms == {form} and name in _MOVES.union(names):
            return BatchDependence(form, is_rescaled=any(each.is_rescaled for each in operands))
    if not forms.isdisjoint(_EXTREMES):
        return _of_an_extreme(value, operands)
    if Form.ROOT in forms:
        return _of_a_root(value, operands)
    if name == "sqrt" and forms == {Form.TOTAL}:
        return BatchDependence(Form.ROOT, operands[0].degree)
    if name in _LINEAR:
        return _added(operands)
    if forms <= {Form.ZERO, Form.SHARED} and not any(each.degree for each in operands):
        return BatchDependence(Form.SHARED)

    is_shared = [each.form in (Form.ZERO, Form.SHARED) for each in operands]
    if name == "select_n" and is_shared[0]:
        return _added(operands[1:])
    if name in _LOOKUPS and all(is_shared[1:]):
        return operands[0]
    if name == "div" and is_shared[1] and _is_float(value):
        return _scaled(operands[0], -operands[1].degree)
    if name in _PRODUCTS and any(is_shared):
        factor, other = operands if is_shared[0] else reversed(operands)
        return _scaled(other, factor.degree)
    return _OTHER


def _of_an_extreme(value: Value, operands: Sequence[BatchDependence]) -> BatchDependence:
    """A rising function of a maximum is a maximum again, and a falling one is a minimum."""
    varying = [i for i, each in enumerate(operands) if each.form not in (Form.ZERO, Form.SHARED)]
    if len(varying) > 1 or any(each.degree for each in operands):
        return _OTHER
    (place,) = varying
    if not (slope := _slope(value, place)):
        return _OTHER
    is_maximum = (operands[place].form is Form.MAX) == (slope > 0)
    return BatchDependence(Form.MAX if is_maximum else Form.MIN, is_rescaled=True)


def _slope(value: Value, place: int) -> float:
    """A number with the sign of the slope along one operand, or 0 if that may change."""
    name = value.op
    if name in _RISING:
        return 1
    if name in ("neg", "not"):
        return -1
    if name in ("sub", "gt", "ge"):
        return -1 if place else 1
    if name in ("lt", "le"):
        return 1 if place else -1
    if name == "mul" or (name == "div" and not place):
        return literal(value.inputs[1 - place]) or 0
    return 0


def _of_a_root(value: Value, operands: Sequence[BatchDependence]) -> BatchDependence:
    """Its square is a sum again, also after it was scaled."""
    name, root = value.op, next(each for each in operands if each.form is Form.ROOT)
    if name in primitives.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "abs"}:
        return root
    exponent = literal(value.inputs[1]) if name == "pow" else value.params.get("y")
    is_product = name == "mul" and len(set(map(means.spelling, value.inputs))) == 1
    if name == "square" or exponent == 2 or is_product:
        return BatchDependence(Form.TOTAL, root.degree)
    if name == "mul" or (name == "div" and operands[0] is root):
        factor = operands[1] if operands[0] is root else operands[0]
        if factor.form is Form.SHARED:
            return BatchDependence(
                Form.ROOT, root.degree + 2 * factor.degree * (-1) ** (name == "div")
            )
    return _OTHER


def _scaled(term: BatchDependence, degree: int) -> BatchDependence:
    if term.form is Form.ZERO or (term.form is Form.RATIO and not degree):
        return term
    if term.form in (Form.SHARED, Form.TOTAL):
        return dataclasses.replace(term, degree=term.degree + degree)
    return _OTHER


def _added(terms: Sequence[BatchDependence]) -> BatchDependence:
    mixes = any(each.mixes for each in terms)
    plain = [dataclasses.replace(each, mixes=False, traits=Trait.NONE) for each in terms]
    return dataclasses.replace(
        functools.reduce(_sum_of, plain, BatchDependence(Form.ZERO)), mixes=mixes
    )


def _sum_of(first: BatchDependence, second: BatchDependence) -> BatchDependence:
    if first.form in (Form.ZERO, Form.SHARED) and second.form is not Form.ZERO:
        first, second = second, first
    if second.form is Form.ZERO or (first == second and first.form not in _EXTREMES):
        return first
    if second.form is not Form.SHARED:
        return _OTHER
    # A constant is the mean of itself, and the batch's length is the sum of ones.
    is_like_total = first.form is Form.TOTAL and second.degree == first.degree + 1
    return first if is_like_total or (first.form is Form.RATIO and not second.degree) else _OTHER


def _is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))
