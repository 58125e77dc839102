"""`export_quantized`: between two roundings, the file stays within one step of JAX."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxguard as jg
from jaxguard.tosa import export, export_quantized
from tests.tosa.comparing import assert_runs_to, integers, normal, operators

SHAPE = (2, 6, 6, 4)
CODES = [integers(-128, 128, *SHAPE, dtype=np.int8, seed=seed) for seed in (0, 1)]
KERNEL = integers(-128, 128, 3, 3, 4, 4, dtype=np.int8)
BY_CHANNEL = np.float32([1, 0.5, 2, 0.7])


def dequantize(codes, scale=0.02, zero_point=3):
    return (codes.astype(np.float32) - zero_point) * scale


def quantize(x, scale=0.03, zero_point=-5):
    return jnp.round(x / scale + zero_point).astype(np.int8)


def conv(x, kernel, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout, **options)


def layer(codes):
    return conv(codes, KERNEL, preferred_element_type=np.int32) * (BY_CHANNEL * 4e-5) + 0.1


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")


def checked(fn, *args):
    """The export, and its results as JAX has them. The file gives what `simulate` gives."""
    exported = export_quantized(fn, *args)
    codes = [each.quantize(x) for each, x in zip(exported.inputs, args, strict=True)]
    results = list(map(np.asarray, exported.simulate(*codes)))
    assert jg.tosa.validate(exported.data, "PRO-INT").ok
    assert_runs_to(exported.data, codes, results)
    return exported, [each.dequantize(x) for each, x in zip(exported.outputs, results, strict=True)]


def assert_within_a_step(fn, *args):
    exported, [result] = checked(fn, *args)
    difference = np.abs(result - np.asarray(jax.jit(fn)(*args), np.float32))
    assert difference.max() <= 1
    return exported, difference


STEPS = [
    lambda x, y, random: x * random.normal(size=4).astype("f") + random.normal(size=4).astype("f"),
    lambda x, y, random: x * np.float32([1, 0, 1e-9, -1e-9]) + np.float32([0, 0.3, -0.7, 50]),
    lambda x, y, random: 0.4 - x / random.uniform(0.5, 2, (6, 1, 1)).astype("f"),
    lambda x, y, random: jnp.clip(x, *sorted(random.normal(size=2).tolist())),
    lambda x, y, random: jax.nn.relu(x),
    lambda x, y, random: x + y,
    lambda x, y, random: jax.nn.relu6(y) - x,
    lambda x, y, random: jnp.maximum(x, y),
    lambda x, y, random: pool(x, -np.inf, lax.max),
    lambda x, y, random: pool(x, 0.0, lax.add) / 4,
    lambda x, y, random: jnp.broadcast_to(x.mean((1, 2), keepdims=True), SHAPE),
    lambda x, y, random: jnp.concatenate([x[..., :1], y[..., 1:]], -1).swapaxes(1, 2),
    lambda x, y, random: jnp.pad(x[:, 1:], [(0, 0), (1, 0), (0, 0), (0, 0)], constant_values=0.3),
    lambda x, y, random: x[:, np.int32([5, 0, 0, 2, 4, 1])],
]
ACTIVATIONS = [lambda x: x, lambda x: x, jax.nn.gelu, jax.nn.hard_swish, jnp.tanh, jnp.abs]


def random_model(seed):
    def fn(*codes):
        random = np.random.default_rng(seed)
        x, y = (layer(each) if random.random() < 0.6 else dequantize(each) for each in codes)
        for step in random.choice(STEPS, random.integers(1, 5)):
            x = step(x, y, random)
        x = random.choice(ACTIVATIONS)(x)
        return quantize(x, random.uniform(0.01, 0.05), int(random.integers(-128, 64)))

    return fn


@settings(max_examples=6)
@given(st.integers(0, 2**32))
def test_any_floats_between_two_roundings_stay_within_a_step(seed):
    assert_within_a_step(random_model(seed), *CODES)


def with_zero_point(codes):
    def product(x):
        return conv(x, KERNEL, preferred_element_type=np.int32)

    return (product(codes) - product(jnp.full(SHAPE, -7, np.int8))) * 4e-5


def fake_quantized(x):
    return (jnp.clip(jnp.round(x / 0.03) + 100, 0, 255) - 100) * 0.03


def straight_through(x):
    return x + lax.stop_gradient(dequantize(quantize(x)) - x)


def over_layers(codes):
    return lax.scan(lambda x, gain: (x * gain + 0.1, None), layer(codes), BY_CHANNEL)[0]


WEIGHTS = dequantize(KERNEL, BY_CHANNEL * 1e-3, 0)
CASES = {
    "a layer": (lambda q: jax.nn.relu(layer(q)), "CONV2D RESCALE CLAMP"),
    "a zero point as a second convolution": (with_zero_point, "CONV2D RESCALE"),
    "dequantized operands": (lambda q: conv(dequantize(q), WEIGHTS), "CONV2D RESCALE"),
    "rounding that stays in floats": (
        lambda q: fake_quantized(dequantize(q)) @ WEIGHTS[0, 0],
        "TABLE CONV2D RESCALE",
    ),
    "rounding for training": (
        lambda q: conv(straight_through(dequantize(q)), WEIGHTS),
        "TABLE CONV2D RESCALE",
    ),
    "pooling after the rounding": (
        lambda q: pool(layer(q), -np.inf, lax.max),
        "CONV2D RESCALE MAX_POOL2D",
    ),
    "dead and negative channels": (
        lambda q: layer(q) * np.float32([1, 0, 1e-12, -1]) + np.float32([0, 3, -3, 0]),
        "CONV2D RESCALE DEPTHWISE_CONV2D RESCALE",
    ),
    "normalizing": (lambda q: dequantize(q) - BY_CHANNEL, "DEPTHWISE_CONV2D RESCALE"),
    "an activation": (lambda q: jax.nn.silu(layer(q)), "CONV2D RESCALE TABLE"),
    "a scan over layers": (over_layers, "CONV2D RESCALE"),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    fn, expected = CASES[name]
    exported, difference = assert_within_a_step(lambda q: quantize(fn(q)), CODES[0])
    assert operators(exported.data) == expected.split()
    assert difference.mean() < (0.2 if "TABLE" in expected else 0.01)


MOVES = {
    "flattened": lambda x: x.reshape(2, 1, 1, -1)[..., :4],
    "transposed": lambda x: x.swapaxes(1, 2),
    "padded": lambda x: jnp.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)]),
    "joined": lambda x: jnp.concatenate([x[:, 3:], x[:, :3]], 1),
    "pooled": lambda x: pool(x, -np.inf, lax.max),
}


@pytest.mark.parametrize("name", MOVES)
def test_an_unrounded_average_can_be_moved_on_its_way_to_a_product(name):
    def fn(codes):  # qwix does not round between `avg_pool` and the next layer.
        average = pool(dequantize(codes), 0.0, lax.add) / 4
        return quantize(conv(MOVES[name](average), WEIGHTS))

    _, difference = assert_within_a_step(fn, CODES[0])
    assert difference.mean() < 0.01


def test_what_takes_several_operators():
    def fn(a, b):
        return jnp.stack(
            [
                quantize(jax.nn.sigmoid(layer(a) * 3), 1 / 256, -128),
                quantize(pool(jax.nn.gelu(layer(a)), 0.0, lax.add) / 4),
                quantize(conv(pool(dequantize(a), 0.0, lax.add) / 4, WEIGHTS)),
                quantize(jnp.tanh(pool(dequantize(a), 0.0, lax.add)) + layer(b)),
                quantize(layer(a) * dequantize(b)),
                quantize(jnp.where(b > 0, layer(a), 0.5)),
                quantize(jnp.asarray(BY_CHANNEL)[b & 3] + layer(a)),
                jnp.floor(layer(a) * 20 + 0.5).clip(-128, 127).astype(np.int8),
                (layer(a) * 20).astype(np.int8),
                jnp.round(layer(a) * 900).astype(np.int16),
                jnp.round(layer(a) * 50).astype(np.uint8),
            ],
            dtype=np.int32,
        )

    assert_within_a_step(fn, *CODES)


def test_a_function_of_8_bits_is_one_exact_table():
    def fn(codes):
        x = dequantize(codes)
        return quantize(x * dequantize(quantize(jax.nn.sigmoid(x), 1 / 256, -128), 1 / 256, -128))

    exported, difference = assert_within_a_step(fn, CODES[0])
    assert (operators(exported.data), difference.max(), exported.report.findings) == (
        ["TABLE"],
        0,
        (),
    )


def test_a_curve_may_have_more_steps_than_the_stack_has_frames():
    def fn(codes):
        x = dequantize(codes)
        for _ in range(sys.getrecursionlimit()):
            x = lax.abs(x)
        return quantize(x)

    assert operators(export_quantized(fn, CODES[0]).data) == ["TABLE"]


def test_float_inputs_and_results_get_scales_and_the_bound_is_told():
    def fn(x):
        codes = quantize((x - BY_CHANNEL) / BY_CHANNEL)
        return layer(codes), dequantize(codes)

    x = normal(*SHAPE)
    exported, results = checked(fn, x)
    wide, narrow = exported.outputs
    assert (wide.dtype, narrow.dtype, narrow.zero_point, narrow.error) == (np.int32, np.int8, 3, 0)
    assert 0 < wide.error < 1e-6
    for result, expected in zip(results, fn(x), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)
    rounding, output = exported.report.findings
    assert (rounding.kind, rounding.source.function) == ("requantized", "quantize")
    assert "by 1" in rounding.message
    assert output.path == "result.0"
    with pytest.raises(TypeError, match=r"x must be int8\[2, 6, 6, 4\], not float32"):
        exported.simulate(x)
    with pytest.raises(ValueError, match="NaN"):
        exported.inputs[0].quantize(x * np.nan)


def test_export_itself_stays_exact_and_names_the_way():
    with pytest.raises(jg.GuardError, match=r"export_quantized.*at most 1"):
        export(lambda q: quantize(layer(q)), CODES[0], target="PRO-INT")


def through_a_reference(x):
    reference = jax.new_ref(quantize(x))
    reference[0] = reference[1]
    return reference[...]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: conv(x, WEIGHTS), "read before it is quantized"),
        (lambda x: quantize(x, abs(x).max() / 127), "read before it is quantized|no integer form"),
        (lambda x: quantize(x) + quantize(x, 0.5), "more than one way"),
        (lambda x: x + layer(quantize(x)), "read before it is quantized"),
        (lambda x: conv(dequantize(quantize(x)), normal(3, 3, 4, 4)), "weights are not int8"),
        (lambda x: conv(layer(quantize(x)), WEIGHTS), "not int8 with one constant scale"),
        (lambda x: jax.nn.softmax(layer(quantize(x))), "div of floats"),
        (lambda x: layer(quantize(x)).argmax(), "argmax of floats"),
        (lambda x: quantize(jnp.sign(layer(quantize(x)))), "too steep"),
        (lambda x: jnp.log(layer(quantize(x))), "log is not finite"),
        (lambda x: quantize(layer(quantize(x)).astype(jnp.bfloat16) * 3), "bfloat16"),
        (lambda x: quantize(layer(quantize(x)), 1e-9), "32 bits cannot hold"),
        (through_a_reference, "no operator for new_ref"),
    ],
)
def test_what_has_no_bound_is_refused_at_its_line(fn, message):
    with pytest.raises(jg.GuardError, match=message) as raised:
        export_quantized(fn, normal(*SHAPE))
    assert [finding.source.file for finding in raised.value.findings] == [__file__]
