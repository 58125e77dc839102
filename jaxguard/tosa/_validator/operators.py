"""The operands, types and rules of the 75 operators. `signatures` explains the notation."""

from jaxguard.tosa._validator import (
    layout_rules as layout,
    value_rules as value,
    window_rules as window,
)
from jaxguard.tosa._validator.signatures import TypeRow, signature


def _pairs(sources: str, results: str) -> str:
    return " ".join(f"{a},{b}" for a in sources.split() for b in results.split() if a != b) + " "


_FLOATS = "f16 bf16 f32 "
_FP8 = "f8e4m3 f8e5m2 "
_INTS = "i8 i16 i32 "
_MOVABLE = "bool~ " + _INTS + _FP8 + _FLOATS
_STORABLE = "bool~ i4 i8~ i16~ i32~ i48 " + _FP8 + _FLOATS
_CONV_TYPES = (
    "i8,i8,i32,i32 i8,i4,i32,i32 i16,i8,i48,i48 f8e4m3,f8e4m3,f16,f16 f8e5m2,f8e5m2,f16,f16"
    " f16,f16,f16,f16 f16,f16,f16,f32 bf16,bf16,bf16,f32 f32,f32,f32,f32"
)
_CAST_TYPES = (
    _pairs("bool " + _INTS, "bool " + _INTS)
    + _pairs(_INTS, _FLOATS)
    + _pairs(_FLOATS, _INTS + _FP8 + "f32")
    + _pairs(_FP8 + "f32", _FLOATS)
)


def _unary(types: str) -> TypeRow:
    return signature("input:T -> output:T", types, layout.same_shape)


def _binary(types: str) -> TypeRow:
    return signature("input1:T input2:T -> output:T", types, layout.broadcast)


def _comparison() -> TypeRow:
    return signature("input1:T input2:T -> output:bool", "i32 " + _FLOATS, layout.broadcast)


def _reduction(types: str) -> TypeRow:
    return signature("input:T/1+ -> output:T/1+", types, layout.reduction)


def _convolution(rank: int) -> str:
    return (
        f"input:T/{rank} weight:W/{rank} bias:R/1 input_zp:T/1! weight_zp:W/1! -> output:R/{rank}"
    )


OPERATORS: dict[str, TypeRow] = {
    "ARGMAX": signature("input:T/1+ -> output:i32", "i8 i16+ " + _FP8 + _FLOATS, layout.argmax),
    "AVG_POOL2D": signature(
        "input:T/4 input_zp:T/1! output_zp:T/1! -> output:T/4",
        "i8,i32 i16,i32+ f8e4m3,f16 f8e5m2,f16 f16,f16 f16,f32 bf16,f32 f32,f32",
        window.pool,
    ),
    "CONV2D": signature(_convolution(4), _CONV_TYPES, window.convolution),
    "CONV3D": signature(_convolution(5), _CONV_TYPES, window.convolution),
    "DEPTHWISE_CONV2D": signature(_convolution(4), _CONV_TYPES, window.depthwise),
    "FFT2D": signature(
        "input_real:T/3 input_imag:T/3 -> output_real:T/3 output_imag:T/3",
        "f32",
        window.fft,
        needs="EXT-FFT",
    ),
    "MATMUL": signature(
        "A:T/3 B:T/3 A_zp:T/1! B_zp:T/1! -> output:R/3",
        "i8,i32 i16,i48 f8e4m3,f16 f8e5m2,f16 f16,f16 f16,f32 bf16,f32 f32,f32",
        layout.matmul,
    ),
    "MAX_POOL2D": signature("input:T/4 -> output:T/4", "i8 i16+ " + _FP8 + _FLOATS, window.pool),
    "RFFT2D": signature(
        "input_real:T/3 -> output_real:T/3 output_imag:T/3", "f32", window.fft, needs="EXT-FFT"
    ),
    "TRANSPOSE_CONV2D": signature(_convolution(4), _CONV_TYPES, window.transposed),
    "CLAMP": signature("input:T -> output:T", "i8 i16+ " + _FLOATS, value.clamp),
    "ERF": _unary(_FLOATS),
    "SIGMOID": _unary(_FLOATS),
    "TANH": _unary(_FLOATS),
    "ADD": _binary("i32~ " + _FLOATS),
    "ARITHMETIC_RIGHT_SHIFT": _binary(_INTS),
    "BITWISE_AND": _binary(_INTS),
    "BITWISE_OR": _binary(_INTS),
    "BITWISE_XOR": _binary(_INTS),
    "INTDIV": _binary("i32~"),
    "LOGICAL_AND": _binary("bool~"),
    "LOGICAL_LEFT_SHIFT": _binary("i8~ i16~ i32~"),
    "LOGICAL_RIGHT_SHIFT": _binary("i8~ i16~ i32~"),
    "LOGICAL_OR": _binary("bool~"),
    "LOGICAL_XOR": _binary("bool~"),
    "MAXIMUM": _binary("i32 " + _FLOATS),
    "MINIMUM": _binary("i32 " + _FLOATS),
    "MUL": signature(
        "input1:T input2:T shift:i8/1! -> output:R",
        "i8,i32 i16,i32 i32,i32~ f16,f16 bf16,bf16 f32,f32",
        value.multiply,
    ),
    "POW": _binary(_FLOATS),
    "SUB": _binary("i32~ " + _FLOATS),
    "TABLE": signature("input:T table:T/1! -> output:R", "i8,i8 i16,i32+", value.table),
    "ABS": _unary("i32 " + _FLOATS),
    "BITWISE_NOT": _unary(_INTS),
    "CEIL": _unary(_FLOATS),
    "CLZ": _unary("i32"),
    "COS": _unary(_FLOATS),
    "EXP": _unary(_FLOATS),
    "FLOOR": _unary(_FLOATS),
    "LOG": _unary(_FLOATS),
    "LOGICAL_NOT": _unary("bool~"),
    "NEGATE": signature(
        "input:T input_zp:T/1! output_zp:T/1! -> output:T", _INTS + _FLOATS, layout.same_shape
    ),
    "RECIPROCAL": _unary(_FLOATS),
    "RSQRT": _unary(_FLOATS),
    "SIN": _unary(_FLOATS),
    "SELECT": signature(
        "condition:bool if_true:T if_false:T -> output:T",
        "bool~ " + _INTS + _FLOATS,
        layout.broadcast,
    ),
    "EQUAL": _comparison(),
    "GREATER": _comparison(),
    "GREATER_EQUAL": _comparison(),
    "REDUCE_ALL": _reduction("bool~"),
    "REDUCE_ANY": _reduction("bool~"),
    "REDUCE_MAX": _reduction(_INTS + _FLOATS),
    "REDUCE_MIN": _reduction(_INTS + _FLOATS),
    "REDUCE_PRODUCT": _reduction(_FLOATS),
    "REDUCE_SUM": _reduction("i32 " + _FLOATS),
    "CONCAT": signature(
        "input:T/1+* -> output:T/1+", "bool~ i8 i16+ i32 " + _FP8 + _FLOATS, layout.concat
    ),
    "PAD": signature(
        "input:T/1+ padding:shape! pad_const:T/1! -> output:T/1+", _MOVABLE, layout.pad
    ),
    "RESHAPE": signature("input:T shape:shape! -> output:T", _MOVABLE, layout.reshape),
    "REVERSE": signature("input:T/1+ -> output:T/1+", _MOVABLE, layout.reverse),
    "SLICE": signature(
        "input:T/1+ start:shape! size:shape! -> output:T/1+", _MOVABLE, layout.slice_
    ),
    "TILE": signature("input:T/1+ multiples:shape! -> output:T/1+", _MOVABLE, layout.tile),
    "TRANSPOSE": signature("input:T/1+ -> output:T/1+", _MOVABLE, layout.transpose),
    "GATHER": signature(
        "values:T/3 indices:i32/2 -> output:T/3", _INTS + _FP8 + _FLOATS, layout.gather
    ),
    "SCATTER": signature(
        "values:T/3 indices:i32/2 input:T/3 -> output:T/3", _INTS + _FP8 + _FLOATS, layout.scatter
    ),
    "RESIZE": signature(
        "input:T/4 scale:shape! offset:shape! border:shape! -> output:R/4",
        "i8,i32 i8,i8 i16,i48 i16,i16+ f16,f16 bf16,bf16 f32,f32",
        window.resize,
    ),
    "CAST": signature("input:T -> output:R", _CAST_TYPES, value.cast),
    "RESCALE": signature(
        "input:T multiplier:any/1! shift:i8/1! input_zp:T/1! output_zp:R/1! -> output:R",
        "i8,i8 i16,i16 i32,i32 " + _pairs(_INTS + "i48", _INTS),
        value.rescale,
    ),
    "CONST": signature("-> output:T", _STORABLE),
    "IDENTITY": _unary(_STORABLE),
    "CUSTOM": signature("input:any* -> output:any*"),
    "COND_IF": signature(
        "condition:bool input:any* -> output:any*", rule=layout.condition, needs="EXT-CONTROLFLOW"
    ),
    "WHILE_LOOP": signature("input:any* -> output:any*", needs="EXT-CONTROLFLOW"),
    # The format has no field for a variable's name, so an operand has to stand for the variable.
    # That tensor is what is held against the target.
    "VARIABLE": signature("-> variable:any?", rule=value.variable, needs="EXT-VARIABLE"),
    "VARIABLE_WRITE": signature("input:any -> variable:any?", rule=value.variable),
    "VARIABLE_READ": signature("variable:any? -> output:any", rule=value.variable),
    "CONST_SHAPE": signature("-> output:shape"),
}
