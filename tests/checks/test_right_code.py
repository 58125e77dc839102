"""No warning on the layers, losses and optimizers that everybody uses.

All sizes are equal, so that no rule can tell axes apart by their lengths.
"""

import functools
import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxguard as jg
from tests.checks.helpers import KEY, assert_clean, f32, i32, training

N = 8
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def total(tree):
    return sum(leaf.astype(jnp.float32).mean() for leaf in jax.tree.leaves(tree))


def _cell(dtype):
    return {"dtype": dtype, "param_dtype": dtype, "recurrent_kernel_init": nn.initializers.ones}


LINEN = {
    "dense": lambda d: nn.Sequential([nn.Dense(1, dtype=d), nn.Dense(N, dtype=d)]),
    "general": lambda d: nn.DenseGeneral((N, N), axis=(1, 2), dtype=d),
    "conv": lambda d: nn.Conv(N, (3,), padding="CIRCULAR", dtype=d),
    "conv_transpose": lambda d: nn.ConvTranspose(N, (3,), dtype=d),
    "conv_local": lambda d: nn.ConvLocal(N, (3,), dtype=d),
    "batch_norm": lambda d: nn.BatchNorm(False, dtype=d),
    "layer_norm": lambda d: nn.LayerNorm(dtype=d),
    "rms_norm": lambda d: nn.RMSNorm(dtype=d),
    "group_norm": lambda d: nn.GroupNorm(2, dtype=d),
    "instance_norm": lambda d: nn.InstanceNorm(dtype=d),
    "weight_norm": lambda d: nn.WeightNorm(nn.Dense(N, dtype=d), dtype=d),
    "attention": lambda d: nn.MultiHeadAttention(2, d, dropout_rate=0.1, deterministic=False),
    "dropout": lambda d: nn.Sequential([nn.Dropout(0.1, deterministic=False) for _ in range(2)]),
    "prelu": lambda d: nn.PReLU(),
    "lstm": lambda d: nn.RNN(nn.LSTMCell(N, **_cell(d))),
    "gru": lambda d: nn.Bidirectional(*(nn.RNN(nn.GRUCell(N, **_cell(d))) for _ in "ab")),
    "pool": lambda d: nn.Sequential([lambda x: nn.max_pool(x, (2,)) + nn.avg_pool(x, (2,))]),
}


@DTYPES
@pytest.mark.parametrize("name", LINEN)
def test_linen_layers(name, dtype):
    model = nn.Sequential([LINEN[name](dtype), nn.Dense(N, dtype=dtype)])
    x = jax.ShapeDtypeStruct((N, N, N), dtype)
    variables = jax.eval_shape(model.init, KEY, x)

    def loss(params, others, x, key):
        return total(
            model.apply(others | {"params": params}, x, rngs=key, mutable="batch_stats")[0]
        )

    params = variables.pop("params")
    assert_clean(jax.grad(loss), params, variables, x, KEY)
    predict = functools.partial(model.apply, mutable="batch_stats")
    assert_clean(
        lambda params, x, key: predict(params, x, rngs=key), variables | {"params": params}, x, KEY
    )


def test_nnx_layers():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    def build():
        rngs = nnx.Rngs(0)
        layers = [nnx.Embed(N, N, rngs=rngs), nnx.BatchNorm(N, rngs=rngs)]
        layers += [nnx.Dropout(0.1, rngs=rngs), nnx.LayerNorm(N, rngs=rngs)]
        layers += [nnx.MultiHeadAttention(2, N, decode=False, rngs=rngs)]
        layers += [nnx.LoRALinear(N, N, lora_rank=N, rngs=rngs), nnx.Conv(N, N, 3, rngs=rngs)]
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: total(model(ids)))(model))
        return nnx.state((model, optimizer))

    assert_clean(step, state, i32(N, N))


EQUINOX = {
    "mlp": (lambda d, k: eqx.nn.MLP(N, "scalar", N, 2, dtype=d, key=k), lambda m, x, k: m(x[0])),
    "conv": (lambda d, k: eqx.nn.Conv1d(N, N, 3, dtype=d, key=k), lambda m, x, k: m(x)),
    "transposed": (
        lambda d, k: eqx.nn.ConvTranspose1d(N, N, 3, dtype=d, key=k),
        lambda m, x, k: m(x),
    ),
    "layer_norm": (lambda d, k: eqx.nn.LayerNorm((N, N), dtype=d), lambda m, x, k: m(x) @ x),
    "rms_norm": (lambda d, k: eqx.nn.RMSNorm((N, N), dtype=d), lambda m, x, k: m(x) @ x),
    "group_norm": (lambda d, k: eqx.nn.GroupNorm(2, N, dtype=d), lambda m, x, k: m(x) @ x),
    "weight_norm": (
        lambda d, k: eqx.nn.WeightNorm(eqx.nn.Linear(N, N, dtype=d, key=k)),
        lambda m, x, k: m(x[0]),
    ),
    "gru": (lambda d, k: eqx.nn.GRUCell(N, N, dtype=d, key=k), lambda m, x, k: m(x[0], x[1])),
    "lstm": (lambda d, k: eqx.nn.LSTMCell(N, N, dtype=d, key=k), lambda m, x, k: m(x[0], x[:2])),
    "attention": (
        lambda d, k: eqx.nn.MultiheadAttention(2, N, dropout_p=0.1, dtype=d, key=k),
        lambda m, x, k: m(x, x, x, jnp.tri(N, dtype=bool), key=k),
    ),
    "rotary": (lambda d, k: eqx.nn.RotaryPositionalEmbedding(N, dtype=d), lambda m, x, k: m(x) @ x),
    "embedding": (
        lambda d, k: eqx.nn.Embedding(N, N, dtype=d, key=k),
        lambda m, x, k: m(x.argmax() % N),
    ),
    "pool": (lambda d, k: eqx.nn.AdaptiveAvgPool1d(3), lambda m, x, k: m(x)),
}


@DTYPES
@pytest.mark.parametrize("name", EQUINOX)
def test_equinox_layers(name, dtype):
    build, call = EQUINOX[name]

    @eqx.filter_grad
    def gradient(model, x, key):
        return total(jax.vmap(call, (None, 0, 0))(model, x, jax.random.split(key, N)))

    model = eqx.filter_eval_shape(build, dtype, KEY)
    assert_clean(gradient, model, jax.ShapeDtypeStruct((N, N, N), dtype), KEY)
    assert_clean(
        lambda model, *args: call(model, *args), model, jax.ShapeDtypeStruct((N, N), dtype), KEY
    )


def _unary(fn):
    if not callable(fn) or inspect.isclass(fn):
        return False
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.default is p.empty] in (["x"], ["a"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_functions_of_jax_nn(dtype):
    functions = [fn for name, fn in vars(jax.nn).items() if name[0] != "_" and _unary(fn)]
    assert len(functions) > 20

    def loss(x, keep):
        masked = [jnp.where(keep, fn(x).mean(), 0) for fn in functions]
        return total([masked, jax.nn.softmax(x, where=keep), jax.nn.log_softmax(x, where=keep)])

    assert_clean(
        jax.grad(loss), jax.ShapeDtypeStruct((N, N), dtype), jax.ShapeDtypeStruct((N, N), bool)
    )


_REAL_TARGETS = """convex_kl_divergence cosine_distance cosine_similarity hinge_loss huber_loss
    kl_divergence kl_divergence_with_log_targets l2_loss log_cosh perceptron_loss
    poly_loss_cross_entropy safe_softmax_cross_entropy sigmoid_binary_cross_entropy
    sigmoid_focal_loss softmax_cross_entropy sparsemax_loss squared_error ranking_softmax_loss
    dice_loss binary_dice_loss multiclass_generalized_dice_loss"""
_CLASS_TARGETS = """multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss
    ntxent softmax_cross_entropy_with_integer_labels"""
LOSSES = {
    **{name: (f32(N, N),) for name in _REAL_TARGETS.split()},
    **{name: (i32(N),) for name in _CLASS_TARGETS.split()},
    "triplet_margin_loss": (f32(N, N), f32(N, N)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_optax_losses(name):
    loss = getattr(optax.losses, name)
    assert_clean(
        jax.grad(lambda w, x, *y: total(loss(x @ w, *y))), f32(N, N), f32(N, N), *LOSSES[name]
    )


def test_ctc_loss():
    gradient = jax.grad(lambda *args: optax.ctc_loss(*args).mean())
    assert_clean(gradient, f32(N, N, N), f32(N, N), i32(N, N), f32(N, N))


_PLAIN = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb
    lars lion nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop
    sgd sign_sgd yogi"""
_CONTRIBUTED = "acprop ademamix adopt dadapt_adamw dog muon prodigy schedule_free_adamw"
OPTIMIZERS = {
    **{name: lambda name=name: getattr(optax, name)(1e-4) for name in _PLAIN.split()},
    **{name: lambda name=name: getattr(optax.contrib, name)(1e-4) for name in _CONTRIBUTED.split()},
    "noisy_sgd": lambda: optax.noisy_sgd(1e-3, key=0),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(1e-3), 4).gradient_transformation(),
    "if_finite": lambda: optax.apply_if_finite(
        optax.chain(optax.adaptive_grad_clip(1), optax.ema(0.999)), 3
    ),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(
        optax.cosine_onecycle_schedule(99, 1e-3)
    ),
    "scheduled": lambda: optax.adamw(optax.warmup_exponential_decay_schedule(0, 1e-3, 9, 99, 0.5)),
    "guard": lambda: jg.guard(optax.adamw(1e-4), every=4, clip=1.0, loss_scale="dynamic"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_optimizers(name):
    def loss(p, x):
        return total(jnp.tanh(x @ p["w"].astype(x.dtype) + p["b"].astype(x.dtype)) * p["scale"])

    params = {"w": f32(N, N), "b": f32(N), "scale": f32()}
    x = jax.ShapeDtypeStruct((N, N), jnp.bfloat16)
    assert_clean(*training(loss, OPTIMIZERS[name](), params, x))
