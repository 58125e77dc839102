"""What an unused array of a batch would have been for, as far as shapes and dead code tell.

Batches carry ids, labels for other tasks and whole transitions. So an array is taken for a mask or
for weights only if it fits an operation that lacks one, and has no likelier explanation.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.batches import Batch, LabelArgument, axes_of
from jaxguard.checks._analyses.data.losses import is_one_hot
from jaxguard.checks._program import Program, is_judged


class FieldRole(StrEnum):
    MASK = auto()
    SEGMENTS = auto()
    WEIGHTS = auto()


class Forgotten(NamedTuple):
    """An unused argument, what it would be for, and the operation that lacks it."""

    leaf: Value
    role: FieldRole
    at: Value


def forgotten_fields(dead: Sequence[Value], program: Program) -> Iterator[Forgotten]:
    """Those of the `dead` arguments that look like a mask, segment ids or weights."""
    batch = Batch(program)
    by_rows: dict[object, list[Value]] = {}
    for leaf in dead:
        if batch.companions(leaf) or _is_laid_out_for_attention(leaf):
            by_rows.setdefault(leaf.shape[0], []).append(leaf)
    for unused in by_rows.values():
        for leaf in unused:
            if at := _Field(leaf, unused, batch, program).place():
                yield Forgotten(leaf, _role(leaf), at)


def _role(leaf: Value) -> FieldRole:
    if ops.is_float(leaf.dtype):
        return FieldRole.WEIGHTS
    if ops.is_integer(leaf.dtype) and len(leaf.shape) > 1:
        return FieldRole.SEGMENTS
    return FieldRole.MASK


@dataclasses.dataclass
class _Field:
    """One unused array. `unused` holds all that have its leading axis, itself included."""

    leaf: Value
    unused: Sequence[Value]
    batch: Batch
    program: Program

    def place(self) -> Value | None:
        """The operation that lacks this array, or `None` if it may rightly be unused."""
        # Dead code that reads the array is the best evidence of what it is for.
        dead_code = dict.fromkeys(search.reach([self.leaf], lambda value: value.users))
        if unweighted := _plain_mean(dead_code):
            return unweighted
        if any(value.op == "reduce_sum" and ops.size(value.shape) == 1 for value in dead_code):
            return None  # It belongs to a metric that nobody needs.
        if dropped := next(filter(_is_dropped_mask, reversed(dead_code)), None):
            return dropped

        # Otherwise only its shape and its dtype can tell.
        if self._is_in_a_record():
            return None
        if _is_laid_out_for_attention(self.leaf) and self._attention:
            return self._attention
        if not self._labels:
            return self._place_in_a_prediction()
        if self._may_be_a_parameter():
            return None
        if self.leaf.dtype == np.bool_:
            return self._place_for_flags()
        if ops.is_integer(self.leaf.dtype):
            return self._place_for_integers()
        if ops.is_float(self.leaf.dtype):
            return self._place_for_floats()
        return None

    @functools.cached_property
    def _labels(self) -> list[LabelArgument]:
        return self.batch.labels(self.leaf)

    @functools.cached_property
    def _given_labels(self) -> list[LabelArgument]:
        """The labels that are not the model's input as well.

        If the loss has none of these, the unused array may be the labels of another task.
        """
        return [labels for labels in self._labels if not labels.is_also_input]

    @functools.cached_property
    def _rank(self) -> int:
        """1 if the array has an entry for each example, and 2 if for each position as well."""
        return len(self.batch.inner_axes(self.leaf))

    @property
    def _is_bare(self) -> bool:
        """Whether the array is a whole argument, which the function's author asked for.

        A field of a larger argument may only have come along with the others.
        """
        return len(self.program.keys(self.leaf) or ()) == 1

    @property
    def _others(self) -> Iterator[Value]:
        return (other for other in self.unused if other is not self.leaf)

    @functools.cached_property
    def _attention(self) -> Value | None:
        """The attention along the array's last axis, or its mask of positions if it has one."""
        weights = self.batch.attention_along(self.leaf)
        if weights is None:
            return None
        for part in search.expression(weights):
            # A causal mask compares two ranges, and `tril` adds an offset to the first.
            if part.op in ops.COMPARISONS and ops.original(part.inputs[0]).op in ("iota", "add"):
                return part
        return weights

    def _is_in_a_record(self) -> bool:
        """Whether other unused fields show a whole record, of which each function reads a part."""
        axes = axes_of(self.leaf)
        if ops.is_float(self.leaf.dtype):
            return any(ops.is_float(x.dtype) or axes_of(x) == axes for x in self._others)
        # Any batch may carry ids that nothing reads.
        others = [other for other in self._others if not self._is_id(other)]
        if len(others) > 1:
            return True
        floats = [other for other in others if ops.is_float(other.dtype)]
        if self._rank > 1:  # A number for each example says nothing of a mask of positions.
            return any(len(axes_of(other)) >= len(axes) for other in floats)
        return bool(floats)

    def _is_id(self, leaf: Value) -> bool:
        return ops.is_integer(leaf.dtype) and len(self.batch.inner_axes(leaf)) <= 1

    def _may_be_a_parameter(self) -> bool:
        """Whether it may be a bias: a vector that is passed before the labels, and fits a layer."""
        leaf = self.leaf
        if len(leaf.shape) != 1 or not ops.is_float(leaf.dtype) or not self._is_bare:
            return False
        if any(labels.leaf.order < leaf.order for labels in self._labels):
            return False
        return any(leaf.shape[0] in other.shape[1:] for other in self.program.graph.inputs)

    def _is_in_a_transition(self) -> bool:
        """Whether the loss reads several fields beside it, such as actions and advantages."""
        labels = self._given_labels
        if self._is_bare or len(labels) < 2:
            return False
        return any(ops.is_float(each.leaf.dtype) for each in labels)

    def _is_loss_masked(self) -> bool:
        """Whether the loss has flags of this shape already, beside its labels."""
        flags = [each.leaf for each in self._labels if each.leaf.dtype == np.bool_]
        return len(self._labels) > 1 and any(other.shape == self.leaf.shape for other in flags)

    def _place_in_a_prediction(self) -> Value | None:
        """The pooling or the attention that lacks a mask, in a function that takes no loss.

        There the array may be the labels, so only a mask of positions can be recognised.
        """
        leaf, results = self.leaf, self.program.graph.outputs
        if self._rank < 2 or not self.batch.has_entry_for_each(leaf):
            return None
        pooling = self.batch.pooling_along(leaf)
        if leaf.dtype != np.bool_:
            # With a result for each position, these numbers may be the labels of each.
            if any(result.shape[:2] == leaf.shape for result in results):
                return None
            return pooling if self._is_bare else None
        if any(_is_shaped_as_labels(leaf, result) for result in results):
            return None
        if any(axes_of(other) == axes_of(leaf) for other in self._others):
            return None  # It is the mask of labels that are unused too.
        if self._attention is None:
            return pooling
        # Under a causal mask, what pads the end is read by nothing before it.
        if self._attention.op in ops.COMPARISONS and not self._is_bare:
            return None
        return self._attention

    def _place_for_flags(self) -> Value | None:
        """The loss, attention or pooling that lacks these flags as its mask."""
        if not self.batch.has_entry_for_each(self.leaf):
            return None
        # The end of an episode is a flag too, which many losses have no use for.
        has_tokens = any(each.is_embedded for each in self._labels)
        if self._is_in_a_transition() and not has_tokens:
            return self._attention if self._rank > 1 else None
        if self._rank > 1:
            return self._place_for_flags_of_positions()
        if self._is_loss_masked():
            return None  # Each split of a graph's nodes has a mask, and a step uses one.
        # Flags that a training step asks for by name are not the labels of another task.
        if self._is_bare and self.program.differentiates:
            return self._labels[0].total
        return self._given_labels[0].total if self._given_labels else None

    def _place_for_flags_of_positions(self) -> Value:
        if not self._is_loss_masked():
            for labels in self._labels:
                if len(labels.leaf.shape) >= len(axes_of(self.leaf)):
                    return labels.total  # The loss has a term for each position.
        return self._attention or self.batch.pooling_along(self.leaf) or self._labels[0].total

    def _place_for_integers(self) -> Value | None:
        """The attention or the loss that lacks these integers as segment ids or as a mask."""
        labels = self._given_labels
        # One integer for each example is an id, and one for each pixel is another kind of label.
        if not labels or self._rank != 2:
            return None
        if not self.batch.has_entry_for_each(self.leaf):
            return None
        if not self._is_bare and _needs_only_tokens(labels):
            return None
        return self._attention or labels[0].total

    def _place_for_floats(self) -> Value | None:
        """The loss that lacks these floats as its weights."""
        labels = self._given_labels
        if self._is_loss_masked():
            return None
        if self._is_bare and self._rank > 1:
            for each in labels:
                if each.leaf.shape == self.leaf.shape:  # A weight for each entry of the labels.
                    return each.total
        if self._rank not in (1, 2) or not self.batch.has_entry_for_each(self.leaf):
            return None
        if self._rank == 1 and not labels:
            return None  # Beside an autoencoder's input, these may be another task's targets.
        total = (labels or self._labels)[0].total
        if self._is_bare:
            return total
        # A bias that nothing reads may be as long as the batch, but lies in no tree with labels.
        if not any(self.batch.share_a_tree(self.leaf, each.leaf) for each in self._labels):
            return None
        # Beside advantages or returns, one more float is as likely to be another of their kind.
        return None if self._is_in_a_transition() else total


def _plain_mean(dead_code: dict[Value, None]) -> Value | None:
    """A live loss that sums, without weights, the very terms that the dead code weighs."""
    for weighing in dead_code:
        if weighing.op not in ("mul", "select_n"):
            continue
        weights = [ops.original(operand) for operand in weighing.inputs if operand in dead_code]
        if any(map(is_one_hot, weights)):
            continue  # Those are labels.
        for operand in weighing.inputs:
            terms = ops.original(operand)
            if operand in dead_code or not terms.shape:
                continue
            if total := _plain_total(terms, dead_code):
                return total
    return None


def _plain_total(terms: Value, dead_code: dict[Value, None]) -> Value | None:
    for total in search.uses(terms):
        if total.op != "reduce_sum" or total.shape or not is_judged(total):
            continue
        # A sum that the dead code goes on to divide by is the count of a mask.
        if dead_code.keys().isdisjoint(search.downstream(total, ops.ENTRYWISE)):
            return total
    return None


def _is_laid_out_for_attention(leaf: Value) -> bool:
    """Whether `leaf` has an entry for each key, or for each pair of positions."""
    if len(leaf.shape) < 2:
        return False
    *outer, queries, keys = leaf.shape
    if leaf.dtype != np.bool_:  # Numbers count only in the shape `(batch, 1, 1, keys)`.
        return len(outer) == 2 and outer[1] == 1 and queries == 1
    is_for_each_key = bool(outer) and queries == 1
    return bool(is_for_each_key or queries == keys)


def _is_dropped_mask(value: Value) -> bool:
    """Whether this piece of dead code applies a mask or makes one."""
    if value.op == "select_n":  # As in `where(mask, x, 0)`, with `x` used in its place.
        condition, *cases = value.inputs
        if not ops.is_float(value.dtype) or value.users or condition.is_live:
            return False
        return any(ops.original(case).is_live for case in cases if case.shape)
    if value.op not in ops.COMPARISONS or value.scope.library or len(value.shape) < 2:
        return False
    first, second = map(ops.original, value.inputs)
    if value.op == "eq":  # As in `segments[:, None] == segments`.
        return first is second and len(value.shape) > len(first.shape)
    # As in `arange(n) < lengths[:, None]`.
    return "iota" in (first.op, second.op) and ops.is_integer(first.dtype)


def _needs_only_tokens(labels: Sequence[LabelArgument]) -> bool:
    """Whether one array is the input, the labels and, by its padding id, the mask.

    A loader for such a model often adds a copy of it as the labels.
    """
    if len(labels) != 1 or not labels[0].is_embedded:
        return False
    for part in search.downstream(labels[0].leaf, ops.PICKS):
        for test in part.users:
            # As in `tokens != 0`. A `<` does not count, since indexing tests for `< 0` by itself.
            if test.op in ("gt", "ne", "eq") and ops.is_literal(test.inputs[1]):
                return True
    return False


def _is_shaped_as_labels(leaf: Value, result: Value) -> bool:
    """Whether `result` has one or two logits for each flag of `leaf`, as a classifier would."""
    rank = len(leaf.shape)
    return result.shape[:rank] == leaf.shape and ops.size(result.shape[rank:]) <= 2
