"""Every operator has a valid use, and each of its rules a use that breaks it."""

import numpy as np
import pytest

from jaxguard.tosa._format.graph import Attributes
from jaxguard.tosa._validator.operators import OPERATORS
from tests.tosa.graphs import block, conv, findings, only_finding, pool

NAN = {"nan_mode": "PROPAGATE"}
AXIS = {"axis": 1}
RESCALE = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
ZEROS = "z:f32[1]=0 z"
FLOAT_UNARY = "ABS CEIL COS ERF EXP FLOOR IDENTITY LOG RECIPROCAL RSQRT SIGMOID SIN TANH"
INT_BINARY = "ADD SUB INTDIV BITWISE_AND BITWISE_OR BITWISE_XOR ARITHMETIC_RIGHT_SHIFT"
INT_BINARY += " LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT"


def bounds(low, high):
    return NAN | {"min_val": np.float32(low).tobytes(), "max_val": np.float32(high).tobytes()}


USES = {
    **{name: ("x:f32[2,3] -> y:f32[2,3]", {}) for name in FLOAT_UNARY.split()},
    **{name: ("x:i32[2,1] w:i32[1,3] -> y:i32[2,3]", {}) for name in INT_BINARY.split()},
    **{f"LOGICAL_{n}": ("x:bool[2] w:bool[1] -> y:bool[2]", {}) for n in ("AND", "OR", "XOR")},
    **{n: ("x:f16[2] w:f16[2] -> y:bool[2]", {}) for n in ("EQUAL", "GREATER", "GREATER_EQUAL")},
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), ("x:bf16[2] w:bf16[2] -> y:bf16[2]", NAN)),
    **{f"REDUCE_{n}": ("x:bool[2,3] -> y:bool[2,1]", AXIS) for n in ("ALL", "ANY")},
    **{f"REDUCE_{n}": ("x:f32[2,3] -> y:f32[2,1]", AXIS | NAN) for n in ("MAX", "MIN")},
    **{f"REDUCE_{n}": ("x:f32[2,3] -> y:f32[2,1]", AXIS) for n in ("SUM", "PRODUCT")},
    **{name: ("x:i32[2] -> y:i32[2]", {}) for name in ("CLZ", "BITWISE_NOT")},
    "ARGMAX": ("x:f32[2,3] -> y:i32[2]", AXIS | NAN),
    "AVG_POOL2D": (f"x:f32[1,4,6,3] {ZEROS} -> y:f32[1,2,3,3]", pool(acc_type="f32")),
    "CAST": ("x:i8[2] -> y:f16[2]", {}),
    "CLAMP": ("x:f32[2] -> y:f32[2]", bounds(0, 6)),
    "CONCAT": ("x:f32[2,3] w:f32[2,4] -> y:f32[2,7]", AXIS),
    "CONV2D": (f"x:f32[1,5,5,3] w:f32[4,3,2,3] b:f32[4] {ZEROS} -> y:f32[1,3,4,4]", conv()),
    "CONV3D": (
        f"x:f32[1,5,5,5,3] w:f32[4,1,3,2,3] b:f32[1] {ZEROS} -> y:f32[1,3,2,6,4]",
        conv(pad=(0, 0, 0, 0, 1, 2), stride=(2, 2, 1), dilation=(1, 1, 2)),
    ),
    "DEPTHWISE_CONV2D": (
        f"x:f32[1,5,5,3] w:f32[3,3,3,2] b:f32[6] {ZEROS} -> y:f32[1,3,3,6]",
        conv(),
    ),
    "FFT2D": ("x:f32[1,4,8] w:f32[1,4,8] -> v:f32[1,4,8] y:f32[1,4,8]", {}),
    "GATHER": ("x:f32[2,5,3] i:i32[2,4] -> y:f32[2,4,3]", {}),
    "LOGICAL_NOT": ("x:bool[2] -> y:bool[2]", {}),
    "MATMUL": ("x:i8[1,2,3] w:i8[1,3,4] z:i8[1]=5 z -> y:i32[1,2,4]", {}),
    "MAX_POOL2D": ("x:f32[1,4,6,3] -> y:f32[1,2,3,3]", pool() | NAN),
    "MUL": ("x:f32[2] w:f32[2] s:i8[1]=0 -> y:f32[2]", {}),
    "NEGATE": (f"x:f32[2] {ZEROS} -> y:f32[2]", {}),
    "PAD": ("x:f32[2,3] p:shape=1,0,2,2 c:f32[1]=7 -> y:f32[3,7]", {}),
    "POW": ("x:f32[2] w:f32[2] -> y:f32[2]", {}),
    "RESCALE": ("x:i32[2,3] m:i32[1]=9 s:i8[1]=31 z:i32[1]=0 o:i8[1]=3 -> y:i8[2,3]", RESCALE),
    "RESHAPE": ("x:f32[2,3] s:shape=3,2 -> y:f32[3,2]", {}),
    "RESIZE": (
        "x:f32[1,3,3,1] s:shape=2,1,4,2 o:shape=0,0 b:shape=1,0 -> y:f32[1,6,5,1]",
        {"mode": "BILINEAR"},
    ),
    "REVERSE": ("x:f32[2,3] -> y:f32[2,3]", AXIS),
    "RFFT2D": ("x:f32[1,4,8] -> v:f32[1,4,5] y:f32[1,4,5]", {}),
    "SCATTER": ("x:f32[2,5,3] i:i32[2,4] w:f32[2,4,3] -> y:f32[2,5,3]", {}),
    "SELECT": ("c:bool[1] x:i8[2] w:i8[1] -> y:i8[2]", {}),
    "SLICE": ("x:f32[4,5] a:shape=1,2 n:shape=3,2 -> y:f32[3,2]", {}),
    "TABLE": (f"x:i8[2] t:i8[256]={'1,' * 256} -> y:i8[2]", {}),
    "TILE": ("x:f32[2,3] m:shape=2,1 -> y:f32[4,3]", {}),
    "TRANSPOSE": ("x:f32[2,3] -> y:f32[3,2]", {"perms": (1, 0)}),
    "TRANSPOSE_CONV2D": (
        f"x:f32[1,3,3,2] w:f32[4,3,3,2] b:f32[4] {ZEROS} -> y:f32[1,7,6,4]",
        {"out_pad": (0, 0, -1, 0), "stride": (2, 2), "acc_type": "f32"},
    ),
}


def use(name, edit="", **changes):
    """A valid use of the operator, after edits such as `old>new` to its text."""
    text, fields = USES[name]
    for old, new in (word.split(">") for word in edit.split()):
        assert old in text
        text = text.replace(old, new)
    return block((f"{name} {text}", fields | changes))


def test_the_table_has_75_operators_and_each_is_tested():
    elsewhere = "CONST CONST_SHAPE CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_READ VARIABLE_WRITE"
    assert len(OPERATORS) == 75
    assert set(OPERATORS) == {*USES, *elsewhere.split()}


@pytest.mark.parametrize("name", USES)
def test_a_valid_use_and_what_breaks_any_operator(name):
    valid = use(name)
    assert findings(valid) == ()
    *others, result = valid.values
    *constants, operator = valid.operators

    larger = result._replace(shape=(result.shape[0] + 1, *result.shape[1:]))
    finding = only_finding(valid._replace(values=[*others, larger]))
    assert (finding.kind, finding.operator, finding.role) == ("invalid_shape", name, "output")
    assert (finding.path, finding.actual, finding.expected) == ("y", larger.shape, result.shape)

    retyped = valid._replace(values=[*others, result._replace(dtype="i4")])
    assert "unsupported_type_profile" in {finding.kind for finding in findings(retyped)}

    finding = only_finding(valid._replace(operators=[*constants, operator._replace(inputs=())]))
    assert (finding.kind, finding.role, finding.actual) == ("invalid_arity", "input", 0)


BROKEN = [
    ("invalid_attribute", use("ARGMAX", axis=2)),
    ("invalid_attribute", use("CAST", input_unsigned=True)),
    ("invalid_attribute", use("REDUCE_SUM", axis=-1)),
    ("invalid_attribute", use("REVERSE", axis=2)),
    ("invalid_attribute", use("CONCAT", axis=2)),
    ("invalid_attribute", use("TRANSPOSE", perms=(1, 1))),
    ("invalid_attribute", use("CLAMP", **bounds(1, 0))),
    ("invalid_attribute", use("CLAMP", **bounds(np.nan, 0))),
    ("invalid_attribute", use("CLAMP", min_val=b"\0")),
    ("invalid_attribute", use("MAX_POOL2D", kernel=(0, 2))),
    ("invalid_attribute", use("MAX_POOL2D", stride=(2,))),
    ("invalid_attribute", use("MAX_POOL2D", pad=(2, 0, 0, 0))),
    ("invalid_attribute", use("AVG_POOL2D", acc_type="f16")),
    ("invalid_attribute", use("CONV2D", pad=(0, 0, -1, 1))),
    ("invalid_attribute", use("CONV2D", dilation=(0, 1))),
    ("invalid_attribute", use("TRANSPOSE_CONV2D", out_pad=(-3, 3, -1, 0))),
    ("invalid_attribute", use("RESIZE", "f32>i8")),
    ("invalid_attribute", use("RESCALE", output_unsigned=True)),
    (
        "invalid_attribute",
        use("RESCALE", "m:i32>m:i16", scale32=False, rounding_mode="DOUBLE_ROUND"),
    ),
    ("invalid_attribute", use("RESCALE", "[2,3]>[]", per_channel=True)),
    ("invalid_attribute", block("MAXIMUM x:f32[2] x -> y:f32[2]")),
    ("invalid_attribute", block(("REVERSE x:f32[2] -> y:f32[2]", None))),
    ("invalid_attribute", block(("ABS x:f32[2] -> y:f32[2]", Attributes("ADD")))),
    ("invalid_shape", use("ADD", "[1,3]>[3,3]")),
    ("invalid_shape", use("MATMUL", "[1,3,4]>[1,2,4]")),
    ("invalid_shape", use("CONCAT", "[2,4]>[3,4]")),
    ("invalid_shape", use("CONV2D", "b:f32[4]>b:f32[3]")),
    ("invalid_shape", use("CONV2D", "[4,3,2,3]>[4,3,2,2]")),
    ("invalid_shape", use("CONV2D", stride=(1, 2))),
    ("invalid_shape", use("CONV2D", dilation=(3, 1))),
    ("invalid_shape", use("DEPTHWISE_CONV2D", "[3,3,3,2]>[3,3,4,2]")),
    ("invalid_shape", use("FFT2D", "4,8>4,6")),
    ("invalid_shape", use("PAD", "1,0,2,2>1,0,-1,5")),
    ("invalid_shape", use("PAD", "1,0,2,2>1,0")),
    ("invalid_shape", use("RESHAPE", "3,2>3,3")),
    ("invalid_shape", use("SLICE", "=1,2>=2,2")),
    ("invalid_shape", use("SLICE", "=1,2>=-1,2")),
    ("invalid_shape", use("SLICE", "=3,2>=0,2")),
    ("invalid_shape", use("TILE", "=2,1>=0,1")),
    ("invalid_shape", use("GATHER", "i32[2,4]>i32[1,4]")),
    ("invalid_shape", use("SCATTER", ",4>,6")),
    ("invalid_shape", use("TABLE", "[256]=1,>[255]=")),
    ("invalid_shape", use("MUL", "[1]=0>[2]=0,0")),
    ("invalid_shape", use("RESIZE", "2,1,4,2>2,1,4,3")),
    ("invalid_rank", use("ADD", "[1,3]>[3]")),
    ("invalid_rank", use("CONCAT", "[2,4]>[8]")),
    ("invalid_rank", use("REVERSE", "[2,3]>[]")),
    ("invalid_constant_data", use("MUL", "=0>=1")),
    ("invalid_constant_data", use("RESCALE", "z:i32[1]=0>z:i32[1]=1")),
    ("invalid_constant_data", use("RESCALE", "=31>=63")),
    ("invalid_constant_data", use("RESCALE", "=9>=-9")),
    ("invalid_constant_data", use("RESIZE", "2,1,4,2>2,0,4,2")),
    ("invalid_constant_data", use("RESIZE", "o:shape=0,0>o:shape=-3,0")),
    ("invalid_constant_data", use("RESIZE", "b:shape=1,0>b:shape=2,0")),
    ("unsupported_type_profile", use("ADD", "i32>i8")),
    ("unsupported_type_profile", use("ADD", "w:i32>w:f32")),
    ("unsupported_type_profile", use("CAST", "i8>bool")),
    ("unsupported_type_profile", use("GATHER", "i32>i16")),
    ("unsupported_type_profile", use("RESCALE", "m:i32>m:i16")),
]


@pytest.mark.parametrize(("kind", "broken"), BROKEN, ids=[b.operators[-1].name for _, b in BROKEN])
def test_each_rule(kind, broken):
    finding = only_finding(broken)
    assert (finding.kind, finding.operator) == (kind, broken.operators[-1].name)


@pytest.mark.parametrize(
    ("graph", "enough", "too_little"),
    [
        (use("ABS"), "PRO-FP", "PRO-INT"),
        (use("SELECT"), "PRO-INT", "PRO-FP"),
        (use("MAXIMUM"), "PRO-FP EXT-BF16", "PRO-FP"),
        (use("RFFT2D"), "fp+fft", "fp+bf16"),
        (use("ARGMAX", "f32>i16"), "int, int16", "int"),
        (use("CAST", "i8>f8e4m3 f16>bf16"), "fp bf16 fp8e4m3", "fp fp8e4m3"),
        (use("RESCALE", rounding_mode="DOUBLE_ROUND"), "int doubleround", "int"),
        (use("MUL", "=0>"), "fp dynamic", "fp"),
        (use("MAX_POOL2D", "4,6>2,2 2,3,3>1,1,3", stride=(9000, 2)), "none", "8K"),
    ],
)
def test_profiles_extensions_and_levels(graph, enough, too_little):
    assert findings(graph, target=enough) == ()
    assert only_finding(graph, target=too_little).operator == graph.operators[-1].name


def test_some_integer_operators_are_in_both_profiles():
    assert findings(use("ADD"), target="PRO-FP") == findings(use("ADD"), target="PRO-INT") == ()
