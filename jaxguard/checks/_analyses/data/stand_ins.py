"""Weights that are passed in and ignored, while others of the same shapes do their work."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxguard._core.tracing import Keys
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data.batches import is_key, is_unused
from jaxguard.checks._program import Program

_LAYERS = ops.MATMULS | {"gather"}
_Sizes = tuple[str, ...]


class IgnoredWeights(NamedTuple):
    """A part of the arguments, its first matrix, and the first layer that uses a stand-in."""

    tree: Keys
    leaf: Value
    layer: Value


def ignored_weights(unused: Sequence[Value], program: Program) -> IgnoredWeights | None:
    """The largest part of an argument all of whose matrices have stand-ins.

    A stand-in is a matrix of the same sizes that the function closes over or draws anew.
    """
    matrices = list(filter(_is_matrix, unused))
    if not matrices:
        return None
    keys = {leaf: program.keys(leaf) or () for leaf in filter(_is_matrix, program.graph.inputs)}
    read = list(filter(_is_in_a_layer, keys.keys() - matrices))
    # Once a layer reads one matrix of an argument, the rest may be optimizer state or an average.
    partly_read = {keys[leaf][0].idx for leaf in read}
    matrices = [leaf for leaf in matrices if keys[leaf][0].idx not in partly_read]
    if program.differentiates:
        # If their gradient is returned, `no_gradient` reports the closure.
        returned = {result.shape for result in program.graph.outputs}
        matrices = [leaf for leaf in matrices if leaf.shape not in returned]
    if not matrices:
        return None

    # A teacher that is closed over stands beside the student, and not in its place.
    taken = {_sizes(matrix) for matrix in read if len(keys[matrix]) > 1}
    whole = {leaf: _sizes(leaf) for leaf in matrices}
    if found := _replaced_tree(whole, taken, program):
        return found
    # A `vmap` over a population leaves no trace on the weights that it ignores.
    members = {leaf: _sizes(leaf, 1) for leaf in matrices if _may_be_stacked(leaf, program)}
    return _replaced_tree(members, taken, program)


def _may_be_stacked(leaf: Value, program: Program) -> bool:
    """Whether it may hold a matrix for each row of the results."""
    if len(leaf.shape) < 3:
        return False
    return all(result.shape[:1] == leaf.shape[:1] for result in program.graph.outputs)


def _replaced_tree(
    matrices: dict[Value, _Sizes], taken: set[_Sizes], program: Program
) -> IgnoredWeights | None:
    """The largest subtree of the arguments whose `matrices` all have stand-ins.

    Args:
        matrices: The unused ones, each with the sizes that its stand-in would have.
        taken: The sizes of weights that are used. A matrix of these sizes is no stand-in.
    """
    if not matrices:
        return None
    stand_ins = _stand_ins(set(matrices.values()) - taken, program)
    trees: dict[Keys, list[Value]] = collections.defaultdict(list)
    for leaf in matrices:
        keys = program.keys(leaf) or ()
        for end in range(1, len(keys) + 1):
            trees[keys[:end]].append(leaf)
    for tree in sorted(trees, key=len):
        leaves = trees[tree]
        uses = [stand_ins.get(matrices[leaf]) for leaf in leaves]
        layers = [use for use in uses if use and use.op in _LAYERS]
        if not all(uses) or not layers:
            continue
        if len(leaves) == 1 and _may_be_labels(leaves[0], program):
            continue
        return IgnoredWeights(tree, leaves[0], min(layers, key=lambda use: use.order))
    return None


def _is_matrix(value: Value) -> bool:
    return len(_own_shape(value)) > 1 and ops.is_float(value.dtype)


def _is_in_a_layer(matrix: Value) -> bool:
    return any(use.op in _LAYERS and use.is_live for use in search.uses(matrix))


def _own_shape(value: Value) -> tuple[Any, ...]:
    """The shape of `value`, less the axis of devices that an argument of a `pmap` has."""
    for shard in value.users[:1]:
        if shard.op == "shard" and shard.shape[:1] == (1,):
            return value.shape[1:]
    return value.shape


def _sizes(matrix: Value, outer_axes: int = 0) -> _Sizes:
    """The sizes of `matrix`, sorted: NumPy may have transposed it before the trace saw it."""
    return tuple(sorted(map(str, _own_shape(matrix)[outer_axes:])))


def _stand_ins(shapes: set[_Sizes], program: Program) -> dict[_Sizes, Value]:
    """For each of these shapes, a use of such a matrix that is closed over or drawn."""
    found: dict[_Sizes, Value] = {}
    for layer in program.values(*sorted(_LAYERS)):
        for matrix in map(_whole, layer.inputs):
            if not _is_matrix(matrix):
                continue
            sizes = _sizes(matrix)
            if sizes not in shapes or sizes in found:
                continue
            if matrix.op == "constant" or _is_drawn(matrix):
                found[sizes] = layer
    # A stack of biases and a table of positions are matrices too, but no layer's operands.
    for array in program.values("constant"):
        if len(array.shape) > 1 and _sizes(array) in shapes:
            found.setdefault(_sizes(array), array)
    return found


def _whole(part: Value) -> Value:
    while part.op in ops.COPIES or part.op == "slice":
        part = part.inputs[0]
    return part


def _is_drawn(matrix: Value) -> bool:
    """Whether `matrix` is made of random numbers and no data, as new weights are."""
    is_random = False
    for value in search.reach([matrix], lambda each: each.inputs):
        is_data = value.op == "input" and value.shape and not is_key(value)
        if is_data or value.op in ops.MATMULS:
            return False
        is_random |= value.op == "random_bits"
    return is_random


def _may_be_labels(matrix: Value, program: Program) -> bool:
    """Whether `matrix` has a row for each example, and so may fit the weights only by chance."""
    for leaf in program.graph.inputs:
        # A vector does not count: the input of a layer without a batch has that length too.
        is_batch = len(leaf.shape) > 1 and not is_unused(leaf)
        if is_batch and leaf.shape[0] == matrix.shape[0]:
            return True
    return False
