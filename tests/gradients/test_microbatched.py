"""`microbatched` gives the whole batch's results, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st

import jaxguard as jg
from tests.gradients.helpers import assert_close, mean_loss, refused, regression, types

PARAMS, BATCH = regression()
X = jnp.asarray(
    np.random.default_rng(0).normal(size=(7, 3)), "f4"
)  # As wide as a microbatch is long.
MASK = jnp.array([1.0, 1, 1, 0, 1, 0, 1])


def tokens(batch):
    return batch["mask"].sum()


@settings(max_examples=8)
@given(st.integers(1, 14))
def test_microbatches_of_any_size_give_the_full_batch(size):
    def gradient(params, state, batch):
        return jg.microbatched(mean_loss, size=size, weight=tokens, state=state)(params, batch)

    state = jg.guard(optax.sgd(1.0), loss_scale="dynamic").init(PARAMS)
    expected = jax.value_and_grad(mean_loss)(PARAMS, BATCH)
    assert_close(jax.jit(gradient)(PARAMS, state, BATCH), expected, atol=1e-5)


def test_microbatches_are_summed_in_float32():
    fn = jg.microbatched(lambda w, x: jnp.mean(w * x), size=1)
    loss, grad = jax.jit(fn)(jnp.ones((), "bfloat16"), jnp.ones(1024, "bfloat16"))
    assert (loss, grad, grad.dtype) == (1, 1, "float32")


def over_time(w, x):
    def turn(total, column):
        return total + jnp.mean(jnp.sin(w * column)), None

    return jax.lax.scan(turn, 0.0, x.T)[0]


SEPARABLE = {
    "mean": lambda w, x, m: jnp.sin(w * x).mean(),
    "sum": lambda w, x, m: jnp.sin(w * x).sum(),
    "sum over the length": lambda w, x, m: (m @ jnp.sin(w * x)).sum() / len(x),
    "scaled rows": lambda w, x, m: (jnp.sin(w * x) * (1 / x.size)).sum(),
    "two means and a penalty": lambda w, x, m: (w * x).mean(0).sum() - 0.1 * (w * m).mean() + w**2,
    "picked labels": lambda w, x, m: (
        -jax.nn.log_softmax(w * x)[jnp.arange(len(x)), m.astype(int)].mean()
    ),
    "optax": lambda w, x, m: optax.softmax_cross_entropy_with_integer_labels(
        w * x, m.astype(int)
    ).mean(),
    "a mean for each row": lambda w, x, m: jnp.mean(jnp.sin(w * x), 1, where=x > -9).mean(),
    "a stable exponential": lambda w, x, m: jax.nn.log_softmax(w * x - x.max())[:, 0].mean(),
    "time first": lambda w, x, m: jnp.sin(w * x.T.ravel()).mean(),
    "sorted within rows": lambda w, x, m: jnp.take_along_axis(w * x, x.argsort(1), 1)[:, 0].mean(),
    "masked": lambda w, x, m: (w * x[:, 0] * m).sum() / m.sum(),
    "with a floor": lambda w, x, m: (w * x[:, 0] * m).sum() / jnp.maximum(m.sum(), 1),
    "where": lambda w, x, m: jnp.mean(w * x[:, 0], where=m > 0),
    "average": lambda w, x, m: jnp.average(w * x[:, 0], weights=m),
    "a ratio of means": lambda w, x, m: (w * x[:, 0] * m).mean() / m.mean() + w**2,
    "a squared norm": lambda w, x, m: jnp.linalg.norm(w * x) ** 2 / len(x),
    "a squared root": lambda w, x, m: jnp.square(2 * jnp.sqrt(jnp.mean((w * x) ** 2))),
    "vmap": lambda w, x, m: jax.vmap(lambda row: jnp.linalg.norm(w * row))(x).mean(),
    "lax.map": lambda w, x, m: jax.lax.map(lambda row: (w * row).max(), x).mean(),
    "scan": lambda w, x, m: over_time(w, x),
    "jit and remat": lambda w, x, m: jax.checkpoint(jax.jit(over_time))(w, x),
}


@pytest.mark.parametrize("name", SEPARABLE)
@pytest.mark.parametrize("size", [1, 3])
def test_a_sum_or_a_mean_masked_or_not_needs_no_weight(name, size):
    actual = jax.jit(jg.microbatched(SEPARABLE[name], size=size))(0.7, X, MASK)
    assert_close(actual, jax.jit(jax.value_and_grad(SEPARABLE[name]))(0.7, X, MASK), atol=1e-5)


INSEPARABLE = {
    "normalized weights": lambda w, x, m: (w * x[:, 0] * (m / m.sum())).sum(),
    "a reciprocal": lambda w, x, m: (w * x[:, 0] * m * (1 / (m.mean() + 1e-9))).mean(),
    "by column": lambda w, x, m: (w * x * (x > 0) / (x > 0).sum(0)).sum(),
    "a count that the parameters move": lambda w, x, m: (w * x).sum() / jnp.exp(w * x).sum(),
    "two counts": lambda w, x, m: (w * m).sum() / m.sum() + (w * x).sum() / (x > 0).sum(),
    "root": lambda w, x, m: jnp.sqrt(jnp.mean((w * x) ** 2)),
    "a norm": lambda w, x, m: jnp.linalg.norm(w * x) / len(x),
    "a shifted minimum": lambda w, x, m: (w * x - (1 - x.min())).mean(),
    "maximum": lambda w, x, m: (w * x).max(),
    "contrastive": lambda w, x, m: -jnp.diag(jax.nn.log_softmax(w * x @ x.T)).mean(),
    "centred": lambda w, x, m: (w * x[:, 0] * (m - m.mean())).mean(),
    "a mean plus a sum": lambda w, x, m: (w * x).mean() + (w * x).sum(),
    "priorities": lambda w, x, m: (w * x[:, 0] * (m + 1) / (m + 1).max()).mean(),
    "a recurrence": lambda w, x, m: jax.lax.scan(lambda h, r: (w * h + r,) * 2, x[0] * 0, x)[
        1
    ].mean(),
    "a discount": lambda w, x, m: (w * x[:, 0] * 0.9 ** jnp.arange(len(x))).mean(),
    "another row's": lambda w, x, m: (w * x[m.astype(int)]).mean(),
    "a Python loop": lambda w, x, m: sum((w * row).sum() for row in x) / m.sum(),
}


@pytest.mark.parametrize("name", INSEPARABLE)
def test_any_other_loss_is_refused_unless_its_weight_is_given(name):
    with refused("inseparable_batch"):
        jg.microbatched(INSEPARABLE[name], size=3)(0.7, X, MASK)
    jax.eval_shape(jg.microbatched(INSEPARABLE[name], size=3, weight=lambda *_: 1), 0.7, X, MASK)
    jax.eval_shape(jg.microbatched(INSEPARABLE[name], size=7), 0.7, X, MASK)


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("weight", [None, lambda _, mask: mask.sum()])
def test_aux_values_are_those_of_the_full_batch(size, weight):
    def loss_fn(w, x, mask, *, step):
        loss = jnp.sum(w * x[:, 0] * mask) / jnp.maximum(mask.sum(), 1)
        return loss, {
            "loss": loss,
            "accuracy": jnp.sum((x[:, 1] > 0) * mask) / mask.sum(),
            "rows": x,
            "flipped": x.T,
            "flags": x[:, 0] > 0,
            "mean": x.mean(0),
            "count": jnp.sum(x > 0),
            "float count": mask.sum(),
            "histogram": jnp.bincount(x.argmax(1), length=3),
            "length": len(x),
            "largest": x.argmin(1).max(),
            "smallest": x.min(0),
            "one less the smallest": 1 - x.min(),
            "falling": -2 * jnp.exp(x.max(0)),
            "too large": x.max() > 1,
            "none": ~(x > 1).any(),
            "any": (x > 1).any(),
            "all": (x < 1).all(),
            "step": step + 1,
            "weight norm": jnp.abs(w),
        }

    fn = jg.microbatched(loss_fn, size=size, weight=weight, has_aux=True)
    (_, actual), _ = jax.jit(fn)(0.7, X, MASK, step=jnp.int32(7))
    _, expected = jax.jit(loss_fn)(0.7, X, MASK, step=jnp.int32(7))
    assert_close(actual, expected)
    assert jax.tree.map(lambda x: x.str_short(), types(actual)) == jax.tree.map(
        lambda x: x.str_short(), types(expected)
    )


@pytest.mark.parametrize("aux", [lambda x: x.T.ravel(), lambda x: jnp.arange(len(x))])
def test_rows_that_would_be_joined_in_another_order_are_refused(aux):
    with refused("inseparable_batch"):
        jg.microbatched(lambda w, x: (w * x.mean(), aux(x)), size=3, has_aux=True)(1.0, X)


@pytest.mark.parametrize(
    "aux", [lambda x: x.var(0), lambda x: x - x.mean(0), lambda x: x.max() - x.min()]
)
def test_aux_values_from_a_microbatchs_own_statistics_are_refused(aux):
    with refused("inseparable_batch"):
        jg.microbatched(lambda w, x: (w * x.mean(), aux(x)), size=3, has_aux=True)(1.0, X)


def test_a_batch_norms_outputs_are_joined_but_its_variance_is_refused():
    def loss_fn(w, x):
        mean, variance = x.mean(0), x.var(0)
        y = w * (x - mean) / jnp.sqrt(variance + 1)
        return jnp.mean(y**2), {"y": y, "share": (y > 0).mean(), "mean": mean, "variance": variance}

    with refused("inseparable_batch") as caught:
        jg.microbatched(loss_fn, size=3, has_aux=True)(1.0, X)
    assert [finding.path for finding in caught.value.findings] == ["aux['variance']"]


def test_a_weight_for_a_summed_loss_is_refused():
    with refused("inseparable_batch"):
        jg.microbatched(lambda w, x: (w * x).sum(), size=3, weight=len)(1.0, X)


@pytest.mark.parametrize("rows", [2, 5])
def test_a_positional_raw_key_is_known_by_its_use(rows):
    def loss_fn(w, x, labels, key):
        return w * (x * labels).mean(), jax.random.uniform(key, x.shape)

    fn, labels = jg.microbatched(loss_fn, size=1, has_aux=True), jnp.arange(rows, dtype="uint32")
    (_, noise), grad = fn(1.0, jnp.ones(rows), labels, jax.random.PRNGKey(0))
    assert len(set(noise.tolist())) == rows and np.isclose(grad, labels.mean())


def test_positional_data_that_looks_like_a_key_needs_its_rows():
    with pytest.raises(ValueError, match=r"batch\[0\] has 7, batch\[1\] has 2"):
        jg.microbatched(lambda w, x, y: w * x.mean() * y[0], size=3)(1.0, X, jnp.uint32([1, 2]))


def test_aux_values_that_no_microbatch_can_give_are_named_or_chosen():
    def loss_fn(w, x):
        aux = {"std": x.std(), "best": x[:, 0].argmax(), "share": (x > 1).sum() / (x > 0).sum()}
        return (w * x).mean(), aux | {"ranked": jnp.sort(x[:, 0]), "mean": x.mean()}

    with refused("inseparable_batch") as caught:
        jg.microbatched(loss_fn, size=3, has_aux=True)(1.0, X)
    paths = [finding.path for finding in caught.value.findings]
    assert paths == ["aux['best']", "aux['ranked']", "aux['share']", "aux['std']"]

    how = {"std": "mean", "best": "stack", "share": "max", "ranked": "concatenate", "mean": "auto"}
    (_, aux), _ = jg.microbatched(loss_fn, size=3, has_aux=True, aux=how)(1.0, X)
    assert_close(
        [aux["std"], aux["mean"]], [(X[:3].std() + X[3:6].std()) * 3 / 7 + X[6].std() / 7, X.mean()]
    )
    assert (aux["best"].shape, aux["ranked"].shape) == ((3,), (7,))
    with pytest.raises(ValueError, match="not 'median'"):
        jg.microbatched(loss_fn, size=3, aux="median")


@pytest.mark.parametrize(
    ("shared", "pick"),
    [
        (jax.random.key(0), lambda x: x),
        (jax.random.PRNGKey(0), lambda x: x),
        (jax.random.split(jax.random.key(0), 3), lambda x: x[1]),
        (
            {"a": jax.random.split(jax.random.PRNGKey(0), 3)},
            lambda x: jax.random.split(x["a"][2])[0],
        ),
    ],
)
def test_each_microbatch_has_its_own_key_whatever_it_is_called(shared, pick):
    def loss_fn(w, x, thing, rng_key):
        return w * x.mean() * rng_key[1], jax.random.uniform(pick(thing), x.shape)

    fn = jg.microbatched(loss_fn, size=2, has_aux=True)
    (_, noise), grad = fn(1.0, jnp.ones(5), thing=shared, rng_key=jnp.uint32([0, 3]))
    assert len(set(noise.tolist())) == 5 and grad == 3


def test_noise_for_rows_that_every_microbatch_would_repeat_is_refused():
    def loss_fn(w, x, *, seed, shape):
        return (w * x * jax.random.normal(jax.random.key(seed), shape or x.shape)).mean()

    with refused("inseparable_batch") as caught:
        jg.microbatched(loss_fn, size=3)(1.0, X, seed=jnp.int32(0), shape=None)
    assert caught.value.source.function == "loss_fn"
    shared = {"seed": 0, "shape": (3,)}  # One draw for all rows is the whole batch's too.
    assert_close(
        jg.microbatched(loss_fn, size=3)(1.0, X, **shared),
        jax.value_and_grad(loss_fn)(1.0, X, **shared),
    )


def test_an_invalid_weight_is_never_plausible():
    fn = jg.microbatched(lambda w, x: w * x.mean(), size=1, weight=jnp.sum)
    assert np.isnan(fn(1.0, jnp.array([1.0, -1.0, 3.0]))).all()


def test_uneven_rows_are_named():
    with pytest.raises(ValueError, match=r"batch\[0\] has 4, batch\[1\] has 3"):
        jg.microbatched(lambda w, x, y: w, size=2)(1.0, jnp.ones(4), jnp.ones(3))
