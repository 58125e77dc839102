import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import jaxguard as jg
from jaxguard.gradients._norm import leaf_squares, stored_cpu_squares
from tests.gradients.helpers import assert_close

DIVIDING = [jg.unscale, jg.clip_by_global_norm]


def run(tx, grads):
    return tx.update(grads, tx.init(None))[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "complex64", "float64", "flaot"])
def test_work_dtypes_are_float32_or_real_float64(dtype):
    for make in (jg.cast, lambda d: jg.scale(2, d), lambda d: jg.guard(optax.sgd(1), dtype=d)):
        with pytest.raises(jg.GradientTransformError) as caught:
            make(dtype)
        assert caught.value.kind == "invalid_dtype"


def test_float64_is_kept_under_x64():
    with jax.enable_x64():
        tx = jg.cast(jnp.float64)
        assert run(tx, jnp.ones(1, "f2")).dtype == "float64"
        assert run(jg.scale(1e-200), jnp.ones(1, "f8")) == 1e-200
        assert_close(
            run(jg.clip_by_global_norm(1), jnp.array([3e300, 4e300])), np.array([0.6, 0.8])
        )
        with pytest.raises(jg.GradientTransformError, match="float32 flushes"):
            run(jg.scale(1e-200), jnp.ones(1, "f4"))
    with pytest.raises(jg.GradientTransformError, match="x64 is off"):
        run(tx, jnp.ones(1))


@pytest.mark.parametrize(
    ("link", "value"),
    [(link, v) for link in [jg.scale, *DIVIDING] for v in (np.nan, np.inf, 1e39, 1e-40, -1e-40)]
    + [(link, value) for link in DIVIDING for value in (0, -1.0, 3e38)],
)
def test_a_bad_scalar_is_refused_or_if_traced_never_plausible(link, value):
    with pytest.raises(jg.GradientTransformError) as caught:
        link(value)
    assert caught.value.kind == "invalid_scalar"
    with np.errstate(over="ignore"):
        traced = np.float32(value)
    assert np.isnan(jax.jit(lambda v: run(link(v), jnp.array([0.0, 1e-3])))(traced)).all()


@pytest.mark.parametrize("value", ["2", None, 1j, np.ones(2)])
def test_what_is_no_real_scalar_is_refused(value):
    with pytest.raises(jg.GradientTransformError, match="the factor"):
        jg.scale(value)


def test_zero_and_negative_factors_are_fine():
    scaled = jax.jit(lambda factor: run(jg.scale(factor), jnp.ones(())))
    assert [scaled(0.0), scaled(-2.0), run(jg.scale(0), jnp.ones(()))] == [0, -2, 0]


def test_the_cast_comes_before_the_arithmetic():
    assert run(jg.scale(1000), jnp.float16(300)) == 300_000
    assert run(jg.unscale(2.0**30), jnp.float16(1)) == 2.0**-30
    assert run(jg.cast("float32"), jnp.complex64(1j)) == 1j


def test_successive_divisors_are_not_merged():
    tx = optax.chain(jg.unscale(1e20), jg.unscale(1e20))
    assert_close(jax.jit(lambda g: run(tx, g))(jnp.full(64, 1e38)), np.full(64, 0.01))


@pytest.mark.parametrize(
    ("grads", "norm"),
    [
        ([np.float16([300])], 300),
        ([np.float32([3e30]), np.float32([4e30])], 5e30),
        ([np.full(4, 3e38, "f")], 6e38),
        ([np.float32([3e-25, 4e-25])], 5e-25),
        ([np.complex64([3 + 4j]), np.float32([12])], 13),
        ([np.ones(1, jnp.bfloat16)] * 1000, 1000**0.5),
        ([np.full(2**21, 0.1, "f")], 0.1 * 2**10.5),
        ([np.full(1_000_003, 0.1, "f"), np.zeros((0, 3), "f")], 0.1 * 1_000_003**0.5),
    ],
    ids=["float16", "1e30", "past float32", "1e-25", "complex", "1000 leaves", "long", "prime"],
)
def test_hard_norms(grads, norm):
    limit = min(norm / 2, 1.0)
    clipped = run(jg.clip_by_global_norm(limit), grads)
    assert_close(clipped, [x.astype(complex) * (limit / norm) for x in grads], atol=0)


@given(
    st.integers(0, 2**32),
    st.lists(st.integers(-25, 36), min_size=3, max_size=3),
    st.integers(-8, 8),
)
def test_clipping_agrees_with_float64(seed, exponents, limit_exponent):
    rng, limit = np.random.default_rng(seed), 10.0**limit_exponent
    shapes = [(), (5, 3), (40, 256)]
    grads = [
        np.float32(rng.normal(size=s) * 10.0**e) for s, e in zip(shapes, exponents, strict=True)
    ]
    norm = np.sqrt(sum(np.sum(np.float64(x) ** 2) for x in grads))
    expected = [np.float64(x) * min(1, limit / norm) for x in grads]
    assert_close(run(jg.clip_by_global_norm(limit), grads), expected, atol=1e-20 * min(limit, norm))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_clipping_does_not_hide_what_is_not_finite(poison):
    assert np.isnan(run(jg.clip_by_global_norm(1), jnp.array([1, poison]))).all()


@pytest.mark.parametrize("size", [0.0, 0.1, 5.0])
def test_clipping_has_optaxs_derivative(size):
    x = size * jnp.array([0.6, 0.8])
    jacobian = jax.jacrev(lambda g: run(jg.clip_by_global_norm(1.0), g))(x)
    expected = jax.jacfwd(lambda g: run(optax.clip_by_global_norm(1.0), g))(x)
    assert_close(jacobian, expected)


def test_cast_needs_a_dtype():
    with pytest.raises(jg.GradientTransformError, match="invalid_dtype"):
        jg.cast(None)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU programs")
@pytest.mark.parametrize("squares", [stored_cpu_squares, lambda x: leaf_squares(x, [()] * len(x))])
def test_the_norm_of_many_small_leaves_needs_almost_no_temporaries(squares):
    leaves = [jax.ShapeDtypeStruct((50, 80), "f4")] * 100 + [jax.ShapeDtypeStruct((2**21,), "f4")]
    norm = jax.jit(lambda leaves: squares(leaves).norm(1))
    temporaries = norm.lower(leaves).compile().memory_analysis().temp_size_in_bytes
    assert temporaries <= 0.1 * 4 * sum(x.size for x in leaves)
