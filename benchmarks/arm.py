"""Arm's TOSA tools, for tests and benchmarks. They run apart, because they abort on bad input."""

import importlib.util
import json
import subprocess
from pathlib import Path

import numpy as np

from jaxguard.tosa._format.reader import read_graph

_SPEC = importlib.util.find_spec("tosa_tools")
HOME = Path(next(iter(_SPEC.submodule_search_locations))) if _SPEC else None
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
