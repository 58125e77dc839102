"""Integer models as people write them in JAX become the operators that an NPU has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxguard.tosa import rescale
from tests.tosa.comparing import assert_matches_jax, integers, operators


def codes(*shape, seed=0):
    return integers(-128, 128, *shape, dtype=np.int8, seed=seed)


def centered(x, zero_point=0):
    return x.astype(np.int32) - zero_point


def conv(x, kernel, padding="SAME", strides=(1, 1), layout="NHWC", **options):
    numbers = (layout, "HWIO", layout)
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=numbers, **options
    )


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def channels_first(x, scale):
    total = conv(centered(x), centered(KERNEL[:, :, :3]), layout="NCHW") + BIAS[:, None, None]
    return jnp.maximum(rescale(total, scale), 0)


def activation(x):
    y = jax.nn.gelu((x.astype(np.float32) - 3) * 0.037)
    return jnp.round(y / 0.021 - 100).clip(-128, 127).astype(np.int8)


IMAGE, KERNEL, MATRIX = codes(2, 5, 6, 4), codes(3, 3, 4, 3), codes(4, 3)
BIAS, PIXELS = integers(-9999, 9999, 3), IMAGE.view(np.uint8)
SCALES = np.float32([1e-3, 2e-3, 3e-3])
EVERY_CODE = np.arange(-128, 128, dtype=np.int8)
EDGES = [(0, 0), (1, 1), (1, 1), (0, 0)]

CASES = {
    "a layer": (
        lambda x: rescale(conv(centered(x, -7), centered(KERNEL, 3)) + BIAS, 1e-3).clip(0, 99),
        [IMAGE],
        "CONV2D RESCALE CLAMP",
    ),
    "clipping before the rescaling": (
        lambda x: (
            rescale(jax.nn.relu(conv(centered(x), centered(KERNEL))), SCALES, zero_point=-9),
            rescale(conv(centered(x), centered(KERNEL)).clip(-500, 6000), 1e-2),
            rescale(jnp.minimum(conv(centered(x), centered(KERNEL)), 6000), SCALES),
        ),
        [IMAGE],
        "CONV2D RESCALE CLAMP CONV2D RESCALE CLAMP CONV2D MINIMUM RESCALE",
    ),
    "two layers with channels first": (
        lambda x: channels_first(channels_first(x, SCALES[:, None, None]), 1e-3),
        [codes(1, 3, 4, 5)],
        "TRANSPOSE CONV2D RESCALE CLAMP CONV2D RESCALE CLAMP TRANSPOSE",
    ),
    "a layer of int8 operands": (
        lambda x: BIAS + conv(x, KERNEL, preferred_element_type=np.int32) - 5,
        [IMAGE],
        "CONV2D",
    ),
    "uint8 pixels": (
        lambda x: conv(centered(x, 114), centered(KERNEL), strides=(2, 2)),
        [PIXELS],
        "RESCALE CONV2D",
    ),
    "padding with the zero point": (
        lambda x: conv(jnp.pad(centered(x, 9), EDGES), centered(KERNEL), "VALID"),
        [IMAGE],
        "PAD CONV2D",
    ),
    "transposed": (
        lambda x: conv(centered(x, 9), centered(KERNEL), EDGES[1:3], lhs_dilation=(2, 1)),
        [IMAGE],
        "PAD SLICE CONV2D",
    ),
    "depthwise, with channels first": (
        lambda x: (
            conv(centered(x, 9), centered(KERNEL[:, :, :1]), layout="NCHW", feature_group_count=3)
            + BIAS[:, None, None]
        ),
        [codes(1, 3, 4, 3)],
        "TRANSPOSE DEPTHWISE_CONV2D TRANSPOSE",
    ),
    "an addend that is no bias": (
        lambda x: conv(centered(x), centered(KERNEL)) + BIAS[:, None],
        [codes(1, 3, 3, 4)],
        "CONV2D ADD",
    ),
    "a sum with a second reader": (
        lambda x: (y := conv(centered(x), centered(KERNEL)), y + BIAS),
        [IMAGE],
        "CONV2D ADD",
    ),
    "dense": (lambda x: centered(x, 127) @ centered(MATRIX, -128) + BIAS, [IMAGE], "CONV2D"),
    "dense from the left": (
        lambda x: centered(MATRIX.T, 2) @ centered(x, -3) + BIAS,
        [codes(4)],
        "CONV2D",
    ),
    "a product of two activations": (
        lambda x, y: centered(x, 5) @ centered(y, -9),
        [codes(2, 3, 4), codes(2, 4, 5)],
        "MATMUL",
    ),
    "pooling": (
        lambda x: (
            pool(x, np.int8(-128), lax.max),
            rescale(pool(centered(x, 5), 0, lax.add), 1 / 6),
        ),
        [IMAGE],
        "MAX_POOL2D DEPTHWISE_CONV2D RESCALE",
    ),
    "global pooling": (lambda x: centered(x, -128).sum((1, 2)), [IMAGE], "DEPTHWISE_CONV2D"),
    "addition": (
        lambda x, y: rescale(
            rescale(centered(x, 4), 2**19, dtype="int32")
            + rescale(y, 0.7 * 2**19, input_zero_point=-9, dtype="int32"),
            0.6 / 2**19,
        ),
        [IMAGE, codes(*IMAGE.shape, seed=1)],
        "RESCALE RESCALE ADD RESCALE",
    ),
    "an activation in floats": (activation, [EVERY_CODE], "TABLE"),
    "a scalar": (lambda x: jnp.maximum(rescale(x, 0.5), 0), [np.int8(-3)], "RESCALE CLAMP"),
    "a table": (lambda x: jnp.asarray(codes(256))[centered(x, -128)], [IMAGE], "TABLE"),
    "a table of pixels": (lambda x: jnp.take(codes(200), x), [PIXELS], "TABLE"),
    "pixels to int8 and back": (
        lambda x, y: (centered(x, 128).astype(np.int8), centered(y, -128).astype(np.uint8)),
        [PIXELS, IMAGE],
        "RESCALE RESCALE",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_and_results(name):
    fn, args, expected = CASES[name]
    assert operators(assert_matches_jax(fn, *args, target="PRO-INT")) == expected.split()


def test_what_does_not_fit_8_bits_stays_exact():
    def fn(x, y):
        return (
            centered(x, 200) @ centered(MATRIX),
            (centered(x) * 2) @ centered(MATRIX),
            (centered(x) + centered(y)).sum((1, 2)),
            centered(x, 3).sum((0, 3)),
            jnp.maximum(x, np.int8([1, 2, 3, 4])),
        )

    assert_matches_jax(fn, IMAGE, codes(*IMAGE.shape, seed=1), target="PRO-INT")


def test_uint8_is_unsigned_in_every_kind_of_operator():
    def fn(x, y, z):
        return [
            *(x + y, x - y, x * y, lax.div(x, y), lax.rem(x, y), x > y, jnp.maximum(x, y), x ^ y),
            *(x >> (y & 7), jnp.where(x < y, x, y), -(x + y), (x + y).astype(np.int16)),
            *(x.max(1), x.argmin(2), lax.cumsum(x, 1), pool(x, np.uint8(0), lax.max)),
            *(
                x[0, y[0, 0, 0] & 3],
                jnp.concatenate([x, y]),
                x.astype(np.float16),
                z.astype(np.uint8),
            ),
        ]

    floats = np.float32([-3, 0.9, 127.5, 200.9, 255.5, 1e9, np.nan])
    assert_matches_jax(fn, PIXELS, codes(*IMAGE.shape, seed=1).view(np.uint8), floats)


def test_pixels_reach_a_float_model_without_the_integer_profile():
    assert_matches_jax(lambda x: x.astype(np.float32) / 255, PIXELS, target="PRO-FP")
