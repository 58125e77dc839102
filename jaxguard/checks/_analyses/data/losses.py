"""Where a program normalises logits, and where it scores a prediction against a label.

Both are read from the operations, so they are found however the loss is spelled.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops, search

_MOVES = ops.COPIES | ops.PICKS
_SIGNS_AND_SUMS = ops.COPIES | {"slice", "neg", "add", "sub", "max", "select_n"}
_FIXED_IF_OPERANDS_ARE = ops.ENTRYWISE | ops.PICKS | ops.JOINS
_DISTANCES = frozenset({"abs", "square", "integer_pow", "pow", "mul", "dot_general"})


class Softmax(NamedTuple):
    """A sum of exponentials that something is divided by, or whose logarithm is taken.

    Attributes:
        logits: What is exponentiated, before its maximum is taken off.
        total: The `reduce_sum`. Its `axes` are axes of its operand, which is shaped as `logits`.
        result: The probabilities, the log-probabilities, or else the log-sum-exp by itself.
        is_log: Whether the logarithm is taken.
    """

    logits: Value
    total: Value
    result: Value
    is_log: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(map(int, self.total.params["axes"]))


class Scoring(Enum):
    PICK = auto()
    """Integer labels index the predictions."""
    WEIGH = auto()
    """One-hot or soft labels multiply logits or log-probabilities."""
    DISTANCE = auto()
    """The labels are subtracted, and the difference is squared or loses its sign."""


class Score(NamedTuple):
    """The operation `value`, at which its operands `prediction` and `labels` meet."""

    value: Value
    prediction: Value
    labels: Value
    scoring: Scoring


class _ChainEnds(dict[Value, Value]):
    """Where the `label_chain` of each value ends."""


class _Fixedness(Forward[bool]):
    """Whether each value is made of constants and positions alone."""

    def needs(self, operation: Operation) -> Sequence[Value]:
        return operation.inputs if operation.name in _FIXED_IF_OPERANDS_ARE else ()

    def transfer(self, operation: Operation, operands: Sequence[bool]) -> list[bool]:
        return self.primitive(operation, operands)

    def primitive(self, operation: Operation, operands: Sequence[bool]) -> list[bool]:
        is_fixed = all(operands) if operands else operation.name in ("constant", "iota")
        return [is_fixed] * len(operation.results)

    def join(self, first: bool, second: bool) -> bool:
        return first and second


def softmaxes(graph: Graph) -> Iterator[Softmax]:
    """Each softmax, log-softmax and log-sum-exp outside a backward pass."""
    for power in graph.values("exp"):
        if power.is_backward:
            continue
        # `where=` selects between the exponential and the sum.
        for term in search.downstream(power, {ops.CAST, "select_n"}):
            for total in term.users:
                if total.op == "reduce_sum" and (softmax := _softmax(power, total)):
                    yield softmax


def _softmax(power: Value, total: Value) -> Softmax | None:
    shifted = logits = power.inputs[0]
    if shifted.op == "sub" and search.is_maximum(shifted.inputs[1]):
        logits = shifted.inputs[0]
    for copy in search.downstream(total, ops.COPIES | {"abs"}):
        for user in copy.users:
            if user.op == "log":
                return Softmax(logits, total, _log_probabilities(user, logits, shifted), True)
            if user.op == "div" and _is_same_power(ops.original(user.inputs[0]), power):
                return Softmax(logits, total, user, False)
            # A small number often keeps the divisor from zero.
            if user.op in ("add", "max") and any(map(ops.is_literal, user.inputs)):
                for quotient in search.uses(user):
                    if quotient.op == "div" and _is_same_power(quotient.inputs[0], power):
                        return Softmax(logits, total, quotient, False)
    return None


def _is_same_power(numerator: Value, power: Value) -> bool:
    """`exp(x) / exp(x).sum()` computes it twice."""
    return numerator.op == "exp" and numerator.inputs[0] is power.inputs[0]


def _log_probabilities(log: Value, logits: Value, shifted: Value) -> Value:
    for normaliser in search.downstream(log, ops.COPIES | {"add"}):
        for user in normaliser.users:
            if user.op != "sub":
                continue
            # The logits may be computed twice, as in `x @ w - logsumexp(x @ w)`.
            if user.inputs[0] is shifted or search.are_twins(user.inputs[0], logits):
                return user
    return log


def scores(graph: Graph) -> list[Score]:
    """Each place where a computed prediction meets labels, with no further layer after it."""
    found = dict.fromkeys([*_picks(graph), *_weighings(graph), *_distances(graph)])
    return [score for score in found if not score.value.is_backward and _is_last(score.value)]


def label_origin(labels: Value) -> Value | None:
    """The argument that `labels` are cut or encoded from, unless they are computed otherwise."""
    # In an unrolled recurrence each turn's chain runs through those of all earlier turns.
    origins, passed = search.remembered(_ChainEnds), []
    for value in label_chain(labels):
        if value in origins:
            break
        passed.append(value)
    origin = origins.get(value, value)
    origins.update(dict.fromkeys(passed, origin))
    return origin if origin.op == "input" else None


def label_chain(labels: Value) -> Iterator[Value]:
    """`labels`, and back from them for as long as each step has one array of data behind it."""
    value: Value | None = labels
    while value is not None:
        yield value
        value = _label_operand(value)


def _label_operand(value: Value) -> Value | None:
    if value.op == "gather" and is_fixed(value.inputs[0]):  # One-hot rows, as `eye[labels]`.
        return value.inputs[1]
    if value.op in _MOVES or value.op == "pad":
        return value.inputs[0]
    if value.op not in ops.ELEMENTWISE | ops.JOINS | {"scatter", "dynamic_update_slice"}:
        return None
    if value.op in ops.COMPARISONS and not is_one_hot(value):
        return None  # That is a mask.
    operands = value.inputs[1:] if value.op == "select_n" else value.inputs
    variables = [operand for operand in operands if not is_fixed(operand)]
    if not variables and value.op == "select_n":  # One-hot rows with an on and an off value.
        return value.inputs[0]
    if len(variables) == 1:
        return variables[0]
    # A roll joins two cuts of one array, and a negative index is wrapped round by a choice.
    if value.op in ops.JOINS or value.op == "select_n":
        origins = {_nearest_whole(variable) for variable in variables}
        if len(origins) == 1:
            return max(variables, key=lambda variable: ops.size(variable.shape))
    return None


def _nearest_whole(value: Value) -> Value:
    while value.op == "slice" or (value.op == "add" and ops.is_literal(value.inputs[1])):
        value = value.inputs[0]
    return value


def is_fixed(value: Value) -> bool:
    """Whether it is made of constants and positions alone."""
    return search.remembered(_Fixedness)[value]


def is_one_hot(value: Value) -> bool:
    """Whether it compares integers with each class in turn."""
    return value.op == "eq" and any(ops.original(x).op == "iota" for x in value.inputs)


def _picks(graph: Graph) -> Iterator[Score]:
    for pick in graph.values("gather", "dynamic_slice"):
        table, *indices = pick.inputs
        # An embedding is looked up in a parameter.
        if not ops.is_float(table.dtype) or _is_given(table):
            continue
        for index in indices:
            if label_origin(index):
                yield Score(pick, table, index, Scoring.PICK)


def _weighings(graph: Graph) -> Iterator[Score]:
    def sums_with(term: Value) -> list[Value]:
        return [user for user in term.users if user.op in _SIGNS_AND_SUMS]

    for logs in search.reach(graph.values("log", "log1p"), sums_with):
        # What multiplies the loss of a class that is already picked is a weight, and no label.
        products = list(_products(logs))
        if products and not any(map(_is_picked, search.upstream(logs, _SIGNS_AND_SUMS))):
            yield from products
    # `logsumexp(logits) - sum(logits * one_hot)` takes no logarithm of what it multiplies.
    for hot in filter(is_one_hot, graph.values("eq")):
        for labels in search.downstream(hot, ops.COPIES):
            for user in labels.users:
                for operand in user.inputs:
                    if operand is not labels and _multiplies(user):
                        yield from (score for score in _products(operand) if score.value is user)


def _is_picked(term: Value) -> bool:
    return term.op in ("gather", "dynamic_slice", "reduce_sum") or ops.is_row_product(term)


def _multiplies(value: Value) -> bool:
    return value.op in ("mul", "select_n") or ops.is_row_product(value)


def _products(prediction: Value) -> Iterator[Score]:
    """The products of `prediction` with labels."""
    if not ops.is_float(prediction.dtype) or not prediction.shape or _is_given(prediction):
        return
    for product in filter(_multiplies, prediction.users):
        labels = product.inputs[0]
        if product.op != "select_n":
            labels = ops.other_operand(product, prediction)
        if labels.shape == prediction.shape and label_origin(labels):
            yield Score(product, prediction, labels, Scoring.WEIGH)


def _distances(graph: Graph) -> Iterator[Score]:
    for difference in graph.values("sub"):
        first, second = difference.inputs
        if first.shape != second.shape or not first.shape or not ops.is_float(first.dtype):
            continue
        for prediction, labels in ((first, second), (second, first)):
            if label_origin(labels) and _is_measured(difference) and not _is_given(prediction):
                yield Score(difference, prediction, labels, Scoring.DISTANCE)


def _is_measured(difference: Value) -> bool:
    # A Gaussian's likelihood divides by the scale first, and a mask may come before the square.
    for scaled in search.downstream(difference, ops.COPIES | {"div", "mul", "select_n", "slice"}):
        for user in scaled.users:
            if user.op == "abs" or (user.op in _DISTANCES and ops.squared(user)):
                return True
    return False


def _is_given(value: Value) -> bool:
    """Whether it is an argument or a constant, and so no prediction."""
    return label_origin(value) is not None or is_fixed(value)


def _is_last(score: Value) -> bool:
    """Whether it is summed up or returned without meeting another layer's weights."""

    def later(value: Value) -> list[Value]:
        users = [user for user in value.users if not user.is_backward]
        # What follows a scalar is the optimizer's business.
        return users if value.shape else []

    for value in search.reach([score], later):
        if value.op in ops.MATMULS and len(value.shape) > 1 and not ops.is_row_product(value):
            return False
    return True
