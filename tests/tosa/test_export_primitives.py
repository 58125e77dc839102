"""Each primitive that has a rule gives JAX's results."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxguard import tosa
from jaxguard._core import markers
from jaxguard._ir.control import walk
from jaxguard.tosa._lowering.interpreter import PRIMITIVES
from tests.tosa.comparing import assert_matches_jax, integers, normal

MAGNITUDES = [0, 1e-20, 1e-6, 0.3, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 7.7, 41, 2**23 + 1, np.inf]
EDGES = np.float32([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan])
X, IMAGE = normal(4, 5, 6), normal(2, 9, 8, 4)
SCALAR = np.int32(3)


def int_edges(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, -33, -7, -1, 0, 1, 2, 7, 8, 16, 31, 32, limits.max], dtype)


def pairs(values):
    return values[:, None], values[None, :]


def each(*functions):
    return lambda *args: [fn(*args) for fn in functions]


def cast_to(*dtypes):
    return lambda x: [x.astype(dtype) for dtype in dtypes]


def pool(x, init, combine, window, strides, padding="VALID", **dilations):
    return lax.reduce_window(
        x, np.array(init, x.dtype), combine, window, strides, padding, **dilations
    )


def conv(x, kernel, strides, padding, layout=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def identities(x):
    with markers.listening(markers.Named):
        x = markers.mark(x, markers.Named("x"))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], "data")
    x = lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
    x = lax.optimization_barrier((jax.device_put(jnp.copy(x)), x))[0]
    return checkpoint_name(lax.stop_gradient(x), "x")


COMPARISONS = (jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal)
BITWISE = (jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, lambda x, _: ~x)
SHIFTS = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
ALL_TYPES = (bool, np.int8, np.int16, np.int32, np.float16, jnp.bfloat16, np.float32)

# These are compared by their relative error alone.
ELEMENTWISE = {
    "rounding": (each(jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.trunc, jnp.sign), EDGES),
    "signs": (each(jnp.abs, jnp.negative, jnp.isfinite, jnp.isnan, jnp.isinf), EDGES),
    "roots": (each(jnp.sqrt, lax.rsqrt, jnp.square, jnp.reciprocal), EDGES[np.abs(EDGES) != 1e-20]),
    "exponentials": (each(jnp.exp, jnp.expm1, jnp.exp2, lax.logistic, lax.erf), EDGES),
    "logarithms": (each(jnp.log, jnp.log1p, jnp.log2, jnp.log10), EDGES),
    "small arguments": (each(jnp.log1p, jnp.expm1), np.float32(np.geomspace(1e-9, 2, 50)) * -0.4),
    "erfc": (lax.erfc, np.float32([*np.linspace(-4, 9, 131), 12, 1e30, np.inf, -np.inf, np.nan])),
    "trigonometry": (each(jnp.sin, jnp.cos, jnp.tan), X),
    "integer powers": (lambda x: [x**n for n in (-3, -1, 0, 1, 2, 5, 6)], X),
    "powers": (jnp.power, *pairs(EDGES[np.abs(EDGES) != np.float32(1e-20)])),
    "float arithmetic": (each(jnp.add, jnp.subtract, jnp.multiply), *pairs(EDGES[2:15])),
    "division": (jnp.divide, *pairs(EDGES)),
    "float order": (each(jnp.maximum, jnp.minimum, *COMPARISONS), *pairs(EDGES)),
    "clamp": (lambda x: lax.clamp(-0.5, x, 2.0), EDGES),
    "booleans": (each(*BITWISE, *COMPARISONS, jnp.maximum), *pairs(np.array([False, True]))),
    "select": (lambda i, x: lax.select_n(i, x, -x, 2 * x), integers(0, 3, 4, 5, 6), X),
    "casts of floats": (cast_to(*ALL_TYPES), np.float32([*EDGES, 200, -200, 7e4, 3e9, -3e9])),
    "casts of halves": (cast_to(*ALL_TYPES), EDGES[3:13].astype(np.float16)),
    "casts of bfloat16": (cast_to(*ALL_TYPES), EDGES.astype(jnp.bfloat16)),
    "casts of integers": (cast_to(*ALL_TYPES), int_edges(np.int32)),
    "casts of booleans": (cast_to(*ALL_TYPES), np.array([True, False])),
    "integer division": (each(lax.div, lax.rem), *pairs(int_edges(np.int32)[1:])),
    "floor division": (each(jnp.floor_divide, jnp.remainder), *pairs(int_edges(np.int32)[1:-1])),
}
for int_type in (np.int8, np.int16, np.int32):
    operands = np.broadcast_arrays(*pairs(int_edges(int_type)))
    ELEMENTWISE[f"bits of {int_type.__name__}"] = (each(*BITWISE, *SHIFTS, *COMPARISONS), *operands)
ELEMENTWISE["wrapping"] = (
    each(lax.add, lax.sub, lax.mul, lax.div, lax.max, lambda x, _: (-x, abs(x), lax.sign(x), x**3)),
    *np.broadcast_arrays(*pairs(int_edges(np.int8))),
)

STRUCTURAL = {
    "tanh": (jnp.tanh, EDGES),  # TOSA bounds only its absolute error near 0.
    "identities": (identities, X),
    "reshapes": (
        lambda x: (x.reshape(20, 6), lax.reshape(x, (120,), (2, 0, 1)), x[:1, :1, :1].squeeze()),
        X,
    ),
    "transposes": (lambda x: (x.T, x[:, None].transpose(1, 0, 2, 3), x[::-1, :, ::-1]), X),
    "broadcasts": (
        lambda x, s: (
            jnp.broadcast_to(x[:, :1], (2, 4, 3, 6)),
            jnp.broadcast_to(x[0], (3, 5, 6)).T[::-1].sum(2),
            jnp.full((2, 3), s),
            jnp.tile(x, (1, 2, 3)),
            jnp.repeat(x, 2, 1),
        ),
        X,
        SCALAR,
    ),
    "slices": (lambda x: (x[1], x[1:3, ::2, 1::4], x[..., ::5], jnp.split(x, [1, 4], 2)), X),
    "joins": (
        lambda x: (jnp.stack([x, -x], 2), jnp.unstack(x, axis=1), jnp.roll(x, 2, 1)),
        X,
    ),
    "a long list": (lambda x: lax.concatenate([x] * 150, 0), X[0, 0]),
    "an empty part": (lambda x: lax.concatenate([x[:0], x], 0) + x[:0].sum(), X),
    "padding": (
        lambda x: (
            lax.pad(x, 7.0, [(1, 2, 0), (-1, 1, 2), (0, -2, 1)]),
            lax.pad(x, x[0, 0, 0], [(1, 0, 1), (0, 0, 0), (-1, 3, 0)]),
            jnp.pad(x, 2, "reflect"),
            jnp.pad(x > 0, 1),
        ),
        X,
    ),
    "masks": (lambda x: (jnp.tril(x), jax.nn.one_hot(x.argmax(2), 6), jnp.eye(200)), X),
    "reductions": (
        lambda x: [f(x, a) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod) for a in (1, (0, 2), ())],
        X,
    ),
    "reductions at the edges": (
        lambda x: [f(x, 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)],
        np.float32([[-np.inf] * 3, [np.inf] * 3, [1, np.nan, np.nan], [2, 2, 1], [0, -1, -1]]),
    ),
    "reductions of integers": (
        lambda x: [f(x, 1) for f in (jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin)],
        integers(-128, 128, 4, 9, dtype=np.int8),
    ),
    "reductions of booleans": (
        lambda x: [f(x, 1) for f in (jnp.any, jnp.all, jnp.max, jnp.sum, jnp.argmax, jnp.argmin)],
        X[..., :2].reshape(20, 2) > 0,
    ),
    "running totals": (
        lambda x: [
            f(x, 1, reverse)
            for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
            for reverse in (False, True)
        ],
        X,
    ),
    "products": (
        lambda x, y: (x @ y, jnp.einsum("abc,abd->dbc", x, x), x[0, 0] @ y, jnp.outer(y, y[0])),
        X,
        normal(6, 3),
    ),
    "products of integers": (
        lambda x: (x @ x.T, jnp.dot(x, x.T, preferred_element_type=np.int32), x.astype(int) @ x.T),
        integers(-128, 128, 3, 7, dtype=np.int8),
    ),
    "a gradient": (jax.grad(lambda x: (jnp.tanh(x) * x).sum()), X),
    "convolutions": (
        lambda x, k: (
            conv(x, k, (1, 1), "SAME"),
            conv(x, k, (2, 3), "VALID"),
            conv(x, k[:1, :1], (2, 2), "SAME"),
            conv(x, k, (1, 2), [(-1, 4), (3, 0)], rhs_dilation=(2, 1)),
            lax.conv_transpose(x, k, (2, 2), "SAME"),
            conv(x, k[:, :, :2], (1, 1), "SAME", feature_group_count=2),
            conv(x, jnp.tile(k[:, :, :1, :4], 2), (2, 2), "SAME", feature_group_count=4),
            lax.conv(x.transpose(0, 3, 1, 2), k.transpose(3, 2, 0, 1), (2, 1), "SAME"),
            conv(x[:, 0], k[0], (2,), "SAME", ("NWC", "WIO", "NWC")),
            conv(x[None], k[None], (1, 2, 1), "SAME", ("NDHWC", "DHWIO", "NDHWC")),
        ),
        IMAGE,
        normal(3, 2, 4, 6),
    ),
    "a quantised convolution": (
        functools.partial(conv, strides=(1, 1), padding="SAME", preferred_element_type=np.int32),
        integers(-128, 128, 1, 5, 5, 3, dtype=np.int8),
        integers(-128, 128, 3, 3, 3, 2, dtype=np.int8),
    ),
    "pooling": (
        lambda x: [
            pool(x, init, combine, *window)
            for init, combine in ((-np.inf, lax.max), (np.inf, lax.min), (0, lax.add))
            for window in (
                ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
                ((1, 1, 2, 2), (1, 1, 2, 2)),
                ((2, 2, 1, 3), (1, 3, 2, 1), [(0, 0), (3, 1), (0, 0), (1, 1)]),
            )
        ],
        IMAGE,
    ),
    "pooling at the edges": (
        lambda x: pool(x, -np.inf, lax.max, (2,), (2,), [(0, 1)]),
        np.float32([-np.inf, -np.inf, np.nan, 1, np.inf, 2, -3]),
    ),
    "pooling by slices": (
        lambda x: (
            pool(x, -(2**31), lax.max, (2, 3), (1, 2), "SAME", window_dilation=(2, 1)),
            pool(x, 2**31 - 1, lax.min, (2, 2), (1, 1), base_dilation=(1, 2)),
            pool(x, 0, lax.add, (2, 2), (2, 2), "SAME"),
        ),
        integers(-9, 9, 5, 6),
    ),
    "gathers": (
        lambda x, i: (
            x[i],
            x[:, i, 1:4],
            x[i, :, i[0]],
            (x > 0)[i],
            jnp.take(x, i, 2),
            jnp.take(x, i, 1, mode="clip"),
            jnp.take_along_axis(x[:2], i[..., None], 1),
            jax.vmap(lambda table, j: lax.dynamic_slice(table, j[:2], (2, 3)), (1, 0), 2)(
                x[:, :2], i
            ),
        ),
        X,
        np.int32([[0, 3, -1], [9, 2, -7]]),
    ),
    "dynamic slices": (
        lambda x, i: (
            x[i],
            lax.dynamic_slice(x, (i, 0, i - 5), (2, 5, 3)),
            lax.dynamic_update_slice(x, -x[:2, :, :4], (i, i, i - 2)),
            lax.dynamic_update_slice(x > 0, x[:1] < 0, (i, 0, 0)),
        ),
        X,
        SCALAR,
    ),
    "scatters": (
        lambda x, i: (
            x.at[1].set(2.0),
            x.at[i[0], 1:3].add(x[0, :2]),
            x.at[i[1]].set(0.0),
            x.at[:, ::2].set(-x[:, ::2]),
            x.at[:, i].set(x[:, :3], unique_indices=True),
            x.at[i].mul(x[1:], unique_indices=True),
            x.at[i].subtract(x[1:], unique_indices=True),
            x.at[..., 0].max(0.0).at[..., 1].min(0.0),
            jax.vmap(lambda row, j: row.at[j].set(1.0))(x[:3], i),
        ),
        X,
        np.int32([2, 17, 0]),
    ),
    "scatters whose indices cannot repeat": (
        lambda x, i: (
            x.at[:, jnp.array([0, 3])].set(-1e9),
            x.at[jnp.array([3, -4, 9, 9])].add(x),
            x.at[jnp.array([0, 0, 1]), jnp.array([1, 2, 1])].max(0.0, mode="clip"),
            x.at[jnp.arange(4), i].set(1.0),
            x.at[i, 2, jnp.arange(4) + 1].add(1.0, mode="clip"),
            x.at[np.arange(4)[:, None], np.arange(5), i[:, None]].mul(2.0),
            jax.vmap(lambda rows: rows.at[jnp.arange(4), i].set(0.0))(x),
        ),
        X,
        np.int32([2, 2, -1, 17]),
    ),
    "signs": (lambda i: i.view(np.uint8), np.int8([-128, -1, 5])),
    "requantization": (lambda i: tosa.rescale(i, 0.3), integers(-999, 999, 8)),
    "the largest few": (
        lambda x, i: [
            lax.top_k(x, 3),
            lax.top_k(x, 2, axis=0),
            lax.top_k(i, 4),
            lax.top_k(i > 0, 2),
        ],
        X,
        np.int8([[-128, 3, -128, 3], [5, 127, 0, 5]]),
    ),
    "the largest of edge cases": (
        lambda x: lax.top_k(x, 8),
        np.float32([-np.inf, -0.0, 1, np.nan, 0, -np.inf, np.inf, np.nan]),
    ),
    "an uninitialised array": (lambda x: jnp.empty_like(x).at[:].set(x)[1:] + 1, X),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    assert_matches_jax(*ELEMENTWISE[name], atol=1e-37)


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural(name):
    assert_matches_jax(*STRUCTURAL[name])


def test_every_rule_has_a_case():
    cases = itertools.chain(ELEMENTWISE.values(), STRUCTURAL.values())
    traced = (jax.make_jaxpr(fn)(*args) for fn, *args in cases)
    used = {eqn.primitive.name for jaxpr in traced for eqn, _ in walk(jaxpr)}
    only_in_some_versions = {"empty", "log2", "one_minus_square"}
    need_a_mesh = {"reshard", "layout_constraint"}
    assert PRIMITIVES - used - only_in_some_versions - need_a_mesh == set()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (jnp.bfloat16, 3e-2)])
def test_half_precision(dtype, tolerance):
    def fn(x, kernel):
        y = conv(x, kernel, (1, 1), "SAME") / 4
        return jax.nn.softmax(y @ kernel[0, 0].T), jax.nn.softplus(y), x / (x * 1e-3)

    image, kernel = IMAGE.astype(dtype), normal(2, 2, 4, 3, dtype=dtype)
    assert_matches_jax(fn, image, kernel, rtol=tolerance, atol=tolerance)


def test_activations():
    names = "relu relu6 gelu silu elu selu celu softplus mish glu hard_swish leaky_relu softmax"
    names += " log_softmax standardize log_sigmoid soft_sign logsumexp"
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
    assert_matches_jax(each(exact_gelu, *(getattr(jax.nn, n) for n in names.split())), 4 * X)


AXIS = st.tuples(
    st.integers(1, 3),
    st.integers(1, 3),
    st.tuples(st.integers(-1, 4), st.integers(-1, 4)),
    st.integers(1, 2),
    st.integers(1, 2),
)


@settings(max_examples=12)
@given(st.tuples(AXIS, AXIS), st.sampled_from([1, 2, 4]))
def test_any_window(axes, groups):
    sizes, strides, padding, spacing, dilation = zip(*axes, strict=True)
    kernel = normal(*sizes, 4 // groups, 8)

    def fn(x):
        options = {"lhs_dilation": spacing, "rhs_dilation": dilation, "feature_group_count": groups}
        window = (1, *sizes, 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)]
        return conv(x, kernel, strides, padding, **options), pool(x, -np.inf, lax.max, *window)

    assert_matches_jax(fn, IMAGE)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quotients_and_roots_are_right_in_their_last_bit(dtype):
    wholes, y = (each.ravel().astype(dtype) for each in np.mgrid[1:45, 1:45])
    assert_matches_jax(lambda x, y: jnp.floor(x / y), wholes * y, y, rtol=0, atol=0)
    assert_matches_jax(lambda x: jnp.floor(jnp.sqrt(x)), wholes * y, rtol=0, atol=0)
    x, y = normal(4000, dtype=dtype), normal(4000, dtype=dtype, seed=1) + dtype(5)
    assert_matches_jax(lambda x, y: (x / y, jnp.sqrt(y)), x, y, rtol=0, atol=0)


def test_division_holds_at_the_ends_of_the_range():
    values = np.float32([*EDGES, 3e38, -2e38, 1e30, 3e-37])
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    assert_matches_jax(lambda x, y: (x / y, jnp.sqrt(x)), x, y, rtol=1e-6, atol=2e-38)
