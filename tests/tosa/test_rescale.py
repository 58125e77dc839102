"""`rescale` is RESCALE, bit for bit."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxguard as jg
from jaxguard.tosa import export, rescale
from tests.tosa.comparing import assert_matches_jax, assert_runs_to, integers, operators

DTYPES = (np.int8, np.uint8, np.int16, np.int32)
CHANNELS = 64


def zero_point_for(dtype, random):
    limits = np.iinfo(dtype)
    return int(random.integers(limits.min, limits.max + 1)) if limits.bits == 8 else 0


def inputs_for(dtype, scales, random):
    """Of all magnitudes up to the largest that TOSA defines, with its ends and ties."""
    limits = np.iinfo(dtype)
    room = np.floor(2.0**29 / np.maximum(scales, 2.0**-40)) - 256
    spread = random.choice([-1, 1], (28, CHANNELS)) * 2 ** random.uniform(0, 32, (28, CHANNELS))
    ties = np.round((random.integers(-99, 99, (2, CHANNELS)) + 0.5) / np.maximum(scales, 2.0**-40))
    x = np.concatenate([spread, ties, [room, -room]]).clip(-room, room)
    return x.clip(limits.min, limits.max).astype(dtype)


@settings(max_examples=4)
@given(st.integers(0, 2**32), st.booleans())
def test_every_pair_of_types_gives_the_reference_models_bits(seed, double_round):
    random = np.random.default_rng(seed)
    scales = 2 ** random.uniform(-40, 18, CHANNELS)
    scales[:6] = 0, 0.5, 1, 2.0**-31, 1 - 2.0**-40, 2.0**-70
    calls, inputs = [], []
    for source in DTYPES:
        for dtype in DTYPES:
            options = {
                "input_zero_point": zero_point_for(source, random),
                "zero_point": zero_point_for(dtype, random),
                "double_round": double_round,
            }
            calls.append(functools.partial(rescale, scale=scales, dtype=dtype, **options))
            inputs.append(inputs_for(source, scales, random))

    def apply_all(inputs):
        return [call(x) for call, x in zip(calls, inputs, strict=True)]

    assert_runs_to(export(apply_all, inputs), inputs, list(map(np.asarray, apply_all(inputs))))


@given(st.integers(-(2**31), 2**31 - 1), st.floats(2.0**-31, 2.0**28))
def test_it_is_the_exact_product_to_within_the_multipliers_rounding(value, scale):
    exact = min(max(value * Fraction(scale), -(2**31)), 2**31 - 1)
    result = int(rescale(np.int32(value), scale, dtype="int32"))
    assert abs(result - exact) <= Fraction(1, 2) + abs(exact) / 2**31


@pytest.mark.parametrize("scale", [1.0, np.float32([0.01, 0.02, 0.5])])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_it_exports_as_one_operator(scale, dtype):
    x = integers(-9999, 9999, 2, 4, 3, dtype=dtype)
    data = assert_matches_jax(lambda x: rescale(x, scale, zero_point=-5), x, target="PRO-INT")
    assert operators(data) == ["RESCALE"]


def test_channels_on_any_axes_and_scales_that_the_trace_computes():
    def fn(x):
        return (
            rescale(x, np.linspace(0.01, 0.1, 4)[:, None]),
            rescale(x, np.linspace(0.01, 0.1, 6).reshape(2, 1, 3)),
            rescale(x, jnp.ones(3) / jnp.arange(50, 53), zero_point=jnp.int8(2) + 1),
            jax.vmap(rescale, (2, 0))(x, jnp.array([0.01, 0.02, 0.03])),
        )

    assert_matches_jax(fn, integers(-9999, 9999, 2, 4, 3), target="PRO-INT")


def test_under_transformations():
    x, scales = integers(-9999, 9999, 3, 5), np.float32([0.011, 0.5, 1e-12])
    expected = rescale(x, scales[:, None])
    np.testing.assert_array_equal(jax.jit(jax.vmap(rescale))(x, scales), expected)
    np.testing.assert_array_equal(jax.vmap(rescale, (None, 0))(x[1], scales)[1], expected[1])
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jax.jit(rescale)(x, scales[:, None]), expected)
    assert jg.check(lambda x: rescale(x, 0.5), x).findings == ()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.float32([1])}, TypeError, "x is float32"),
        ({"dtype": "float32"}, TypeError, "dtype is float32"),
        ({"scale": -0.5}, ValueError, "not -0.5"),
        ({"scale": [1, np.nan]}, ValueError, "not nan"),
        ({"scale": 2.0**29}, ValueError, "from 0 to"),
        ({"scale": [1, 1, 1]}, ValueError, r"shape \(3,\) does not fit"),
        ({"zero_point": 128}, ValueError, "int8 cannot hold"),
        ({"zero_point": 1.5}, TypeError, "one integer"),
        ({"zero_point": [1, 2]}, TypeError, "one integer"),
        ({"zero_point": 1, "dtype": "int32"}, ValueError, "must be 0 for int32"),
        ({"input_zero_point": 1}, ValueError, "must be 0 for int32"),
    ],
)
def test_mistaken_calls(options, error, message):
    with pytest.raises(error, match=message):
        rescale(**{"x": np.int32([1, 2]), "scale": 0.5} | options)


def test_a_scale_among_the_inputs_cannot_be_exported():
    with pytest.raises(jg.GuardError, match="scale or zero point depends on the inputs"):
        export(rescale, np.int32([1]), np.float32(0.5))
