"""On the graphs that Arm's generator labels valid or invalid, the verdicts agree."""

import json
import subprocess
import sys

import pytest

from benchmarks import arm
from jaxguard import tosa
from jaxguard.tosa._target import EXTENSIONS
from jaxguard.tosa._validator.operators import OPERATORS

pytestmark = pytest.mark.skipif(not arm.HOME, reason="Arm's tosa-tools is not installed")

NOT_GENERATED = {"CUSTOM", "VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE"}
# Left to itself, the generator makes tens of thousands of graphs. It makes a valid sum of floats
# only if that has at least 1,000 results.
FEW = "--tensor-dim-range 2,6 --target-rank 2"
ONE_WINDOW = " --max-conv-stride 1 --max-conv-padding 0 --max-conv-dilation 1"
OPTIONS = {
    "AVG_POOL2D MAX_POOL2D": "--target-shape 1,24,24,2 --target-dtype int8 fp16"
    " --max-pooling-kernel 2 --max-pooling-stride 1 --max-pooling-padding 0",
    "CONV2D DEPTHWISE_CONV2D TRANSPOSE_CONV2D": "--target-shape 1,24,24,2 --conv-kernel 2,2"
    " --target-dtype int8 fp32" + ONE_WINDOW,
    "CONV3D": "--target-shape 1,3,3,3,2 --conv-kernel 2,1,2 --target-dtype int16" + ONE_WINDOW,
    "FFT2D RFFT2D": "--target-shape 2,32,32",
    "MATMUL GATHER SCATTER": "--tensor-dim-range 2,6",
    "RESIZE": "--target-shape 1,5,5,2 --target-dtype int8 --max-resize-output-dim 64",
    "CONCAT": "--target-shape 9,9 --target-dtype fp32",
    "CONST_SHAPE": "",
    "PAD RESCALE RESHAPE SLICE TILE TRANSPOSE": FEW + " --target-dtype int16",
}
OPTIONS[" ".join(sorted(set(OPERATORS) - NOT_GENERATED - {*" ".join(OPTIONS).split()}))] = FEW

# The generator calls these valid, and TOSA 1.0 does not. docs/reference/tosa.md gives the reasons.
DISAGREEMENTS = {
    ("CONST_SHAPE", "SHAPE", "graph_io_must_be_tensor"),
    ("GATHER", "BOOL", "unsupported_type_profile"),
    ("SCATTER", "BOOL", "unsupported_type_profile"),
}


def generate(operators, options, folder):
    command = [sys.executable, "-m", "tosa_tools.generator.tosa_verif_build_tests", "-o", folder]
    command += ["--filter", f"^({'|'.join(operators).lower()})$", "--tosa-version", "1.0"]
    command += [
        "--extension",
        *(f"tosa-{name.lower()}" for name in EXTENSIONS if "DYN" not in name),
    ]
    command += ["--test-type", "both", "--no-special-tests", *options.split()]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    return sorted(folder.glob("*/*/desc.json"))


@pytest.mark.parametrize("names", OPTIONS, ids=lambda names: names.split()[0])
def test_verdicts_agree(names, tmp_path):
    labels, disagreements = set(), set()
    for path in generate(names.split(), OPTIONS[names], tmp_path):
        case = json.loads(path.read_text())
        operator, is_valid = case["test_details"]["operator"], not case["expected_failure"]
        labels.add((operator, is_valid))
        report = tosa.validate(path.with_name(case["tosa_file"]))
        if report.ok != is_valid:
            reason = report.errors[0].kind if is_valid else path.parent.name
            disagreements.add((operator, case["test_details"]["output_types"][0], reason))
    assert disagreements <= DISAGREEMENTS
    always_valid = {(name, False) for name in ("CONST", "CONST_SHAPE", "IDENTITY")}
    assert {
        (name, label) for name in names.split() for label in (True, False)
    } - labels <= always_valid


def test_the_sample_models_are_valid_drafts():
    samples = sorted(arm.HOME.glob("assets/**/*.tosa"))
    assert len(samples) >= 7
    for sample in samples:
        assert [finding.kind for finding in tosa.validate(sample).findings] == ["draft_version"]
