import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random

from tests.checks.helpers import (
    KEY,
    bf16,
    clean,
    f16,
    f32,
    pair,
    training,
)

KIND = "silent_upcast"


def _mean(x):
    return x.astype(jnp.float32).mean()


@pair(KIND, products=2, flops=2 * (2 * 8 * 16 * 16))
def test_float32_position_table(bug):
    def loss(w, x):
        table = jnp.sin(jnp.arange(8.0))[:, None]
        h = x + (table if bug else table.astype(x.dtype))  # here
        return _mean(jax.nn.gelu(h @ w) @ w)

    return jax.grad(loss), bf16(16, 16), bf16(8, 16)


@pair(KIND)
def test_float32_mask_in_where_under_remat(bug):
    @jax.checkpoint
    def attend(q, v):
        fill = np.float32(-1e4) if bug else -1e4
        scores = jnp.where(jnp.tri(8, dtype=bool), jnp.einsum("qd,kd->qk", q, q), fill)  # here
        return _mean(jnp.einsum("qk,kd->qd", jax.nn.softmax(scores), v))

    return jax.grad(attend), f16(8, 16), f16(8, 16)


@pair(KIND)
def test_softmax_that_is_not_cast_back(bug):
    def attend(scores, v):
        probs = jax.nn.softmax(scores.astype(jnp.float32))  # here
        return (probs if bug else probs.astype(v.dtype)) @ v

    return attend, bf16(8, 8), bf16(8, 16)


@pair(KIND, path="params['w']")
def test_parameters_that_were_not_cast(bug):
    def loss(params, x):
        w = params["w"] if bug else params["w"].astype(x.dtype)
        return _mean(jnp.tanh(x @ w) @ w)  # here

    return jax.grad(loss), {"w": f32(16, 16)}, bf16(8, 16)


@pair(KIND)
def test_flax_convolution_after_batch_norm(bug):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(4, (3, 3), dtype=jnp.bfloat16)(x)
            x = nn.GroupNorm(2, dtype=None if bug else jnp.bfloat16)(x)  # here
            return nn.Conv(4, (3, 3), param_dtype=jnp.bfloat16)(nn.relu(x))

    x = bf16(2, 8, 8, 3)
    return jax.grad(lambda p, x: _mean(Net().apply(p, x))), jax.eval_shape(Net().init, KEY, x), x


@pair(KIND)
def test_equinox_layer_left_in_float32(bug):
    def loss(layers, x):
        return _mean(jax.vmap(lambda x: layers[1](jnp.tanh(layers[0](x))))(x))

    dtypes = jnp.bfloat16, jnp.float32 if bug else jnp.bfloat16
    return (
        jax.grad(loss),
        [eqx.nn.Linear(8, 8, dtype=d, key=random.key(0)) for d in dtypes],
        bf16(4, 8),
    )


@pair(KIND)
def test_float32_noise_in_a_loop(bug):
    def run(w, x, key):
        def body(i, h):
            noise = random.normal(random.fold_in(key, i), h.shape, jnp.float32 if bug else h.dtype)
            return ((h + noise) @ w).astype(h.dtype)  # here

        return lax.fori_loop(0, 4, body, x)

    return run, bf16(16, 16), bf16(8, 16), KEY


@clean
def test_float32_residual_stream_and_head():
    def loss(p, x):
        h = x.astype(jnp.float32)
        for _ in range(2):
            h = h + jnp.tanh(h.astype(jnp.bfloat16) @ p["w"]) * p["gain"]
        return (h @ p["head"]).mean() + (h.astype(jnp.bfloat16).astype(jnp.float32) @ p["w"]).mean()

    return jax.grad(loss), {"w": bf16(8, 8), "gain": bf16(8), "head": f32(8, 2)}, bf16(4, 8)


@clean
def test_wide_accumulation_and_fused_attention():
    def loss(w, x):
        h = jnp.dot(x, w, preferred_element_type=jnp.float32).astype(x.dtype)[None, :, None]
        return _mean(jax.nn.dot_product_attention(h, h, h, is_causal=True))

    return jax.grad(loss), bf16(8, 8), bf16(4, 8)


@clean
def test_flax_model_with_a_float32_head():
    net = nn.Sequential([nn.Dense(8, dtype=jnp.bfloat16), nn.relu, nn.Dense(2, dtype="float32")])
    return (
        jax.grad(lambda p, x: net.apply(p, x).sum()),
        jax.eval_shape(net.init, KEY, bf16(4, 8)),
        bf16(4, 8),
    )


@clean
def test_matmuls_of_the_optimizer():
    def loss(w, x):
        return _mean(x @ w.astype(x.dtype))

    return training(loss, optax.contrib.muon(0.02), f32(8, 8), bf16(4, 8))


@clean
def test_half_precision_bias_in_a_float32_model():
    return (lambda w, b, x: jnp.tanh(x @ w + b) @ w), f32(8, 8), bf16(8), f32(4, 8)
