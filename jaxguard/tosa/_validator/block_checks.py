"""The semantic checks within one block: its values, its operators and the flow between them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import ArityFinding, GraphFinding, MismatchFinding, Role, quoted
from jaxguard.tosa._format.graph import Operator
from jaxguard.tosa._format.schema import SHAPE
from jaxguard.tosa._target import Target
from jaxguard.tosa._validator.calls import Faults
from jaxguard.tosa._validator.cycles import components, is_cycle
from jaxguard.tosa._validator.operator_checks import operator_faults
from jaxguard.tosa._validator.values import Operand, Provenance
from jaxguard.tosa._validator.wiring import Wiring

# Data this short is compared, so that equal zero points and shapes count as one operand.
_SHORT_DATA = 128
_REPAIRED_FIELD: dict[Any, str] = {
    Kind.INVALID_SHAPE: "shape",
    Kind.UNSUPPORTED_TYPE_PROFILE: "dtype",
}


class BlockChecker:
    """Checks the blocks of one graph. Models repeat themselves, so each verdict is reached once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._operands: dict[tuple[Any, ...], Operand] = {}
        self._verdict = functools.cache(functools.partial(operator_faults, target=target))

    def check(self, wiring: Wiring) -> list[GraphFinding]:
        """The block's faults, in the order of its operators."""
        operands = self._describe(wiring)
        faults = [
            *_interface_faults(wiring),
            *_value_faults(wiring, operands),
            *self._operator_faults(wiring, operands),
            *_cycle_faults(wiring),
        ]
        faults.sort(key=lambda fault: -1 if fault.operator_index is None else fault.operator_index)
        return _without_orphans(faults)

    def _describe(self, wiring: Wiring) -> dict[str, Operand]:
        origins = dict.fromkeys([*wiring.producers, *wiring.block.inputs], Provenance.RUN_TIME)
        for operator in wiring.block.operators:
            if operator.name in ("CONST", "CONST_SHAPE"):
                origins.update(dict.fromkeys(operator.outputs, Provenance.CONSTANT))
        operands, known = {}, self._operands
        for name, dtype, shape, data, variable, unranked in wiring.block.values:
            origin = (
                origins.get(name, Provenance.NOWHERE) if variable is None else Provenance.VARIABLE
            )
            content = bytes(data) if len(data) <= _SHORT_DATA else id(data)
            key = dtype, shape, content, unranked, origin
            if (operand := known.get(key)) is None:
                operand = known[key] = Operand(dtype, shape, data, unranked, origin, self._target)
            operands[name] = operand
        return operands

    def _operator_faults(self, wiring: Wiring, operands: Mapping[str, Operand]) -> Faults:
        verdict, operand = self._verdict, operands.__getitem__
        faulty = {
            position: faults
            for position, (name, inputs, outputs, attributes, _) in enumerate(
                wiring.block.operators
            )
            if (
                faults := verdict(
                    name, attributes, tuple(map(operand, inputs)), tuple(map(operand, outputs))
                )
            )
        }
        # A result that is declared wrongly upsets its readers too. They are judged again, on what
        # it should have been, and keep the better verdict.
        repaired: dict[str, Operand] = {}
        for position, faults in faulty.items():
            operator = wiring.block.operators[position]
            if not repaired.keys().isdisjoint(operator.inputs):
                inputs = tuple(repaired.get(name) or operand(name) for name in operator.inputs)
                outputs = tuple(map(operand, operator.outputs))
                again = verdict(operator.name, operator.attributes, inputs, outputs)
                faults = min(faults, again, key=len)
            for fault in faults:
                repaired.update(_repair(operator, fault, repaired, operands))
                yield wiring.place(fault, position)


def _repair(
    operator: Operator,
    fault: GraphFinding,
    repaired: Mapping[str, Operand],
    operands: Mapping[str, Operand],
) -> Iterator[tuple[str, Operand]]:
    if isinstance(fault, MismatchFinding) and fault.role == "output" and fault.index is not None:
        name = operator.outputs[fault.index]
        change = {_REPAIRED_FIELD[fault.kind]: fault.expected}
        yield name, dataclasses.replace(repaired.get(name) or operands[name], **change)


def _without_orphans(faults: list[GraphFinding]) -> list[GraphFinding]:
    """Values that nothing produces are an echo, if operators lack as many outputs."""
    short = (f for f in faults if isinstance(f, ArityFinding) and f.role == "output")
    missing = sum(max(fault.minimum - fault.actual, 0) for fault in short)
    others = [fault for fault in faults if fault.kind != Kind.DISCONNECTED_SYMBOL]
    return others if len(faults) - len(others) <= missing else faults


def _interface_faults(wiring: Wiring) -> Faults:
    sides: dict[Role, Any] = {"input": wiring.block.inputs, "output": wiring.block.outputs}
    for role, names in sides.items():
        for index, name in enumerate(names):
            value, subject = wiring.values[name], f"the graph's {role} {quoted(name)}"
            fault = functools.partial(GraphFinding, path=name, role=role)
            if value.dtype == SHAPE:
                message = f"{subject} is a shape, but must be a tensor"
                yield wiring.place(
                    fault(kind=Kind.GRAPH_IO_MUST_BE_TENSOR, message=message, index=index)
                )
            elif role == "input" and value.variable is not None:
                message = f"{subject} is also a variable"
                yield wiring.place(fault(kind=Kind.INVALID_VARIABLE, message=message, index=index))
            elif role == "input" and name in wiring.producers:
                position = wiring.producers[name]
                written = fault(kind=Kind.GRAPH_INPUT_PRODUCED, message=f"it writes {subject}")
                yield wiring.place(dataclasses.replace(written, role="output"), position)


def _value_faults(wiring: Wiring, operands: Mapping[str, Operand]) -> Faults:
    suspects = {o for o in set(operands.values()) if o.faults or o.origin is Provenance.NOWHERE}
    if not suspects:
        return
    mentions: dict[str, tuple[int | None, Role | None, int | None]] = {}
    inherited: dict[int | None, set[Any]] = {}
    for name, position, role, index in wiring.uses():
        if position is not None and role == "input":
            kinds = (fault.kind for fault in operands[name].form_faults)
            inherited.setdefault(position, set()).update(kinds)
        if name not in mentions or (role == "output" and position is not None):
            mentions[name] = position, role, index
    for name, operand in operands.items():
        if operand not in suspects:
            continue
        position, side, which = mentions.get(name, (None, None, None))
        # An operator hands an excessive rank or size on to its result, which is no new fault.
        echoes = inherited.get(position, ()) if side == "output" else ()
        faults = [fault for fault in operand.faults if fault.kind not in echoes]
        if operand.origin is Provenance.NOWHERE:
            faults.append(_disconnected(operand))
        for fault in faults:
            message = f"{quoted(name)} {fault.message}"
            fault = dataclasses.replace(fault, message=message, path=name, role=side, index=which)
            yield wiring.place(fault, position)


def _disconnected(operand: Operand) -> GraphFinding:
    return GraphFinding(
        kind=Kind.DISCONNECTED_SYMBOL,
        message="is not an input of the graph, and no operator produces it",
        help="its data counts only as the output of CONST or CONST_SHAPE" if operand.data else None,
    )


def _cycle_faults(wiring: Wiring) -> Faults:
    operators = wiring.block.operators
    # Reading a variable or an input does not wait for the operator that writes it.
    given = {*wiring.block.inputs, *(v.name for v in wiring.block.values if v.variable is not None)}
    producers = {name: i for name, i in wiring.producers.items() if name not in given}
    if all(producers.get(name, -1) < i for i, op in enumerate(operators) for name in op.inputs):
        return
    edges = [[producers[name] for name in op.inputs if name in producers] for op in operators]
    for members in sorted(group for group in components(edges) if is_cycle(group, edges)):
        shown = ", ".join(map(str, members[:8])) + ", ..." * (len(members) > 8)
        fault = GraphFinding(
            kind=Kind.DATAFLOW_CYCLE,
            message="it depends on its own result",
            notes=(f"the cycle runs through the operators {shown}",),
        )
        yield wiring.place(fault, members[0])
