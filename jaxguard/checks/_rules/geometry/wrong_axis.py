"""A softmax runs along one axis, and its labels or its weighted sum run along another.

The classes of an example, or the weights of a query, then do not add up to 1, and examples compete
with each other. A square `e / e.sum(-1)` without `keepdims` divides each column by a row's sum.

The rule also finds a softmax over a single entry, which is 1 whatever its logits and gives them no
gradient. A router that keeps its best logit and then normalises it has this fault.

Left alone:

- Logits that are normalised along both axes, as in a contrastive loss or Sinkhorn's iteration.
- Weights that are normalised again, as in slot attention.
- Soft assignments to learned clusters or capsules, and transition matrices.
- Attention or a mixture that happens to have only one entry.

Bad:

```python
def loss(w, x, tags):
    logp = jax.nn.log_softmax(x @ w, axis=1)
    return -jnp.take_along_axis(logp, tags[..., None], axis=2).mean()

report = jg.check(loss, jnp.ones((5, 3)), jnp.ones((6, 9, 5)), jnp.zeros((6, 9), int))
```

Good:

```python
def loss(w, x, tags):
    logp = jax.nn.log_softmax(x @ w, axis=2)
    return -jnp.take_along_axis(logp, tags[..., None], axis=2).mean()

report = jg.check(loss, jnp.ones((5, 3)), jnp.ones((6, 9, 5)), jnp.zeros((6, 9), int))
```
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.data.losses import Softmax
from jaxguard.checks._analyses.geometry.distributions import (
    Reading,
    Readings,
    SoftmaxUse,
    Surroundings,
    is_misaligned,
)
from jaxguard.checks._analyses.geometry.factors import Dimension, Origin, dimensions
from jaxguard.checks._analyses.geometry.regrouping import is_blank
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_SHIFTS = ops.COPIES | {"add", "sub", "mul", "div", "neg", "select_n", "carry"}
_LEAST_SUPPORT = 8
_READINGS = {
    SoftmaxUse.LABELS: "the labels choose",
    SoftmaxUse.TARGETS: "its product with the targets is summed",
    SoftmaxUse.WEIGHTS: "it weighs a sum",
    SoftmaxUse.CLASSES: "the classes lie",
}


class _Logits(NamedTuple):
    """What the axes of a softmax's logits are made of.

    Attributes:
        layout: The dimensions that were merged into each axis.
        own: The dimensions along which the softmax runs.
        read: The dimensions along which labels choose, or a weighted sum runs.
        are_similarities: Whether the logits are a product of activations, as in `q @ k.T`.
    """

    layout: list[list[Dimension]]
    own: list[Dimension]
    read: list[Dimension]
    are_similarities: bool


@rule(RuleKind.WRONG_AXIS)
def find(program: Program) -> Iterator[Suspicion]:
    softmaxes = list(losses.softmaxes(program.graph))
    surroundings = Surroundings(softmaxes, program.graph.outputs)
    for softmax in softmaxes:
        if is_misaligned(softmax) and is_judged(softmax.result) and _is_lopsided(softmax.logits):
            yield _misaligned_finding(softmax)
            continue
        readings = Readings(softmax, surroundings)
        strays = _stray_readings(readings)
        if readings.is_single and _starves_a_router(softmax):
            yield _top_one_finding(softmax)
            continue
        if not strays or not is_judged(softmax.result):
            continue
        if readings.is_single:
            faults = [each for each in strays if _needs_more_entries(softmax, each, program)]
        elif _is_normalised_both_ways(softmax, softmaxes):
            continue
        else:
            faults = [each for each in strays if _is_fault(softmax, each, program)]
        if faults:
            yield _finding(softmax, faults[0], readings.is_single)


def _stray_readings(readings: Readings) -> list[Reading]:
    """The uses of a softmax along other axes. There are none if one use is along its own."""
    strays = []
    for reading in readings:
        if reading.role is SoftmaxUse.PROPER:
            return []
        strays.append(reading)
    return strays


def _is_lopsided(logits: Value) -> bool:
    """Whether they are a product of two different arrays. A kernel's rows sum as its columns do."""
    product = _matmul_behind(logits)
    return product is not None and not search.are_twins(*map(ops.original, product.inputs[:2]))


def _starves_a_router(softmax: Softmax) -> bool:
    """Whether the softmax is of the best logit alone, and nothing else trains the logits."""
    best = ops.original(softmax.logits)
    if best.op != "top_k" or not best.is_forward:
        return False
    scores = best.inputs[0]
    if scores.shape == best.shape:  # There is only one expert.
        return False
    # A loss that balances the load would read them too, or the probabilities that they are.
    if any(use.is_forward and use.op != "top_k" for use in search.uses(scores)):
        return False
    return _matmul_behind(scores) is not None


def _needs_more_entries(softmax: Softmax, reading: Reading, program: Program) -> bool:
    """Whether the softmax's single entry is a mistake, and no short sequence or small batch."""
    if reading.role is SoftmaxUse.WEIGHTS:
        return True  # It weighs a sum along another axis, which it should have run along.
    product = _matmul_behind(softmax.logits)
    if product is None:
        return reading.role is not SoftmaxUse.RESULT
    weights = program.orders.layers.get(product)
    if weights is None:
        return False  # As in attention to one key.
    # The axis of length 1 must come from a layer with one output, and not from the data.
    return 1 in weights.shape and 1 not in ops.other_operand(product, weights).shape


def _is_normalised_both_ways(softmax: Softmax, softmaxes: Sequence[Softmax]) -> bool:
    """Whether another softmax has given these logits, or runs along their other axis."""
    ours = set(search.chain(softmax.logits))
    earlier = set(search.upstream(softmax.logits, _SHIFTS))
    for other in softmaxes:
        search.spend(1)
        if other.total is softmax.total:
            continue
        if other.result in earlier:
            return True  # As in Sinkhorn's `log_softmax(log_softmax(x, 1), 0)`.
        theirs = set(search.chain(other.logits))
        if ours.isdisjoint(theirs):
            continue
        # A contrastive loss takes `softmax(x, 1)`, and `softmax(x, 0)` or `softmax(x.T, 1)`.
        is_transposed = any(value.op == "transpose" for value in ours ^ theirs)
        if is_transposed or other.axes != softmax.axes:
            return True
    return False


def _is_fault(softmax: Softmax, reading: Reading, program: Program) -> bool:
    """Whether it is a mistake that a softmax of several entries is read along another axis."""
    if reading.role is SoftmaxUse.RESULT:
        return False  # Returning it says nothing of which axis was meant.
    product = _matmul_behind(softmax.logits)
    terms = program.orders[softmax.total.inputs[0]]
    layout = [dimensions(order.factors) for order in terms]
    logits = _Logits(
        layout,
        own=[each for axis in softmax.axes for each in layout[axis]],
        read=[each for axis in reading.axes for each in layout[axis]],
        are_similarities=product is not None and product not in program.orders.layers,
    )
    if not logits.own or not logits.read:
        return False
    if reading.role is SoftmaxUse.CLASSES:
        # Experts may choose their tokens, but examples have no reason to compete for a class.
        are_examples = any(each.is_rows and _is_data(each, program) for each in logits.own)
        return are_examples and all(each.is_features for each in logits.read)
    if reading.role is SoftmaxUse.WEIGHTS:
        return _weighs_wrongly(softmax, reading, logits, program)
    return _is_scored_wrongly(softmax, reading, logits, program)


def _weighs_wrongly(softmax: Softmax, reading: Reading, logits: _Logits, program: Program) -> bool:
    if reading.at in program.orders.layers:  # The softmax is a layer's input, and weighs nothing.
        return False
    if _is_self_attention(logits, reading, program) or _is_expectation(logits, reading):
        return True
    if not all(_is_data(each, program) for each in logits.own):
        return False  # It assigns to clusters or capsules.
    if reading.along_own:  # Each example has its own values, as in pooling or a gate of experts.
        return bool(program.trained) or all(each.is_rows for each in logits.own)
    # Along the last axis it assigns each row softly, to prototypes that may be data too.
    is_transposed = max(softmax.axes) < max(reading.axes)
    return logits.are_similarities and is_transposed and _are_queries(logits, program)


def _is_scored_wrongly(
    softmax: Softmax, reading: Reading, logits: _Logits, program: Program
) -> bool:
    """Whether labels or targets take their classes along another axis than the softmax's."""
    shape = softmax.total.inputs[0].shape
    # The positives of a contrastive loss lie on the diagonal, whichever axis picks them.
    if logits.are_similarities and shape[softmax.axes[0]] == shape[min(reading.axes)]:
        return False
    if reading.role is SoftmaxUse.LABELS:
        # An index that is broadcast along the softmax's axis takes a whole distribution.
        broadcast = _broadcast_lengths(reading, program)
        return all(shape[axis] not in broadcast for axis in softmax.axes)
    if any(each.is_features for each in logits.own):
        return False  # The softmax runs along a layer's outputs, so those are the classes.
    is_last_axis = reading.axes == {len(shape) - 1}
    return is_last_axis or all(each.is_features for each in logits.read)


def _broadcast_lengths(reading: Reading, program: Program) -> list[int]:
    """The lengths of the axes along which the labels are only copied."""
    if reading.other is None:
        return []
    orders = program.orders[reading.other]
    return [order.factors[0].size for order in orders if order.factors and is_blank(order)]


def _matmul_behind(logits: Value) -> Value | None:
    """The matmul whose result the logits are, once scaled, masked or given a bias."""
    for value in search.upstream(logits, _SHIFTS | {"tanh"}):
        if value.op in ops.MATMULS:
            return value
    return None


def _is_self_attention(logits: _Logits, reading: Reading, program: Program) -> bool:
    """Whether tokens weigh the features of the same tokens."""
    keys = logits.read[-1].identity
    token_axes = [axis for axis in logits.layout if keys in _identities(axis)]
    if not keys.is_rows or len(token_axes) < 2:
        return False
    if reading.other is None:
        return False
    # A Markov chain also has the same things along two axes, but it weighs no features.
    return any(each.is_features for each in _dimensions_of(reading.other, program))


def _identities(axis: Iterable[Dimension]) -> set[Dimension]:
    return {dimension.identity for dimension in axis}


def _dimensions_of(value: Value, program: Program) -> Iterator[Dimension]:
    for order in program.orders[value]:
        yield from dimensions(order.factors)


def _is_expectation(logits: _Logits, reading: Reading) -> bool:
    """Whether it weighs evenly spaced values along a layer's last axis, as C51 does its support."""
    if reading.other is None or reading.along_own or reading.axes != {len(logits.layout) - 1}:
        return False
    if not all(each.is_features for each in logits.read) or not losses.is_fixed(reading.other):
        return False
    # Heads may be averaged with fixed weights too, but those are few, or listed, or equal.
    if ops.size(reading.other.shape) < _LEAST_SUPPORT:
        return False
    return any(part.op == "iota" for part in search.expression(reading.other))


def _is_data(dimension: Dimension, program: Program) -> bool:
    """Whether `dimension` lists examples or tokens, and no learned or drawn slots or clusters."""
    return dimension.origin is Origin.DATA and dimension.source not in program.trained


def _are_queries(logits: _Logits, program: Program) -> bool:
    """Whether the softmax runs along the queries of an attention, and not along learned slots."""
    if program.trained:
        return True  # Learned slots would be among what is trained, and these are data.
    # Otherwise only another axis that they share with the logits, such as the batch's, tells.
    queries = logits.own[0]
    others = set().union(*map(_identities, logits.layout)) - {queries.identity}
    return not others.isdisjoint(_identities(_dimensions_of(queries.source, program)))


def _finding(softmax: Softmax, reading: Reading, is_single: bool) -> Suspicion:
    subject = f"this softmax runs along {_spelt(softmax.axes)} of {softmax.total.inputs[0]}"
    others = sorted(reading.axes - set(softmax.axes) if is_single else reading.axes)
    notes, remedy = [], f"normalise along {_spelt(others)}"
    if others:
        where = reading.at.source or written_at(reading.at)
        notes.append(f"at {where} {_READINGS[reading.role]} along {_spelt(others)}")
    if is_single:
        message = f"{subject}, which has one entry"
        notes.insert(0, "it is 1 whatever the logits are, so they get no gradient")
        if not others:
            remedy = "use a sigmoid for one logit, or give each class its own"
    else:
        message = f"{subject}, and is read along {_spelt(others)}"
        notes.append("the entries along that axis do not add up to 1")
    return Suspicion(
        kind=RuleKind.WRONG_AXIS,
        message=message,
        notes=tuple(notes),
        help=remedy,
        **place(softmax.total),
    )


def _misaligned_finding(softmax: Softmax) -> Suspicion:
    return Suspicion(
        kind=RuleKind.WRONG_AXIS,
        message=f"these sums along {_spelt(softmax.axes)} are broadcast back along another axis",
        notes=("each entry is normalised by another row's sum, since two sizes are equal",),
        help="sum with `keepdims=True`",
        **place(softmax.result),
    )


def _top_one_finding(softmax: Softmax) -> Suspicion:
    return Suspicion(
        kind=RuleKind.WRONG_AXIS,
        message="this softmax runs along the best logit alone, which is one entry",
        notes=("it is 1 whatever the logits are, so they get no gradient",),
        help="take the softmax over all the logits, and then pick the best",
        **place(softmax.total),
    )


def _spelt(axes: Sequence[int]) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {tuple(axes)}"
