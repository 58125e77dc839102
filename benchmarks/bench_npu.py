"""Vela's estimates for three int8 convolutions: written by hand in TOSA, and exported in each way.

These are a compiler's counts for an Ethos-U55, not times. It needs ethos-u-vela, and qwix for the
rows that name it.
"""

import tempfile
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxguard as jg
from benchmarks import arm
from jaxguard.tosa._format.graph import Attributes, Block, Operator, Region, TosaGraph, TosaValue
from jaxguard.tosa._format.writer import write_graph

IMAGE = jax.ShapeDtypeStruct((1, 32, 32, 3), np.int8)
WIDTHS = (3, 16, 32, 32)
_random = np.random.default_rng(0)
KERNELS = [_random.integers(-127, 128, (3, 3, *pair), np.int8) for pair in pairwise(WIDTHS)]
BIASES = [_random.integers(-999, 999, width, np.int32) for width in WIDTHS[1:]]
MULTIPLIERS = [_random.integers(64, 128, width, np.int32) for width in WIDTHS[1:]]
SHIFT = 16


def by_hand():
    """CONV2D with its bias, RESCALE by channel and CLAMP, three times."""
    values, operators = [TosaValue("0", "i8", IMAGE.shape)], []

    def emit(kind, inputs, dtype, shape, data=b"", **fields):
        values.append(TosaValue(str(len(values)), dtype, shape, data))
        attributes = Attributes(kind, tuple(fields.items()))
        operators.append(Operator(kind, inputs, [values[-1].name], attributes))
        return values[-1].name

    def constant(array):
        return emit("CONST", [], f"i{8 * array.itemsize}", array.shape, array.tobytes())

    window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), "acc_type": "i32"}
    rounding = {"scale32": True, "rounding_mode": "SINGLE_ROUND", "per_channel": True}
    x, zero, wide_zero = "0", constant(np.int8([0])), constant(np.int32([0]))
    for kernel, bias, multiplier in zip(KERNELS, BIASES, MULTIPLIERS, strict=True):
        shape = (*IMAGE.shape[:3], len(bias))
        weights = constant(kernel.transpose(3, 0, 1, 2)), constant(bias)
        x = emit("CONV2D", [x, *weights, zero, zero], "i32", shape, **window)
        scale = constant(multiplier << 24), constant(np.full(len(bias), SHIFT + 24, np.int8))
        x = emit("RESCALE", [x, *scale, wide_zero, zero], "i8", shape, **rounding)
        x = emit("CLAMP", [x], "i8", shape, min_val=b"\x00", max_val=b"\x7f", nan_mode="PROPAGATE")
    return write_graph(TosaGraph([Region("main", [Block("main", ["0"], [x], values, operators)])]))


def in_jax(requantize):
    def network(x):
        for kernel, bias, multiplier in zip(KERNELS, BIASES, MULTIPLIERS, strict=True):
            layout = ("NHWC", "HWIO", "NHWC")
            total = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=layout, preferred_element_type=np.int32
            )
            x = jnp.maximum(requantize(total + bias, multiplier), 0)
        return x

    return network


def with_rescale():
    network = in_jax(lambda total, multiplier: jg.tosa.rescale(total, multiplier / 2**SHIFT))
    return jg.tosa.export(network, IMAGE, target="PRO-INT")


def with_floats():
    network = in_jax(lambda total, by: jnp.round(total * np.float32(by / 2**SHIFT)).astype(np.int8))
    return jg.tosa.export_quantized(network, IMAGE).data


def with_qwix(is_odml):
    import flax.linen as nn
    import qwix

    model = nn.Sequential([f for width in WIDTHS[1:] for f in (nn.Conv(width, (3, 3)), nn.relu)])
    key, data_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(data_key, IMAGE.shape)
    params = model.init(key, x)["params"]
    rules = [qwix.QtRule(weight_qtype="int8", act_qtype="int8", act_static_scale=True)]
    observing = qwix.OdmlQatProvider(rules) if is_odml else qwix.QtProvider(rules)
    _, state = qwix.quantize_model(model, observing).apply({"params": params}, x, mutable=True)
    stats = state["quant_stats"]
    if is_odml:
        converted = qwix.quantize_model(model, qwix.OdmlConversionProvider(rules, params, stats))
        return jg.tosa.export_quantized(lambda x: converted.apply({"params": params}, x), x).data

    converted = qwix.quantize_model(model, qwix.PtqProvider(rules))
    params = qwix.quantize_params(params, jax.eval_shape(converted.init, key, x)["params"], stats)

    def network(x):  # This provider leaves the result in floats.
        return jnp.round(converted.apply({"params": params}, x) * 32).astype(np.int8)

    return jg.tosa.export_quantized(network, x).data


def compiled(data):
    with tempfile.TemporaryDirectory() as folder:
        return arm.compile_with_vela(data, Path(folder))


def main():
    if not arm.HAS_VELA:
        print("ethos-u-vela is not installed")
        return
    files = {"by hand": by_hand(), "rescale": with_rescale(), "rounded floats": with_floats()}
    try:
        files |= {"qwix, PTQ": with_qwix(is_odml=False), "qwix, ODML": with_qwix(is_odml=True)}
    except ImportError as error:
        print(f"without qwix: {error}")
    results = {name: compiled(data) for name, data in files.items()}
    for name, (on_cpu, on_npu, cycles, sram) in results.items():
        print(
            f"  {name:15} {cycles:8,} cycles {cycles / results['by hand'].cycles:5.2f}x"
            f" {sram:6.1f} KiB of SRAM, {on_npu} operators on the NPU and {on_cpu} on the CPU"
        )


if __name__ == "__main__":
    main()
