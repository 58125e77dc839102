"""What each input of a step is for, by how the step uses it."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, Self

import jax.numpy as jnp

from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import SCATTERS, Kind
from jaxguard.costs._steps import Leaf, TracedStep

# These give their first operand, changed in part or in shape.
_WRITES = SCATTERS | {"dynamic_update_slice"}
_UPDATES = _WRITES | {"squeeze", "reshape"}


class Group(StrEnum):
    """What a part of the peak holds.

    - `parameters`: floats that a differentiated function reads, and that come back updated or as
      gradients.
    - `optimizer state`: arguments that come back updated, and that this function does not read.
    - `other state`: other arguments that come back updated, such as keys and caches.
    - `batch`: in a step with gradients, another argument whose arrays are all equally long.
    - `other arguments`: the rest, such as frozen weights and those of a step with no gradients.
    - `results` and `constants`: results by leaf, and captured arrays by the line that uses them.
    - `temporaries`: all that one line made.
    - `reserved`: gaps between the temporaries, by the line that fills them at another time.
    """

    PARAMETERS = "parameters"
    OPTIMIZER_STATE = "optimizer state"
    OTHER_STATE = "other state"
    BATCH = "batch"
    OTHER_ARGUMENTS = "other arguments"
    CONSTANTS = "constants"
    RESULTS = "results"
    TEMPORARIES = "temporaries"
    RESERVED = "reserved"


@dataclasses.dataclass(frozen=True)
class InputRoles:
    """The roles of a step's inputs.

    Attributes:
        groups: The group of each input.
        successors: For each input that is state, the result that takes its place.
    """

    groups: Sequence[Group]
    successors: Mapping[int, int]

    @classmethod
    def of(cls, step: TracedStep) -> Self:
        outputs = range(len(step.results))
        # A gradient has the path and the type of its parameter, but does not replace it.
        gradients = {result for result in outputs if _is_gradient(step.graph.outputs[result])}
        successors = _pair(step, [result for result in outputs if result not in gradients])
        differentiated = _feeding_a_derivative(step)
        if not differentiated:
            successors = {
                place: result
                for place, result in successors.items()
                if _is_surely_state(step, place, result)
            }
        trained = successors.keys() | _pair(step, sorted(gradients)).keys()
        batch = _batch(step, trained) if differentiated and trained else set()

        def group(place: int, value: Value) -> Group:
            is_read = value in differentiated
            if place not in trained:
                return Group.BATCH if place in batch else Group.OTHER_ARGUMENTS
            if is_read and jnp.issubdtype(value.dtype, jnp.inexact):
                return Group.PARAMETERS
            if differentiated and not is_read:
                return Group.OPTIMIZER_STATE
            return Group.OTHER_STATE

        return cls([group(*each) for each in enumerate(step.graph.inputs)], successors)


def _pair(step: TracedStep, results: Sequence[int]) -> dict[int, int]:
    """Pair inputs with results of the same type, those with the longest common path first."""
    pairs: dict[int, int] = {}
    longest = max((len(leaf.keys) for leaf in step.inputs), default=0)
    for length in range(longest - 1, 0, -1):
        waiting = collections.defaultdict(list)
        for place, leaf in enumerate(step.inputs):
            if place not in pairs and len(leaf.keys) > length:
                waiting[_signature(leaf, length)].append(place)
        for result in results:
            if candidates := waiting.get(_signature(step.results[result], length)):
                pairs[candidates.pop(0)] = result
        taken = set(pairs.values())
        results = [result for result in results if result not in taken]
    # With no path in common, a result that is no gradient must be an update of the input.
    graph = step.graph
    unpaired = {value: place for place, value in enumerate(graph.inputs) if place not in pairs}
    for result in results:
        output = graph.outputs[result]
        suspects = unpaired if _is_gradient(output) else _terms(output)
        for value in suspects:
            if value in unpaired and (value.shape, value.dtype) == (output.shape, output.dtype):
                pairs[unpaired.pop(value)] = result
                break
    return pairs


def _is_surely_state(step: TracedStep, place: int, result: int) -> bool:
    """Outside training, a lone array is no state just because a result is computed from it."""
    leaf = step.inputs[place]
    is_written_in_place = step.graph.outputs[result].op in _WRITES
    return leaf.is_donated or len(leaf.keys) > 1 or is_written_in_place


def _signature(leaf: Leaf, length: int) -> tuple[Any, ...]:
    """The last `length` keys of its path within its argument, and its type."""
    return leaf.keys[1:][-length:], leaf.aval.shape, leaf.aval.dtype


def _is_gradient(result: Value) -> bool:
    """Whether it comes from the backward pass alone. An updated parameter also has an input."""
    terms = list(_terms(result))
    return any(term.is_backward for term in terms) and all(term.op != "input" for term in terms)


def _terms(result: Value) -> Iterator[Value]:
    """What a result is made of entry by entry, outside any derivative, nearest first."""

    def operands(value: Value) -> Sequence[Value]:
        if value.phase is not Phase.PLAIN:
            return ()
        if value.op in _UPDATES:
            return value.inputs[:1]
        if value.operation.kind not in (Kind.IDENTITY, Kind.ELEMENTWISE, Kind.CONTROL):
            return ()
        return [operand for operand in value.inputs if operand.shape or not value.shape]

    return reach([result], operands)


def _feeding_a_derivative(step: TracedStep) -> set[Value]:
    """What the differentiated function reads, without going round a loop to the next update."""

    def operands(value: Value) -> Iterable[Value]:
        return value.inputs[:1] if value.op == "carry" else value.inputs

    operations = (each for each in step.graph.operations if each.phase is not Phase.PLAIN)
    # A backward pass may add to sums that the optimizer keeps, which makes them no parameters.
    reading = (
        each for each in operations if each.phase is Phase.FORWARD or each.kind is Kind.CONTRACTION
    )
    return set(reach((value for each in reading for value in each.inputs), operands))


def _batch(step: TracedStep, state: Collection[int]) -> set[int]:
    """The arguments that are no state, and all of whose arrays are equally long."""
    arguments = collections.defaultdict(list)
    for place, leaf in enumerate(step.inputs):
        if leaf.keys:
            arguments[leaf.keys[0]].append(place)
    batch = set()
    for places in arguments.values():
        lengths = {step.inputs[place].aval.shape[:1] for place in places} - {()}
        if len(lengths) == 1 and not any(place in state for place in places):
            batch.update(places)
    return batch
