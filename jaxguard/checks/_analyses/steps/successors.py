"""New versions of a step's state that are computed, and then neither returned nor carried.

They need not be dead code. Adam's new moments make this step's update, and a cache with the new
token is attended to, whether or not the next step gets them.
"""

import functools
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from jaxguard._core import versions
from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps.training import Training, leaf_of
from jaxguard.checks._program import Program

WRITES = ops.SCATTERS | {"dynamic_update_slice"}
_HANDING_ON = ops.COPIES | ops.CHOICES | ops.JOINS | ops.PICKS | ops.SHARD_SUMS
_HANDING_ON |= {"min", "max", "clamp"}
_LEAST_DECAY = 0.8
_NORMALISING = ops.ENTRYWISE | ops.SHARD_SUMS | ops.PICKS | {"reduce_sum"}


class LostResult(StrEnum):
    """What kind of result is lost."""

    WRITE = auto()
    PARAMETERS = auto()
    OPTIMIZER_STATE = auto()
    STATISTICS = auto()
    AVERAGE = auto()
    GRADIENT = auto()
    OVERWRITTEN = auto()
    CLIPPING = auto()


class Dropped(NamedTuple):
    """A result that is lost, and the argument or the carry that it was meant for."""

    what: LostResult
    value: Value
    leaf: Value | None


class Successors:
    def __init__(self, program: Program, training: Training) -> None:
        self._program = program
        self._training = training
        self._outputs = {*program.graph.outputs, *program.graph.written.values()}

    def dropped(self) -> Iterator[Dropped]:
        for leaf in self._unchanged_leaves():
            successors = list(_successors(leaf))
            # One new version is enough. Others may be trials, or another pass of the same network.
            if not successors or any(map(self.is_kept, successors)):
                continue
            for successor in successors:
                if what := self._judge(leaf, successor):
                    yield Dropped(what, successor, leaf)
                    break

    def _unchanged_leaves(self) -> Iterator[Value]:
        """What may be state, and gets no new value. A closure's array can get none."""
        program = self._program
        renewed = {slot.old for slot in program.state if slot.is_update}
        for leaf in program.graph.inputs:
            if leaf not in renewed and program.is_declared_state(leaf) is not False:
                yield leaf
        for slot in program.carries:
            # A solver also carries buffers that this caller never reads, old or new.
            if not slot.is_update and slot.old.is_live and not slot.old.is_backward:
                yield slot.old
        if not program.differentiates:
            return
        # A loop's body closes over the state that it does not change, and that may be new zeros.
        for array in program.graph.values("constant", "broadcast_in_dim"):
            if array.shape and _is_fixed(array) and not array.is_backward:
                yield array

    def is_kept(self, new: Value) -> bool:
        """Whether it is returned or carried on, perhaps after a choice or another such update."""
        for later in search.reach([new], _later_versions):
            if later in self._outputs or any(user.op == "carry" for user in later.users):
                return True
        return False

    def is_handed_back(self, leaf: Value) -> bool:
        """Whether the step returns it, or the loop carries it on, as it came."""
        if leaf.op == "carry":
            return ops.original(leaf.inputs[1]) is leaf
        return leaf.op == "input" and leaf in self._handed_back

    @functools.cached_property
    def _handed_back(self) -> set[Value]:
        return {ops.original(slot.new) for slot in self._program.state}

    def _judge(self, leaf: Value, new: Value) -> LostResult | None:
        if new.op in WRITES:
            return LostResult.WRITE if self._is_lost_write(leaf, new) else None
        if not ops.is_float(leaf.dtype):
            return LostResult.OPTIMIZER_STATE if self._is_lost_count(leaf, new) else None
        if not self._program.differentiates:
            return LostResult.OPTIMIZER_STATE if self._is_moment_of_given(leaf, new) else None
        if _decays(leaf, new) and self._is_trained_statistic(new):
            return LostResult.STATISTICS
        # An inner step that is itself differentiated is a trial, as in meta-learning.
        if new.phase is not Phase.PLAIN:
            return None
        if new.is_live:
            return LostResult.OPTIMIZER_STATE if self._is_moment(leaf, new) else None
        return self._judge_dead(leaf, new) if self.is_handed_back(leaf) else None

    def _judge_dead(self, leaf: Value, new: Value) -> LostResult | None:
        terms = filter(None, map(leaf_of, search.upstream(new, ops.ENTRYWISE)))
        followed = [term for term in terms if term is not leaf and term.shape == leaf.shape]
        if _decays(leaf, new) and any(map(self._training.is_parameter, followed)):
            return LostResult.AVERAGE
        if not self._training.gradients(new):
            return None
        return LostResult.PARAMETERS if search.is_read(leaf) else LostResult.OPTIMIZER_STATE

    def _is_moment(self, leaf: Value, new: Value) -> bool:
        """Whether it averages gradients, or sums their squares, on their way to a parameter."""
        is_state = self.is_handed_back(leaf)
        if not any(map(_has_square, new.inputs)) and not _has_memory(leaf, new, is_state):
            return False
        if search.is_read(leaf) or not self._training.gradients(new):
            return False
        # Local steps may hand a state from one to the next, and have no use for the last.
        if not is_state and any(_decays(new, later) for later in _successors(new)):
            return False
        return self._moves_parameters(new)

    def _is_moment_of_given(self, leaf: Value, new: Value) -> bool:
        """A step may only apply gradients. Then a moment is known by its parameter's path."""
        if not (self.is_handed_back(leaf) and _decays(leaf, new)):
            return False
        moved = self._training.moved_by(new)
        return any(are_namesakes(leaf, other, self._program) for other in moved)

    def _is_lost_write(self, leaf: Value, write: Value) -> bool:
        # A copy with a fixed entry changed, or one inside the loss, is scratch.
        if not self.is_handed_back(leaf) or ops.is_literal(written_values(write)):
            return False
        if write.is_live:
            # A cache is written where a cursor points. If that moves on, the entry was to stay.
            parts = (part for index in _indices(write) for part in search.expression(index))
            has_cursor = any(leaf_of(part) in self._training.updated for part in parts)
            if write.is_forward or not has_cursor:
                return False
        return is_written_by_hand(write)

    def _is_lost_count(self, count: Value, new: Value) -> bool:
        """A schedule's count, which is all the state of plain gradient descent."""
        if count.shape or new.is_live or not self.is_handed_back(count):
            return False
        return any(literal(term) == 1 for term in new.inputs) and self._moves_parameters(count)

    def _moves_parameters(self, value: Value) -> bool:
        return any(map(self._training.is_parameter, self._training.moved_by(value)))

    def _is_trained_statistic(self, new: Value) -> bool:
        """Whether it averages a mean over activations, with trained weights on both their sides.

        One side is not enough: a frozen network may follow a trained one, or lead into one.
        """
        earlier = search.upstream(new, _NORMALISING)
        mean = next((x for x in earlier if x.op == "reduce_sum" and x.is_live), None)
        if mean is None or not mean.is_forward:
            return False
        before = _nearest_weights(search.upstream(mean, _NORMALISING))
        after = _nearest_weights(search.reach([mean], _normalised_users))
        if not any(map(self._training.is_trained, after)):
            return False
        return not before or any(map(self._training.is_trained, before))


def are_namesakes(first: Value, second: Value, program: Program) -> bool:
    """Whether two arguments are leaves of one shape under one key."""
    ours, theirs = program.keys(first) or (), program.keys(second) or ()
    if len(ours) < 2 or len(theirs) < 2:
        return False
    return first.shape == second.shape and str(ours[-1]) == str(theirs[-1])


def _is_fixed(array: Value) -> bool:
    return array.op == "constant" or array.inputs[0].op == "constant"


def is_written_by_hand(write: Value) -> bool:
    """JAX's own functions and derivatives leave dead writes behind, which nobody meant to keep."""
    if write.is_backward:
        return False
    if versions.WRITING_FRAMES & intent.jax_functions(write):
        return True
    return not write.scope.library and intent.is_plain_indexing(write)


def _indices(write: Value) -> list[Value]:
    return list(write.inputs[2:] if write.op == "dynamic_update_slice" else write.inputs[1:2])


def written_values(write: Value) -> Value:
    return write.inputs[1 if write.op == "dynamic_update_slice" else 2]


def _successors(old: Value) -> Iterator[Value]:
    """Each `old + ...`, `0.9 * old + ...` and `old.at[...]` of the same size."""
    for version in search.reach([old], _scaled_users):
        for user in version.users:
            if user.is_backward or ops.size(user.shape) != ops.size(version.shape):
                continue
            if user.op == "add" or (user.inputs[0] is version and user.op in (*WRITES, "sub")):
                yield user


def _scaled_users(value: Value) -> Iterator[Value]:
    for user in value.users:
        is_copy = user.op in ops.COPIES and ops.size(user.shape) <= ops.size(value.shape)
        is_scaled = user.op == "mul" and ops.is_scalar(ops.other_operand(user, value))
        if is_copy or is_scaled or _before_reset(user) is value:
            yield user


def _before_reset(value: Value) -> Value:
    """The `x` of `where(flag, x, 0)`, or else `value` itself."""
    if value.op != "select_n":
        return value
    cases = [case for case in value.inputs[1:] if not ops.is_literal(case)]
    return cases[0] if len(cases) == 1 else value


def _later_versions(value: Value) -> Iterator[Value]:
    for user in value.users:
        if user.op in _HANDING_ON or (user.op in WRITES and value in user.inputs):
            yield user
        elif user.op == "mul" and ops.is_scalar(ops.other_operand(user, value)):
            yield user  # It is reset by a flag, or decays again.
        elif user.op == "div" and user.inputs[0] is value and ops.is_scalar(user.inputs[1]):
            yield user  # It is a mean over devices, or has its bias corrected.
        elif user.op in ("add", "sub") and _continues(user, value):
            yield user


def _continues(total: Value, value: Value) -> bool:
    """Whether a sum is the next version of `value`, and not that of a parameter which it moves."""
    if total.op == "sub" and total.inputs[0] is not value:
        return False
    other = search.chain(ops.other_operand(total, value))
    return not any(leaf_of(part) for part in other if part.shape)


def _decays(old: Value, new: Value) -> bool:
    """Whether it is `decay * old + ...`, or `old + rate * (... - old)`."""
    return _rate(old, new) is not None


def _rate(old: Value, new: Value) -> Value | None:
    """The product that holds that `decay` or `rate`."""
    old = ops.original(old)
    for term in map(ops.original, new.inputs):
        if term.op != "mul" or not any(map(ops.is_scalar, term.inputs)):
            continue
        for factor in (ops.original(_before_reset(operand)) for operand in term.inputs):
            if factor is old or (factor.op == "sub" and old in map(ops.original, factor.inputs)):
                return term
    return None


def _has_memory(old: Value, new: Value, is_state: bool) -> bool:
    """Whether much of `old` is kept. Noise or a second gradient is scaled and added too."""
    product = _rate(old, new)
    if product is None:
        return False
    if any(ops.original(factor).op == "sub" for factor in product.inputs if factor.shape):
        return is_state
    decay = next(filter(None, map(literal, product.inputs)), None)
    if decay is None:
        return is_state
    return (0.5 if is_state else _LEAST_DECAY) <= decay < 1


def _has_square(term: Value) -> bool:
    """Whether it is what Adagrad adds. Optax writes `real(conj(g) * g)` for that."""
    return any(ops.squared(part) for part in search.upstream(term, ops.COPIES | {"add", "real"}))


def _normalised_users(value: Value) -> Iterator[Value]:
    if value.op not in ops.MATMULS:
        for user in value.users:
            if (user.op in _NORMALISING or user.op in ops.MATMULS) and not user.is_backward:
                yield user


def _nearest_weights(values: Iterator[Value]) -> list[Value]:
    """The arrays that the first matmul or product among `values` takes from outside."""
    for value in values:
        if value.op in ops.MATMULS or (value.op == "mul" and value.is_live):
            weights = [_stored(operand) for operand in value.inputs]
            if any(weights):
                return list(filter(None, weights))
    return []


def _stored(operand: Value) -> Value | None:
    origin = ops.original(operand)
    if origin.op == "constant":
        return origin if origin.shape else None
    leaf = leaf_of(operand)
    return leaf if leaf and leaf.shape and ops.is_float(leaf.dtype) else None
