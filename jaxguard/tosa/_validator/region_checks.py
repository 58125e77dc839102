"""The semantic checks that span regions: control flow and variables."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding, LimitFinding, MismatchFinding, Role, quoted
from jaxguard.tosa._format.graph import TosaValue
from jaxguard.tosa._target import Level
from jaxguard.tosa._validator.calls import Faults
from jaxguard.tosa._validator.cycles import components, is_cycle
from jaxguard.tosa._validator.values import dims
from jaxguard.tosa._validator.wiring import Wiring

_CONTROL_FLOW = ("COND_IF", "WHILE_LOOP")


class _RegionCall(NamedTuple):
    """An operator's reference to a region. `caller` and `callee` are positions of blocks."""

    caller: int
    position: int
    attribute: str
    callee: int


def control_flow_faults(blocks: Sequence[Wiring], level: Level) -> Faults:
    first_blocks = {wiring.region: i for i, wiring in reversed(list(enumerate(blocks)))}
    entries = []
    for caller, wiring in enumerate(blocks):
        for position, (name, _, _, attributes, _) in enumerate(wiring.block.operators):
            if name not in _CONTROL_FLOW or not attributes or attributes.kind != name:
                continue
            faults: list[GraphFinding] = []
            for attribute, region in attributes.fields:
                if region in first_blocks:
                    entries.append(_RegionCall(caller, position, attribute, first_blocks[region]))
                    faults += _signature_faults(entries[-1], blocks)
                else:
                    faults.append(_unknown_region(attribute, region))
            yield from (wiring.place(fault, position) for fault in faults)
    yield from _nesting_faults(entries, blocks, level)


def _unknown_region(attribute: str, region: str) -> GraphFinding:
    return MismatchFinding(
        kind=Kind.UNKNOWN_CONTROL_FLOW_REGION,
        message=f"{attribute} is {quoted(region)}, and no region has that name",
        attribute=attribute,
        actual=region,
    )


def _signature_faults(entry: _RegionCall, blocks: Sequence[Wiring]) -> Faults:
    caller, callee = blocks[entry.caller], blocks[entry.callee]
    operator = caller.block.operators[entry.position]
    passed = operator.inputs[1:] if operator.name == "COND_IF" else operator.inputs

    def compare(
        what: str, role: Role, owner: Wiring, names: Sequence[str], like: Sequence[str]
    ) -> Faults:
        actual: object = len(names)
        expected: object = len(like)
        subject = f"the number of {role}s of {what}"
        if actual == expected:
            pairs = ((owner.values[a], caller.values[b]) for a, b in zip(names, like, strict=True))
            unlike = ((i, a, b) for i, (a, b) in enumerate(pairs) if not _alike(a, b))
            if not (first := next(unlike, None)):
                return
            subject, actual, expected = f"{role} {first[0]} of {what}", *map(_type, first[1:])
        yield MismatchFinding(
            kind=Kind.CONTROL_FLOW_SIGNATURE,
            message=f"{subject} is {actual}, but must be {expected}",
            role=role,
            attribute=entry.attribute,
            actual=actual,
            expected=expected,
        )

    region = f"{entry.attribute} {quoted(callee.region)}"
    yield from compare(region, "input", callee, callee.block.inputs, passed)
    if entry.attribute == "cond_graph":
        yield from _predicate_faults(region, callee)
    elif entry.attribute == "body_graph":
        yield from compare(region, "output", callee, callee.block.outputs, passed)
        yield from compare("the loop", "output", caller, operator.outputs, passed)
    else:
        yield from compare(region, "output", callee, callee.block.outputs, operator.outputs)


def _predicate_faults(region: str, callee: Wiring) -> Faults:
    results = [callee.values[name] for name in callee.block.outputs[:4]]
    if len(results) != 1 or results[0].dtype != "bool" or set(results[0].shape) - {1}:
        actual = ", ".join(map(_type, results)) or "nothing"
        yield MismatchFinding(
            kind=Kind.CONTROL_FLOW_SIGNATURE,
            message=f"{region} gives {actual}, but must give a single bool",
            role="output",
            attribute="cond_graph",
            actual=actual,
            expected="bool[]",
        )


def _nesting_faults(
    entries: Sequence[_RegionCall], blocks: Sequence[Wiring], level: Level
) -> Faults:
    leaving: list[list[_RegionCall]] = [[] for _ in blocks]
    for entry in entries:
        leaving[entry.caller].append(entry)
    edges = [[entry.callee for entry in own] for own in leaving]
    groups = components(edges)
    group_of = {block: i for i, group in enumerate(groups) for block in group}
    for group in (group for group in groups if is_cycle(group, edges)):
        entry = next(e for e in leaving[group[-1]] if group_of[e.callee] == group_of[e.caller])
        region = quoted(blocks[entry.callee].region)
        message = f"{entry.attribute} is {region}, which leads back to this operator"
        cycle = GraphFinding(
            kind=Kind.CONTROL_FLOW_CYCLE, message=message, attribute=entry.attribute
        )
        yield blocks[entry.caller].place(cycle, entry.position)

    ordered = (entry for group in groups for block in group for entry in leaving[block])
    acyclic = [entry for entry in ordered if group_of[entry.callee] != group_of[entry.caller]]
    above, below = [0] * len(blocks), [0] * len(blocks)
    for entry in acyclic:
        above[entry.callee] = max(above[entry.callee], above[entry.caller] + 1)
    for entry in reversed(acyclic):
        below[entry.caller] = max(below[entry.caller], below[entry.callee] + 1)
    # Only the first operator past the limit is at fault, and not those inside it.
    for caller, position in dict.fromkeys(entry[:2] for entry in acyclic):
        if above[caller] == level.max_nesting:
            depth = above[caller] + below[caller]
            too_deep = LimitFinding(
                kind=Kind.CONTROL_FLOW_NESTING_LIMIT,
                message=f"control flow nests {depth} deep,"
                f" and level {level.name} allows {level.max_nesting}",
                actual=depth,
                limit=level.max_nesting,
            )
            yield blocks[caller].place(too_deep, position)


def variable_faults(blocks: Sequence[Wiring]) -> Faults:
    """Each block that uses a variable has a tensor of its own for it."""
    stand_ins: dict[str, list[tuple[Wiring, TosaValue]]] = {}
    for wiring in blocks:
        for value in wiring.block.values:
            if value.variable is not None:
                stand_ins.setdefault(value.variable, []).append((wiring, value))
    if not stand_ins:
        return
    read, written = _accessed_variables(blocks)
    for variable, tensors in stand_ins.items():
        problems = list(_declaration_problems(tensors))
        has_value = variable in written or any(value.data for _, value in tensors)
        if variable in read and not has_value:
            problems.append((*tensors[0], "is read, but has no initial value and is never written"))
        for wiring, value, problem in problems[:1]:
            message = f"the variable {quoted(variable)} {problem}"
            yield wiring.place(
                GraphFinding(kind=Kind.INVALID_VARIABLE, message=message, path=value.name)
            )


def _accessed_variables(blocks: Sequence[Wiring]) -> tuple[set[str | None], set[str | None]]:
    read: set[str | None] = set()
    written: set[str | None] = set()
    for wiring in blocks:
        for operator in wiring.block.operators:
            read.update(wiring.values[name].variable for name in operator.inputs)
            if operator.name != "VARIABLE":
                written.update(wiring.values[name].variable for name in operator.outputs)
    return read, written


def _declaration_problems(
    tensors: Sequence[tuple[Wiring, TosaValue]],
) -> Iterator[tuple[Wiring, TosaValue, str]]:
    for (earlier_block, earlier), (wiring, value) in itertools.pairwise(tensors):
        if wiring is earlier_block:
            yield wiring, value, "is declared twice"
        elif not _alike(value, earlier):
            yield wiring, value, f"is {_type(value)} here, and {_type(earlier)} in another region"


def _alike(first: TosaValue, second: TosaValue) -> bool:
    return first.dtype == second.dtype and first.shape == second.shape


def _type(value: TosaValue) -> str:
    return value.dtype + dims(value.shape)
