"""The search for sizes that meet some conditions."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxguard.shapes._sizes.assumptions import Assumptions, Contradiction
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.periods import is_periodic

Choices: TypeAlias = np.ndarray[Any, Any]

_ORDINARY_SIZES = range(5, 41)
_MOST_REPAIRS = 16
_WINDOW = np.arange(-64, 65)
_BITS = 36


def witness(
    names: Sequence[str],
    conditions: Sequence[Condition],
    lowest: int = 1,
    seed: int | None = None,
    near: Mapping[str, int] | None = None,
) -> dict[str, int] | None:
    """Sizes of at least `lowest` that meet all the conditions.

    The search starts from 1, or with a `seed` from random ordinary sizes, or from those in `near`.
    It repairs one broken condition after another, so `None` is no proof that there are none.
    """
    floors = [Condition.of(name, ">=", lowest) for name in names if lowest > 1]
    try:
        assumed = Assumptions(names, [*conditions, *floors])
    except Contradiction:
        return None
    search = _WitnessSearch(assumed, random.Random(seed or 0))
    if seed is not None:
        search.values = {symbol: search.chance.choice(_ORDINARY_SIZES) for symbol in search.values}
    for name, value in (near or {}).items():
        if len(symbols := assumed.values[name].names) == 1:
            search.values[symbols[0]] = value
    # What overflows or divides by zero among many choices is caught when the chosen one is checked.
    with np.errstate(all="ignore"):
        if not search.run():
            return None
    return {name: int(size.evaluate(search.values)) for name, size in assumed.values.items()}


class _WitnessSearch:
    """Values for the symbols, in which equal names and multiples are built in already."""

    def __init__(self, assumed: Assumptions, chance: random.Random) -> None:
        self.values = dict.fromkeys(assumed.admitted, 1)
        self.chance, self._assumed = chance, assumed

    def run(self) -> bool:
        for _ in range(_MOST_REPAIRS + len(self._assumed.remaining)):
            broken = [c for c in self._assumed.remaining if not c.holds(self.values)]
            if not broken:
                return True
            self._repair(min(broken, key=lambda c: (len(c.names), self.chance.random())))
        return False

    def _repair(self, target: Condition) -> None:
        """Change one symbol, so that `target` holds or comes within another symbol's reach."""
        symbols = self.chance.sample(target.names, len(target.names))
        for symbol in symbols:
            choices = self._choices(symbol)
            repairs = choices[self._meets(target, symbol, choices)]
            if len(repairs):
                self.values[symbol] = self._least_harmful(symbol, repairs)
                return
        # No symbol can do it alone, as for `m*n == 49`. Move the last to where the first can.
        symbol, partner = symbols[-1], symbols[0]
        values = {**self.values, symbol: choices}
        values[partner] = _crossing(partner, target, values)
        helpful = choices[np.broadcast_to(target.holds(values), choices.shape)]
        self.values[symbol] = int(self.chance.choice(helpful if len(helpful) else choices))

    def _related(self, symbol: str) -> list[Condition]:
        return [condition for condition in self._assumed.remaining if symbol in condition.names]

    def _meets(self, condition: Condition, symbol: str, choices: Choices) -> Choices:
        return np.broadcast_to(condition.holds({**self.values, symbol: choices}), choices.shape)

    def _choices(self, symbol: str) -> Choices:
        """Values near which a condition may come true, and that its own conditions admit."""
        landmarks, related = [1, self.values[symbol]], self._related(symbol)
        admitted = self._assumed.admitted[symbol].values()
        if admitted is not None:
            landmarks += [value for value in (*admitted[:1], *admitted[-1:]) if value < 2**_BITS]
        for condition in related:
            if admitted is not None and is_periodic(condition):
                continue
            landmarks += [self.values[name] for name in condition.names]
            landmarks.append(int(_crossing(symbol, condition, self.values)))
        choices: Choices = np.unique(np.array(landmarks)[:, None] + _WINDOW)
        choices = choices[choices >= 1]
        for condition in (own for own in related if len(own.names) == 1):
            is_met = self._meets(condition, symbol, choices)
            choices = choices[is_met] if is_met.any() else choices
        return choices

    def _least_harmful(self, symbol: str, repairs: Choices) -> int:
        """The repair that meets the most conditions, and of those the nearest."""
        related = self._related(symbol)
        scores = np.sum([self._meets(condition, symbol, repairs) for condition in related], 0)
        # Always taking the best would go round in circles.
        if scores.max() < len(related) and self.chance.random() < 0.3:
            return int(self.chance.choice(repairs))
        best = repairs[scores == scores.max()]
        return int(best[np.argmin(abs(best - self.values[symbol]))])


def _crossing(symbol: str, condition: Condition, values: Mapping[str, Any]) -> Any:
    """The first value at which one side has caught up with the other, or 1, by bisection."""

    def difference(value: Any) -> Any:
        try:
            return condition.difference.evaluate({**values, symbol: value})
        except (ZeroDivisionError, OverflowError):
            return 0

    # The other values may be arrays, so this is written without branches on them.
    far = difference(2**_BITS)
    sign = (far > 0) * 1 - (far < 0) * 1
    behind = 0 * sign  # The greatest value known to fall short.
    if np.any(difference(1) * sign < 0):
        bits = next(n for n in range(4, _BITS + 1, 4) if np.all(difference(2**n) * sign >= 0))
        for bit in reversed(range(bits)):
            behind = behind + (difference(behind + 2**bit) * sign < 0) * 2**bit
    return behind + 1
