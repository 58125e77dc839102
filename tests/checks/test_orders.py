"""The factors that the analysis gives an axis say where each entry really came from."""

import math
import random

import jax.numpy as jnp
import numpy as np
import pytest

from jaxguard._core.tracing import trace
from jaxguard._ir.graph import Graph
from jaxguard.checks._analyses.geometry.factors import Origin, placed
from jaxguard.checks._analyses.geometry.orders import Orders


def _regrouped(shape, rng):
    left, sizes = math.prod(shape), []
    while left > 1 and len(sizes) < 3:
        sizes.append(rng.choice([size for size in range(1, left + 1) if left % size == 0]))
        left //= sizes[-1]
    return [*sizes, left]


def _moved(x, library, seed):
    """The same random moves, in NumPy or in JAX."""
    rng = random.Random(seed)
    for _ in range(4):
        axis = rng.randrange(x.ndim)
        match rng.choice(["reshape", "reshape", "transpose", "repeat", "tile", "join"]):
            case "reshape":
                x = x.reshape(_regrouped(x.shape, rng))
            case "transpose":
                x = x.transpose(rng.sample(range(x.ndim), x.ndim))
            case "repeat":
                x = library.repeat(x, 2, axis)
            case "tile":
                x = library.tile(x, [1 + (each == axis) for each in range(x.ndim)])
            case "join":
                x = library.concatenate([x] * 3, axis)
    return x


def _add_digits(factors, position, origins):
    """Add to each dimension's position what this axis says of it."""
    for factor, step in placed(factors):
        if factor.dimension:
            digit = position // step % factor.size * factor.stride
            origins[factor.dimension] = origins.get(factor.dimension, 0) + digit


@pytest.mark.parametrize("first_seed", [0, 40])
def test_factors_give_the_origin_of_each_entry(first_seed):
    followed = 0
    for seed in range(first_seed, first_seed + 40):
        shape = tuple(random.Random(-seed).choices([2, 3, 4], k=3))
        numbers = np.arange(math.prod(shape), dtype="int32").reshape(shape)
        graph = Graph(trace(lambda x, seed=seed: _moved(x, jnp, seed), (numbers,)).body)
        expected, origins = _moved(numbers, np, seed), {}
        layout = Orders(graph, ())[graph.outputs[0]]
        for order, position in zip(layout, np.indices(expected.shape), strict=True):
            _add_digits(order.factors, position, origins)
        while torn := [each for each in origins if each.origin is Origin.TORN]:
            latest = max(torn, key=lambda each: each.source.order)
            _add_digits(latest.parts, origins.pop(latest), origins)
        if all(each.origin is Origin.DATA for each in origins):  # A shuffle is not followed.
            positions = [origins[each] for each in sorted(origins, key=lambda each: each.axis)]
            np.testing.assert_array_equal(numbers[tuple(positions)], expected)
            followed += 1
    assert followed > 35
