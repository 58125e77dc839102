"""Which arguments are a batch, and what a function does over its examples and positions."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.losses import softmaxes
from jaxguard.checks._program import Program, is_judged

Axes = tuple[Any, ...]
_PREDICTIONS = ops.MATMULS | {"argmax"}
_HANDING_ON = ops.COPIES | {"carry"}
_UNSTACKING = ops.COPIES | {"slice", "dynamic_slice", "unstack"}


class LabelArgument(NamedTuple):
    """An argument that reaches a loss without passing through a layer, as labels do.

    Attributes:
        total: The sum over the batch that the loss takes.
        is_also_input: Whether the model reads the same floats, as an autoencoder does.
        is_embedded: Whether the model looks up the same integers, as a language model does.
    """

    leaf: Value
    total: Value
    is_also_input: bool
    is_embedded: bool


class Batch:
    """The arrays that a function reads and does not update.

    Nothing tells the weights of an evaluation from its data, so those are among them.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known_labels: dict[Value, LabelArgument | None] = {}
        updated = {slot.old for slot in program.state if slot.is_update}
        read = [leaf for leaf in program.graph.inputs if leaf.shape and not is_unused(leaf)]
        self._arrays = [leaf for leaf in read if leaf not in updated and not is_key(leaf)]

    def companions(self, leaf: Value) -> list[Value]:
        """The arrays that may be in one batch with `leaf`.

        They have as many rows, and are not fields of two different arguments.
        """
        by_tree = self._by_rows.get(leaf.shape[0], {})
        tree = self._tree(leaf)
        if tree is None:
            return list(itertools.chain(*by_tree.values()))
        return [*by_tree.get(tree, ()), *by_tree.get(None, ())]

    def share_a_tree(self, first: Value, second: Value) -> bool:
        return self._tree(first) == self._tree(second)

    def labels(self, leaf: Value) -> list[LabelArgument]:
        """The labels of the batch that `leaf` belongs to."""
        return list(filter(None, map(self._as_labels, self.companions(leaf))))

    def inner_axes(self, leaf: Value) -> Axes:
        """The axes of `leaf`, less those that a loop, a `pmap` or a `vmap` of the loss takes."""
        outer = 0
        for labels in self.labels(leaf):
            outer = max(outer, _unstacked_axes(labels.leaf) + len(axes_of(labels.total)))
        return axes_of(leaf)[outer:]

    def has_entry_for_each(self, leaf: Value) -> bool:
        """Whether `leaf` has one number for each token, or each feature vector, of the batch."""
        *rows, last = axes_of(leaf) or leaf.shape
        fitting = [(*rows, last)]
        if rows:  # Tokens are one longer than the inputs and the labels that are cut from them.
            fitting.append((*rows, last + 1))
        for other in self.companions(leaf):
            axes = other.shape
            # The last axis of floats holds features. More numbers along it are more features.
            if ops.is_float(other.dtype) and leaf.dtype != np.bool_:
                axes = axes[:-1]
            if axes[: len(rows) + 1] in fitting:
                return True
        return False

    def attention_along(self, leaf: Value) -> Value | None:
        """The weights of an attention with one key for each entry on the last axis of `leaf`."""
        for softmax in softmaxes(self._program.graph):
            shape = softmax.logits.shape
            # Attention has axes of examples, queries and keys. A log-softmax belongs to a loss.
            if len(shape) < 3 or softmax.is_log:
                continue
            is_along = softmax.axes == (len(shape) - 1,) and shape[-1] == leaf.shape[-1]
            if is_along and softmax.result.is_live:
                return softmax.result
        return None

    def pooling_along(self, leaf: Value) -> Value | None:
        """A sum or a maximum of features over the last axis of `leaf`."""
        axes = axes_of(leaf)
        for pooled in self._program.values("reduce_sum", "reduce_max"):
            is_along = tuple(pooled.params["axes"]) == (len(axes) - 1,)
            if is_along and pooled.inputs[0].shape[:-1] == axes and not pooled.is_backward:
                return pooled
        return None

    @functools.cached_property
    def _by_rows(self) -> dict[Any, dict[int | None, list[Value]]]:
        by_rows: dict[Any, dict[int | None, list[Value]]] = {}
        for leaf in self._arrays:
            by_rows.setdefault(leaf.shape[0], {}).setdefault(self._tree(leaf), []).append(leaf)
        return by_rows

    def _tree(self, leaf: Value) -> int | None:
        """The place of the argument that holds `leaf`, or `None` if `leaf` is a whole argument."""
        keys = self._program.keys(leaf) or ()
        return keys[0].idx if len(keys) > 1 else None

    def _as_labels(self, leaf: Value) -> LabelArgument | None:
        if leaf not in self._known_labels:
            self._known_labels[leaf] = _as_labels(leaf)
        return self._known_labels[leaf]


def axes_of(value: Value) -> Axes:
    """The shape of `value`, without axes of length 1 at the end."""
    shape = value.shape
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def is_key(leaf: Value) -> bool:
    """Whether an array with at least one axis is a random key, typed or raw."""
    if ops.is_key(leaf.dtype):
        return True
    return bool(leaf.dtype == np.uint32 and leaf.shape[-1] in (2, 4))


def is_unused(leaf: Value) -> bool:
    """Whether no live operation computes with `leaf`. It may still be returned as it is."""
    if not leaf.is_live:
        return True
    if _is_computed_with(leaf):  # Nearly all arguments are, and need no search.
        return False
    return not any(map(_is_computed_with, search.downstream(leaf, _HANDING_ON)))


def _is_computed_with(value: Value) -> bool:
    return any(user.is_live and user.op not in _HANDING_ON for user in value.users)


def _as_labels(leaf: Value) -> LabelArgument | None:
    later = list(search.reach([leaf], _without_a_layer))
    total = next((value for value in later if _is_loss(value, leaf)), None)
    if total is None:
        return None
    is_also_input = ops.is_float(leaf.dtype) and any(map(_enters_a_layer, later))
    return LabelArgument(leaf, total, is_also_input, any(map(_is_embedded, later)))


def _enters_a_layer(value: Value) -> bool:
    return any(ops.is_layer(user) for user in value.users if not user.is_backward)


def _is_embedded(ids: Value) -> bool:
    return any(_is_embedding(user, ids) for user in ids.users)


def _without_a_layer(value: Value) -> Iterator[Value]:
    """The users of `value` that labels could pass through on their way to the loss."""
    for user in value.users:
        if user.is_backward or not is_judged(user) or ops.is_layer(user):
            continue
        # A bias, or a table of positions, is the same for all rows.
        if user.op == "broadcast_in_dim" and 0 not in user.params["broadcast_dimensions"]:
            continue
        if not _is_embedding(user, value):
            yield user


def _is_embedding(lookup: Value, ids: Value) -> bool:
    """Whether `lookup` takes a vector of floats from an argument for each of `ids`."""
    if lookup.op != "gather" or ops.original(lookup.inputs[0]).op != "input":
        return False
    return ops.is_float(lookup.dtype) and len(lookup.shape) > len(axes_of(ids))


def _is_loss(total: Value, leaf: Value) -> bool:
    """Whether `total` sums over a whole batch, in which `leaf` has met a prediction."""
    if total.op not in ("reduce_sum", "dot_general"):
        return False
    if ops.size(total.shape) > 1 and not _is_loss_of_each_run(total):
        return False
    for term in total.inputs:
        for part in search.expression(term):
            # A function that is only the loss gets its prediction as another argument.
            is_other_argument = part.op == "input" and part is not leaf
            if is_other_argument or part.op in _PREDICTIONS:
                return True
    return False


def _is_loss_of_each_run(total: Value) -> bool:
    """Whether `total` holds the losses of `vmap(grad(loss))`, which nothing sums any further."""
    if not total.is_mapped or len(total.shape) != 1 or not total.is_forward:
        return False
    for value in search.downstream(total, ops.ENTRYWISE):
        if any(user.is_forward and user.op not in ops.ENTRYWISE for user in value.users):
            return False
    return True


def _unstacked_axes(leaf: Value) -> int:
    """How many leading axes of `leaf` a loop takes off, one index at a time, before it is used."""
    taken = {leaf: 0}
    for value in search.downstream(leaf, _UNSTACKING):
        if value is not leaf:
            is_squeezed = value.op == "squeeze" and 0 in value.params["dimensions"]
            is_taken = is_squeezed or value.op in ("scan_in", "unstack")
            taken[value] = taken.get(value.inputs[0], 0) + is_taken
    return max(taken.values())
