"""Two reshapes in a row that lack a transpose between them, as when patches are cut wrongly."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from jaxguard._ir.axes import runs
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._program import Program

_MOST_PIECES = 8  # A video has seven. The orders of more are too many to try.


def untransposed(program: Program) -> Iterator[Value]:
    """Each reshape that merges the pieces of a split as if they had been put in another order.

    One reshape alone proves nothing, since strips are as good as patches to JAX. The split before
    it shows which pieces its author meant to keep whole.
    """
    for merge in program.values("reshape"):
        split = merge.inputs[0]
        if split.op != "reshape" or merge.is_backward or merge.scope.library:
            continue
        if not ops.is_static(split.shape) or not _splits_several_axes(split):
            continue
        if any(user is not merge and not user.is_backward for user in split.users):
            continue  # The pieces are there for something else.
        for sources, targets in runs(split.shape, merge.shape):
            pieces = tuple(split.shape[axis] for axis in sources)
            if _needs_another_order(pieces, tuple(merge.shape[axis] for axis in targets)):
                yield merge
                break


def _splits_several_axes(reshape: Value) -> bool:
    """Whether it cuts a grid. One axis may be cut for devices, and again for microbatches."""
    changes = runs(reshape.inputs[0].shape, reshape.shape)
    return sum(len(targets) > len(sources) for sources, targets in changes) > 1


@functools.lru_cache(maxsize=256)  # Every layer asks the same.
def _needs_another_order(pieces: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Whether `sizes` are products of the `pieces`, but not of neighbouring ones."""
    if not 1 < len(sizes) < len(pieces) <= _MOST_PIECES or _merges_whole(pieces, sizes):
        return False
    return any(_merges_whole(order, sizes) for order in set(itertools.permutations(pieces)))


def _merges_whole(pieces: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether each border between two of `sizes` is one between two `pieces`."""
    return _borders(sizes) <= _borders(pieces)


def _borders(sizes: Sequence[int]) -> set[int]:
    return set(itertools.accumulate(sizes, operator.mul))
