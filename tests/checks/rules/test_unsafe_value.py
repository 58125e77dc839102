import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax

from tests.checks.helpers import alarms, bf16, clean, f16, f32, flags, i32, pair, training

KIND = "unsafe_value"
LABELS = jnp.arange(4)


def unit(x):
    return x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)


@pair(KIND, notes=("logits of about 17 are enough, and nothing keeps these smaller",))
def test_binary_cross_entropy_fails_as_soon_as_its_complement_does(bug):
    def loss(w, x, y):
        p = sigmoid(x @ w if bug else jnp.tanh(x @ w))
        return -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p)).mean()  # here

    return jax.grad(loss), f32(5), f32(4, 5), f32(4)


@pair(KIND, operation="log")
def test_log_of_a_picked_probability(bug):
    def loss(w, x, y):
        p = jnp.take_along_axis(softmax(x @ w), y[:, None], 1)
        return -jnp.log(p if bug else p + 1e-9).mean()  # here

    return training(loss, optax.sgd(0.1), f32(5, 3), f32(4, 5), i32(4))


@pair(KIND, operation="log")
def test_both_logs_of_a_sigmoid_are_one_finding(bug):
    def loss(w, x, y):
        p = sigmoid(x @ w if bug else 5 * jnp.tanh(x @ w))
        positive = y * jnp.log(p)  # here
        return -jnp.mean(positive + (1 - y) * jnp.log1p(-p))

    return jax.grad(loss), f32(5), f32(4, 5), f32(4)


@pair(KIND, operation="exp")
def test_unshifted_softmax_and_its_log_are_one_finding(bug):
    def loss(w, x):
        e = jnp.exp(x @ w if bug else unit(x) @ unit(w.T).T / 0.1)  # here
        p = e / e.sum(-1, keepdims=True)
        return -jnp.log(p)[:, 0].mean()

    return jax.grad(loss), f32(5, 3), f32(4, 5)


@pair(KIND)
def test_padding_where_is_not_also_an_unsafe_gradient(bug):
    def loss(w, x, mask):
        scores = jnp.log(sigmoid(x @ w)) if bug else log_sigmoid(x @ w)  # here
        return jnp.where(mask, scores, 0).sum()

    return jax.grad(loss), f32(5), f32(4, 5), flags(4)


@pair(KIND, operation="div")
def test_warm_up_of_no_steps(bug):
    def rate(count):
        return jnp.minimum((count if bug else count + 1) / 0, 1.0)  # here

    return training(lambda w: jnp.sum(w * w), optax.sgd(rate), f32(3))


@pair(KIND, operation="div")
def test_running_mean_that_counts_from_zero(bug):
    def means(x):
        return jnp.cumsum(x) / (jnp.arange(4) + (0 if bug else 1))  # here

    return means, f32(4)


@pair(KIND, operation="sub")
def test_variance_by_cancellation(bug):
    def standardise(x):
        x = x if bug else x.astype(jnp.float32)
        mean = x.mean(-1, keepdims=True)
        variance = (x * x).mean(-1, keepdims=True) - mean**2  # here
        return (x - mean) * lax.rsqrt(variance + 1e-3)

    return standardise, bf16(4, 8)


@pair(KIND, severity="note")
def test_variance_with_a_floor_is_a_note(bug):
    half = jnp.bfloat16
    norm = nn.LayerNorm(force_float32_reductions=not bug, dtype=half, param_dtype=half)
    return norm.apply, jax.eval_shape(norm.init, jax.random.key(0), bf16(4, 8)), bf16(4, 8)


@pair(KIND)
def test_bound_that_is_too_wide_for_float16(bug):
    def weights(x):
        e = jnp.exp((30 if bug else 5) * jnp.tanh(x))  # here
        return e / e.sum()

    return weights, f16(4)


@clean
def test_softplus_of_a_parameter():
    def loss(params, x):
        return jnp.sum(x / jnp.log1p(jnp.exp(params["rho"])))

    return training(loss, optax.sgd(0.1), {"rho": f32(4)}, f32(4))


def mixture(z, x):
    return log_softmax(z) - 0.5 * ((x[:, :1] - z) / jnp.exp(z)) ** 2 - jnp.log(jnp.exp(z))


def segment_softmax(z):
    e = jnp.exp(z)
    return e / jax.ops.segment_sum(e, LABELS // 2, 2)[LABELS // 2]


UNSAFE = {
    "entropy": lambda z, x: softmax(z) * jnp.log(softmax(z)),
    "in bits": lambda z, x: jnp.log2(softmax(z / 0.7)),
    "indexed": lambda z, x: jnp.log(softmax(z)[LABELS, LABELS]),
    "one-hot": lambda z, x: jnp.log(jnp.sum(softmax(z) * jax.nn.one_hot(LABELS, 4), -1)),
    "masked softmax": lambda z, x: jnp.log(softmax(z, where=jnp.tri(4, dtype=bool))),
    "written sigmoid": lambda z, x: jnp.log(1 / (1 + jnp.exp(-z))),
    "complement": lambda z, x: jnp.log(1 - sigmoid(z)),
    "preference": lambda z, x: jnp.log(sigmoid(0.1 * (log_softmax(z)[0] - log_softmax(z)[1]))),
    "squashed action": lambda z, x: jnp.log(1 - jnp.tanh(z) ** 2),
    "softplus": lambda z, x: jnp.log(1 + jnp.exp(-z * x)),
    "log1p": lambda z, x: jnp.log1p(jnp.exp(z)),
    "log-sum-exp": lambda z, x: z - jnp.log(jnp.exp(z).sum(-1, keepdims=True)),
    "log-mean-exp": lambda z, x: jnp.log(jnp.exp(z).mean()),
    "two terms": lambda z, x: jnp.log(jnp.exp(z[0]) + jnp.exp(z[1])),
    "sigmoid as a ratio": lambda z, x: jnp.exp(z) / (1 + jnp.exp(z)),
    "epsilon below": lambda z, x: jnp.exp(z) / (jnp.exp(z).sum() + 1e-6),
    "attention": lambda z, x: jnp.exp(z @ z.T / jnp.sqrt(4)) @ x / jnp.exp(z @ z.T / 2).sum(),
    "masked terms": lambda z, x: jnp.log(jnp.where(jnp.tri(4, dtype=bool), jnp.exp(z), 0).sum(1)),
    "segments": lambda z, x: segment_softmax(nn.leaky_relu(z)),
    "mixture": lambda z, x: jnp.log(jnp.exp(mixture(z, x)).sum(-1)),
    "distances": lambda z, x: jnp.log(softmax(-((z - x) ** 2))),
    "masked mean": lambda z, x: jnp.log(sigmoid((z / (x > 0).sum()) @ x)),
    "ratio of probabilities": lambda z, x: x * jnp.log(x / softmax(z)),
    "chosen by labels": lambda z, x: jnp.log(jnp.where(x > 0, sigmoid(z), 1 - sigmoid(z))),
    "temperature of zero": lambda z, x: softmax(z / 0.0),
    "mean of nothing": lambda z, x: z[:, 1:1].mean(),
}
SAFE = {
    "clipped": lambda z, x: jnp.log(jnp.clip(softmax(z), 1e-7, 1)),
    "floor afterwards": lambda z, x: jnp.maximum(jnp.log(sigmoid(z)), -100),
    "tested": lambda z, x: jnp.where((p := softmax(z)) > 0, p * jnp.log(p), 0),
    "mended": lambda z, x: jnp.nan_to_num(jnp.log(softmax(z))),
    "sampled": lambda z, x: jax.random.categorical(jax.random.key(0), jnp.log(softmax(z))),
    "sharpened": lambda z, x: softmax(jnp.log(softmax(z)) / 0.5),
    "mean of probabilities": lambda z, x: jnp.log(softmax(z).mean(0)),
    "smoothed": lambda z, x: jnp.log(0.9 * softmax(z) + 0.025),
    "xlogy": lambda z, x: jax.scipy.special.xlogy(softmax(z), softmax(z)),
    "clipped logits": lambda z, x: jnp.log(1 - sigmoid(jnp.clip(z, -10, 10))),
    "scale": lambda z, x: jnp.log(jnp.exp(z) + 1e-6) + (jnp.exp(z) + x**2) / jnp.exp(x),
    "stable softplus": lambda z, x: jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z))),
    "by its own sign": lambda z, x: jnp.log1p(jnp.exp(jnp.where(z > 0, -z, z))),
    "shifted pair": lambda z, x: jnp.log(jnp.exp(-nn.relu(z)) + jnp.exp(z - nn.relu(z))),
    "threshold": lambda z, x: jnp.where(z > 20, z, jnp.log1p(jnp.exp(z))),
    "scaled after the shift": lambda z, x: jnp.log(jnp.exp((z - z.max()) / 0.1).sum()),
    "shift added": lambda z, x: jnp.log(jnp.exp(-z.max() + z).sum()),
    "given shift": lambda z, x: jnp.log(jnp.exp(z - x[:, :1]).sum(-1)),
    "normalised": lambda z, x: jnp.log(jnp.exp(z - logsumexp(z))[:2].sum()),
    "log-probabilities": lambda z, x: jnp.log(jnp.exp(log_softmax(z))[:, :2].sum(-1)),
    "cosines": lambda z, x: jnp.log(jnp.exp(unit(z) @ unit(z).T / 0.1).sum(-1)),
    "row cosines": lambda z, x: jnp.log(jnp.exp(jnp.sum(unit(z) * unit(x), -1) / 0.1).sum()),
    "optax's cosines": lambda z, x: jnp.log(sigmoid(5 * optax.cosine_similarity(z, x))),
    "queue": lambda z, x: jnp.log(jnp.exp(unit(z) @ x.T / 0.1).sum(-1)),
    "kernel": lambda z, x: jnp.log(jnp.exp(-((z[:, None] - z) ** 2)).sum(1)),
    "one-sided": lambda z, x: jnp.log(sigmoid(nn.relu(z))),
    "given limit": lambda z, x: jnp.log(softmax(jnp.clip(z, -x[0, 0], x[0, 0]))),
    "bounded factors": lambda z, x: jnp.log(jnp.exp(jnp.tanh(z) @ jnp.tanh(z).T).sum(1)),
    "infinity that vanishes": lambda z, x: jnp.exp(-(z**2) / jnp.arange(4)),
    "softsign": lambda z, x: jnp.log(sigmoid(z / (1 + jnp.abs(z)))),
    "times its sign": lambda z, x: jnp.log1p(jnp.exp(-z * jnp.sign(z))),
    "times its sign bit": lambda z, x: jnp.log1p(jnp.exp(-2 * (z * (1 - 2 * jnp.signbit(z))))),
    "finite sigmoid": lambda z, x: 1 / (1 + jnp.exp(-z)),
    "dropout of all": lambda z, x: jnp.where(x > 1, z / 0.0, 0),
    "first entry replaced": lambda z, x: (z / jnp.arange(4)).at[:, 0].set(0),
    "two passes": lambda z, x: lax.rsqrt(jnp.var(z.astype(jnp.bfloat16)) + 1e-3),
}


def kinds(formula):
    return [each.kind for each in alarms(lambda w, x: formula(x @ w, x), f32(4, 4), f32(4, 4))]


@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_spelling(name):
    assert kinds(UNSAFE[name]) == [KIND]


@pytest.mark.parametrize("name", SAFE)
def test_safe_spelling(name):
    assert kinds(SAFE[name]) == []


@pair(KIND, operation="log")
def test_a_clip_that_rounds_to_one(bug):
    margin = 1e-12 if bug else 1e-6

    def loss(w, x):
        p = jnp.clip(sigmoid(x @ w), margin, 1 - margin)
        return -jnp.log(1 - p).mean()  # here

    return jax.grad(loss), f32(5), f32(4, 5)


@clean
def test_a_ratio_of_two_evaluations_of_one_network():
    def loss(w, x):
        ratio = jnp.exp(x @ w - lax.stop_gradient(x @ w))
        return (ratio / ratio.sum(-1, keepdims=True) * x[:, :3]).mean()

    return jax.grad(loss), f32(5, 3), f32(4, 5)


@pair(KIND, operation="exp")
def test_cosines_over_a_low_temperature(bug):
    def loss(w, first, second):
        powers = jnp.exp(unit(first @ w) @ unit(second @ w).T / (0.01 if bug else 0.07))  # here
        return -jnp.log(jnp.diag(powers) / powers.sum(1)).mean()

    return jax.grad(loss), f32(5, 3), f32(4, 5), f32(4, 5)


@pair(KIND, operation="cosh")
def test_log_cosh_by_hand(bug):
    def loss(w, x, y):
        return (jnp.log(jnp.cosh(x @ w - y)) if bug else optax.log_cosh(x @ w, y)).mean()  # here

    return jax.grad(loss), f32(5), f32(4, 5), f32(4)


@pair(KIND, operation="log")
def test_an_epsilon_of_zero(bug):
    epsilon = 0.0 if bug else 1e-6

    def loss(w, x):
        return jnp.log(1 - jnp.tanh(x @ w) ** 2 + epsilon).mean()  # here

    return jax.grad(loss), f32(5), f32(4, 5)
