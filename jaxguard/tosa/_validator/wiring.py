"""The names in a graph: each is declared once, produced at most once, and leads somewhere."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding, Role, place, quoted
from jaxguard.tosa._format.graph import Block, Operator, TosaGraph, TosaValue


@dataclasses.dataclass(frozen=True)
class Wiring:
    """A block, with its values and the position of the operator that writes each, by name."""

    region: str
    block: Block
    values: dict[str, TosaValue]
    producers: dict[str, int]

    @classmethod
    def of(cls, region: str, block: Block) -> "Wiring":
        producers = {name: i for i, op in enumerate(block.operators) for name in op.outputs}
        return cls(region, block, {value.name: value for value in block.values}, producers)

    def place(self, finding: GraphFinding, position: int | None = None) -> GraphFinding:
        return place(finding, self.region, self.block, position)

    def uses(self) -> Iterator[tuple[str, int | None, Role, int]]:
        """Each mention of a name, with its operator's position, or `None` for the block itself."""
        owners: list[tuple[int | None, Block | Operator]] = [*enumerate(self.block.operators)]
        owners.append((None, self.block))
        for position, owner in owners:
            for index, name in enumerate(owner.inputs):
                yield name, position, "input", index
            for index, name in enumerate(owner.outputs):
                yield name, position, "output", index


def region_name_faults(graph: TosaGraph) -> Iterator[GraphFinding]:
    if not graph.regions:
        yield _fault("the graph has no region")
    for problem in _name_problems("region", (region.name for region in graph.regions)):
        yield _fault(problem)
    for region in graph.regions:
        problems = list(_name_problems("block", (block.name for block in region.blocks)))
        for problem in problems if region.blocks else ["there is no block"]:
            yield _fault(f"in region {quoted(region.name)}, {problem}", region=region.name)


def value_name_faults(wiring: Wiring) -> Iterator[GraphFinding]:
    block, values = wiring.block, wiring.values
    if len(values) != len(block.values) or "" in values:
        for problem in _name_problems("tensor or shape", (value.name for value in block.values)):
            yield wiring.place(_fault(problem))
    for name in _repeated(block.inputs):
        yield wiring.place(_fault(f"the graph lists the input {quoted(name)} twice", path=name))
    read = (operator.inputs for operator in block.operators)
    mentioned = itertools.chain(block.inputs, block.outputs, wiring.producers, *read)
    if undeclared := set(mentioned).difference(values):
        for name, position, role, index in wiring.uses():
            if name in undeclared:
                undeclared.remove(name)
                message = f"{role} {index} is {quoted(name)}, which the block does not declare"
                yield wiring.place(_fault(message, path=name, role=role, index=index), position)
    written = [name for operator in block.operators for name in operator.outputs]
    for name in _repeated(written) if len(written) != len(wiring.producers) else ():
        if name in values and values[name].variable is None:
            fault = _fault(f"{quoted(name)} is produced more than once", path=name)
            yield wiring.place(fault, wiring.producers[name])


def _name_problems(what: str, names: Iterable[str]) -> Iterator[str]:
    names = list(names)
    if "" in names:
        yield f"a {what} has no name"
    for name in filter(None, _repeated(names)):
        yield f"more than one {what} is named {quoted(name)}"


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _fault(message: str, **where: Any) -> GraphFinding:
    return GraphFinding(kind=Kind.INVALID_ENVELOPE, message=message, **where)
