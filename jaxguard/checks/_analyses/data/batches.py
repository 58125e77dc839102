"""Which arguments are a batch, and what a function does over its examples and positions."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.losses import softmaxes
from jaxguard.checks._program import Program, is_judged

Axes = tuple[Any, ...]
_PREDICTIONS = ops.MATMULS | {"argmax"}
_UNSTACKING = ops.COPIES | {"slice", "dynamic_slice", "unstack"}


class LabelArgument(NamedTuple):
    """An argument that reaches a loss by a way with no layer on it.

    Attributes:
        total: The sum over the batch.
        is_also_input: Whether the model reads the same floats, as an autoencoder does.
        is_embedded: Whether the model looks up the same integers, as a language model does.
    """

    leaf: Value
    total: Value
    is_also_input: bool
    is_embedded: bool


class Batch:
    """The arrays that a function reads and does not update. An evaluation's weights are too."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known_labels: dict[Value, LabelArgument | None] = {}
        updated = {slot.old for slot in program.state if slot.is_update}
        read = [leaf for leaf in program.graph.inputs if leaf.shape and not is_unused(leaf)]
        self._arrays = [leaf for leaf in read if leaf not in updated and not is_key(leaf)]

    def companions(self, leaf: Value) -> list[Value]:
        """Those with the same leading axis, in the tree of `leaf` or arguments of their own."""
        rows, tree = leaf.shape[0], self._tree(leaf)
        by_tree = self._by_rows.get(rows, {})
        trees = list(by_tree) if tree is None else [tree, None]
        return [other for each in trees for other in by_tree.get(each, ())]

    def share_a_tree(self, first: Value, second: Value) -> bool:
        return self._tree(first) == self._tree(second)

    def labels(self, leaf: Value) -> list[LabelArgument]:
        """Those of the batch that `leaf` belongs to."""
        return list(filter(None, map(self._as_labels, self.companions(leaf))))

    def inner_axes(self, leaf: Value) -> Axes:
        """Its axes, less those that a loop, a `pmap` or a `vmap` around the whole loss takes."""
        outer = 0
        for labels in self.labels(leaf):
            outer = max(outer, _unstacked_axes(labels.leaf) + len(axes_of(labels.total)))
        return axes_of(leaf)[outer:]

    def has_entry_for_each(self, leaf: Value) -> bool:
        """Whether it has one number for each token, or each vector of features, of the batch."""
        *rows, last = axes_of(leaf) or leaf.shape
        for other in self.companions(leaf):
            # The last axis of floats holds features. More numbers along it are more features.
            has_features = ops.is_float(other.dtype) and leaf.dtype != np.bool_
            axes = other.shape[:-1] if has_features else other.shape
            # Tokens are one longer than the inputs and the labels that are cut from them.
            for length in (last, last + 1) if rows else (last,):
                if axes[: len(rows) + 1] == (*rows, length):
                    return True
        return False

    def attention_along(self, leaf: Value) -> Value | None:
        """The weights of an attention whose keys are as many as the last axis of `leaf` is long."""
        for softmax in softmaxes(self._program.graph):
            shape = softmax.logits.shape
            if len(shape) < 3 or softmax.is_log or not softmax.result.is_live:
                continue
            if softmax.axes == (len(shape) - 1,) and shape[-1] == leaf.shape[-1]:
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
        """The argument that it is a leaf of, unless it is one itself."""
        keys = self._program.keys(leaf) or ()
        return keys[0].idx if len(keys) > 1 else None

    def _as_labels(self, leaf: Value) -> LabelArgument | None:
        if leaf not in self._known_labels:
            self._known_labels[leaf] = _as_labels(leaf)
        return self._known_labels[leaf]


def axes_of(value: Value) -> Axes:
    """Its shape, without axes of length 1 at the end."""
    shape = value.shape
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def is_key(leaf: Value) -> bool:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return True
    return bool(leaf.dtype == np.uint32 and leaf.shape[-1] in (2, 4))


def is_unused(leaf: Value) -> bool:
    """Whether nothing that is live computes with it. It may still be handed back."""
    if not leaf.is_live:
        return True
    wires = ops.COPIES | {"carry"}
    if any(user.is_live and user.op not in wires for user in leaf.users):
        return False  # Nearly all are, and need no search.
    users = (user for copy in search.downstream(leaf, wires) for user in copy.users)
    return not any(user.is_live and user.op not in wires for user in users)


def _as_labels(leaf: Value) -> LabelArgument | None:
    later = list(search.reach([leaf], _without_a_layer))
    total = next((value for value in later if _is_loss(value, leaf)), None)
    if total is None:
        return None
    layers = (user for value in later for user in value.users if not user.is_backward)
    is_also_input = ops.is_float(leaf.dtype) and any(map(_is_layer, layers))
    is_embedded = any(_is_embedding(user, value) for value in later for user in value.users)
    return LabelArgument(leaf, total, is_also_input, is_embedded)


def _without_a_layer(value: Value) -> Iterator[Value]:
    for user in value.users:
        if user.is_backward or not is_judged(user) or _is_layer(user):
            continue
        # A bias, or a table of positions, is the same for all rows.
        if user.op == "broadcast_in_dim" and 0 not in user.params["broadcast_dimensions"]:
            continue
        if not _is_embedding(user, value):
            yield user


def _is_embedding(lookup: Value, ids: Value) -> bool:
    if lookup.op != "gather" or ops.original(lookup.inputs[0]).op != "input":
        return False
    return ops.is_float(lookup.dtype) and len(lookup.shape) > len(axes_of(ids))


def _is_layer(value: Value) -> bool:
    return value.op in ops.MATMULS and not ops.is_row_product(value)


def _is_loss(total: Value, leaf: Value) -> bool:
    """Whether it sums all of a batch, in which `leaf` has met something else."""
    if total.op not in ("reduce_sum", "dot_general"):
        return False
    is_one_for_each_run = total.is_mapped and len(total.shape) == 1 and _ends_a_pass(total)
    if ops.size(total.shape) > 1 and not is_one_for_each_run:
        return False
    for part in (part for term in total.inputs for part in search.expression(term)):
        if part.op in _PREDICTIONS or (part.op == "input" and part is not leaf):
            return True
    return False


def _ends_a_pass(total: Value) -> bool:
    """Whether it is the loss of a gradient under `vmap`, which nothing sums any further."""
    later = search.downstream(total, ops.ENTRYWISE)
    users = (user for value in later for user in value.users if user.is_forward)
    return total.is_forward and all(user.op in ops.ENTRYWISE for user in users)


def _unstacked_axes(leaf: Value) -> int:
    """How many leading axes are taken off, one index at a time, before it is computed with."""
    taken = {leaf: 0}
    for value in search.downstream(leaf, _UNSTACKING):
        if value is not leaf:
            is_squeezed = value.op == "squeeze" and 0 in value.params["dimensions"]
            is_taken = is_squeezed or value.op in ("scan_in", "unstack")
            taken[value] = taken.get(value.inputs[0], 0) + is_taken
    return max(taken.values())
