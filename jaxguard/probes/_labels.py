"""Where a step's labels stand among its inputs, and what kind of task that makes it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxguard._ir import primitives
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.data.losses import Score
from jaxguard.probes._subject import Subject, ancestors, descendants

_MOST_SHIFT = 8
_AGREEMENT = 0.98


class Copy(NamedTuple):
    """An input that holds the labels' tokens, `shift` places later along `axis`.

    With `is_decoded`, it has the numbers of the classes where the labels have one-hot rows.
    """

    place: int
    axis: int = 0
    shift: int = 0
    is_decoded: bool = False

    def entry_of(self, entry: tuple[int, ...]) -> tuple[int, ...]:
        """Where it has the token of this entry of the labels."""
        return tuple(i + self.shift * (axis == self.axis) for axis, i in enumerate(entry))


@dataclasses.dataclass(frozen=True)
class Task:
    """A prediction that is scored against tokens which the model is also given.

    Attributes:
        labels: The place of the input that the labels are cut from.
        read: The input that the model reads. It may be the same one.
        lead: How many places after a position's own token its label stands.
    """

    score: Score
    labels: int
    read: Copy
    lead: int

    @property
    def predicts_ahead(self) -> bool:
        return self.lead > 0


def tasks(subject: Subject, scores: list[Score]) -> Iterator[Task]:
    """Those of `scores` whose model must not read the labels' tokens, or at least may not."""
    for score in scores:
        origin = losses.label_origin(score.labels)
        if origin not in subject.places or not origin.shape:
            continue
        before = ancestors([score.prediction])
        copy = _copy_of_labels(subject, origin, before)
        if copy is None:
            continue
        route = descendants([subject.graph.inputs[copy.place]]) & before
        if _reconstructs(subject, route):
            continue
        lead = copy.shift + _offset(score.labels) - _model_offset(subject, score, route)
        yield Task(score, subject.places[origin], copy, lead)


def _copy_of_labels(subject: Subject, origin: Value, before: set[Value]) -> Copy | None:
    """Inputs and labels that arrive apart are matched by their values."""
    labels, found = np.asarray(subject.inputs[subject.places[origin]]), list[Copy]()
    for value, place in subject.places.items():
        if value is origin or value not in before or not ops.is_number(value.dtype):
            continue
        is_alike = ops.is_float(value.dtype) == ops.is_float(origin.dtype)
        may_be_classes = ops.is_integer(value.dtype) and len(value.shape) == labels.ndim - 1
        if is_alike and len(value.shape) == labels.ndim:
            found += _matches(labels, np.asarray(subject.inputs[place]), place)
        elif may_be_classes and _is_hot(labels):
            copies = _matches(labels.argmax(-1), np.asarray(subject.inputs[place]), place)
            found += [copy._replace(is_decoded=True) for copy in copies]
    # A decoder's input goes before the source that it copies from, which it may read.
    if shifted := [copy for copy in found if copy.shift > 0]:
        return min(shifted, key=lambda copy: copy.shift)
    if origin in before:
        found.append(Copy(subject.places[origin]))
    return max(found, key=lambda copy: copy.shift, default=None)


def _is_hot(labels: NDArray[Any]) -> bool:
    """Whether each row along the last axis stands for one class, smoothed or not."""
    return len(np.unique(labels)) == 2 and bool(((labels == labels.max()).sum(-1) <= 1).all())


def _matches(labels: NDArray[Any], tokens: NDArray[Any], place: int) -> Iterator[Copy]:
    is_telling = telling(labels)
    for axis in range(labels.ndim):
        if np.any(np.delete(labels.shape, axis) != np.delete(tokens.shape, axis)):
            continue
        for shift in (*range(_MOST_SHIFT + 1), -1):  # The last is a shift the wrong way.
            both = np.arange(max(-shift, 0), min(labels.shape[axis], tokens.shape[axis] - shift))
            counts = is_telling.take(both, axis)
            same = labels.take(both, axis) == tokens.take(both + shift, axis)
            if counts.sum() >= max(4, is_telling.sum() / 3) and same[counts].mean() >= _AGREEMENT:
                if shift == 0 or axis or labels.ndim == 1 or not _repeats_rows(labels):
                    yield Copy(place, axis, shift)
                break  # Tokens that repeat also match at a further shift.


def _repeats_rows(labels: NDArray[Any]) -> bool:
    return len(np.unique(labels, axis=0)) < len(labels)


def telling(labels: NDArray[Any]) -> NDArray[Any]:
    """The entries that are neither ignored nor the commonest token, which may be padding."""
    if ops.is_float(labels.dtype):
        return np.asarray(np.isfinite(labels) & (labels != 0))
    tokens, counts = np.unique(labels[labels >= 0], return_counts=True)
    if len(tokens) < 2:
        return np.zeros(labels.shape, bool)
    return np.asarray((labels >= 0) & (labels != tokens[counts.argmax()]))


def _reconstructs(subject: Subject, route: set[Value]) -> bool:
    """Whether the model is meant to read its labels: corrupted, or through an encoder."""
    drawn = descendants(subject.graph.values("random_bits"))
    for value in route & drawn:
        if value not in subject.activations:
            return True  # It is masked or noised before any layer.
        for operand in value.inputs:
            # Noise that is added or sampled is a latent's or a diffusion's. Dropout only masks.
            if operand in drawn and operand not in route and _is_noise(operand):
                return True
    # An encoder reads other tokens than its decoder.
    read = {_tokens_of(lookup) for lookup in subject.lookups if lookup.inputs[1] in route}
    return len({(tokens.shape, _offset(tokens), tokens.op) for tokens in read}) > 1


def _is_noise(value: Value) -> bool:
    floats = reach([value], lambda each: [x for x in each.inputs if ops.is_float(x.dtype)])
    return ops.is_float(value.dtype) and any(x.op == "bitcast_convert_type" for x in floats)


def _tokens_of(lookup: Value) -> Value:
    """The tokens that are looked up, before they are made into an index."""
    chain = list(losses.label_chain(lookup.inputs[1]))
    return next((x for x in chain if x.op in ops.JOINS | {"slice", "pad"}), chain[-1])


def _step(value: Value, operand: Value) -> int:
    """How many places later in `operand` the entries of `value` stand."""
    if value.op == "slice":
        return int(sum(value.params["start_indices"]))
    if value.op == "pad":
        return -int(sum(low for low, _, _ in value.params["padding_config"]))
    if value.op == "concatenate":
        earlier = value.inputs[: list(value.inputs).index(operand)]
        # An index with several columns is joined along a new last axis.
        is_index = any(user.op == "gather" and user.inputs[1] is value for user in value.users)
        return 0 if is_index else -sum(x.shape[value.params["dimension"]] for x in earlier)
    return 0


def _offset(tokens: Value) -> int:
    chain = list(losses.label_chain(tokens))
    return sum(map(_step, chain, chain[1:]))


def _model_offset(subject: Subject, score: Score, route: set[Value]) -> int:
    """How far into its input the token stands that the first scored position is given."""
    layers = [x for x in route if x.op in ops.MATMULS and ops.is_float(x.dtype)]
    deep, offsets = descendants(layers), dict[Value, int]()
    whole = {value.shape for value in route if value.op == "input"}
    for value in sorted(route - deep, key=lambda value: value.order):
        parents = [x for x in value.inputs if x in offsets]
        if value.op == "concatenate" and parents:
            parents = [max(parents, key=lambda parent: ops.size(parent.shape))]
        is_mask = value.op in ops.COMPARISONS and not losses.is_one_hot(value)
        if value.op == "input" or (parents and not is_mask):
            reached = [offsets[x] + _step(value, x) for x in parents]
            # A position that is summed with its neighbours is still where it was.
            is_in_place = 0 in reached and value.op in ops.SUMS and value.shape in whole
            offsets[value] = 0 if is_in_place else max(reached, default=0)
    first = max((offsets[x] for layer in layers for x in layer.inputs if x in offsets), default=0)

    # Predictions may be cut after the last layer too.
    value, last = score.prediction, 0
    while value.op in ops.COPIES | primitives.UNARY | {"slice", "sub"}:
        value, last = value.inputs[0], last + _step(value, value.inputs[0])
    return first + last
