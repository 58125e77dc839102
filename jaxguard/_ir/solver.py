"""Carrying a lattice over the graph to a fixed point, forward or backward.

An analysis says what primitives do to its facts and how two facts join. The solver takes them round
loops, through branches and into shared bodies, each of which it summarises once for each
combination of facts. Facts are hashable, and equal to themselves (so they hold no NaN).
"""

import abc
import collections
import functools
import heapq
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from jaxguard._ir.control import Enclosing
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Subgraph, Value

Fact = TypeVar("Fact", bound=Hashable)

# A carry may change this often before it is widened: one counter can feed another.
_PATIENCE = 3


class _Agenda:
    """The operations that are due, by a key that gives their turn. Each is listed once."""

    def __init__(self, direction: int) -> None:
        self._direction = direction
        self._heap: list[int] = []
        self._due: dict[int, Operation] = {}

    def add(self, operation: Operation) -> None:
        key = self._direction * operation.order
        if key not in self._due:
            self._due[key] = operation
            heapq.heappush(self._heap, key)

    def peek(self) -> Operation:
        return self._due[self._heap[0]]

    def pop(self) -> Operation:
        return self._due.pop(heapq.heappop(self._heap))

    def __bool__(self) -> bool:
        return bool(self._heap)


class Forward(abc.ABC, Generic[Fact]):
    """Facts that flow from operands to results. `analysis[value]` computes only what it needs.

    Attributes:
        calls: While a `Subgraph` is being summarised, the equations around its graph.
    """

    def __init__(self, assumed: Mapping[Value, Fact] | None = None) -> None:
        self.calls: Enclosing = ()
        self._facts: dict[Value, Fact] = dict(assumed or {})
        self._summaries: dict[tuple[Graph, tuple[Fact, ...]], list[Fact]] = {}

    @abc.abstractmethod
    def primitive(self, operation: Operation, operands: Sequence[Fact]) -> Sequence[Fact]:
        """The facts of the results of any operation but a `carry`, `exit`, `merge` or `call`."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """What holds for a value that may be either."""

    def widen(self, earlier: Fact, later: Fact) -> Fact:
        """`join` for a carry that keeps changing. It must come to rest in a few steps."""
        return self.join(earlier, later)

    def entered(self, carry: Operation, initial: Fact) -> Fact:
        """The fact of a carry in its loop's first turn, given that of its initial value."""
        return initial

    def decided(self, fact: Fact, predicate: Fact) -> Fact:
        """The fact of what leaves a cond or a while, given that of the predicate as well."""
        return self.join(fact, predicate)

    def needs(self, operation: Operation) -> Sequence[Value]:
        """The values whose facts `transfer` gets. A carry's first one is its initial value."""
        if operation.implicit:
            return [*operation.inputs, *operation.implicit]
        return operation.inputs

    def transfer(self, operation: Operation, operands: Sequence[Fact]) -> Sequence[Fact]:
        """The facts of the results. Override this to see every operation, or a call as a whole."""
        name = operation.name
        if name == "carry":
            return [functools.reduce(self.join, operands)]
        if name == "merge":
            return [self.decided(functools.reduce(self.join, operands[1:]), operands[0])]
        if name == "exit":
            fact = functools.reduce(self.join, operands[:2])
            return [self.decided(fact, operands[2]) if len(operands) > 2 else fact]
        if isinstance(operation, Subgraph):
            return self._summary(operation, tuple(operands))
        return self.primitive(operation, operands)

    def __getitem__(self, value: Value) -> Fact:
        if value not in self._facts:
            self._solve([value.operation])
        return self._facts[value]

    def run(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of the outputs, after visiting every operation, dead ones included."""
        self._facts.update(zip(graph.inputs, inputs, strict=True))
        given = {value.operation for value in graph.inputs}
        self._solve(operation for operation in graph.operations if operation not in given)
        return [self._facts[value] for value in graph.outputs]

    def _summary(self, call: Subgraph, operands: tuple[Fact, ...]) -> list[Fact]:
        key = (call.graph, operands)
        if key not in self._summaries:
            outer = self._facts, self.calls
            eqn: Any = call.eqn
            self._facts, self.calls = {}, (*self.calls, *call.scope.enclosing, eqn)
            try:
                self._summaries[key] = self.run(call.graph, operands)
            finally:
                self._facts, self.calls = outer
        return self._summaries[key]

    def _solve(self, wanted: Iterable[Operation]) -> None:
        facts = self._facts
        needed: dict[Operation, Sequence[Value]] = {}
        pending, has_loop = list(wanted), False
        while pending:  # A chain of operations can be far longer than Python's stack.
            operation = pending.pop()
            if operation not in needed:
                needed[operation] = operands = self.needs(operation)
                has_loop = has_loop or (operation.name == "carry" and bool(operands))
                for operand in operands:
                    if operand not in facts:
                        pending.append(operand.operation)
        if has_loop:
            self._iterate(needed)
            return
        for operation in sorted(needed, key=_order):
            results = self.transfer(operation, [facts[value] for value in needed[operation]])
            facts.update(zip(operation.results, results, strict=True))

    def _iterate(self, needed: Mapping[Operation, Sequence[Value]]) -> None:
        """Go in program order, and round each loop until it rests before going past its end."""
        facts, agenda, readers = self._facts, _Agenda(1), collections.defaultdict(list)
        for operation, operands in needed.items():
            agenda.add(operation)
            for operand in operands:
                readers[operand].append(operation)
        next_turn: dict[int, list[Operation]] = collections.defaultdict(list)
        history: dict[Operation, tuple[Fact, int]] = {}

        while agenda or next_turn:
            if next_turn and (not agenda or agenda.peek().order > min(next_turn)):
                for carry in next_turn.pop(min(next_turn)):
                    agenda.add(carry)
            operation = agenda.pop()
            if operation.name != "carry" or not needed[operation]:
                results = self.transfer(operation, [facts[value] for value in needed[operation]])
            else:
                initial = facts[needed[operation][0]]
                if operation not in history or history[operation][0] != initial:
                    # The loop is entered anew, as an inner one is in each turn of the outer.
                    history[operation], results = (initial, 0), [self.entered(operation, initial)]
                    next_turn[operation.scope.end].append(operation)
                else:
                    results = [self._carried(operation, needed[operation], history)]
            for value, fact in zip(operation.results, results, strict=True):
                if value in facts and facts[value] == fact:
                    continue
                facts[value] = fact
                for reader in readers[value]:
                    if reader.order <= operation.order:
                        next_turn[reader.scope.end].append(reader)
                    else:
                        agenda.add(reader)

    def _carried(
        self,
        carry: Operation,
        operands: Sequence[Value],
        history: dict[Operation, tuple[Fact, int]],
    ) -> Fact:
        (later,) = self.transfer(carry, [self._facts[value] for value in operands])
        earlier, (initial, changes) = self._facts[carry.results[0]], history[carry]
        if later == earlier:
            return later
        history[carry] = initial, changes + 1
        return later if changes < _PATIENCE else self.widen(earlier, later)


class Backward(abc.ABC, Generic[Fact]):
    """Facts that flow from results to operands. A value that none reaches has none."""

    def __init__(self) -> None:
        self._summaries: dict[tuple[Graph, tuple[Fact | None, ...]], dict[Value, Fact]] = {}

    @abc.abstractmethod
    def primitive(
        self, operation: Operation, results: Sequence[Fact | None]
    ) -> Iterable[tuple[Value, Fact]]:
        """What the operands get, for any operation but a `carry`, `exit`, `merge` or `call`."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact of a value that gets both. The lattice must be of finite height."""

    def decides(self, fact: Fact) -> Fact | None:
        """What a predicate gets from the result of its cond or its while."""
        return fact

    def solve(self, seeds: Mapping[Value, Fact]) -> dict[Value, Fact]:
        """The fact of each value that `seeds` reach."""
        facts, agenda = dict(seeds), _Agenda(-1)
        for value in facts:
            agenda.add(value.operation)
        while agenda:
            operation = agenda.pop()
            results = [facts.get(value) for value in operation.results]
            for operand, fact in self._transfer(operation, results):
                joined = self.join(facts[operand], fact) if operand in facts else fact
                if joined != facts.get(operand):
                    facts[operand] = joined
                    agenda.add(operand.operation)
        return facts

    def _transfer(
        self, operation: Operation, results: Sequence[Fact | None]
    ) -> Iterable[tuple[Value, Fact]]:
        if isinstance(operation, Subgraph):
            return self._summary(operation, tuple(results))
        if operation.name in ("carry", "exit", "merge") and results[0] is not None:
            return self._through_control(operation, results[0])
        return self.primitive(operation, results)

    def _through_control(self, operation: Operation, fact: Fact) -> Iterator[tuple[Value, Fact]]:
        operands, predicate = [*operation.inputs, *operation.implicit], None
        if operation.name == "merge":
            predicate = operands.pop(0)
        elif len(operation.implicit) == 2:
            predicate = operands.pop()
        yield from ((operand, fact) for operand in operands)
        if predicate and (decided := self.decides(fact)) is not None:
            yield predicate, decided

    def _summary(
        self, call: Subgraph, results: tuple[Fact | None, ...]
    ) -> Iterator[tuple[Value, Fact]]:
        key = (call.graph, results)
        if key not in self._summaries:
            seeds: dict[Value, Fact] = {}
            for output, fact in zip(call.graph.outputs, results, strict=True):
                if fact is not None:
                    seeds[output] = self.join(seeds[output], fact) if output in seeds else fact
            self._summaries[key] = self.solve(seeds)
        facts = self._summaries[key]
        for operand, inner in zip(call.inputs, call.graph.inputs, strict=True):
            if inner in facts:
                yield operand, facts[inner]


def _order(operation: Operation) -> int:
    return operation.order
