"""The few values that stand for all, held against counting."""

import math
import random

import numpy as np
import pytest

from jaxguard._core.sizes import expression
from jaxguard.shapes._sizes.conditions import RELATIONS, Condition
from jaxguard.shapes._sizes.periods import Admitted
from jaxguard.shapes._sizes.polynomials import Polynomial, applied

N = Polynomial.of("n")
COUNTED = np.arange(1, 20_000)


def random_size(chance, depth=3):
    if depth == 0:
        return N + chance.randint(-9, 9)
    inner = random_size(chance, depth - 1)
    function = chance.choice(["floordiv", "floordiv", "mod", "max", "min", "sum"])
    if function in ("floordiv", "mod"):
        return applied(function, inner, chance.choice([2, 3, -2]))
    other = chance.choice([Polynomial.of(chance.randint(0, 40)), random_size(chance, depth - 1)])
    if function == "sum":
        return inner * chance.choice([-1, 2]) + other
    return applied(function, inner, other)


def counted(size, values):
    return np.broadcast_to(size.evaluate({"n": values}), values.shape)


@pytest.mark.parametrize("seed", range(4))
def test_every_answer_is_that_of_counting(seed):
    chance = random.Random(seed)
    for _ in range(25):
        given, asked = (
            Condition(random_size(chance, 2), chance.choice(list(RELATIONS)), random_size(chance))
            for _ in range(2)
        )
        admitted, size = Admitted("n", (given,)), asked.right
        is_given = np.broadcast_to(given.holds({"n": COUNTED}), COUNTED.shape)
        values = COUNTED[is_given]
        assert admitted.always(asked) == np.all(asked.holds({"n": values})) or not len(values)
        if not len(values):
            assert not len(admitted.values())
            continue
        sizes = counted(size, values)
        np.testing.assert_array_equal(counted(admitted.simplest(size), values), sizes)
        low, high = admitted.bounds(size)
        assert low in (sizes.min(), -math.inf) and high in (sizes.max(), math.inf)
        for same in (given.tidied(), Condition.parse(str(given))):
            assert np.all(same.holds({"n": COUNTED}) == is_given)
        assert expression(str(size)).evaluate({"n": int(values[0])}) == sizes[0]


def test_a_far_limit_takes_no_more_values_than_a_near_one():
    fits = Condition(applied("min", N // 16, 10**12), "==", N // 16)
    assert list(map(str, Admitted("n").plain_forms(fits))) == [f"n <= {16 * 10**12 + 15}"]
    assert len(Admitted("n", (fits,)).values()) < 200
