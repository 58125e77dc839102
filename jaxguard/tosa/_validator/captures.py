"""How Arm's tools hand values to a region, restated as the operators of TOSA 1.0 would."""

import itertools
from collections.abc import Iterator, Mapping

from jaxguard.tosa._format.graph import Attributes, Block, Operator, Region, TosaGraph, TosaValue


def isolate_regions(graph: TosaGraph) -> TosaGraph:
    """Make each region stand on its own.

    A region's input may repeat the declaration of the constant that is passed in, data and all.
    In a draft, a region may also use a value of an earlier region without being passed it.
    """
    if len(graph.regions) < 2:
        return graph
    regions = [graph.regions[0]]
    outer: dict[str, tuple[TosaValue, str]] = {}
    for earlier, region in itertools.pairwise(graph.regions):
        if graph.version.draft:
            outer.update(item for block in earlier.blocks for item in _stand_ins(block))
        regions.append(Region(region.name, [_isolate(block, outer) for block in region.blocks]))
    return graph._replace(regions=regions)


def _stand_ins(block: Block) -> Iterator[tuple[str, tuple[TosaValue, str]]]:
    """Each value, and an operator without inputs that would give one like it."""
    constants = {
        name: operator.name
        for operator in block.operators
        if operator.name in ("CONST", "CONST_SHAPE")
        for name in operator.outputs
    }
    for value in block.values:
        if value.name in constants:
            yield value.name, (value, constants[value.name])
        elif value.variable is None:
            yield value.name, (value._replace(data=b""), "CUSTOM")


def _isolate(block: Block, outer: Mapping[str, tuple[TosaValue, str]]) -> Block:
    inputs, declared = set(block.inputs), {value.name for value in block.values}
    values = [value._replace(data=b"") if value.name in inputs else value for value in block.values]
    read = dict.fromkeys(name for operator in block.operators for name in operator.inputs)
    captured = [outer[name] for name in read if name in outer and name not in declared]
    makers = [Operator(maker, (), (value.name,), Attributes(maker)) for value, maker in captured]
    return block._replace(
        values=values + [value for value, _ in captured], operators=[*block.operators, *makers]
    )
