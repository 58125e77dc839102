"""Rules of the operators that limit the numbers in their attributes and constant inputs."""

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding, MismatchFinding
from jaxguard.tosa._validator.calls import Faults, OperatorCall
from jaxguard.tosa._validator.layout_rules import broadcast, same_shape
from jaxguard.tosa._validator.values import Provenance, decode, holds, stored_bytes

_TABLE_SIZES = {"i8": 256, "i16": 513}
_ROUNDING_EXTENSIONS = {"DOUBLE_ROUND": "EXT-DOUBLEROUND", "INEXACT_ROUND": "EXT-INEXACTROUND"}


def cast(call: OperatorCall) -> Faults:
    yield from same_shape(call)
    if call.attributes.get("input_unsigned"):
        yield call.attribute_fault("input_unsigned", "that belongs to a later version than 1.0")


def clamp(call: OperatorCall) -> Faults:
    yield from same_shape(call)
    dtype, bounds = call.inputs[0].dtype, []
    if (dtype,) not in call.signature.types:
        return
    for name in ("min_val", "max_val"):
        data = call.attributes[name]
        if holds(data, stored_bytes(dtype, 1)):
            bounds.append(decode(dtype, data, 1).item())
        else:
            message = f"{name} has {len(data)} bytes, which are not one {dtype}"
            yield GraphFinding(kind=Kind.INVALID_ATTRIBUTE, message=message, attribute=name)
    if len(bounds) == 2 and not bounds[0] <= bounds[1]:
        yield MismatchFinding(
            kind=Kind.INVALID_ATTRIBUTE,
            message=f"min_val is {bounds[0]} and max_val is {bounds[1]}, which is no range",
            attribute="min_val",
            actual=tuple(bounds),
        )


def multiply(call: OperatorCall) -> Faults:
    yield from broadcast(call, count=2)
    yield from call.expect("input", 2, (1,))
    yield from _range_faults(call, 2, 0, 63 if call.inputs[0].dtype == "i32" else 0)


def table(call: OperatorCall) -> Faults:
    yield from same_shape(call)
    if size := _TABLE_SIZES.get(call.inputs[0].dtype):
        yield from call.expect("input", 1, (size,))


def rescale(call: OperatorCall) -> Faults:
    yield from same_shape(call)
    yield from _precision_faults(call)
    yield from _sign_faults(call)
    yield from _range_faults(call, 1, 0, 2**31 - 1)
    yield from _range_faults(call, 2, 2, 62)
    shape, per_channel = call.inputs[0].shape, call.attributes["per_channel"]
    if per_channel and not shape:
        yield call.attribute_fault("per_channel", "an input of rank 0 has no channels")
        return
    for index in (1, 2):
        yield from call.expect("input", index, shape[-1:] if per_channel else (1,))


def variable(call: OperatorCall) -> Faults:
    operands = [*call.inputs, *call.outputs]
    if operands and all(operand.origin is not Provenance.VARIABLE for operand in operands):
        yield GraphFinding(kind=Kind.INVALID_VARIABLE, message="none of its tensors is a variable")
    elif len(set(map(str, operands))) > 1:
        yield MismatchFinding(
            kind=Kind.INVALID_VARIABLE,
            message=f"it copies {operands[0]} to {operands[1]}, but they must be alike",
            actual=str(operands[0]),
            expected=str(operands[1]),
        )


def _precision_faults(call: OperatorCall) -> Faults:
    wide, rounding = call.attributes["scale32"], call.attributes["rounding_mode"]
    multiplier, expected = call.inputs[1].dtype, "i32" if wide else "i16"
    if wide and call.inputs[0].dtype == "i48":
        yield call.attribute_fault("scale32", "an i48 input needs a 16-bit scale")
    elif multiplier != expected:
        problem = f"is {multiplier}, but must be {expected} when scale32 is {wide}"
        yield call.input_fault(1, problem, multiplier, Kind.UNSUPPORTED_TYPE_PROFILE)
    extension = _ROUNDING_EXTENSIONS.get(rounding)
    if rounding == "DOUBLE_ROUND" and not wide:
        yield call.attribute_fault("rounding_mode", "that needs scale32")
    elif extension and extension not in call.target.extensions:
        yield call.attribute_fault("rounding_mode", f"the target lacks {extension}")


def _sign_faults(call: OperatorCall) -> Faults:
    unsigned = [name for name in ("input_unsigned", "output_unsigned") if call.attributes[name]]
    if len(unsigned) == 2:
        yield call.attribute_fault("output_unsigned", "so is input_unsigned")
    elif unsigned and {call.inputs[0].dtype, call.outputs[0].dtype} & {"i32", "i48"}:
        yield call.attribute_fault(unsigned[0], "that needs an input and an output of i8 or i16")


def _range_faults(call: OperatorCall, index: int, low: int, high: int) -> Faults:
    outside = [number for number in call.inputs[index].extremes if not low <= number <= high]
    if outside:
        allowed = low if low == high else f"{low} to {high}"
        problem = f"holds {outside[0]}, but must be {allowed}"
        yield call.input_fault(index, problem, outside[0], Kind.INVALID_CONSTANT_DATA)
