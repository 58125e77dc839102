"""New versions of a step's state that are computed, and then neither returned nor carried.

They need not be dead code. Adam's new moments make this step's update, and a cache with the new
token is attended to, whether or not the next step gets them.
"""

import functools
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps import statistics, writes
from jaxguard.checks._analyses.steps.training import Training, leaf_of
from jaxguard.checks._program import Program

_HANDING_ON = ops.COPIES | ops.CHOICES | ops.JOINS | ops.PICKS | ops.SHARD_SUMS
_HANDING_ON |= {"min", "max", "clamp"}
# How much of its old value a moment keeps. More is asked of an array that is not known as state.
_LEAST_DECAY, _LEAST_DECAY_OF_STATE = 0.8, 0.5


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
    """Finds the leaves of the state that stay as they are, though a new version is computed."""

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
        """The arguments, carries and closed-over arrays that may be state, and get no new value."""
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
        """What is lost with `new`, a version of `leaf` that is not kept, unless it is scratch."""
        if new.op in ops.WRITES:
            return LostResult.WRITE if self._is_lost_write(leaf, new) else None
        if not ops.is_float(leaf.dtype):
            return LostResult.OPTIMIZER_STATE if self._is_lost_count(leaf, new) else None
        if not self._program.differentiates:
            return LostResult.OPTIMIZER_STATE if self._is_moment_of_given(leaf, new) else None
        if _decays(leaf, new) and statistics.is_trained(new, self._training):
            return LostResult.STATISTICS
        # An inner step that is itself differentiated is a trial, as in meta-learning.
        if new.phase is not Phase.PLAIN:
            return None
        if new.is_live:
            return LostResult.OPTIMIZER_STATE if self._is_moment(leaf, new) else None
        return self._judge_dead(leaf, new) if self.is_handed_back(leaf) else None

    def _judge_dead(self, leaf: Value, new: Value) -> LostResult | None:
        if _decays(leaf, new) and self._follows_a_parameter(leaf, new):
            return LostResult.AVERAGE
        if not self._training.gradients(new):
            return None
        return LostResult.PARAMETERS if search.is_read(leaf) else LostResult.OPTIMIZER_STATE

    def _follows_a_parameter(self, leaf: Value, new: Value) -> bool:
        """Whether `new` is made from a parameter shaped like `leaf`, as a target network is."""
        for term in map(leaf_of, search.upstream(new, ops.ENTRYWISE)):
            if term is None or term is leaf:
                continue
            if term.shape == leaf.shape and self._training.is_parameter(term):
                return True
        return False

    def _is_moment(self, leaf: Value, new: Value) -> bool:
        """Whether `new` averages gradients, or sums their squares, on the way to a parameter."""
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
        """Whether `new` is a moment, in a step that only applies gradients which are passed in.

        No backward pass shows what is a gradient there, so a moment is known by having the key and
        the shape of the parameter that it moves.
        """
        if not (self.is_handed_back(leaf) and _decays(leaf, new)):
            return False
        moved = self._training.moved_by(new)
        return any(are_namesakes(leaf, other, self._program) for other in moved)

    def _is_lost_write(self, leaf: Value, write: Value) -> bool:
        if not self.is_handed_back(leaf):
            return False
        if ops.is_literal(writes.written_values(write)):  # `w.at[0].set(0)` is a scratch copy.
            return False
        # A write that the step reads is scratch too, unless it fills a cache outside the loss.
        if write.is_live and (write.is_forward or not self._is_at_a_cursor(write)):
            return False
        return writes.is_written_by_hand(write)

    def _is_at_a_cursor(self, write: Value) -> bool:
        """Whether its index is state that the step moves on, so that the entry was to stay."""
        for index in writes.indices(write):
            if any(leaf_of(part) in self._training.updated for part in search.expression(index)):
                return True
        return False

    def _is_lost_count(self, count: Value, new: Value) -> bool:
        """Whether `new` is a schedule's `count + 1`, which is all the state that plain SGD has."""
        if count.shape or new.is_live or not self.is_handed_back(count):
            return False
        return any(literal(term) == 1 for term in new.inputs) and self._moves_parameters(count)

    def _moves_parameters(self, value: Value) -> bool:
        return any(map(self._training.is_parameter, self._training.moved_by(value)))


def are_namesakes(first: Value, second: Value, program: Program) -> bool:
    """Whether two arguments are leaves of one shape under one key."""
    ours, theirs = program.keys(first) or (), program.keys(second) or ()
    if len(ours) < 2 or len(theirs) < 2:
        return False
    return first.shape == second.shape and str(ours[-1]) == str(theirs[-1])


def _is_fixed(array: Value) -> bool:
    """Whether a constant or a broadcast holds the same numbers in every call."""
    return array.op == "constant" or array.inputs[0].op == "constant"


def _successors(old: Value) -> Iterator[Value]:
    """Each `old + ...`, `0.9 * old + ...` and `old.at[...]` of the same size."""
    for version in search.reach([old], _scaled_users):
        for user in version.users:
            if user.is_backward or ops.size(user.shape) != ops.size(version.shape):
                continue
            # In `x - old` and `x.at[i].set(old)`, it is `x` that gets a new version.
            is_first = user.inputs[0] is version
            if user.op == "add" or (is_first and user.op in (*ops.WRITES, "sub")):
                yield user


def _scaled_users(value: Value) -> Iterator[Value]:
    """The users that are `value` again: copied without a broadcast, decayed, or perhaps reset."""
    for user in value.users:
        is_copy = user.op in ops.COPIES and ops.size(user.shape) <= ops.size(value.shape)
        if is_copy or _scales(user, value) or _before_reset(user) is value:
            yield user


def _scales(user: Value, value: Value) -> bool:
    return user.op == "mul" and ops.is_scalar(ops.other_operand(user, value))


def _before_reset(value: Value) -> Value:
    """The `x` of `where(flag, x, 0)`, or else `value` itself."""
    if value.op != "select_n":
        return value
    cases = ops.variable_cases(value)
    return cases[0] if len(cases) == 1 else value


def _later_versions(value: Value) -> Iterator[Value]:
    return (user for user in value.users if _is_later_version(user, value))


def _is_later_version(user: Value, value: Value) -> bool:
    """Whether keeping `user` keeps the update that `value` holds."""
    if user.op in _HANDING_ON or user.op in ops.WRITES:
        return True
    if user.op == "div":  # It is a mean over devices, or has its bias corrected.
        return user.inputs[0] is value and ops.is_scalar(user.inputs[1])
    if user.op in ("add", "sub"):
        return _continues(user, value)
    return _scales(user, value)  # It is reset by a flag, or decays again.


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
        for operand in term.inputs:
            factor = ops.original(_before_reset(operand))
            is_gap = factor.op == "sub" and old in map(ops.original, factor.inputs)
            if factor is old or is_gap:
                return term
    return None


def _has_memory(old: Value, new: Value, is_state: bool) -> bool:
    """Whether `new` keeps as much of `old` as a moving average does.

    `grads + 0.01 * noise` has the form of one too. Where the decay cannot be read, it takes the
    step's handing `old` back, as `is_state` says, to tell the two apart.
    """
    product = _rate(old, new)
    if product is None:
        return False
    if any(ops.original(factor).op == "sub" for factor in product.inputs if factor.shape):
        return is_state  # As in `old + rate * (x - old)`.
    decay = next(filter(None, map(literal, product.inputs)), None)
    if decay is None:
        return is_state
    least = _LEAST_DECAY_OF_STATE if is_state else _LEAST_DECAY
    return least <= decay < 1


def _has_square(term: Value) -> bool:
    """Whether it is what Adagrad adds. Optax writes `real(conj(g) * g)` for that."""
    return any(ops.squared(part) for part in search.upstream(term, ops.COPIES | {"add", "real"}))
