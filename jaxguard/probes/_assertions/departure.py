"""The operation at which a function departs from its reference.

Many operations of a right function have no counterpart in the reference, but what follows them has.
So the search starts at a wrong result, and goes back through values that have none, for as long as
there are such. Of two it follows the one with more computation behind it.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxguard._ir import primitives
from jaxguard._ir.control import Scan, ShardMap
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Value, Wire
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops
from jaxguard.probes._assertions.contents import Bag, Reference, stacking

_MOVES = primitives.of_kind(Kind.LAYOUT, Kind.IDENTITY, Kind.INDEXING, Kind.SOURCE)
_MOVES = _MOVES - {"scatter-add"} | {"select_n", "all_gather", "all_gather_invariant", "ppermute"}


class ValueInTurn(NamedTuple):
    """A value in one turn of each scan around it."""

    value: Value
    turns: tuple[int, ...] = ()


class Departure(NamedTuple):
    """Where it begins, and `how`: words that follow the operation's name."""

    step: ValueInTurn
    how: str


class Walk:
    """The way back from one result."""

    def __init__(self, graph: Graph, arrays: dict[Value, Any], reference: Reference) -> None:
        self._graph, self._arrays, self._reference = graph, arrays, reference
        self._agreeing: dict[ValueInTurn, bool] = {}

    def departure(self, result: Value) -> Departure | None:
        step = ValueInTurn(result)
        how = "gives numbers that the reference has nowhere, from operands that it has"
        is_wrong, trail = not self._agrees(step), list[ValueInTurn]()
        while is_wrong and (wrong := [x for x in self._operands(step) if not self._agrees(x)]):
            trail.append(step)
            step = max(wrong, key=lambda operand: self._depths[operand.value])
        is_in_order = is_wrong and not any(map(self._is_misplaced, self._sources(step)))
        if is_in_order and (scaled := self._misscaled([step, *reversed(trail)])):
            return scaled
        if not is_wrong and (partial := self._uncombined(step)):
            return Departure(partial, "differs by device, and only their sum or mean is right")

        # Its operands have the right numbers. They may have them in the wrong places.
        while misplaced := [x for x in self._sources(step) if self._is_misplaced(x)]:
            step = max(misplaced, key=lambda operand: self._depths[operand.value])
            how = "keeps other entries than the reference does, or puts them in other places"
        while isinstance(step.value, Wire) or _spreads_a_mask(step.value):
            source = next(self._sources(step), None)
            if source is None or source.value not in self._arrays:
                break
            step = source
        return Departure(step, how) if step.value in self._arrays else None

    def _misscaled(self, trail: list[ValueInTurn]) -> Departure | None:
        """Where a wrong factor is settled. A program may scale earlier or later than another."""
        found = None
        for step in trail:
            if step.value not in self._arrays:
                continue
            factor = self._reference.factor(Bag(self._array(step)))
            if factor is None:
                break
            if found is None or step.value.op in ("mul", "div", "neg"):
                found = Departure(step, f"gives {factor:.4g} times the reference's numbers")
        return found

    def rearrangements(self, step: ValueInTurn) -> Iterator[Value]:
        """The last operations that moved the entries of its operands, where that may be wrong."""
        for source in self._sources(step):
            is_moved = source.value.op in _MOVES and source.value in self._arrays
            # A reshape's result has a shape of its own, in which its order cannot be compared.
            is_unknown = source.value.op == "reshape"
            if is_moved and (is_unknown or not self._reference.equals(Bag(self._array(source)))):
                yield source.value

    @functools.cached_property
    def _depths(self) -> dict[Value, int]:
        """The longest chain of operations behind each value, earlier turns included."""
        depths: dict[Value, int] = {}
        for operation in self._graph.operations:
            depth = 1 + max((depths.get(operand, 0) for operand in operation.inputs), default=0)
            if operation.name == "carry" and ops.is_float(operation.results[0].dtype):
                depth += operation.scope.end - operation.order
            depths.update(dict.fromkeys(operation.results, depth))
        return depths

    def _operands(self, step: ValueInTurn) -> list[ValueInTurn]:
        value, turns = step
        if value.op == "carry":
            return [self._carried(step)]
        if value.op in ("exit", "scan_out"):
            (inner,), loop = value.inputs, value.params["loop"].control
            if not isinstance(loop, Scan):  # Of a while, only the last turn is known.
                return [_within(inner, turns)]
            order = range(loop.length)[:: -1 if loop.reverse else 1]
            steps = [_within(inner, (*turns, turn)) for turn in order]
            if value.op == "exit":
                return steps[-1:]
            return [next((x for x in steps if not self._agrees(x)), steps[0])] if steps else []
        return [_within(operand, turns) for operand in value.inputs]

    def _carried(self, step: ValueInTurn) -> ValueInTurn:
        (initial, following), loop = step.value.inputs, step.value.scope.control
        if isinstance(loop, Scan):
            *outer, turn = step.turns
            earlier = turn + 1 if loop.reverse else turn - 1
            if earlier in range(loop.length) and following is not step.value:
                return _within(following, (*outer, earlier))
        return _within(initial, step.turns)

    def _sources(self, step: ValueInTurn) -> Iterator[ValueInTurn]:
        """Its operands, with what control flow hands on in place of the wires."""
        pending = self._operands(step)
        for operand in pending:
            if isinstance(operand.value, Wire):
                pending += self._operands(operand)
            else:
                yield operand

    def _array(self, step: ValueInTurn) -> Any:
        """With an axis for the devices of each shard_map."""
        turns = iter(step.turns)
        scopes = stacking(step.value)
        index = [next(turns) if isinstance(x.control, Scan) else slice(None) for x in scopes]
        return self._arrays[step.value][(*index, ...)]

    def _agrees(self, step: ValueInTurn) -> bool:
        if step not in self._agreeing:
            self._agreeing[step] = self._is_known(step) or self._only_moves_what_agrees(step)
        return self._agreeing[step]

    def _is_known(self, step: ValueInTurn) -> bool:
        if step.value not in self._arrays or step.value.dtype == bool:
            return False
        array = self._array(step)
        return self._reference.has(Bag(array)) or self._is_a_share(step)

    def _is_a_share(self, step: ValueInTurn) -> bool:
        """Whether the devices hold different parts of a sum or a mean that the reference has."""
        if not any(isinstance(scope.control, ShardMap) for scope in stacking(step.value)):
            return False
        array = self._array(step)
        parts = array.reshape(-1, *step.value.shape)
        if (parts == parts[0]).all():
            return False
        # Devices along another axis of the mesh hold copies.
        distinct = np.unique(parts.reshape(len(parts), -1), axis=0)
        return any(self._reference.has(Bag(x)) for x in (distinct.sum(0), distinct.mean(0)))

    def _only_moves_what_agrees(self, step: ValueInTurn) -> bool:
        value = step.value
        is_float = value.dtype is not None and ops.is_float(value.dtype)
        if value.op == "carry" and not is_float:
            return True  # A counter.
        is_copy = value.op == ops.CAST or isinstance(value, Wire) or value.op in _MOVES
        if is_float and not is_copy:
            return False
        return all(map(self._agrees, self._operands(step)))

    def _uncombined(self, result: ValueInTurn) -> ValueInTurn | None:
        """What leaves a shard_map as a result, if it was never summed over the devices."""
        steps = list(self._sources(result)) if isinstance(result.value, Wire) else [result]
        for step in steps:
            if step.value in self._arrays and self._is_a_share(step):
                return step
            if step.value.op in ops.COPIES and (operands := self._operands(step)):
                steps += self._sources(step) if isinstance(operands[0].value, Wire) else operands
        return None

    def _is_misplaced(self, step: ValueInTurn) -> bool:
        if step.value not in self._arrays:
            return False
        whole = self._arrays[step.value]
        verdicts = [self._reference.equals(Bag(x)) for x in (self._array(step), whole)]
        if True in verdicts:
            return False
        if False in verdicts:
            return True
        # A mask is spread over heads and batches, in which the reference's need not be.
        return _spreads_a_mask(step.value) and any(map(self._is_misplaced, self._sources(step)))


def _spreads_a_mask(value: Value) -> bool:
    return bool(value.dtype == bool) and value.op in ("broadcast_in_dim", "reshape")


def _within(value: Value, turns: tuple[int, ...]) -> ValueInTurn:
    """`value` in these turns, less those of the scans that it lies outside."""
    count = sum(isinstance(scope.control, Scan) for scope in stacking(value))
    return ValueInTurn(value, turns[:count])
