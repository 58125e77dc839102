"""`tx.step` gives what differentiating and applying give, however the model is built."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard._ir.control import control_of, walk
from tests.gradients.helpers import (
    assert_close,
    assert_equal,
    counting_compiles,
    mean_loss,
    refused,
    regression,
    rows_of,
)

PARAMS, BATCH = regression()
PARTS = [rows_of(BATCH, 0, 6), rows_of(BATCH, 6, 12)]


def tokens(batch):
    return batch["mask"].sum()


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_window_is_a_step_on_the_whole_batch(wrap):
    tx = jg.guard(optax.sgd(0.1), every=2, weighted=True, loss_scale="dynamic")

    def with_aux(params, batch, *, label):
        return mean_loss(params, batch), {label: batch["y"]}

    step = wrap(lambda *a: tx.step(with_aux, *a, weight=tokens, has_aux=True, label="y"))
    params, state = PARAMS, tx.init(PARAMS)
    for part in PARTS:
        params, state, (loss, aux) = step(params, state, part)
        assert_close((loss, aux), with_aux(PARAMS, part, label="y"))
    whole, grads = jax.value_and_grad(mean_loss)(PARAMS, BATCH)
    assert_close(
        (params, jg.status(state).loss), (optax.tree.add_scale(PARAMS, -0.1, grads), whole)
    )


def layer(x, weights):
    return jnp.tanh(x @ weights["w"].astype(x.dtype) + weights["b"].astype(x.dtype)), None


def scanned(x, layers, **options):
    return jax.lax.scan(layer, x, layers, **options)[0]


def in_stages(x, layers):
    stages = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), layers)
    return jax.lax.scan(lambda x, stage: (scanned(x, stage), None), x, stages)[0]


STACKS = {
    "scan": scanned,
    "reversed": lambda x, layers: scanned(x, layers, reverse=True, unroll=2),
    "jit": jax.jit(scanned),
    "remat inside": lambda x, layers: jax.lax.scan(jax.checkpoint(layer), x, layers)[0],
    "remat outside": jax.checkpoint(scanned),
    "cast outside": lambda x, layers: scanned(x, optax.tree.cast(layers, jnp.bfloat16)),
    "twice": lambda x, layers: scanned(scanned(x, layers), layers),
    "stages": in_stages,
    "read again": lambda x, layers: scanned(x, layers) * layers["b"].astype(x.dtype).mean(0),
}


def language_model(stack, dtype):
    rng = np.random.default_rng(0)
    shapes = {"table": (7, 8), "layers": {"w": (4, 8, 8), "b": (4, 8)}}
    params = jax.tree.map(
        lambda shape: jnp.asarray(rng.normal(size=shape) / 3, dtype),
        shapes,
        is_leaf=lambda x: type(x) is tuple,
    )

    def loss_fn(params, ids, gain):
        x = STACKS[stack](params["table"][ids] * gain.astype(dtype), params["layers"])
        return jnp.mean(jnp.square((x @ params["table"].T).astype("f4")))

    return params, loss_fn


@pytest.mark.parametrize(
    ("stack", "dtype"),
    [*((name, "f4") for name in STACKS), ("scan", "bfloat16"), ("jit", "float16")],
)
def test_adding_inside_the_backward_pass_changes_no_result(stack, dtype):
    params, loss_fn = language_model(stack, dtype)
    tx = jg.guard(optax.sgd(1.0), every=4, weighted=True, loss_scale=256)
    step = jax.jit(lambda p, s, weight, *batch: tx.step(loss_fn, p, s, *batch, weight=weight)[1])
    gradient = jax.jit(jax.grad(lambda *args: 256 * loss_fn(*args)))
    state = tx.init(params)
    stale = optax.tree.full_like(state.window.window_sums, jnp.nan)
    state = state._replace(window=state.window._replace(window_sums=stale))
    expected = optax.tree.zeros_like(stale)
    for weight, ids, gain in [(0.25, [1, 1, 4], 1), (0, [2, 3, 5], np.nan), (3, [0, 1, 6], 2)]:
        batch = jnp.array(ids), jnp.float32(gain)
        state = step(params, state, jnp.float32(weight), *batch)
        if weight:
            grads = optax.tree.cast(gradient(params, *batch), "f4")
            expected = optax.tree.add_scale(expected, weight / 256, grads)
    tolerance = 1e-5 if dtype == "f4" and stack != "cast outside" else 1e-2
    assert_close(state.window.window_sums, expected, tolerance, tolerance / 10)


@pytest.mark.parametrize(
    "stack", ["scan", "jit", "remat inside", "remat outside", "cast outside", "twice"]
)
def test_a_scans_gradients_are_never_stacked(stack):
    params, loss_fn = language_model(stack, "f4")
    tx = jg.guard(optax.sgd(1.0), every=4)
    arguments = params, tx.init(params), jnp.arange(3), jnp.ones(())
    scans = [
        eqn
        for eqn, _ in walk(jax.make_jaxpr(lambda *a: tx.step(loss_fn, *a))(*arguments))
        if eqn.primitive.name == "scan"
    ]
    stacked = [var.aval.shape for eqn in scans for var in eqn.outvars[control_of(eqn).num_carry :]]
    assert stacked and (4, 8) not in stacked  # That of the biases, and of no activation.


def test_it_can_be_mapped_and_exported():
    params, loss_fn = language_model("scan", "f4")
    tx = jg.guard(optax.sgd(1.0), every=2)

    def step(gain):
        return tx.step(loss_fn, params, tx.init(params), jnp.arange(3), gain, flush=True)[0]

    exported = jax.export.export(jax.jit(jax.vmap(step)), platforms=["cpu", "cuda", "tpu"])
    members = exported(jnp.ones(2)).call(jnp.array([1.0, 2.0]))
    assert_close(jax.tree.map(lambda x: x[1], members), step(jnp.float32(2)))


def test_an_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    tx = jg.guard(optax.sgd(1.0), every=3)

    def loss_fn(model, key):
        return model(jnp.ones(2), key=key).sum()

    step = eqx.filter_jit(lambda *a: tx.step(loss_fn, *a))
    _, state, _ = step(model, tx.init(eqx.filter(model, eqx.is_array)), jax.random.key(1))
    new, _ = tx.flush(state, model)
    expected = eqx.apply_updates(
        model, optax.tree.scale(-1, eqx.filter_grad(loss_fn)(model, jax.random.key(1)))
    )
    assert_close(eqx.filter(new, eqx.is_array), eqx.filter(expected, eqx.is_array))


@pytest.mark.parametrize("every", [1, 2])
def test_the_optimizer_gets_the_loss_and_its_extras(every):
    tx = jg.guard(optax.polyak_sgd(max_learning_rate=10), every=every)
    assert tx.step(lambda w: w + 2, 0.0, tx.init(0.0), flush=True)[0] == -2
    with refused("unknown_keyword"):
        tx.step(lambda w: w, 0.0, tx.init(0.0), extra={"valeu": 1.0})


@pytest.mark.parametrize("every", [1, 2])
def test_fp8_statistics_are_overwritten(every):
    tx, params = (
        jg.guard(optax.sgd(1.0), every=every, loss_scale=1),
        {"w": 1.0, "_overwrite_with_gradient": 0.0},
    )
    step = jax.jit(lambda p, s: tx.step(lambda p: p["w"] + 7 * p["_overwrite_with_gradient"], p, s))
    assert step(params, tx.init(params))[0]["_overwrite_with_gradient"] == 7


@pytest.mark.parametrize("every", [1, 2])
def test_an_eager_call_follows_python_and_compiles_nothing_anew(every):
    rates = []

    def schedule(count):
        return rates[-1] if count < 3 else 0.0  # Neither would work under jit.

    tx = optax.inject_hyperparams(jg.guard)(optax.sgd(schedule), every=every, clip=100.0)
    params = jnp.zeros(2)
    state, gradient = tx.init(params), jg.microbatched(lambda w, x: (w * x).sum(1).mean(), size=1)
    for window in range(5):
        rates.append(10.0**-window)
        with counting_compiles() as compiles:
            for _ in range(every):
                updates, state = tx.update(gradient(params, jnp.ones((2, 2)))[1], state, params)
                params += updates
        assert window < 2 or not compiles
    assert_close(params, np.full(2, -1.11))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_the_average_moves_once_for_each_applied_window(every, dtype):
    tx, params = jg.guard(optax.sgd(1.0), every=every, average=0.5, warn=False), jnp.zeros(2, dtype)
    state, step = tx.init(params), jax.jit(tx.update)
    for gradient in np.repeat(np.float32([4, np.nan, 4]), every):
        updates, state = step(jnp.full(2, gradient), state, params)
        params += updates
    assert_equal(tx.averaged(state, params), jnp.full(2, (-4 / 2 - 8) / 2, dtype))
    with pytest.raises(ValueError, match="keeps no average"):
        jg.guard(optax.sgd(1.0)).averaged(jg.guard(optax.sgd(1.0)).init(params), params)
    with refused("invalid_scalar"):
        jg.guard(optax.sgd(1.0), average=1 - 1e-9)
