import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.checks.helpers import alarms, bf16, clean, f16, f32, flags, pair

KIND = "constant_out_of_range"


@pair(KIND, written=-1e9, stored=-np.inf)
def test_fill_of_a_where(bug):
    def attend(scores, keep):
        return jax.nn.softmax(jnp.where(keep, scores, -1e9 if bug else -1e4))  # here

    return attend, f16(4, 4), flags(4, 4)


@pair(KIND)
def test_additive_mask_cast_later(bug):
    def attend(scores, keep):
        bias = jnp.where(keep, 0, jnp.finfo(jnp.float32 if bug else scores.dtype).min).astype(
            "float32"
        )
        return jax.nn.softmax(scores + bias.astype(scores.dtype))  # here

    return attend, bf16(4, 4), flags(4, 4)


@pair(KIND)
def test_mask_by_multiplying(bug):
    def attend(scores, keep):
        return scores + ((1 - keep) * (-1e9 if bug else -1e4)).astype(scores.dtype)  # here

    return attend, f16(4, 4), f32(4, 4)


@pair(KIND)
def test_full(bug):
    return (lambda x: jnp.triu(jnp.full((4, 4), -1e30 if bug else -jnp.inf, x.dtype), 1) + x), f16(
        4, 4
    )


@pair(KIND, written=1e-8, stored=0)
def test_epsilon_of_a_library(bug):
    return (lambda g: optax.losses.triplet_margin_loss(g, g, -g, eps=1e-8 if bug else 1e-4)), f16(4)


@pair(KIND)
def test_epsilon_made_an_array_first(bug):
    def normalise(x):
        return x / (jnp.abs(x).max() + jnp.asarray(1e-9, x.dtype if bug else jnp.float32))  # here

    return normalise, f16(4)


@pair(KIND, stored=1)
def test_clip_below_one(bug):
    def log_loss(p):
        p = p if bug else p.astype(jnp.float32)
        return jnp.log1p(-jnp.clip(p, 1e-4, 1 - 1e-4))  # here

    return log_loss, bf16(4)


@pair(KIND, also=("lost_update", "low_precision_accumulation"), written=0.999)
def test_discount_in_a_scan(bug):
    def returns(rewards):
        def body(later, reward):
            return (reward + 0.999 * later,) * 2  # here

        return lax.scan(body, jnp.zeros((), rewards.dtype), rewards, reverse=True)[1]

    return returns, bf16(16) if bug else f32(16)


@pair(KIND, also=("lost_update",), written=0.9995)
def test_decay_of_a_library(bug):
    tx = optax.ema(0.9995 if bug else 0.9, debias=False)
    return tx.update, bf16(4), jax.eval_shape(tx.init, bf16(4))


@pair(KIND)
def test_float32_has_limits_too(bug):
    return (lambda p: jnp.log(p + (1e-50 if bug else 1e-30))), f32(4)


@pair(KIND)
def test_computed_scale(bug):
    return (lambda x: x * (jnp.float32(2) ** 16).astype(x.dtype)), f16(4) if bug else bf16(4)


def test_a_cached_trace_is_reported_again():
    settings = {"eps": 1e-8}
    normalise = jax.jit(lambda x: x / (x + settings["eps"]))
    normalise(jnp.ones(4, jnp.float16))
    for _ in range(2):
        assert [f.written for f in alarms(normalise, f16(4))] == [1e-8]


@clean
def test_zeros_ones_and_infinities_that_were_meant():
    def fn(x, keep, scale=1.0):
        masked = jnp.where(keep, x * scale, -jnp.inf) + 0.0
        return sum([masked, jnp.maximum(x, 0), jnp.minimum(x, 1e9)]) * 1.0, x > 1e-9, x + 1e-6

    return fn, f16(4), flags(4)


@clean
def test_data_that_is_cast_down():
    table = np.exp(-np.arange(40, dtype="float32"))
    return (
        lambda x: (
            x * jnp.asarray(table).astype(x.dtype) + jnp.exp(-jnp.arange(40.0)).astype(x.dtype)
        )
    ), f16(40)


def test_equal_functions_of_two_files_are_not_mixed_up(tmp_path):
    found = {}
    for name, factor in [("rounded", "0.999"), ("exact", "1.000")]:
        (file := tmp_path / f"{name}.py").write_text(f"def fade(x):\n    return x * {factor}\n")
        found[name] = {f.source.file for f in alarms(runpy.run_path(str(file))["fade"], bf16(4))}
    (file := tmp_path / "copy.py").write_text((tmp_path / "rounded.py").read_text())
    assert found == {"rounded": {str(tmp_path / "rounded.py")}, "exact": set()}
    assert alarms(runpy.run_path(str(file))["fade"], bf16(4))[0].source.file == str(file)


@pair(KIND, written=1000)
def test_float8_has_no_infinity(bug):
    return (lambda x: x * (1000.0 if bug else 100.0)), jax.ShapeDtypeStruct((4,), jnp.float8_e4m3fn)


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12) or jax.config.jax_custom_vjp3,
    reason="a backward rule leaves no traceback",
)
@pair(KIND, written=1e-8)
def test_epsilon_in_a_backward_rule(bug):
    def backward(root, cotangent):
        return (cotangent / (2 * root + (1e-8 if bug else 1e-4)),)  # here

    safe_root = jax.custom_vjp(lambda x: jnp.sqrt(x))
    safe_root.defvjp(lambda x: (jnp.sqrt(x),) * 2, backward)
    return jax.grad(lambda x: safe_root(x).sum()), f16(4)
