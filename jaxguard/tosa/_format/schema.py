"""The numbers of the file format: type codes, enumerations, field slots and jaxguard's limits."""

from enum import IntEnum
from typing import NamedTuple

IDENTIFIER = b"TOSA"

MAX_FILE_BYTES = 2**36
MAX_OPERATORS = 2**20
MAX_VALUES = 2**21
MAX_REGIONS = 2**16
MAX_NAME_BYTES = 2**14
MAX_AXES = 2**10


class ElementType(NamedTuple):
    """`storage` is the NumPy type that holds its bits, where NumPy has one."""

    code: int
    bits: int
    storage: str | None
    extension: str | None = None


ELEMENT_TYPES = {
    "bool": ElementType(1, 8, "u1"),
    "i4": ElementType(2, 4, None, "EXT-INT4"),
    "i8": ElementType(3, 8, "i1"),
    "i16": ElementType(4, 16, "<i2"),
    "i32": ElementType(5, 32, "<i4"),
    "i48": ElementType(6, 48, None, "EXT-INT16"),
    "f32": ElementType(7, 32, "<f4"),
    "f16": ElementType(8, 16, "<f2"),
    "bf16": ElementType(9, 16, "<u2", "EXT-BF16"),
    "f8e4m3": ElementType(11, 8, "u1", "EXT-FP8E4M3"),
    "f8e5m2": ElementType(12, 8, "u1", "EXT-FP8E5M2"),
}
SHAPE = "shape"
SHAPE_ENTRY = ElementType(10, 64, "<i8")
LATER_TYPES = dict(enumerate(["f6e2m3", "f6e3m2", "f4e2m1", "f8ue8m0", "i64", "mxint8"], 13))
TYPE_NAMES = {element.code: name for name, element in ELEMENT_TYPES.items()} | LATER_TYPES

_OPERATORS = """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV
    LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL
    POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN
    SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT
    REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE
    CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
""".split()  # noqa: SIM905
"""The 75 operators of TOSA 1.0, in the order of their codes."""
LATER_OPERATORS = """
    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE
    SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE
    MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED
    MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER
    MATMUL_T ARGMIN
""".split()  # noqa: SIM905
"""The operators that the drafts of 1.1 add, in the order of their codes."""
OPERATOR_NAMES = dict(enumerate([*_OPERATORS, *LATER_OPERATORS], start=1))

_ATTRIBUTES = {
    "ARGMAX REDUCE_MAX REDUCE_MIN": "axis nan_mode",
    "AVG_POOL2D": "kernel stride pad acc_type",
    "CONV2D CONV3D DEPTHWISE_CONV2D": "pad stride dilation local_bound acc_type",
    "FFT2D": "inverse local_bound",
    "MAX_POOL2D": "kernel stride pad nan_mode",
    "RFFT2D": "local_bound",
    "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    "CLAMP": "min_val max_val nan_mode",
    "ARITHMETIC_RIGHT_SHIFT": "round",
    "MAXIMUM MINIMUM": "nan_mode",
    "REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM CONCAT REVERSE": "axis",
    "TRANSPOSE": "perms",
    "RESIZE": "mode",
    "CAST": "input_unsigned",
    "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
    "CUSTOM": "operator_name domain_name implementation_attrs",
    "COND_IF": "then_graph else_graph",
    "WHILE_LOOP": "cond_graph body_graph",
}
ATTRIBUTES: dict[str, tuple[str, ...]] = dict.fromkeys(_OPERATORS, ()) | {
    name: tuple(fields.split()) for names, fields in _ATTRIBUTES.items() for name in names.split()
}
"""The attributes of each operator of 1.0, in the order of their slots."""

ENUMERATIONS: dict[str, dict[int, str]] = {
    "acc_type": TYPE_NAMES,
    "mode": {1: "NEAREST", 2: "BILINEAR"},
    "nan_mode": {1: "PROPAGATE", 2: "IGNORE"},
    "rounding_mode": {1: "SINGLE_ROUND", 2: "INEXACT_ROUND", 3: "DOUBLE_ROUND"},
}
_FIELDS = {
    "enum": " ".join(ENUMERATIONS),
    "int": "axis",
    "ints": "kernel stride pad out_pad dilation perms",
    "bool": "local_bound inverse round scale32 per_channel input_unsigned output_unsigned",
    "bytes": "min_val max_val implementation_attrs",
    "string": "operator_name domain_name then_graph else_graph cond_graph body_graph",
}
FIELD_TYPES = {name: stored for stored, names in _FIELDS.items() for name in names.split()}
"""How an attribute is stored. A name has the same type in every operator that has it."""

GraphSlot = IntEnum("GraphSlot", "VERSION REGIONS", start=0)
VersionSlot = IntEnum("VersionSlot", "MAJOR MINOR PATCH DRAFT", start=0)
RegionSlot = IntEnum("RegionSlot", "NAME BLOCKS", start=0)
BlockSlot = IntEnum("BlockSlot", "NAME OPERATORS TENSORS INPUTS OUTPUTS SHAPES", start=0)
OperatorSlot = IntEnum(
    "OperatorSlot", "CODE ATTRIBUTE_KIND ATTRIBUTES INPUTS OUTPUTS LOCATION", start=0
)
TensorSlot = IntEnum(
    "TensorSlot",
    "NAME SHAPE TYPE DATA IS_VARIABLE UNRANKED VARIABLE_NAME OFFSET SIZE SCALE_TYPE",
    start=0,
)
ShapeSlot = IntEnum("ShapeSlot", "NAME LENGTH DATA", start=0)
LocationSlot = IntEnum("LocationSlot", "TEXT", start=0)
