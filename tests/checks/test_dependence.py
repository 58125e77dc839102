"""The dependence analysis against brute force: perturb one entry, and see which results move."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxguard._core.body import Body
from jaxguard._ir.graph import Graph
from jaxguard.checks._analyses.dependence import regions
from jaxguard.checks._analyses.dependence.folding import Patterns
from jaxguard.checks._analyses.dependence.readers import Dependence

SHAPE = B, T, D = 2, 6, 2


def band(pick):
    low, high = pick.randint(-T, 0), pick.randint(0, 2)
    return lambda: (jnp.arange(T) - jnp.arange(T)[:, None] >= low) & jnp.tri(T, k=high, dtype=bool)


def attention(pick):
    mask, is_added = band(pick), pick.random() < 0.5

    def layer(x, given):
        scores = jnp.sin(x @ x.mT)
        masked = scores + (mask() - 1.0) * 1e9 if is_added else jnp.where(mask(), scores, -1e9)
        # The weight of a row's only key would be 1 whatever its score, so each row has a sink.
        return jax.nn.softmax(jnp.pad(masked, ((0, 0), (0, 0), (0, 1))))[..., :T] @ x

    return layer


def matrix(pick):
    weights = np.array(
        [[pick.choice([0, 0, pick.random() + 1]) for _ in range(T)] for _ in range(T)]
    )
    return lambda x, given: weights @ x


def convolution(pick):
    left, spacing = pick.randint(0, 4), pick.randint(1, 2)
    kernel = np.array([[[pick.random() + 1] * D] * D for _ in range(3)]) * np.array(
        [pick.choice([0, 1, 1]) for _ in range(3)]
    ).reshape(3, 1, 1)
    options = {"rhs_dilation": (spacing,), "dimension_numbers": ("NWC", "WIO", "NWC")}
    padding = [(left, 2 * spacing - left)]
    return lambda x, given: lax.conv_general_dilated(x, kernel, (1,), padding, **options)


def recurrence(pick):
    reverse, keep, reset = pick.random() < 0.5, pick.choice([0.0, 0.9]), pick.randint(0, 2 * T)

    def cell(carry, x):
        state, turn = carry
        state = jnp.where(turn == reset, 0, state) if reset < T else state
        return (keep * state + x, turn + 1), state

    def layer(x, given):
        _, states = lax.scan(cell, (x[:, 0], 0), x.swapaxes(0, 1), reverse=reverse)
        return states.swapaxes(0, 1)

    return layer


def rearrangement(pick):
    axis, n, order = pick.randrange(3), pick.randint(1, T - 1), pick.sample(range(T), T)
    return pick.choice(
        [
            lambda x, given: jnp.roll(x, n, axis),
            lambda x, given: jnp.flip(x, axis),
            lambda x, given: x.swapaxes(0, 1).reshape(SHAPE),
            lambda x, given: x[:, np.array(order)],
            lambda x, given: jnp.pad(x, ((0, 0), (n, 0), (0, 0)))[:, :T],
            lambda x, given: jnp.repeat(x[:, ::2], 2, axis=1),
            lambda x, given: jnp.tile(x[:, :2], (1, 3, 1)),
            lambda x, given: x.at[:, n].set(x[:, 0]),
            lambda x, given: lax.dynamic_update_slice(x, x[:, -2:], (0, n, 0)),
            lambda x, given: x.at[:, np.array(order[:2])].add(x[:, :2]),
        ]
    )


def summary(pick):
    axis, reverse = pick.randrange(3), pick.random() < 0.5
    return pick.choice(
        [
            lambda x, given: lax.cumsum(x, axis, reverse),
            lambda x, given: lax.cumsum(x, axis, reverse) - x,
            lambda x, given: lax.associative_scan(jnp.add, x, reverse, axis),
            lambda x, given: x + x.mean(axis, keepdims=True),
            lambda x, given: x - x.max(axis, keepdims=True),
            lambda x, given: jnp.sort(x, axis),
            lambda x, given: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
        ]
    )


def by_data(pick):
    return pick.choice(
        [
            lambda x, given: jnp.where(given[:, None] > 2, x, 0),
            lambda x, given: x[:, given],
            lambda x, given: (given[:, None] <= given).astype(x.dtype) @ x,
            lambda x, given: lax.cond(given[0] > 2, jnp.flip, jnp.sin, x),
            lambda x, given: lax.while_loop(
                lambda s: s[0] < given[0], lambda s: (s[0] + 1, jnp.roll(s[1], 1, 1)), (0, x)
            )[1],
        ]
    )


def repeated(pick):
    layer, turns = rearrangement(pick), pick.randint(1, 7)
    return lambda x, given: lax.fori_loop(0, turns, lambda _, x: layer(x, given), x)


def program(seed):
    pick = random.Random(seed)
    kinds = [attention, matrix, convolution, recurrence, rearrangement, summary, by_data, repeated]
    layers = [(pick.choice(kinds)(pick), pick.random() < 0.4) for _ in range(pick.randint(1, 3))]

    def fn(x, given):
        for layer, is_residual in layers:
            # The sine keeps two paths from cancelling by coincidence, and its phase from zeros.
            x = jnp.sin(layer(x, given) + 0.3) + (x if is_residual else 0)
        return x

    return fn


def dense(region):
    chosen = np.zeros(SHAPE, bool)
    for box in region:
        sides = [regions.flags(dict(box).get(axis, regions.ALL), n) for axis, n in enumerate(SHAPE)]
        chosen[np.ix_(*sides)] = True
    return chosen


def bounds(seed):
    """For each entry: what may read it, what moves with it, and what surely reads it."""
    rng, fn = np.random.default_rng(seed), program(seed)
    x, given = rng.uniform(0.2, 1, SHAPE), rng.integers(T, size=T)
    entries = list(itertools.product([0], range(T), [1]))
    changed = np.stack([x] * (len(entries) + 1))
    for place, entry in enumerate(entries):
        changed[place][entry] += 0.37
    with jax.enable_x64():
        closed = jax.make_jaxpr(fn)(x, given)
        *results, base = np.asarray(jax.jit(jax.vmap(fn, (0, None)))(changed, given))

    graph = Graph(Body(closed.jaxpr, closed.consts))
    seeds = tuple(regions.Reach.exactly(regions.entry(dict(enumerate(e)))) for e in entries)
    (result,) = graph.outputs
    dependence = Dependence({graph.inputs[0]: seeds}, result, Patterns())
    for place, moved in enumerate(results):
        may, sure = dependence.reach(result, place)
        yield dense(may), np.abs(moved - base) > 1e-13, dense(sure)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_what_is_sure_moves_and_what_is_ruled_out_does_not(first):
    proven = moving = excluded = still = 0
    for seed in range(first, first + 20):
        for may, moves, sure in bounds(seed):
            assert not (sure & ~moves).any(), seed
            assert not (moves & ~may).any(), seed
            proven, moving = proven + sure.sum(), moving + moves.sum()
            excluded, still = excluded + (~may).sum(), still + (~moves).sum()
    # Bounds of nothing and everything would pass the above.
    assert proven > 0.5 * moving
    assert excluded > 0.8 * still
