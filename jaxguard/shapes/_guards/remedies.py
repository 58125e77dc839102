"""From a comparison that a trace needs to the plainest conditions that prove it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from jaxguard.shapes._sizes.assumptions import Assumptions, Contradiction, solve
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.periods import Admitted, descriptions, is_periodic
from jaxguard.shapes._sizes.polynomials import DIVISIONS, ZERO, Applied, Polynomial, total
from jaxguard.shapes._sizes.witnesses import witness

_SCANNED_SIZES = np.arange(1, 2049)
_HUGE = 10**30
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67)


@dataclasses.dataclass(frozen=True)
class Remedy:
    """Conditions that prove a need. Unless it `is_exact`, some sizes meet the need without them."""

    conditions: Sequence[Condition]
    is_exact: bool = True


def remedy(need: Condition, assumed: Assumptions) -> Remedy | None:
    """Plain conditions that are equivalent to the need if there are any, or else stronger ones."""
    if parts := _nonzero_factors(need, assumed):
        return Remedy([plain for part in parts for plain in plainest(part, assumed)])
    need = _cancelled(need, assumed).tidied()
    if is_periodic(need):
        found = _periodic_remedy(need, assumed)
        return found if _suffice(found.conditions, need, assumed) else None
    stronger = None
    for candidate in dict.fromkeys(map(tuple, _candidates(need, assumed))):
        conditions = [condition for condition in candidate if not assumed.proves(condition)]
        if not _suffice(conditions, need, assumed):
            continue
        if all(_follows(condition, need, assumed) for condition in conditions):
            return Remedy(conditions)
        stronger = stronger or Remedy(conditions, is_exact=False)
    return stronger


def remedy_by_axis(
    old: Sequence[Polynomial], new: Sequence[Polynomial], assumed: Assumptions
) -> Remedy | None:
    """For a reshape into patches or windows: that each side of the image divides evenly.

    This gives `h % 16 == 0` and `w % 16 == 0`, where the need is one equality of two products.
    """
    need = Condition.of(math.prod(old), "==", math.prod(new))
    if len(need.names) < 2 or any(len(size.names) > 1 for size in (*old, *new)):
        return None
    sides = []
    for name in dict.fromkeys(name for size in (*old, *new) for name in size.names):
        before, after = (
            Polynomial.of(math.prod(size for size in shape if size.names == (name,)))
            for shape in (old, new)
        )
        if before.is_number or after.is_number:
            return None
        # The patch's size is what the ratio of the two comes to for a large image.
        ratio = Fraction(*(size.evaluate({name: _HUGE}) for size in (before + 1, after + 1)))
        patch = ratio.limit_denominator()
        sides.append((before * patch.denominator, after * patch.numerator))
    # If cutting can only lose entries, no side can make up for another.
    if not all(assumed.proves(Condition(before, ">=", after)) for before, after in sides):
        return None
    wholes = [Condition(before, "==", after) for before, after in sides]
    parts = [_periodic_remedy(whole, assumed) for whole in wholes if not assumed.proves(whole)]
    conditions = [condition for part in parts for condition in part.conditions]
    if not _suffice(conditions, need, assumed):
        return None
    # An empty array reshapes into any other empty one.
    is_filled = all(assumed.proves(Condition.of(size, ">=", 1)) for size in old)
    return Remedy(conditions, is_exact=is_filled and all(part.is_exact for part in parts))


def plainest(condition: Condition, assumed: Assumptions) -> list[Condition]:
    """As people would write it: `n >= 2` for `n != 1`, and `h % 2 == 0` for `2*(h//2) == h`."""
    if parts := _nonzero_factors(condition, assumed):
        return [plain for part in parts for plain in plainest(part, assumed)]
    condition = condition.tidied()
    if not is_periodic(condition):
        return [condition]
    unconditional = Admitted(condition.names[0])
    known = [c for c in assumed.conditions if is_periodic(c) and c.names == condition.names]
    forms = unconditional.plain_forms(condition)
    return forms or unconditional.given(*known).plain_forms(condition) or [condition]


def _periodic_remedy(need: Condition, assumed: Assumptions) -> Remedy:
    """The plainest conditions for a need on one name, less the small sizes that pass by chance.

    Those are the sizes at which a `max` leaves an array empty. A transposed convolution makes one
    row of none, so a U-Net that needs `h % 8 == 0` also traces at 4. That is not worth a guard that
    no one can read.
    """
    exact = plainest(need, assumed)
    functions = {factor.function for factor in _functions(exact)}
    is_clipped_below = "max" in functions and "min" not in functions
    if is_clipped_below and need.relation == "==" and is_periodic(need):
        eventual = Admitted(need.names[0]).eventual_forms(need)
        if eventual and _suffice(eventual, need, assumed):
            return Remedy(eventual, is_exact=False)
    return Remedy(exact)


def _suffice(conditions: Sequence[Condition], need: Condition, assumed: Assumptions) -> bool:
    """Whether they prove the need, and leave some sizes."""
    try:
        stricter = assumed.given(*conditions)
        if not stricter.proves(need):
            return False
    except (Contradiction, ZeroDivisionError):
        return False
    # Periodic conditions are decided exactly: if they left no size, `given` would have raised.
    if all(map(is_periodic, stricter.remaining)):
        return True
    return witness(assumed.names, stricter.conditions) is not None


def _follows(condition: Condition, need: Condition, assumed: Assumptions) -> bool:
    """Whether no sizes are found that meet the need without the condition."""
    if condition.tidied() == need:
        return True
    left_out = [*assumed.conditions, need, condition.negated()]
    return not any(witness(assumed.names, left_out, seed=seed) for seed in (None, 1))


def _nonzero_factors(need: Condition, assumed: Assumptions) -> list[Condition]:
    """Where the need is that a product is not zero, the same for each of its factors."""
    tidy = need.tidied()
    if len(tidy.left.terms) != 1:
        return []
    [(product, _)] = tidy.left.terms
    if len(product) < 2:
        return []
    factors = [Polynomial.of(factor) for factor in dict.fromkeys(product)]
    if (tidy.relation, tidy.right) == (">=", Polynomial.of(1)):
        # That says the same as "not zero" only if no factor can be negative.
        if not all(assumed.proves(Condition(factor, ">=", ZERO)) for factor in factors):
            return []
    elif (tidy.relation, tidy.right) != ("!=", ZERO):
        return []
    parts = (Condition(factor, "!=", ZERO) for factor in factors)
    return [part for part in parts if not assumed.proves(part)]


def _cancelled(need: Condition, assumed: Assumptions) -> Condition:
    """The need without the positive factors that all its terms share, such as the batch."""
    difference = need.difference
    for factor in difference.terms[0][0] if difference.terms else ():
        quotient = difference.divided_by((factor,))
        if quotient and assumed.proves(Condition.of(factor, ">=", 1)):
            difference = quotient
    return Condition(difference, need.relation, ZERO)


def _candidates(need: Condition, assumed: Assumptions) -> Iterator[list[Condition]]:
    """Guesses, the plainest first. None is used unless the need is proved from it."""
    if need.relation == "==" and (solution := solve(need.difference, assumed.names)):
        yield [_equality(*solution, assumed.names)]
    for name in reversed(need.names):
        yield from _fitted(need, name)
    functions = _functions([need])
    for factor in functions:
        if factor.function in DIVISIONS:
            yield [_divisible(factor)]
        else:
            yield [Condition(factor.left, ">=", factor.right).tidied()]
            yield [Condition(factor.right, ">=", factor.left).tidied()]
    # Several quotients may all have to be exact, also those that a rule has written away.
    for factors in (functions, _functions(assumed.conditions)):
        divisions = [f for f in factors if f.function == "floordiv" and _is_about(f, need)]
        yield list(map(_divisible, divisions))
    yield [need]


def _functions(conditions: Sequence[Condition]) -> list[Applied]:
    factors = dict.fromkeys(f for condition in conditions for f in condition.difference.factors())
    return [factor for factor in factors if isinstance(factor, Applied)]


def _is_about(factor: Applied, need: Condition) -> bool:
    return set(factor.left.names) <= set(need.names)


def _fitted(need: Condition, name: str) -> Iterator[list[Condition]]:
    """Conditions on `name` alone, fitted to the sizes that meet the need with other names fixed."""

    def meeting(shift: int) -> list[int]:
        others = {other: _PRIMES[(i + shift) % len(_PRIMES)] for i, other in enumerate(need.names)}
        with np.errstate(all="ignore"):
            holds = need.holds({**others, name: _SCANNED_SIZES})
        return list(map(int, _SCANNED_SIZES[np.broadcast_to(holds, _SCANNED_SIZES.shape)]))

    sizes = meeting(0)
    if not sizes or sizes != meeting(1):  # No condition on this name alone will do.
        return
    for guess in descriptions(name, np.array(sizes, object)):
        holds = np.ones(len(_SCANNED_SIZES), bool)
        for condition in guess:
            holds &= condition.holds({name: _SCANNED_SIZES})
        if _SCANNED_SIZES[holds].tolist() == sizes:
            yield guess
            return


def _equality(name: str, size: Polynomial, names: Sequence[str]) -> Condition:
    """`name == size`, with two names in the order of the arguments."""
    is_earlier_name = size.lone_factor in names[: names.index(name)]
    return Condition.of(size, "==", name) if is_earlier_name else Condition.of(name, "==", size)


def _divisible(division: Applied) -> Condition:
    """The condition that `division` leaves no remainder, with shared factors cancelled."""
    whole, divisor = (-x if x.terms[0][1] < 0 else x for x in (division.left, division.right))
    shared = [total([((name,), 1)]) for name in divisor.names]
    for factor in (*shared, Polynomial.of(math.gcd(whole.content, divisor.content))):
        if whole % factor == ZERO and divisor % factor == ZERO:
            whole, divisor = whole // factor, divisor // factor
    return Condition(whole % divisor, "==", ZERO)
