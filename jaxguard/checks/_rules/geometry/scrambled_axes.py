"""Rows meet the wrong rows, because axes were merged in one order and used in another.

A reshape never moves entries, so one that stands in for a transpose gives the right shape and the
wrong rows. So do heads or windows that are merged without the transpose back, arrays that are
flattened in different orders, and a `tile` where a `repeat` belongs. The rule follows the factors
of each merged axis to where they meet a residual, a label or a layer, or are pooled.

Where two sizes are equal, the rule warns only if both arrays are known to share an axis. Two
separate square arguments that are flattened crosswise get a note, since one of them may be given
transposed.

Left alone:

- Heads, patches, windows and pixel shuffles that are undone in order.
- Minibatches that are cut alike from every array.
- All pairs of rows, made by a `repeat` and a `tile`.
- Any order of axes that are learned or random.

Bad:

```python
def loss(w, views, labels):
    logits = views.reshape(8 * 3, 5) @ w
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.tile(labels, 3)).mean()

report = jg.check(loss, jnp.ones((5, 4)), jnp.ones((8, 3, 5)), jnp.zeros(8, int))
```

Good:

```python
def loss(w, views, labels):
    logits = views.reshape(8 * 3, 5) @ w
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.repeat(labels, 3)).mean()

report = jg.check(loss, jnp.ones((5, 4)), jnp.ones((8, 3, 5)), jnp.zeros(8, int))
```
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxguard._core.findings import Severity
from jaxguard._ir.axes import runs
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.geometry import patches
from jaxguard.checks._analyses.geometry.factors import (
    Factor,
    Factors,
    Order,
    Origin,
    Regrouping,
    has_copies,
    sizes_of,
)
from jaxguard.checks._analyses.geometry.mismatches import Mismatches, OrderMismatch
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_Sizes = tuple[int, ...]


class _Grouping(NamedTuple):
    """Sizes that are merged or split, and what they become.

    Attributes:
        neighbour: For a reshape, the size of the axis before them, if there is one. Otherwise 0.
    """

    before: _Sizes
    after: _Sizes
    neighbour: int = 0


@rule(RuleKind.SCRAMBLED_AXES)
def find(program: Program) -> Iterator[Suspicion]:
    merges = list(patches.untransposed(program))
    yield from map(_untransposed_finding, merges)
    if not _has_rival_groupings(program):
        return
    explained = set(merges)
    for mismatch in Mismatches(program.orders, program.trained):
        if not is_judged(mismatch.at):
            continue
        history = _regroupings_before(mismatch)
        # Scrambled rows go on to meet many others, which are not to blame.
        if explained.isdisjoint(regrouping.value for regrouping in history):
            cause = _cause(history)
            explained.add(cause.value)
            yield _finding(mismatch, cause, program)


def _has_rival_groupings(program: Program) -> bool:
    """Whether the sizes allow a fault at all. Following orders costs more than most rules do."""
    for stacked in program.graph.values("scan_out"):
        if stacked.shape[:1] == stacked.shape[1:2]:
            return True  # The steps of a scan can be taken for the next axis, of the same size.

    # For each size, the ways in which it is merged or split, and the operations that do so.
    ways: dict[int, set[_Sizes]] = collections.defaultdict(set)
    makers: dict[int, list[Value]] = collections.defaultdict(list)
    merges, cuts_of_rows = set(), set()
    for values in _equal_changes_of_shape(program):
        for before, after, neighbour in _groupings(values[0]):
            if len(before) == 1:
                (total,), parts = before, after
                if values[0].op == "reshape" and not neighbour:
                    cuts_of_rows.add(parts)
            elif len(after) > 1:
                return True  # As in `(2, 3)` to `(3, 2)`, which may stand in for a transpose.
            elif neighbour in before:
                return True  # A merged axis can have changed places with the one before it.
            else:
                (total,), parts = after, before
                merges.add((total, parts))
            ways[total].add(parts)
            makers[total] += values

    if any(parts[0] != parts[-1] and parts[::-1] in cuts_of_rows for parts in cuts_of_rows):
        return True  # As in inputs cut into `(2, 3)`, and their labels into `(3, 2)`.
    for total, parts in merges:
        if len(ways[total]) > 1:
            return True  # As in 6 made of `(2, 3)` here, and of `(3, 2)` there.
        # Parts of one size can change places between two operations, and leave no trace.
        has_equal_parts = len(set(parts)) < len(parts)
        if has_equal_parts and sum(not each.is_backward for each in makers[total]) > 1:
            return True
    return False


def _equal_changes_of_shape(program: Program) -> Iterable[list[Value]]:
    """The operations that can merge or split axes. Those that do the same are in one list."""
    changes = collections.defaultdict(list)
    for value in program.graph.values("reshape", "tile", "concatenate", "slice", "split"):
        strides = value.params["strides"] if value.op == "slice" else None
        changes[value.op, value.inputs[0].shape, value.shape, strides].append(value)
    return changes.values()


def _groupings(value: Value) -> Iterator[_Grouping]:
    old, new = value.inputs[0].shape, value.shape
    if not (ops.is_static(old) and ops.is_static(new)):
        return
    if value.op == "reshape":
        for sources, targets in runs(old, new):
            if len(sources) + len(targets) > 2:  # Otherwise the axis stays as it is.
                neighbour = old[sources[0] - 1] if sources[0] else 0
                merged, made = tuple(old[i] for i in sources), tuple(new[i] for i in targets)
                yield _Grouping(merged, made, neighbour)
        return
    strides = value.params.get("strides") or (1,) * len(new)
    for before, after, stride in zip(old, new, strides, strict=True):
        part, total = sorted((before, after))
        if not 1 < part < total or total % part:
            continue
        count = total // part
        if after > before:
            yield _Grouping((count, part), (total,))  # As in `tile(x, count)`.
        elif stride == 1:
            yield _Grouping((total,), (count, part))  # As in `x[:part]`.
        else:
            yield _Grouping((total,), (part, count))  # As in `x[::count]`.


def _history(last: Regrouping) -> list[Regrouping]:
    """`last`, and the regroupings that led to it."""
    history, seen = [last], {last}
    for later in history:
        search.spend(1)
        history += [each for each in later.earlier if each not in seen]
        seen.update(later.earlier)
    return history


def _regroupings_before(mismatch: OrderMismatch) -> list[Regrouping]:
    """The history of the wrong order, and then that of the order which it meets."""
    history = []
    for order in (mismatch.wrong, mismatch.expected):
        if order and order.made_by:
            history += _history(order.made_by)
    return history


def _cause(history: list[Regrouping]) -> Regrouping:
    """The first reshape on the way that imitates a transpose, or else the last regrouping."""
    imitations = [each for each in history if each.imitates_a_transpose]
    return min(imitations, key=lambda each: each.value.order, default=history[0])


def _finding(mismatch: OrderMismatch, cause: Regrouping, program: Program) -> Suspicion:
    wrong, at, expected, is_sure = mismatch
    value, where = cause.value, at.source or written_at(at)
    notes = []
    if value.op == "scan_out":
        message = "this scan stacks its steps along axis 0, and they are taken for axis 1"
    elif cause.moves_a_border:
        message = (
            f"this regroups axes of {sizes_of(cause.factors)} as {cause.sizes}, which mixes them"
        )
        notes.append(f"in their order, they are {_spelt(cause.factors, program)}")
    elif len(wrong.factors) == 1:
        message = f"this gives {value}, one of whose axes is then taken for another of its size"
        notes.append(f"that axis is {_spelt(wrong.factors, program)}")
    else:
        message = f"this lists rows as {_spelt(wrong.factors, program)}"
        message += ", and they meet rows in another order"
    if expected is None and at.op not in ops.MATMULS:
        notes.append(f"at {where}, a mixture of them is pooled")
    elif expected is None:
        notes.append(f"at {where}, a layer takes a mixture of them for its features")
    else:
        notes.append(f"at {where} they meet {_spelt(expected.factors, program)}")
        notes += _how_made(expected, value)
    if not is_sure:
        notes.append("the sizes are equal, so this is right if one argument is given transposed")
    return Suspicion(
        kind=RuleKind.SCRAMBLED_AXES,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        message=message,
        notes=tuple(notes),
        help=_remedy(cause),
        **place(value),
    )


def _untransposed_finding(merge: Value) -> Suspicion:
    split = merge.inputs[0]
    return Suspicion(
        kind=RuleKind.SCRAMBLED_AXES,
        message=f"this regroups axes of {split.shape} as {merge.shape}, which mixes them",
        notes=(
            f"they were split at {split.source or written_at(split)}, and those that belong"
            " together are not neighbours",
        ),
        help="`transpose` between the two reshapes, so that the axes to be merged are neighbours",
        **place(merge),
    )


def _how_made(order: Order, cause: Value) -> list[str]:
    if order.made_by is None or order.made_by.value is cause:
        return []
    value = order.made_by.value
    return [f"those were put in that order at {value.source or written_at(value)}"]


def _remedy(cause: Regrouping) -> str:
    factors = cause.factors
    if cause.value.op == "scan_out":
        return "move the axes with `swapaxes`: a reshape leaves two of one size where they are"
    if cause.moves_a_border:
        return "split or merge the axes in the order that they have, and move them with `transpose`"
    if has_copies(factors) and factors[0].dimension is None:  # The copies come first, as in a tile.
        return "use `jnp.repeat`, which keeps the copies of each row together"
    if has_copies(factors):
        return "use `jnp.tile`, which copies the whole array"
    return "`transpose` the axes into the other array's order before they are merged or split"


def _spelt(factors: Factors, program: Program) -> str:
    names = [_name(factor, program) for factor in factors]
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def _name(factor: Factor, program: Program) -> str:
    """What a message calls one factor of a merged axis."""
    dimension = factor.dimension
    if dimension is None:
        return f"{factor.size} copies"
    if dimension.origin is Origin.TORN:
        return f"{factor.size} pieces of {_spelt(dimension.parts, program)}"
    if dimension.origin is Origin.JOINED:
        return f"{factor.size} joined arrays"
    source = dimension.source
    count = f"{factor.size}" if factor.is_whole else f"{factor.size} of the {dimension.size}"
    if dimension.origin is Origin.LEARNED:
        return f"{count} features of a layer"
    if source.op == "scan_out":
        return f"{count} steps of a scan"
    owner = program.path(source) if source.op == "input" else None
    return f"{count} along axis {dimension.axis} of {owner or source}"
