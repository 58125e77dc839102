"""The TOSA validator beside Arm's tools, its growth, and the cost of exporting and of targets.

Arm's tools are commands, so their times include starting a process. `jaxguard validate` is timed
as a command too. Without `tosa-tools`, only jaxguard's rows are printed.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxguard as jg
from benchmarks import arm
from benchmarks.timing import interleaved, print_ratios
from jaxguard.tosa._format.graph import Attributes, Block, Operator, Region, TosaGraph, TosaValue
from jaxguard.tosa._format.reader import read_graph
from jaxguard.tosa._format.writer import write_graph


def chain(count):
    """Elementwise operators, each of which reads the one before."""
    names = [f"value{i}" for i in range(count + 1)]
    kinds = [("ADD", 2), ("TANH", 1), ("SUB", 2), ("ABS", 1)] * count
    operators = [
        Operator(kind, [names[i], names[0]][:arity], [names[i + 1]], Attributes(kind))
        for i, (kind, arity) in enumerate(kinds[:count])
    ]
    values = [TosaValue(name, "f32", (1, 8, 8, 4)) for name in names]
    block = Block("main", names[:1], names[-1:], values, operators)
    return write_graph(TosaGraph([Region("main", [block])]))


def network(layers):
    """Convolution and attention, with a different width in neighbouring layers."""
    random = np.random.default_rng(0)
    widths = [4 + layer % 13 for layer in range(layers + 1)]
    kernels = [random.random((3, 3, *pair), np.float32) for pair in pairwise(widths)]

    def apply(x):
        for kernel in kernels:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
            x = jax.nn.standardize(jax.nn.gelu(x))
            x += jax.nn.softmax(jnp.einsum("nhwc,nhvc->nhwv", x, x)) @ x
        return x

    return apply, jax.ShapeDtypeStruct((1, 8, 8, 4), np.float32)


def passes(process):
    assert process.returncode == 0, process.stderr


def validate(file):
    assert jg.tosa.validate(file).ok


def compare_validators(title, data, folder):
    arm.describe(data, folder)
    file = folder / "graph.tosa"
    command = [Path(sys.executable).with_name("jaxguard"), "validate", file]
    # With its bytecode cached, as it is once installed.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    rivals = {
        "jaxguard.tosa.validate": lambda: validate(file),
        "jaxguard validate": lambda: passes(subprocess.run(command, capture_output=True, env=env)),
    }
    if not arm.HOME:
        print_ratios(title, interleaved(rivals), "jaxguard validate")
        return
    rivals["tosa-translate + tosa-opt"] = lambda: passes(arm.validate_in_mlir(file))
    seconds = interleaved(rivals, rounds=5)
    print_ratios(f"{title}, against MLIR", seconds, "tosa-translate + tosa-opt")
    start = time.perf_counter()  # Once: it takes seconds.
    passes(
        arm.tool("tosa_reference_model", "--test_desc", folder / "desc.json", "--validate_only=1")
    )
    seconds["reference model"] = time.perf_counter() - start
    print_ratios(f"{title}, against the reference model", seconds, "reference model")


def show_growth():
    files = {count: chain(count) for count in (1_000, 10_000, 100_000)}
    seconds = interleaved({n: lambda data=data: validate(data) for n, data in files.items()}, 3)
    print("\nvalidate, as the graph grows")
    for count, median in seconds.items():
        print(f"  {count:7,} operators {median * 1e3:9.1f} ms {median / count * 1e6:6.2f} µs each")


def compare_targets():
    apply, x = network(24)

    def fresh():  # JAX keeps the trace of a function that it has seen.
        return lambda x: apply(x)

    rivals = {
        "jax.export": lambda: jax.export.export(jax.jit(fresh()))(x).serialize(),
        "tosa.export": lambda: jg.tosa.export(fresh(), x),
        **{
            f"check, target={target}": lambda target=target: jg.check(fresh(), x, target=target)
            for target in (None, "export", "tpu", "cuda", "tosa")
        },
    }
    print_ratios("24 layers, tracing included", interleaved(rivals, rounds=3), "jax.export")


def main():
    exported = jg.tosa.export(*network(240))
    count = len(read_graph(exported).regions[0].blocks[0].operators)
    with tempfile.TemporaryDirectory() as folder:
        compare_validators("a chain of 10,000 operators", chain(10_000), Path(folder))
        compare_validators(f"an exported network of {count:,} operators", exported, Path(folder))
    show_growth()
    compare_targets()


if __name__ == "__main__":
    main()
