"""The notation of the operator table.

An operand is `name:type`, then its rank, then marks:

    type    a capital letter stands for one column of the operator's type combinations; `shape`,
            an element type, or `any`
    rank    `/4` is exactly 4, `/1+` is at least 1, and nothing is any rank
    marks   `!` is a compile-time constant, `*` is a list, `?` may be left out

Type combinations are words with one type for each letter, in order of appearance, and then for
`acc_type` if the operator has that attribute. A word needs the extensions that its types come
from; failing that PRO-FP if it holds a float, and PRO-INT if not. After a word, `~` says that
either profile will do, and `+` that it needs EXT-INT16.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from jaxguard.tosa._findings import GraphFinding
from jaxguard.tosa._format.schema import ELEMENT_TYPES

if TYPE_CHECKING:
    from jaxguard.tosa._validator.calls import OperatorCall

Rule: TypeAlias = Callable[["OperatorCall"], Iterator[GraphFinding]]

_PARAMETER = re.compile(r"(\w+):(\w+)(?:/(\d)(\+)?)?([!*?]?)")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`max_rank` is `None` where only the level sets one."""

    name: str
    type: str
    min_rank: int
    max_rank: int | None
    is_constant: bool
    is_list: bool
    is_optional: bool


@dataclasses.dataclass(frozen=True)
class TypeRow:
    """One row of the operator table.

    Attributes:
        types: Each combination of types, and the profiles and extensions that it needs.
        rule: Checks what is particular to the operator, once ranks and types are right.
        needs: The extension that the operator itself belongs to, if any.
    """

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    types: Mapping[tuple[str, ...], frozenset[str]]
    rule: Rule | None
    needs: frozenset[str]


def signature(operands: str, types: str = "", rule: Rule | None = None, needs: str = "") -> TypeRow:
    inputs, outputs = (tuple(map(_parameter, side.split())) for side in operands.split("->"))
    combinations = dict(map(_combination, types.split()))
    return TypeRow(inputs, outputs, combinations, rule, frozenset(needs.split()))


def _parameter(text: str) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    assert match, text
    name, type_, rank, or_more, mark = match.groups()
    max_rank = int(rank) if rank and not or_more else None
    return Parameter(name, type_, int(rank or 0), max_rank, mark == "!", mark == "*", mark == "?")


def _combination(word: str) -> tuple[tuple[str, ...], frozenset[str]]:
    types = tuple(word.rstrip("~+").split(","))
    if word.endswith("~"):
        return types, frozenset()
    if word.endswith("+"):
        return types, frozenset({"EXT-INT16"})
    extensions = frozenset(filter(None, (ELEMENT_TYPES[name].extension for name in types)))
    return types, extensions or frozenset({"PRO-FP" if {"f16", "f32"} & {*types} else "PRO-INT"})
