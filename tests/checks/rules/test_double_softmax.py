import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from tests.checks.helpers import (
    clean,
    f32,
    pair,
)

KIND = "double_softmax"


@pair(KIND)
def test_model_that_ends_in_a_softmax(bug):
    def loss(w, x, y):
        out = nn.softmax(x @ w) if bug else nn.log_softmax(x @ w)  # here
        return optax.softmax_cross_entropy(out, y).mean()

    return jax.grad(loss), f32(4, 3), f32(2, 4), f32(2, 3)


@pair(KIND)
def test_sigmoid_before_a_binary_loss(bug):
    def loss(logits, y):
        out = jax.nn.sigmoid(logits) if bug else logits  # here
        return optax.sigmoid_binary_cross_entropy(out, y).mean()

    return jax.grad(loss), f32(4), f32(4)


@clean
def test_log_between_the_two():
    return (
        (lambda x, y: optax.softmax_cross_entropy(jnp.log(jax.nn.softmax(x)), y)),
        f32(2, 3),
        f32(2, 3),
    )
