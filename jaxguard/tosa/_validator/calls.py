"""One use of an operator, and the faults that the operators' rules have in common."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding, LimitFinding, MismatchFinding, RankFinding, Role
from jaxguard.tosa._target import Target
from jaxguard.tosa._validator.signatures import Parameter, TypeRow
from jaxguard.tosa._validator.values import Operand, dims

Faults: TypeAlias = Iterator[GraphFinding]


@dataclasses.dataclass(frozen=True)
class OperatorCall:
    signature: TypeRow
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    attributes: Mapping[str, Any]
    target: Target

    def parameter(self, role: Role, index: int) -> Parameter:
        parameters = self.signature.inputs if role == "input" else self.signature.outputs
        return parameters[min(index, len(parameters) - 1)]

    def label(self, role: Role, index: int) -> str:
        name = self.parameter(role, index).name
        return f"{role} {index}" if name.startswith(role) and "_" not in name else name

    def entries(self, index: int) -> list[int] | None:
        """The numbers in an input, if they are known before the graph runs."""
        numbers = self.inputs[index].numbers
        return None if numbers is None else numbers.tolist()

    def input_fault(
        self, index: int, problem: str, actual: Any, kind: Kind = Kind.INVALID_SHAPE
    ) -> GraphFinding:
        message = f"{self.label('input', index)} {problem}"
        return MismatchFinding(kind=kind, message=message, role="input", index=index, actual=actual)

    def attribute_fault(self, name: str, problem: str) -> GraphFinding:
        actual = self.attributes[name]
        shown = dims(actual) if isinstance(actual, tuple) else actual
        return MismatchFinding(
            kind=Kind.INVALID_ATTRIBUTE,
            message=f"{name} is {shown}, but {problem}",
            attribute=name,
            actual=actual,
        )

    def rank_fault(self, role: Role, index: int, low: int, high: int) -> GraphFinding:
        rank = len((self.inputs if role == "input" else self.outputs)[index].shape)
        allowed = low if low == high else f"{low} to {high}"
        return RankFinding(
            kind=Kind.INVALID_RANK,
            message=f"{self.label(role, index)} has rank {rank}, but must have rank {allowed}",
            role=role,
            index=index,
            rank=rank,
            minimum=low,
            maximum=high,
        )

    def expect(self, role: Role, index: int, shape: Sequence[int]) -> Faults:
        actual = (self.inputs if role == "input" else self.outputs)[index].shape
        if actual != tuple(shape):
            yield MismatchFinding(
                kind=Kind.INVALID_SHAPE,
                message=f"{self.label(role, index)} has shape {dims(actual)},"
                f" but must have {dims(shape)}",
                role=role,
                index=index,
                actual=actual,
                expected=tuple(shape),
            )

    def expect_result(self, shape: Sequence[int]) -> Faults:
        for index in range(len(self.outputs)):
            yield from self.expect("output", index, shape)

    def within_level(
        self, what: str, actual: int | float, limit: int, attribute: str | None = None
    ) -> Faults:
        if actual > limit:
            yield LimitFinding(
                kind=Kind.INVALID_ATTRIBUTE,
                message=f"{what} is {actual}, and level {self.target.level.name} allows {limit}",
                attribute=attribute,
                actual=actual,
                limit=limit,
            )
