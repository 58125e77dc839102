"""Comparisons of two sizes."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxguard._core.meta import Size
from jaxguard._core.spec import symbolic
from jaxguard.shapes._sizes.polynomials import Polynomial, total

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_OPPOSITES = {"==": "!=", "!=": "==", ">=": "<", "<": ">=", "<=": ">", ">": "<="}
_MIRRORED = {"==": "==", "!=": "!=", ">=": "<=", "<=": ">="}


def split_comparison(text: str) -> tuple[str, str, str]:
    """The left side, the relation and the right side."""
    parts = re.split(r"\s*([=!]=|[<>]=?)\s*", text)
    if len(parts) != 3:
        raise ValueError(f"{text!r} is not a comparison of two sizes")
    return parts[0], parts[1], parts[2]


@dataclasses.dataclass(frozen=True)
class Condition:
    """A comparison of two sizes. It prints as a guard does."""

    left: Polynomial
    relation: str
    right: Polynomial

    @classmethod
    def of(cls, left: Polynomial | str | Size, relation: str, right: Polynomial | Size) -> Self:
        return cls(Polynomial.of(left), relation, Polynomial.of(right))

    @classmethod
    def parse(cls, text: str) -> Self:
        left, relation, right = split_comparison(text)
        return cls.of(symbolic(left), relation, symbolic(right))

    @functools.cached_property
    def difference(self) -> Polynomial:
        return self.left - self.right

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.left.names + self.right.names))

    def negated(self) -> "Condition":
        return Condition(self.left, _OPPOSITES[self.relation], self.right)

    def map(self, change: Callable[[Polynomial], Polynomial]) -> "Condition":
        return Condition(change(self.left), self.relation, change(self.right))

    def holds(self, values: Mapping[str, Any]) -> Any:
        """Whether it is true of these numbers, or where it is true of these arrays."""
        try:
            return RELATIONS[self.relation](self.left.evaluate(values), self.right.evaluate(values))
        except ZeroDivisionError:
            return False

    def tidied(self) -> "Condition":
        """The same without `<`, `>`, minus signs or common numbers, and with names on the left.

        >>> print(Condition.parse("8 < 4*m*n").tidied())
        m*n >= 3
        """
        difference, relation = self.difference, self.relation
        if relation in ("<", ">"):
            difference += 1 if relation == "<" else -1
            relation += "="
        if difference.is_number:
            return self
        if difference.terms[0][1] < 0:
            difference, relation = -difference, _MIRRORED[relation]
        variable, limit = difference - difference.constant, -difference.constant
        common = variable.content
        if limit % common == 0 or relation in (">=", "<="):
            # Whole numbers reach a fractional limit only at the next whole one.
            limit = -(-limit // common) if relation == ">=" else limit // common
            variable //= common
        left = total(term for term in variable.terms if term[1] > 0)
        return Condition(left, relation, left - variable + limit)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"
