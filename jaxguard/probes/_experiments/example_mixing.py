"""Outside training, change one example, and see whether another one's prediction moves.

The first axis of an input need not hold examples: it may be the positions of one sequence or the
nodes of one graph, which a model mixes on purpose. So a movement counts only if it comes from an
operation that is no such layer: a statistic, a reshape, or a layer over examples and positions.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.source.places import place
from jaxguard.probes._changes import changed
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._locating import Trial, first_crossing
from jaxguard.probes._routes import Route, follow
from jaxguard.probes._subject import Inputs, Subject, ancestors, descendants, replaced

_LEAST = 1e-3
_GAIN = 4  # A maximum over the batch moves only when the changed example comes to hold it.


@dataclasses.dataclass(frozen=True)
class _BatchedInput:
    """An input whose `axis` becomes the same axis of `prediction`."""

    place: int
    axis: int
    prediction: Value
    route: Route


def run(subject: Subject) -> tuple[str, list[Measured]]:
    if subject.program.differentiates:
        raise NotApplicableError("it takes gradients, and in training examples may mix")
    predictions = _predictions(subject)
    batches = [batch for each in predictions for batch in _batches(subject, each)]
    if not batches:
        # A bare loss may be one to train with, where only a statistic may mix examples.
        predictions = list(dict.fromkeys(x.prediction for x in losses.scores(subject.graph)))
        batches = [batch for each in predictions for batch in _batches(subject, each)]
        if any(batch.route.statistics for batch in batches):
            raise NotApplicableError("it is a loss, and training may use a batch's statistics")
    if not batches:
        raise NotApplicableError("it makes no prediction for each of a batch's examples")
    if any(_is_in_training_mode(subject, batch) for batch in batches):
        raise NotApplicableError("it has dropout or returns its statistics, as in training")
    # One input that shows the axis to be time speaks for the others.
    excused = {batch.prediction for batch in batches if _mixes_on_purpose(subject, batch)}
    batches = [batch for batch in batches if batch.prediction not in excused]
    if not batches:
        raise NotApplicableError("its first axis may be one sequence, image, set or graph")
    subject.require_no_callback(batch.prediction for batch in batches)

    read, given = subject.reader(predictions), subject.awake
    before = dict(zip(predictions, jax.device_get(read(given)), strict=True))
    tried = 0
    for batch in batches:
        for example in _examples(subject, batch):
            inputs = _with_other_example(given, batch, example)
            after = jax.device_get(read(inputs)[predictions.index(batch.prediction)])
            sizes, tried = _movements(before[batch.prediction], after, batch.axis), tried + 1
            sizes[example] = 0
            if sizes.max() > _LEAST:
                finding = _finding(subject, batch, example, int(sizes.argmax()), float(sizes.max()))
                return f"{tried} example{'s' * (tried > 1)} changed", [finding]
    return f"{tried} examples changed, one at a time", []


def _predictions(subject: Subject) -> list[Value]:
    """The results that have been through a layer, and the scores whose largest is taken."""
    used = ancestors(subject.graph.outputs)
    choices = [x for x in subject.graph.values("argmax", "argmin") if x in used]
    before_layers = ancestors(subject.graph.values(*ops.MATMULS))
    found = [*subject.graph.outputs, *(x.inputs[0] for x in choices if x not in before_layers)]
    floats = [x for x in dict.fromkeys(found) if ops.is_float(x.dtype) and x in subject.activations]
    # What is made of a prediction with no further layer, such as its rank, is no prediction.
    return [x for x in floats if x.shape and not _is_derived(x, floats)]


def _is_derived(value: Value, others: list[Value]) -> bool:
    tail = set(reach([value], lambda x: () if x.op in ops.MATMULS or x.op == "exp" else x.inputs))
    return any(other in tail and other is not value and other.shape for other in others)


def _batches(subject: Subject, prediction: Value) -> Iterator[_BatchedInput]:
    before = ancestors([prediction])
    for value, i in subject.places.items():
        is_number = ops.is_number(value.dtype)
        if value not in before or not is_number or prediction.scope.loops:
            continue
        # Under `pmap` the first axis is that of the devices.
        axis = int(any(x.op == "shard" and x.shape[:1] == (1,) for x in value.users))
        if value.shape[: axis + 1] != prediction.shape[: axis + 1] or len(value.shape) <= axis:
            continue
        route = follow(value, axis, before)
        layers = [x for x in route.axes if x.op in ops.MATMULS or x in subject.lookups]
        if value.shape[axis] > 1 and layers and axis in route.axes.get(prediction, ()):
            yield _BatchedInput(i, axis, prediction, route)


def _is_in_training_mode(subject: Subject, batch: _BatchedInput) -> bool:
    route = batch.route
    drawn = descendants(subject.graph.values("random_bits"))
    if route.statistics and any(x.op in ops.MATMULS and x in drawn for x in route.axes):
        return True
    # Running averages need not share their operations with the norm.
    outputs = subject.graph.outputs
    whole = follow(subject.graph.inputs[batch.place], batch.axis, ancestors(outputs))
    stored = [x for x in _pooled(whole) if x.shape and x in outputs]
    return bool(route.statistics) and any(_has_no_prediction(x, batch) for x in stored)


def _has_no_prediction(result: Value, batch: _BatchedInput) -> bool:
    """A mean of the predictions for each class is a metric, and no layer's statistic."""
    return batch.prediction not in ancestors([result])


def _pooled(route: Route) -> set[Value]:
    """The statistics, and what is made of them before they meet the examples again."""
    return set(reach(route.statistics, lambda x: [y for y in x.users if y not in route.axes]))


def _mixes_on_purpose(subject: Subject, batch: _BatchedInput) -> bool:
    route, value = batch.route, subject.graph.inputs[batch.place]
    if route.neighbourhoods:
        return True
    is_one_sequence = len(value.shape) - batch.axis <= 1 + ops.is_float(value.dtype)
    if route.layers:
        is_flattened = all(length > value.shape[batch.axis] for length in route.layers.values())
        return is_one_sequence or not (is_flattened or _swaps_batch_and_time(value, batch))
    # A softmax over candidates, or advantages that are standardised, have no other axis.
    if any(sum(n > 1 for n in statistic.inputs[0].shape) < 2 for statistic in route.statistics):
        return True
    if any(x.op in ops.MATMULS and _is_pairwise(x, route) for x in route.axes):
        return True
    # A set's summary is fed to a layer or joined to each member. A norm's is taken off.
    uses = {user.op for pooled in _pooled(route) for user in pooled.users}
    is_norm = not uses.isdisjoint({"sub", "div", "rsqrt"})
    return is_one_sequence and bool(route.statistics) and (not is_norm or "dot_general" in uses)


def _is_pairwise(product: Value, route: Route) -> bool:
    """Whether it holds each example against each of a batch, as a contrastive loss does."""
    is_square = len(product.shape) == 2 and product.shape[0] == product.shape[1]
    is_of_data = all(
        ops.original(operand).op not in ("input", "constant") for operand in product.inputs
    )
    return is_square and is_of_data and bool(route.statistics)


def _swaps_batch_and_time(value: Value, batch: _BatchedInput) -> bool:
    """Whether a layer runs along the examples, and the positions are pooled only afterwards."""
    if len(batch.prediction.shape) < 2:
        return False
    positions = follow(value, batch.axis + 1, ancestors([batch.prediction]))
    first = min(layer.order for layer in batch.route.layers)
    is_pooled = bool(positions.crossings) and batch.prediction not in positions.axes
    return is_pooled and all(crossing.order > first for crossing in positions.crossings)


def _examples(subject: Subject, batch: _BatchedInput) -> list[int]:
    count = subject.inputs[batch.place].shape[batch.axis]
    return sorted(set(np.linspace(0, count - 1, subject.runs(3, 16)).astype(int).tolist()))


def _with_other_example(given: Inputs, batch: _BatchedInput, example: int) -> Inputs:
    where = _row(given[batch.place].shape[: batch.axis + 1], batch.axis, example)
    return replaced(given, {batch.place: changed(given[batch.place], where, _GAIN)})


def _row(shape: tuple[int, ...], axis: int, example: int) -> NDArray[Any]:
    where = np.zeros(shape, bool)
    np.moveaxis(where, axis, 0)[example] = True
    return where


def _movements(before: NDArray[Any], after: NDArray[Any], axis: int) -> NDArray[Any]:
    """For each example, the distance over the size of a usual prediction."""
    before, after = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (before, after))
    counts = np.isfinite(before) & np.isfinite(after) & (before > -1e8)  # Not a mask's fill.
    before, after = np.where(counts, before, 0), np.where(counts, after, 0)
    usual = np.linalg.norm(before) / np.sqrt(len(before))
    return np.asarray(np.linalg.norm(after - before, axis=1) / (usual or 1))


def _finding(
    subject: Subject, batch: _BatchedInput, example: int, moved: int, size: float
) -> Measured:
    given, prediction = subject.awake, batch.prediction
    runs = (_with_other_example(given, batch, each) for each in (example, moved))
    where = _row(prediction.shape, batch.axis, moved)
    blamed = first_crossing(subject.body, subject.graph, Trial(given, *runs), prediction, where)
    blamed = blamed or min(batch.route.crossings, key=lambda x: x.order, default=None)
    # A reshape only moves entries, so what mixes them is whichever operation comes next.
    before = ancestors([blamed or prediction])
    scrambles = [reshape for reshape in batch.route.scrambles if reshape in before]
    blamed = max(scrambles, key=lambda x: x.order, default=blamed or prediction)
    remedy = "keep the examples apart here: use stored statistics, or another axis"
    path = subject.path(batch.place)
    return Measured(
        kind=ProbeKind.EXAMPLE_MIXING,
        message=f"the prediction for example {moved} moves by {percent(size)} "
        f"when example {example} of {path} changes",
        size=size,
        path=path,
        source=place(blamed)["source"],
        operation=blamed.op,
        notes=(f"the examples first meet in this `{blamed.op}`, {blamed}",),
        help="transpose the axes: a reshape keeps the entries' order" if scrambles else remedy,
    )
