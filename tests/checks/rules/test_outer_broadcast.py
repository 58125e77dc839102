import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax, random

from tests.checks.helpers import (
    clean,
    f32,
    flags,
    i32,
    pair,
)

KIND = "outer_broadcast"


@pair(KIND, shape=(8, 8))
def test_equinox_head_into_an_optax_loss(bug):
    def loss(model, x, y):
        pred = jax.vmap(model)(x)
        return optax.sigmoid_binary_cross_entropy(pred if bug else pred[:, 0], y).mean()  # here

    return jax.grad(loss), eqx.nn.Linear(3, 1, key=random.key(0)), f32(8, 3), f32(8)


@pair(KIND)
def test_column_of_labels_in_a_scan(bug):
    def loss(w, xs, ys):
        def body(total, batch):
            x, y = batch
            return total + jnp.abs(x @ w - (y if bug else y[:, 0])).mean(), None  # here

        return lax.scan(body, 0.0, (xs, ys))[0]

    return jax.grad(loss), f32(3), f32(4, 8, 3), f32(4, 8, 1)


@pair(KIND)
def test_keepdims_against_weights_in_a_cond(bug):
    def weighted(err, weights):
        return (jnp.sum(err**2, -1, keepdims=bug) * weights).sum(-1).mean()  # here

    def loss(w, x, weights, on):
        return lax.cond(on, weighted, lambda e, _: e.sum(), x @ w, weights)

    return jax.grad(loss), f32(3, 2), f32(8, 3), f32(8), flags()


@pair(KIND)
def test_mask_in_where(bug):
    def loss(logp, labels, keep):
        nll = -jnp.take_along_axis(logp, labels[:, None], 1)
        return jnp.where(keep, nll if bug else nll[:, 0], 0).sum() / keep.sum()  # here

    return jax.grad(loss), f32(8, 5), i32(8), flags(8)


@pair(KIND)
def test_reshaped_earlier(bug):
    def loss(w, x, y):
        y = y.reshape(-1, 1) if bug else y
        return jnp.sqrt(jnp.mean(jnp.square(x @ w - y)))  # here

    return jax.grad(loss), f32(3), f32(8, 3), f32(8)


@pair(KIND)
def test_temporal_difference_target(bug):
    def loss(w, obs, following, reward, done):
        q, ahead = obs @ w, lax.stop_gradient(following @ w).max(-1, keepdims=bug)
        target = reward + 0.99 * ahead  # here
        return optax.huber_loss(q[:, 0] * (1 - done) - target).mean()

    return jax.grad(loss), f32(3, 4), f32(8, 3), f32(8, 3), f32(8), f32(8)


@pair(KIND)
def test_accuracy(bug):
    def accuracy(logits, labels):
        return jnp.mean(logits.argmax(-1) == (labels if bug else labels[:, 0]))  # here

    return accuracy, f32(8, 5), i32(8, 1)


@pair(KIND)
def test_batched_sequences_in_a_while_loop(bug):
    def total(values, returns):
        def body(carry):
            error = (values if bug else values[..., 0]) - returns[:, None, :][:, 0]
            return carry[0] + 1, carry[1] + jnp.mean(error**2)

        return lax.while_loop(lambda c: c[0] < 3, body, (0, 0.0))[1]

    return total, f32(6, 6, 1), f32(6, 6)


@pair(KIND)
def test_policy_gradient_with_a_new_axis_on_one_side(bug):
    def loss(logp, advantage):
        return -jnp.mean(logp * (advantage[:, None] if bug else advantage))  # here

    return jax.grad(loss), f32(8), f32(8)


@clean
def test_pairwise_terms():
    def loss(a, b):
        ranking = jax.nn.relu(1 - (a[:, None] - b)).mean() + jnp.abs(a[:, None] - b[None]).mean()
        mapped = jax.vmap(lambda x: jax.vmap(lambda y: (x - y) ** 2)(b))(a).sum()
        return ranking + mapped + jnp.outer(a, b).sum() + jax.vmap(lambda x: x * b)(a).sum()

    return jax.grad(loss), f32(8), f32(8)


@clean
def test_a_column_against_its_transpose():
    return jax.grad(lambda s: jax.nn.softplus(s - s.T).mean()), f32(8, 1)


@clean
def test_squared_distances_with_all_sizes_equal():
    def loss(x, y):
        squares = (x * x).sum(1, keepdims=True) + (y * y).sum(1)
        return jnp.exp(2 * x @ y.T - squares).mean()

    return jax.grad(loss), f32(8, 8), f32(8, 8)


@clean
def test_scalar_features_times_weights_with_all_sizes_equal():
    def loss(p, t, y):
        return jnp.mean((jnp.sin(t * p["w"] + p["b"]) @ p["out"] - y) ** 2)

    return jax.grad(loss), {"w": f32(8), "b": f32(8), "out": f32(8)}, f32(8, 1), f32(8)


@clean
def test_a_mixture_and_a_one_hot():
    def loss(means, x, labels):
        picked = (labels == jnp.arange(8)).sum()
        return jax.nn.logsumexp(-((x - means) ** 2), -1).mean() / picked

    return jax.grad(loss), f32(8), f32(8, 1), i32(8, 1)


@pair(KIND)
def test_vmap_on_the_same_line(bug):
    def loss(model, x, y):
        return jnp.mean((jax.vmap(model)(x) - (y if bug else y[:, None])) ** 2)  # here

    return jax.grad(loss), eqx.nn.Linear(3, 1, key=random.key(0)), f32(8, 3), f32(8)


@pair(KIND)
def test_gradient_written_by_hand(bug):
    def step(w, x, y):
        error = x @ w - (y if bug else y.reshape(-1, 1))  # here
        return w - 0.1 * (x.T @ error).mean(1, keepdims=True), jnp.vdot(error, error)

    return step, f32(3, 1), f32(8, 3), f32(8)


@clean
def test_a_bias_of_the_length_of_the_batch():
    def loss(p, t):
        return jnp.mean(jnp.tanh(t * p["w"] + p["b"]) ** 2)

    return jax.grad(loss), {"w": f32(8), "b": f32(8)}, f32(8, 1)


@pair(KIND)
def test_errors_that_are_sliced_and_joined(bug):
    def loss(values, returns):
        error = (values if bug else values[:, 0]) - returns  # here
        return jnp.concatenate([error[1:] ** 2, jnp.abs(error)]).mean()

    return jax.grad(loss), f32(8, 1), f32(8)


@pair(KIND)
def test_a_new_axis_from_an_earlier_line_suits_a_ranking_loss_only(bug):
    def loss(liked, others):
        liked = liked[:, None]
        gaps = others - liked  # here
        return (gaps**2 if bug else jax.nn.softplus(gaps) + jax.nn.relu(1 + gaps)).mean()

    return jax.grad(loss), f32(8), f32(8)


@pair(KIND)
def test_flattened_errors_of_an_ensemble(bug):
    def loss(pred, y):
        return jnp.abs((pred if bug else pred[:, 0]) - y).ravel().sum()  # here

    return jax.vmap(jax.grad(loss)), f32(3, 8, 1), f32(3, 8)
