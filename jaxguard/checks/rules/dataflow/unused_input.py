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

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks.analyses import ops, search
from jaxguard.checks.analyses.batches import Batch, Labels, axes_of, is_key, is_unused
from jaxguard.checks.analyses.dropped import dropped_results, feeding
from jaxguard.checks.analyses.losses import is_one_hot
from jaxguard.checks.analyses.places import Place, place, place_in, stack
from jaxguard.checks.analyses.stand_ins import ignored_weights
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
    replaced = _replaced(program)
    unused = [leaf for leaf in unused if leaf not in replaced]
    found = dict([*_ignored_parameters(unused, program), *_ignored_fields(unused, program)])
    if not found:
        return
    # What feeds only a dropped result is unused for that reason, and `discarded_result` says so.
    explained = feeding(each.value for each in dropped_results(program))
    yield from (finding for leaf, finding in found.items() if leaf not in explained)


def _replaced(program: Program) -> set[Value]:
    """A field of the state that each step computes anew is stored for the caller's sake."""
    outputs = program.graph.outputs
    returned = {slot.old for slot in program.state}
    returned.update(old for index in range(len(outputs)) for old in program.namesakes(index))
    return returned - set(map(ops.original, outputs))


def _ignored_fields(
    unused: Sequence[Value], program: Program
) -> Iterator[tuple[Value, UnusedInput]]:
    batch = Batch(program)
    dead = [leaf for leaf in unused if not leaf.is_live and not program.is_declared_state(leaf)]
    fields = [leaf for leaf in dead if batch.companions(leaf) or _is_laid_out_for_attention(leaf)]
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
            if terms.shape and (total := _plain_total(terms, later)):
                return total
    return None


def _plain_total(terms: Value, later: dict[Value, None]) -> Value | None:
    for total in search.uses(terms):
        if total.op != "reduce_sum" or total.shape or not is_judged(total):
            continue
        # A sum that the dead code goes on to divide by is the count of a mask.
        if later.keys().isdisjoint(search.downstream(total, ops.ENTRYWISE)):
            return total
    return None


def _is_laid_out_for_attention(leaf: Value) -> bool:
    """Whether it has an entry for each key, or for each pair of positions."""
    if len(leaf.shape) < 2:
        return False
    *outer, queries, keys = leaf.shape
    if leaf.dtype == np.bool_:
        return bool(queries == keys or (outer and queries == 1))
    return len(outer) == 2 and outer[1] == 1 and queries == 1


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
    if _is_laid_out_for_attention(leaf) and (attention := _attention_mask(leaf, batch)):
        return "mask", attention
    if leaf.dtype == np.bool_:
        return "mask", _place_for_flags(leaf, fields, batch, program)
    labels, rank = batch.labels(leaf), len(batch.inner_axes(leaf))
    if not batch.has_entry_for_each(leaf):
        return "", None
    if not labels:
        # A prediction that has no result for each position has no labels for each either.
        is_pooled = all(x.shape[:2] != leaf.shape for x in program.graph.outputs)
        if rank == 2 and is_pooled and _is_bare(leaf, program):
            return "segments", batch.pooling_along(leaf)
        return "", None
    # Numbers may as well be labels, unless the loss has those already.
    given = [each for each in labels if not each.is_also_input]
    if ops.is_integer(leaf.dtype) and given and rank == 2:
        if not _is_bare(leaf, program) and _needs_only_tokens(given):
            return "", None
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


def _needs_only_tokens(labels: Sequence[Labels]) -> bool:
    """Whether one array is the input, the labels and, by its padding id, the mask.

    A loader for such a model often adds a copy of it as the labels.
    """
    if len(labels) != 1 or not labels[0].is_embedded:
        return False
    tests = (use for part in search.downstream(labels[0].leaf, ops.PICKS) for use in part.users)
    # Indexing tests for `< 0` by itself.
    return any(test.op in ("gt", "ne", "eq") and ops.is_literal(test.inputs[1]) for test in tests)


def _place_for_flags(
    leaf: Value, fields: Sequence[Value], batch: Batch, program: Program
) -> Value | None:
    labels, axes = batch.labels(leaf), batch.inner_axes(leaf)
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
    ignored = ignored_weights(unused, program)
    if ignored is None:
        return
    path = program.trace.arguments.path(ignored.tree)
    finding = UnusedInput(
        kind=RuleKind.UNUSED_INPUT,
        message=f"the weights in {path} affect nothing",
        path=path,
        notes=("others of the same shapes are closed over or drawn anew, and used instead",),
        help="compute with the weights that are passed in",
        role="parameters",
        **_call_of_model(ignored.layer, program),
    )
    yield ignored.leaf, finding


def _call_of_model(use: Value, program: Program) -> Place:
    """The line of the checked function itself, where the wrong weights are picked."""
    lines, source = stack(use), program.source
    for depth, line in enumerate(lines):
        if source and (line.file, line.function) == (source.file, source.function):
            return place_in(lines[depth:])
    return place_in(lines)
