"""Holding one operator against its row of the table.

Each stage runs only if those that it relies on found nothing, so each fault is reported once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import ArityFinding, GraphFinding, LimitFinding, MismatchFinding, Role
from jaxguard.tosa._format.graph import Attributes
from jaxguard.tosa._format.schema import ATTRIBUTES, ENUMERATIONS, LATER_OPERATORS, SHAPE
from jaxguard.tosa._target import Target
from jaxguard.tosa._validator.calls import Faults, OperatorCall
from jaxguard.tosa._validator.operators import OPERATORS
from jaxguard.tosa._validator.signatures import Parameter
from jaxguard.tosa._validator.values import Operand, Provenance

# Arm's tools store a variable's reads and writes as IDENTITY, with these operators' attributes.
_STORED_AS_IDENTITY = ("VARIABLE_READ", "VARIABLE_WRITE")


class _Argument(NamedTuple):
    role: Role
    position: int
    parameter: Parameter
    operand: Operand


def operator_faults(
    name: str,
    attributes: Attributes | None,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    target: Target,
) -> list[GraphFinding]:
    if name == "IDENTITY" and attributes and attributes.kind in _STORED_AS_IDENTITY:
        name = attributes.kind
    if name not in OPERATORS:
        return [_unknown_operator(name)]
    signature = OPERATORS[name]
    table_faults = list(_attribute_table_faults(name, attributes))
    fields = dict(attributes.fields) if attributes and not table_faults else {}
    call = OperatorCall(signature, inputs, outputs, fields, target)
    if faults := list(_arity_faults(call)):
        return table_faults + faults
    arguments = list(_arguments(call))
    if faults := list(_category_faults(call, arguments)):
        return table_faults + faults
    sound = [argument for argument in arguments if argument.operand.is_sound]
    rank_faults = list(_rank_faults(call, sound))
    faults = [*table_faults, *rank_faults, *_list_faults(call), *_enum_faults(call)]
    faults += _constant_faults(call, arguments)
    if table_faults or len(sound) < len(arguments):
        return faults
    faults += _type_faults(call, arguments)
    if rank_faults:
        return faults
    faults += _zero_point_faults(call, arguments)
    if signature.rule:
        faults += signature.rule(call)
    return faults


def _unknown_operator(name: str) -> GraphFinding:
    if name in LATER_OPERATORS:
        message = "this operator belongs to a later version, TOSA 1.1, and not to TOSA 1.0"
    else:
        message = "TOSA 1.0 has no operator with this code; a later version may"
    return GraphFinding(kind=Kind.INVALID_ENVELOPE, message=message)


def _arguments(call: OperatorCall) -> Iterator[_Argument]:
    for role, _, operands in _sides(call):
        for position, operand in enumerate(operands):
            yield _Argument(role, position, call.parameter(role, position), operand)


def _sides(call: OperatorCall) -> Iterator[tuple[Role, Sequence[Parameter], Sequence[Operand]]]:
    yield "input", call.signature.inputs, call.inputs
    yield "output", call.signature.outputs, call.outputs


def _attribute_table_faults(name: str, attributes: Attributes | None) -> Faults:
    if attributes and attributes.kind != name:
        message = f"it carries the attributes of {attributes.kind}"
        yield GraphFinding(kind=Kind.INVALID_ATTRIBUTE, message=message)
    elif not attributes and ATTRIBUTES[name] and name != "CAST":  # It has none in 1.0.
        message = f"it lacks its attributes: {', '.join(ATTRIBUTES[name])}"
        yield GraphFinding(kind=Kind.INVALID_ATTRIBUTE, message=message)


def _arity_faults(call: OperatorCall) -> Faults:
    for role, parameters, operands in _sides(call):
        low = sum(not _may_be_absent(parameter) for parameter in parameters)
        high = None if any(parameter.is_list for parameter in parameters) else len(parameters)
        is_too_many = high is not None and len(operands) > high
        if len(operands) < low or is_too_many:
            allowed = _range_in_words(low, high)
            yield ArityFinding(
                kind=Kind.INVALID_ARITY,
                message=f"the number of {role}s is {len(operands)}, but must be {allowed}",
                role=role,
                actual=len(operands),
                minimum=low,
                maximum=high,
            )


def _may_be_absent(parameter: Parameter) -> bool:
    # A list of a stated type, unlike one of `any`, takes its type from its first tensor.
    return parameter.is_optional or (parameter.is_list and parameter.type == "any")


def _range_in_words(low: int, high: int | None) -> str:
    if high is None:
        return f"at least {low}"
    return str(low) if low == high else f"{low} to {high}"


def _list_faults(call: OperatorCall) -> Faults:
    level = call.target.level
    for role, parameters, operands in _sides(call):
        length = len(operands) - len(parameters) + 1
        if parameters and parameters[-1].is_list and length > level.max_tensor_list:
            yield LimitFinding(
                kind=Kind.TENSOR_LIST_LIMIT,
                message=f"the list of {role}s has {length} tensors,"
                f" and level {level.name} allows {level.max_tensor_list}",
                role=role,
                actual=length,
                limit=level.max_tensor_list,
            )


def _category_faults(call: OperatorCall, arguments: Sequence[_Argument]) -> Faults:
    for role, position, parameter, operand in arguments:
        is_shape = operand.dtype == SHAPE
        if is_shape == (parameter.type == SHAPE):
            continue
        if is_shape:
            kind, problem = Kind.EXPECTED_TENSOR, "a shape, but must be a tensor"
        else:
            kind, problem = Kind.EXPECTED_SHAPE, "a tensor, but must be a shape"
        message = f"{call.label(role, position)} is {problem}"
        yield GraphFinding(kind=kind, message=message, role=role, index=position)


def _rank_faults(call: OperatorCall, arguments: Sequence[_Argument]) -> Faults:
    reported: set[int] = set()
    for role, position, parameter, operand in arguments:
        rank, high = len(operand.shape), parameter.max_rank or call.target.level.max_rank
        follows_input = role == "output" and rank in reported
        if not parameter.min_rank <= rank <= high and not follows_input:
            reported.add(rank)
            yield call.rank_fault(role, position, parameter.min_rank, high)


def _enum_faults(call: OperatorCall) -> Faults:
    for name, word in call.attributes.items():
        if name not in ENUMERATIONS or name == "acc_type":  # That one is part of the types.
            continue
        words = ENUMERATIONS[name].values()
        # Writers leave the mode out for integers, which have no NaN.
        unused = name == "nan_mode" and word == "code 0" and call.inputs[0].dtype.startswith("i")
        if word not in words and not unused:
            yield call.attribute_fault(name, f"must be {' or '.join(words)}")


def _constant_faults(call: OperatorCall, arguments: Sequence[_Argument]) -> Faults:
    if "EXT-DYNAMIC" in call.target.extensions:
        return
    for role, position, parameter, operand in arguments:
        if parameter.is_constant and operand.origin in (Provenance.RUN_TIME, Provenance.VARIABLE):
            maker = "CONST_SHAPE" if parameter.type == SHAPE else "CONST"
            yield GraphFinding(
                kind=Kind.CONSTANT_REQUIRED,
                message=f"{parameter.name} must be known at compile time",
                help=f"produce it with {maker}, or add EXT-DYNAMIC to the target",
                role=role,
                index=position,
            )


def _zero_point_faults(call: OperatorCall, arguments: Sequence[_Argument]) -> Faults:
    for _, position, parameter, operand in arguments:
        if not parameter.name.endswith("_zp"):
            continue
        yield from call.expect("input", position, (1,))
        if operand.dtype == "i8" or operand.shape != (1,) or operand.numbers is None:
            continue
        is_unsigned = call.attributes.get(parameter.name.replace("_zp", "_unsigned"))
        allowed, problem = [0], f"must be 0 for {operand.dtype}"
        if is_unsigned and operand.dtype == "i16":
            # 32768 has the bits of -32768.
            allowed, problem = [0, -32768], "must be 0 or 32768 for unsigned i16"
        if (actual := operand.numbers.item()) not in allowed:
            yield call.input_fault(position, problem, actual, Kind.INVALID_CONSTANT_DATA)


def _type_faults(call: OperatorCall, arguments: Sequence[_Argument]) -> Faults:
    # A capital in a signature is a type variable, which takes the type of its first operand.
    letters: dict[str, str] = {}
    reported: set[str] = set()
    for role, position, parameter, operand in arguments:
        expected = parameter.type
        if expected.isupper():
            expected = letters.setdefault(expected, operand.dtype)
        if expected not in ("any", operand.dtype) and parameter.type not in reported:
            reported.add(parameter.type)
            yield MismatchFinding(
                kind=Kind.UNSUPPORTED_TYPE_PROFILE,
                message=f"{call.label(role, position)} is {operand.dtype}, but must be {expected}",
                role=role,
                index=position,
                actual=operand.dtype,
                expected=expected,
            )
    if not reported:
        yield from _combination_faults(call, tuple(letters.values()))


def _combination_faults(call: OperatorCall, types: tuple[str, ...]) -> Faults:
    signature, needs = call.signature, call.signature.needs
    if signature.types:
        known = [other for other in signature.types if other[: len(types)] == types]
        if not known:
            yield _unknown_combination(call, types)
            return
        accumulator = (call.attributes["acc_type"],) if "acc_type" in call.attributes else ()
        if types + accumulator not in known:
            choices = " or ".join(other[-1] for other in known)
            yield call.attribute_fault("acc_type", f"must be {choices} for {types[0]}")
            return
        needs |= signature.types[types + accumulator]
    if lacking := call.target.lacks(needs):
        subject = f"with {', '.join(types)} it" if types else "it"
        yield MismatchFinding(
            kind=Kind.UNSUPPORTED_TYPE_PROFILE,
            message=f"{subject} needs {' and '.join(lacking)}, which the target lacks",
            actual=types,
        )


def _unknown_combination(call: OperatorCall, types: tuple[str, ...]) -> GraphFinding:
    known = list(dict.fromkeys(other[: len(types)] for other in call.signature.types))
    close = [other for other in known if other[0] == types[0]] or known
    return MismatchFinding(
        kind=Kind.UNSUPPORTED_TYPE_PROFILE,
        message=f"no profile or extension has it for {', '.join(types)}",
        help=f"it takes {'; '.join(', '.join(other) for other in close)}",
        actual=types,
    )
