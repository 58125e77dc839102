"""`tx.step` adds gradients inside the backward pass, where the recorder has to find them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from tests.recording.helpers import assert_describes, line_of

RNG = np.random.default_rng(0)
# So many layers could pass for a training loop.
SHAPES = {"table": (7, 5), "layers": (12, 5, 5), "gain": (5,), "shift": (5,), "twin": (5,)}
PARAMS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
PARAMS["spare"] = np.ones(2, np.float32)
TOKENS = RNG.integers(7, size=(2, 20))  # Rows repeat.


def loss(params, tokens, wrap=lambda layer: layer):
    """A lookup, a scan, a tied table, and two parameters whose gradients are one array."""

    def layer(x, w):
        return x + jnp.tanh(x @ w / 8) * params["gain"] / 4, None

    x = params["table"][tokens] + (params["shift"] + params["twin"])
    x, _ = jax.lax.scan(wrap(layer), x, params["layers"])
    return jnp.mean((x @ params["table"].T) ** 2)


def trained(watch, loss, batches, **options):
    tx = jg.guard(optax.adam(0.1), warn=False, **options)
    step = watch(jax.jit(lambda params, state, x: tx.step(loss, params, state, x)))
    params, state = PARAMS, tx.init(PARAMS)
    for batch in batches:
        params, state, value = step(params, state, batch)
    return params, state, value


@pytest.mark.parametrize(
    ("wrap", "options"),
    [(lambda layer: layer, {"every": 3}), (jax.checkpoint, {"every": 3, "loss_scale": 8.0})],
    ids=["plain", "rematerialized and scaled"],
)
def test_each_gradient_is_measured_and_the_sums_keep_every_bit(wrap, options):
    def wrapped(params, tokens):
        return loss(params, tokens, wrap)

    recorder = jg.Recorder(values=True)
    watched = trained(recorder.watch, wrapped, TOKENS, **options)
    plain = trained(lambda step: step, wrapped, TOKENS, **options)
    jax.tree.map(np.testing.assert_array_equal, watched, plain)
    assert recorder.report().totals.steps == len(TOKENS)

    recorder = jg.Recorder(values=True)
    trained(recorder.watch, wrapped, TOKENS[:1], **options)
    measured, grads = recorder.report().audit.gradients, jax.grad(loss)(PARAMS, TOKENS[0])
    for name, gradient in grads.items():
        assert_describes(measured[f"params['{name}']"], gradient)
    for index, gradient in enumerate(grads["layers"]):
        norm = recorder.series(f"params['layers'][{index}]").norm
        assert norm == pytest.approx([np.linalg.norm(gradient)], rel=1e-4)


def test_a_nan_in_one_layers_gradient_is_replayed():
    def rooted(params, x):
        return jax.lax.map(lambda w: jnp.sqrt(x * w**2), params["layers"]).sum()

    recorder = jg.Recorder(values=True, replay=True)
    trained(recorder.watch, rooted, [1.0, 0.0], every=3)
    [found] = recorder.report().errors
    assert found.step == 1 and "jnp.sqrt" in line_of(found.source)
