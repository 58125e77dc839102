"""Arm's TOSA tools, for tests and benchmarks. They run apart, because they abort on bad input."""

import csv
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxguard.tosa._format.reader import read_graph

_SPEC = importlib.util.find_spec("tosa_tools")
HOME = Path(next(iter(_SPEC.submodule_search_locations))) if _SPEC else None
HAS_VELA = importlib.util.find_spec("ethosu") is not None
_VALIDATING_PASSES = (
    "--tosa-attach-target=specification_version=1.0 profiles=pro_int,pro_fp level=8k"
    " extensions=controlflow,bf16",
    "--tosa-validate=strict-op-spec-alignment",
)


def tool(name, *arguments, **options):
    command = [HOME / "bin" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, check=False, **options)


def describe(data, folder):
    """Write a graph, and the description that the reference model asks for."""
    block = read_graph(data).regions[0].blocks[0]
    description = {
        "tosa_file": "graph.tosa",
        "ifm_name": block.inputs,
        "ifm_file": [f"{name}.npy" for name in block.inputs],
        "ofm_name": block.outputs,
        "ofm_file": [f"{name}.npy" for name in block.outputs],
    }
    (folder / "graph.tosa").write_bytes(data)
    (folder / "desc.json").write_text(json.dumps(description))
    return description


def run_reference_model(data, inputs, folder):
    description = describe(data, folder)
    for file, array in zip(description["ifm_file"], inputs, strict=True):
        np.save(folder / file, array)
    done = tool("tosa_reference_model", "--test_desc", folder / "desc.json", text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [np.load(folder / file) for file in description["ofm_file"]]


def validate_in_mlir(file, *options):
    module = file.with_suffix(".mlir")
    tool("tosa-translate", "--deserialize", file, "-o", module, *options).check_returncode()
    return tool("tosa-opt", module, *_VALIDATING_PASSES, "--emit-bytecode")


class Compiled(NamedTuple):
    """What Vela made of a graph. The cycles and the memory are its estimates."""

    cpu_operators: int
    npu_operators: int
    cycles: int
    sram_kib: float


def compile_with_vela(data, folder, accelerator="ethos-u55-128"):
    file = folder / "graph.tosa"
    file.write_bytes(data)
    options = ["--accelerator-config", accelerator, "--output-dir", folder]
    command = [sys.executable, "-m", "ethosu.vela", file, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = dict(re.findall(r"(CPU|NPU) operators = (\d+)", done.stdout))
    with next(folder.glob("graph_summary_*.csv")).open() as table:
        summary = next(csv.DictReader(table))
    cycles, sram = int(float(summary["cycles_total"])), float(summary["sram_memory_used"])
    return Compiled(int(counts["CPU"]), int(counts["NPU"]), cycles, sram)
