"""Conditions on sizes, and the search for sizes that meet some."""

import dataclasses
import math
import operator
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from jax.extend.core import InconclusiveDimensionOperation

from jaxguard._core.meta import Size
from jaxguard._core.sizes import expression

_RELATIONS: dict[str, Any] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_OPPOSITES = {"==": "!=", "!=": "==", ">=": "<", "<": ">=", "<=": ">", ">": "<="}
_SMALL_SIZES = 40
_MOST_REPAIRS = 60


@dataclasses.dataclass(frozen=True)
class Condition:
    """A comparison of two sizes, as text, so that it belongs to no `SymbolicScope`."""

    left: str
    relation: str
    right: str

    @classmethod
    def of(cls, left: Size, relation: str, right: Size) -> Self:
        return cls(str(left), relation, str(right))

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = re.split(r"\s*([=!]=|[<>]=?)\s*", text)
        if len(parts) != 3:
            raise ValueError(f"{text!r} is not a comparison of two sizes")
        return cls(*parts)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(expression(self.left).names + expression(self.right).names))

    def negated(self) -> "Condition":
        return Condition(self.left, _OPPOSITES[self.relation], self.right)

    def sides(self, values: Mapping[str, Size]) -> tuple[Size, Size]:
        return expression(self.left).evaluate(values), expression(self.right).evaluate(values)

    def holds(self, values: Mapping[str, int]) -> bool:
        try:
            return bool(_RELATIONS[self.relation](*self.sides(values)))
        except ZeroDivisionError:
            return False

    def is_proved(self, sizes: Mapping[str, Size]) -> bool:
        """Whether JAX can show that it holds for these symbolic sizes."""
        if self.relation == "!=":  # JAX calls unequal whatever it cannot prove equal.
            return any(Condition(self.left, r, self.right).is_proved(sizes) for r in "<>")
        try:
            return self.holds(sizes)
        except InconclusiveDimensionOperation:
            return False

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def witness(
    conditions: Sequence[Condition], names: Iterable[str], lowest: int = 1, seed: int | None = None
) -> dict[str, int] | None:
    """Sizes that meet all the conditions: small ones, or with a `seed` more ordinary ones.

    It repairs one broken condition after another, so `None` is no proof that there are none.
    """
    chance = random.Random(seed or 0)
    values = {name: lowest if seed is None else chance.randint(5, _SMALL_SIZES) for name in names}
    for _ in range(_MOST_REPAIRS):
        broken = [condition for condition in conditions if not condition.holds(values)]
        if not broken:
            return values
        target = chance.choice(broken)
        if not target.names:
            return None
        values = _repaired(target, conditions, values, lowest, chance)
    return None


def _repaired(
    target: Condition,
    conditions: Sequence[Condition],
    values: dict[str, int],
    lowest: int,
    chance: random.Random,
) -> dict[str, int]:
    """Change one name, with those tied to it, to meet `target` and break little else."""
    name = chance.choice(target.names)
    tied = {name}
    for tie in [c for c in conditions if c.relation == "==" and c.names == (c.left, c.right)] * 2:
        if tie is not target and tied & set(tie.names):
            tied |= set(tie.names)
    related = [condition for condition in conditions if tied & set(condition.names)]
    sizes = sorted(_sizes_to_try(related, values), key=lambda size: abs(size - values[name]))
    changes = (values | dict.fromkeys(tied, size) for size in sizes if size >= lowest)
    repairs = list(filter(target.holds, changes))
    if not repairs:
        return values | dict.fromkeys(tied, chance.randint(lowest, _SMALL_SIZES))
    best = max(repairs, key=lambda repair: sum(other.holds(repair) for other in related))
    # Always taking the best would go round in circles.
    is_taken = all(other.holds(best) for other in related) or chance.random() < 0.7
    return best if is_taken else chance.choice(repairs)


def _sizes_to_try(conditions: Sequence[Condition], values: Mapping[str, int]) -> set[int]:
    landmarks = set()
    for condition in conditions:
        landmarks |= {int(number) for number in re.findall(r"\b\d+", str(condition))}
        landmarks |= {values[name] for name in condition.names}
        if condition.holds(values) or condition.negated().holds(values):
            landmarks |= set(condition.sides(values))
    moduli = [int(k) for c in conditions for k in re.findall(r"% (\d+)", c.left)]
    landmarks.add(math.lcm(*moduli))
    near = {factor * size + step for size in landmarks for factor in (1, 2) for step in (-1, 0, 1)}
    return near | set(range(_SMALL_SIZES))
