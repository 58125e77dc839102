"""A mask, segment ids, weights or the parameters are passed in, and affect nothing.

Then padding trains the model, packed documents read each other, or an evaluation reports on the
weights that it closed over. Shapes and the flow of data tell what an argument is for:

- Flags with the batch's leading axis are a mask, if the function takes a loss over the batch, or
  attends or pools along their last axis.
- An integer for each position, or a float for each example or position, counts if the loss has its
  labels already. Beside other floats for each example, only an argument of its own does.
- Any array counts if it is made into a mask, or weighs the loss, and that is then dropped.
- Weights count if the function computes with others of the same shapes, which it closes over or
  draws anew.

Left alone: keys, scalars, one integer for each example, and whatever is returned as it came; labels
in a prediction; a record of which several fields are unused, such as a transition; one of the masks
that split a graph's nodes; and optimizer state or other weights in an evaluation.

Bad:

```python
def loss(w, x, y, mask):
    return jnp.mean((x @ w - y) ** 2)

report = jg.check(loss, jnp.ones(3), jnp.ones((8, 3)), jnp.ones(8), jnp.ones(8, bool))
```

Good:

```python
def loss(w, x, y, mask):
    return jnp.mean((x @ w - y) ** 2, where=mask)

report = jg.check(loss, jnp.ones(3), jnp.ones((8, 3)), jnp.ones(8), jnp.ones(8, bool))
```
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxguard._core.tracing import Keys
from jaxguard._ir.nodes import Value
from jaxguard.checks.analyses import ops, search
from jaxguard.checks.analyses.batches import Batch, axes_of, is_key, is_unused
from jaxguard.checks.analyses.dropped import dropped_results, feeding
from jaxguard.checks.analyses.losses import is_one_hot
from jaxguard.checks.analyses.places import Place, place, place_in, stack
from jaxguard.checks.program import Program, is_judged
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_HARMS = {
    "mask": "what it should mask out counts like all the rest",
    "segments": "if these are segment ids or a mask, they keep no position from another",
    "weights": "if these are weights or a mask, all examples count alike",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnusedInput(Suspicion):
    """`role` is `"mask"`, `"segments"`, `"weights"` or `"parameters"`."""

    role: str


@rule(RuleKind.UNUSED_INPUT)
def find(program: Program) -> Iterator[Suspicion]:
    arrays = [leaf for leaf in program.graph.inputs if leaf.shape]
    unused = [leaf for leaf in arrays if is_unused(leaf) and not is_key(leaf)]
    if not unused:
        return
    found = dict([*_ignored_parameters(unused, program), *_ignored_fields(unused, program)])
    if not found:
        return
    # What feeds only a dropped result is unused for that reason, and `discarded_result` says so.
    explained = feeding(each.value for each in dropped_results(program))
    yield from (finding for leaf, finding in found.items() if leaf not in explained)


def _ignored_fields(
    unused: Sequence[Value], program: Program
) -> Iterator[tuple[Value, UnusedInput]]:
    batch = Batch(program)
    dead = [leaf for leaf in unused if not leaf.is_live and not program.is_declared_state(leaf)]
    fields = [leaf for leaf in dead if batch.companions(leaf) or _is_square_of_flags(leaf)]
    for leaf in fields:
        role, at = _evidence(leaf, fields, batch, program)
        if at is None:
            continue
        finding = UnusedInput(
            kind=RuleKind.UNUSED_INPUT,
            message=f"{program.path(leaf)} ({leaf}) affects nothing",
            path=program.path(leaf),
            notes=(_HARMS[role],),
            help="apply it, or leave it out of the arguments",
            role=role,
            **place(at),
        )
        yield leaf, finding


def _evidence(
    leaf: Value, fields: Sequence[Value], batch: Batch, program: Program
) -> tuple[str, Value | None]:
    """What it would be for, and the operation that lacks it, if the structure tells."""
    later = dict.fromkeys(search.reach([leaf], lambda value: value.users))
    if any(value.op == "reduce_sum" and ops.size(value.shape) == 1 for value in later):
        # It belongs to a metric or a loss that nobody needs, unless a plain mean replaced that.
        return "weights" if ops.is_float(leaf.dtype) else "mask", _plain_mean(later)
    if dropped := next(filter(_is_dropped_mask, reversed(later)), None):
        return "mask", dropped
    if _is_in_a_record(leaf, fields, batch):
        return "", None
    return _role(leaf, fields, batch, program)


def _plain_mean(later: dict[Value, None]) -> Value | None:
    """A loss that sums the very terms which this dead code weighs."""
    for weighing in later:
        if weighing.op not in ("mul", "select_n"):
            continue
        weights = [ops.original(operand) for operand in weighing.inputs if operand in later]
        if any(map(is_one_hot, weights)):
            continue  # Those are labels.
        for terms in (ops.original(x) for x in weighing.inputs if x not in later):
            for total in search.uses(terms) if terms.shape else ():
                if total.op == "reduce_sum" and not total.shape and is_judged(total):
                    return total
    return None


def _is_square_of_flags(leaf: Value) -> bool:
    """An attention mask may be the same for the whole batch."""
    return leaf.dtype == np.bool_ and len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]


def _is_dropped_mask(value: Value) -> bool:
    """Whether dead code masks a live array, compares ids in pairs, or compares with positions."""
    if value.op == "select_n" and ops.is_float(value.dtype) and not value.users:
        condition, *cases = value.inputs
        return not condition.is_live and any(ops.original(x).is_live for x in cases if x.shape)
    if value.op not in ops.COMPARISONS or value.scope.library or len(value.shape) < 2:
        return False
    first, second = map(ops.original, value.inputs)
    if value.op == "eq":
        return first is second and len(value.shape) > len(first.shape)
    return "iota" in (first.op, second.op) and ops.is_integer(first.dtype)


def _is_in_a_record(leaf: Value, fields: Sequence[Value], batch: Batch) -> bool:
    """Whether the caller passes a whole record, of which each function reads a part."""
    others = [other for other in fields if other is not leaf]
    if ops.is_float(leaf.dtype):
        return any(ops.is_float(x.dtype) or axes_of(x) == axes_of(leaf) for x in others)
    others = [other for other in others if not _is_id(other, batch)]
    floats = [other for other in others if ops.is_float(other.dtype)]
    if len(batch.inner_axes(leaf)) > 1:
        floats = [other for other in floats if len(axes_of(other)) >= len(axes_of(leaf))]
    return bool(floats) or len(others) > 1


def _is_id(leaf: Value, batch: Batch) -> bool:
    return ops.is_integer(leaf.dtype) and len(batch.inner_axes(leaf)) <= 1


def _role(
    leaf: Value, fields: Sequence[Value], batch: Batch, program: Program
) -> tuple[str, Value | None]:
    """The same from its type, and from what the function does along its axes."""
    if leaf.dtype == np.bool_:
        return "mask", _place_for_flags(leaf, fields, batch, program)
    labels, rank = batch.labels(leaf), len(batch.inner_axes(leaf))
    if not labels or not batch.has_entry_for_each(leaf):
        return "", None
    # Numbers may as well be labels, unless the loss has those already.
    given = [each for each in labels if not each.is_also_input]
    if ops.is_integer(leaf.dtype) and given and rank == 2:
        return "segments", _attention_mask(leaf, batch) or given[0].total
    if not ops.is_float(leaf.dtype) or rank not in (1, 2) or (rank == 1 and not given):
        return "", None
    if _has_twin(leaf, batch):
        return "", None  # The loss has its mask.
    # Beside advantages or returns, one more float is as likely to be another of their kind.
    is_one_of_many = len(given) > 1 and any(ops.is_float(each.leaf.dtype) for each in given)
    if is_one_of_many and not _is_bare(leaf, program):
        return "", None
    return "weights", (given or labels)[0].total


def _place_for_flags(
    leaf: Value, fields: Sequence[Value], batch: Batch, program: Program
) -> Value | None:
    labels, axes = batch.labels(leaf), batch.inner_axes(leaf)
    if _is_square_of_flags(leaf) and (attention := _attention_mask(leaf, batch)):
        return attention
    if len(axes) > 2 and leaf.shape[-2] == 1:  # It is laid out for the keys of an attention.
        return _attention_mask(leaf, batch)
    if not batch.has_entry_for_each(leaf):
        return None
    if len(axes) <= 1:
        if _has_twin(leaf, batch):
            return None  # Each of a graph's splits has a mask, and a step uses one.
        given = [each for each in labels if _is_bare(leaf, program) or not each.is_also_input]
        return given[0].total if given else None

    mixing = _attention_mask(leaf, batch) or batch.pooling_along(leaf)
    if labels:
        for each in labels:
            if len(each.leaf.shape) >= len(axes_of(leaf)):
                return each.total
        return mixing or labels[0].total
    # In a prediction, flags may be the labels, or the mask of labels that are unused too.
    is_predicted = any(_is_shaped_as_labels(leaf, result) for result in program.graph.outputs)
    has_labels = any(x is not leaf and axes_of(x) == axes_of(leaf) for x in fields)
    # With a causal mask, what pads the end is read by nothing before it.
    is_masked = mixing is not None and mixing.op in ops.COMPARISONS and not _is_bare(leaf, program)
    return None if is_predicted or has_labels or is_masked else mixing


def _has_twin(leaf: Value, batch: Batch) -> bool:
    """Whether a loss is masked by flags of this shape, beside having its labels."""
    labels = batch.labels(leaf)
    flags = [each.leaf for each in labels if each.leaf.dtype == np.bool_]
    return len(labels) > 1 and any(other.shape == leaf.shape for other in flags)


def _is_shaped_as_labels(leaf: Value, result: Value) -> bool:
    rank = len(leaf.shape)
    return result.shape[:rank] == leaf.shape and ops.size(result.shape[rank:]) <= 2


def _is_bare(leaf: Value, program: Program) -> bool:
    """An argument of its own was asked for, while a field may only have come along."""
    return len(program.keys(leaf) or ()) == 1


def _attention_mask(leaf: Value, batch: Batch) -> Value | None:
    """The comparison of positions that masks an attention along its last axis, or else that."""
    weights = batch.attention_along(leaf)
    if weights is None:
        return None
    for part in search.expression(weights):
        if part.op in ops.COMPARISONS and ops.original(part.inputs[0]).op in ("iota", "add"):
            return part
    return weights


def _ignored_parameters(
    unused: Sequence[Value], program: Program
) -> Iterator[tuple[Value, UnusedInput]]:
    """An argument none of whose matrices is read, while others of their shapes stand in."""
    matrices = [leaf for leaf in unused if _is_matrix(leaf)]
    if not matrices:
        return
    keys = {leaf: program.keys(leaf) or () for leaf in program.graph.inputs if _is_matrix(leaf)}
    read = keys.keys() - matrices
    partly_read = {keys[leaf][0] for leaf in read}
    matrices = [leaf for leaf in matrices if keys[leaf][0] not in partly_read]
    # With a gradient for them, `no_gradient` tells of the closure.
    if program.differentiates:
        returned = {result.shape for result in program.graph.outputs}
        matrices = [leaf for leaf in matrices if leaf.shape not in returned]
    if not matrices:
        return

    # A teacher that is closed over stands beside the student, and not in its place.
    shapes = {_sizes(leaf) for leaf in matrices} - {_sizes(x) for x in read if len(keys[x]) > 1}
    stand_ins = _stand_ins(shapes, program)
    trees: dict[Keys, list[Value]] = collections.defaultdict(list)
    for leaf in matrices:
        for end in range(1, len(keys[leaf]) + 1):
            trees[keys[leaf][:end]].append(leaf)
    for tree in sorted(trees, key=len):
        leaves = trees[tree]
        if {_sizes(leaf) for leaf in leaves} != stand_ins.keys():
            continue
        if len(leaves) == 1 and _may_be_labels(leaves[0], program):
            continue
        path = program.trace.arguments.path(tree)
        finding = UnusedInput(
            kind=RuleKind.UNUSED_INPUT,
            message=f"the weights in {path} affect nothing",
            path=path,
            notes=("others of the same shapes are closed over or drawn anew, and used instead",),
            help="compute with the weights that are passed in",
            role="parameters",
            **_call_of_model(next(iter(stand_ins.values())), program),
        )
        yield leaves[0], finding
        return


def _is_matrix(value: Value) -> bool:
    return len(value.shape) > 1 and ops.is_float(value.dtype)


def _sizes(matrix: Value) -> tuple[str, ...]:
    """Its shape in any order, since NumPy may have transposed it before the trace saw it."""
    return tuple(sorted(map(str, matrix.shape)))


def _stand_ins(shapes: set[tuple[str, ...]], program: Program) -> dict[tuple[str, ...], Value]:
    """For each of these shapes, a use of such a matrix that is closed over or drawn."""
    found: dict[tuple[str, ...], Value] = {}
    for use in program.values(*sorted(ops.MATMULS), "gather", "dynamic_slice", "slice", "add"):
        for matrix in map(ops.original, use.inputs):
            if not _is_matrix(matrix) or _sizes(matrix) not in shapes or _sizes(matrix) in found:
                continue
            if matrix.op == "constant" or (use.op in ops.MATMULS and _is_drawn(matrix)):
                found[_sizes(matrix)] = use
    return found


def _is_drawn(matrix: Value) -> bool:
    is_random = False
    for value in search.reach([matrix], lambda each: each.inputs):
        if value.op in ops.MATMULS or (value.op == "input" and value.shape and not is_key(value)):
            return False
        is_random = is_random or value.op == "random_bits"
    return is_random


def _may_be_labels(matrix: Value, program: Program) -> bool:
    """A lone matrix may have the shape of the weights by chance, and a row for each example."""
    return any(result.shape == matrix.shape for result in program.graph.outputs if result.inputs)


def _call_of_model(use: Value, program: Program) -> Place:
    """The line of the checked function itself, where the wrong weights are picked."""
    lines, source = stack(use), program.source
    for depth, line in enumerate(lines):
        if source and (line.file, line.function) == (source.file, source.function):
            return place_in(lines[depth:])
    return place_in(lines)
