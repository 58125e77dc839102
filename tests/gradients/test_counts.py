"""`tx.step` weighs a masked mean by its count, and refuses weights that cannot be right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec as P

import jaxguard as jg
from tests.gradients.helpers import assert_close, refused

W = np.float32([0.5, -1.0])
X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("f")
MASK = np.float32([[0, 0, 0], [1, 0, 0], [1, 1, 1], [1, 0, 1]])
WINDOW = jg.guard(optax.sgd(1.0), every=4)


def errors(w, x):
    return jnp.sin(x @ w)


def masked_sum(w, x, mask):
    return jnp.sum(errors(w, x) * mask)


def masked_mean(w, x, mask):
    return masked_sum(w, x, mask) / mask.sum()


def descended(loss_fn):
    return W - jax.grad(loss_fn)(W, X, MASK)


def window_of(step):
    params, state = W, WINDOW.init(W)
    for x, mask in zip(X, MASK, strict=True):
        params, state, _ = step(params, state, x, mask)
    return params, jg.status(state).loss


MEANS = {
    "plain": masked_mean,
    "where": lambda w, x, m: jnp.mean(errors(w, x), where=m > 0) + 0.1 * jnp.sum(w**2),
    "jitted, with a floor": jax.jit(lambda w, x, m: masked_sum(w, x, m) / jnp.maximum(m.sum(), 1)),
    "divided first": lambda w, x, m: jnp.sum(errors(w, x) * (m / jnp.sum(m))),
    "a reciprocal": lambda w, x, m: masked_sum(w, x, m) * jnp.reciprocal(m.sum()),
    "a power, first": lambda w, x, m: masked_sum(w, x, m * jnp.sum(m) ** -1.0),
    "all but the padding": lambda w, x, m: masked_sum(w, x, m) / (m.size - (m == 0).sum()),
    "two masks": lambda w, x, m: masked_sum(w, x, m) / (m.sum() + (x[..., 0] * m > 0).sum()),
    "a dot product": lambda w, x, m: masked_sum(w, x, m) / jnp.vdot(m, m),
    "two terms": lambda w, x, m: masked_mean(w, x, m) + 3 * masked_mean(w, 2 * x, m),
    "from the model": lambda w, x, m: masked_mean(w, x, m * (errors(w, x) < 0.9)),
}


@pytest.mark.parametrize("name", MEANS)
def test_an_eager_window_of_masked_means_is_the_whole_batch(name):
    actual = window_of(lambda *args: WINDOW.step(MEANS[name], *args))
    assert_close(actual, (descended(MEANS[name]), MEANS[name](W, X, MASK)))


def test_so_is_a_jitted_one_that_closes_over_its_batch():
    def step(params, state, x, mask):
        return WINDOW.step(lambda w: masked_mean(w, x, mask), params, state)

    with jax.numpy_dtype_promotion("strict"):
        params, _ = window_of(jax.jit(step))
    assert_close(params, descended(masked_mean))


def test_a_count_that_comes_with_the_batch_is_its_weight():
    def step(params, state, x, mask):
        return WINDOW.step(
            lambda w, x, m, n: masked_sum(w, x, m) / n, params, state, x, mask, mask.sum()
        )

    assert_close(window_of(jax.jit(step))[0], descended(masked_mean))


def test_a_mean_for_each_row_and_a_penalty_over_a_setting_have_no_count():
    def loss_fn(w, x, mask, size=4.0):
        means = jnp.sum(errors(w, x) * mask, -1) / jnp.maximum(mask.sum(-1), 1)
        return means.mean() + jnp.sum(w**2) / size

    def step(params, state, x, mask):
        return WINDOW.step(loss_fn, params, state, x[None], mask[None], jnp.float32(4))

    assert_close(window_of(jax.jit(step))[0], descended(loss_fn))


@pytest.mark.parametrize("smooth", [lambda n: n + 1, lambda n: jnp.maximum(n, 4)])
def test_a_smoothed_count_is_refused(smooth):
    def loss_fn(w, x, mask):
        return masked_sum(w, x, mask) / smooth(mask.sum())

    with refused("inseparable_batch"):
        WINDOW.step(loss_fn, W, WINDOW.init(W), X, MASK)
    with refused("inseparable_batch"):
        jg.microbatched(loss_fn, size=2)(W, X, MASK)


def test_a_microbatch_with_no_count_weighs_like_the_windows_first():
    def scaled(w, mask):
        return jnp.sum(w[0] * mask) / mask.sum()

    params, state, _ = WINDOW.step(scaled, W, WINDOW.init(W), np.ones(100, "f"))
    state = WINDOW.restore(state, params)
    params, state = WINDOW.apply(np.float32([5, 0]), state, params)
    params, state, _ = WINDOW.step(scaled, params, state, np.ones(200, "f"), flush=True)
    assert_close(params[0], W[0] - (1 + 5 + 2 * 1) / 4)


def chunked(w, x, mask):
    def add(totals, part):
        return (totals[0] + masked_sum(w, *part), totals[1] + part[1].sum()), None

    total, count = lax.scan(add, (0.0, 0.0), (x, mask))[0]
    return total / count


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x, m: masked_mean(w, x, m) + masked_mean(w, x, 1 - m),
        lambda w, x, m: masked_mean(w, x, m) + errors(w, x).mean(),
        lambda w, x, m: masked_mean(w, x, m) if m.any() else 0.0,
        lambda w, x, m: jnp.mean(jnp.sum(errors(w, x) * m, 0) / m.sum(0)),
        chunked,
    ],
)
def test_a_loss_with_no_one_count_needs_a_weight(loss_fn):
    with refused("inseparable_batch"):
        WINDOW.step(loss_fn, W, WINDOW.init(W), X, MASK)


@pytest.mark.parametrize("wrap", [jax.make_jaxpr, lambda fn: fn], ids=["traced", "eager"])
@pytest.mark.parametrize(
    ("loss_fn", "weight"),
    [
        (masked_sum, lambda x, mask: mask.sum()),
        (lambda w, x, m: -jnp.where(m > 0, errors(w, x), 0).sum(), lambda x, m: (m > 0).sum()),
        (lambda w, x, m: errors(w, x).sum(), lambda x, mask: len(x)),
    ],
)
def test_a_sum_with_its_count_as_the_weight_is_refused(loss_fn, weight, wrap):
    tx = jg.guard(optax.sgd(1.0), every=2, weighted=True)
    with refused("invalid_weight"):
        wrap(lambda *batch: tx.step(loss_fn, W, tx.init(W), *batch, weight=weight))(X, MASK)


def over_devices(fn, mapping):
    """`fn` of each device's row of the batch."""
    if mapping == "pmap":
        return lambda: jax.pmap(fn, "data")(X, MASK)[0]
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P())
    return lambda: jax.jit(mapped)(X, MASK)


WEIGHTS = {
    "none": None,
    "summed": lambda x, mask: lax.psum(mask.sum(), "data"),
    "known beforehand": lambda x, mask: MASK.sum(),
}


@pytest.mark.parametrize(
    ("mapping", "every", "weight"),
    [
        ("pmap", 1, "none"),
        ("shard_map", 2, "none"),
        ("shard_map", 1, "summed"),
        ("pmap", 2, "known beforehand"),
    ],
)
def test_devices_weigh_by_their_own_counts(mapping, every, weight):
    tx = jg.guard(optax.sgd(1.0), every=every, weighted=weight != "none", axis_name="data")

    def step(*batch):
        w = jnp.asarray(W)
        return tx.step(masked_mean, w, tx.init(w), *batch, weight=WEIGHTS[weight], flush=True)[0]

    assert_close(over_devices(step, mapping)(), descended(masked_mean))


@pytest.mark.parametrize("is_global", [False, True])
def test_a_summed_weight_fits_only_a_gradient_that_is_divided_by_it(is_global):
    tx = jg.guard(optax.sgd(1.0), weighted=True, axis_name="data")

    def step(x, mask):
        total, w = lax.pmean(mask.sum(), "data"), jnp.asarray(W)
        grad = jax.grad(masked_sum)(w, x, mask) / (total if is_global else mask.sum())
        return tx.apply(grad, tx.init(w), w, weight=total)[0]

    if is_global:
        assert_close(over_devices(step, "pmap")(), descended(masked_mean))
        return
    with refused("invalid_weight"):
        over_devices(step, "pmap")()


@pytest.mark.parametrize(
    ("reduce", "weighted", "is_right"),
    [(lax.pmean, False, True), (lax.pmean, True, False), (lax.psum, False, False)],
)
def test_under_pmap_a_reduction_that_was_left_in_is_harmless_or_refused(reduce, weighted, is_right):
    tx = jg.guard(optax.sgd(1.0), weighted=weighted, axis_name="data")

    def loss_fn(w, x, mask):
        return errors(w, x).mean()

    def step(x, mask):
        w = jnp.asarray(W)
        grad = reduce(jax.grad(loss_fn)(w, x, mask), "data")
        return tx.apply(grad, tx.init(w), w, weight=mask.sum() if weighted else None)[0]

    if is_right:
        assert_close(over_devices(step, "pmap")(), descended(loss_fn))
        return
    with refused("parameter_mismatch"):
        over_devices(step, "pmap")()
