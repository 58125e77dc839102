"""The rule for TOSA's elementwise operators, and the primitives that are exactly one of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxguard.tosa._lowering.builder import TYPE_NAMES, Builder, Tensor
from jaxguard.tosa._lowering.layout import reshape
from jaxguard.tosa._validator.operators import OPERATORS

_SAME_NAME = "abs add ceil cos erf exp floor log mul rsqrt sin sub tanh"
OPERATOR_OF = {name: name.upper() for name in _SAME_NAME.split()} | {
    "add_any": "ADD",
    "and": "BITWISE_AND",
    "eq": "EQUAL",
    "ge": "GREATER_EQUAL",
    "gt": "GREATER",
    "logistic": "SIGMOID",
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "not": "BITWISE_NOT",
    "or": "BITWISE_OR",
    "xor": "BITWISE_XOR",
}
_INT32 = np.dtype(np.int32)


def elementwise(builder: Builder, operator: str, operands: Sequence[Tensor], dtype: Any) -> Tensor:
    """Apply `operator` to operands of one rank, or scalars, for a result of type `dtype`."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    operands = [x if x.shape else reshape(builder, x, [1] * len(shape)) for x in operands]
    source = operands[-1].dtype
    if operator == "CAST":
        return _cast(builder, operands[0], dtype)
    if operator == "SELECT":
        predicate, if_true, if_false = operands
        if predicate.is_constant and len(np.unique(predicate.value)) == 1:
            return if_true if predicate.value.all() else if_false
    if source.kind == "b":
        operator = operator.replace("BITWISE", "LOGICAL")
    if source.kind in "biu" and not _takes(operator, source):
        # Most integer operators take only 32 bits. The cast back wraps, as JAX does.
        operands = [_cast(builder, x, _INT32) for x in operands]
    if operator == "MUL":
        wide = _INT32 if dtype.kind in "iu" else dtype
        no_shift = Tensor.constant([0], np.int8)
        operands = [*(_cast(builder, x, wide) for x in operands), no_shift]
        return _cast(builder, builder.emit(operator, operands, shape), dtype)
    is_comparison = OPERATORS[operator].outputs[0].type == "bool"
    result = builder.emit(operator, operands, shape, dtype if is_comparison else operands[-1].dtype)
    return _cast(builder, result, dtype)


def _takes(operator: str, dtype: Any) -> bool:
    """Whether it takes that type. One that takes `int8` works on bits, so it serves `uint8` too."""
    return (TYPE_NAMES[dtype],) in OPERATORS[operator].types


def _cast(builder: Builder, x: Tensor, dtype: Any) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.is_constant and x.dtype.kind in "iu":
        return Tensor.constant(x.value.astype(dtype))
    if TYPE_NAMES[x.dtype] == TYPE_NAMES[dtype]:  # Between int8 and uint8, the bits stay.
        return Tensor(dtype, x.shape, x.name)
    y = builder.emit("CAST", [x], x.shape, dtype)
    if x.dtype == np.uint8 and dtype.kind == "i":  # CAST has extended the sign.
        return elementwise(builder, "BITWISE_AND", [y, Tensor.constant(255, dtype)], dtype)
    return y
