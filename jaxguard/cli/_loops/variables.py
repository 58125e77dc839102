"""The variables of the code around a loop, and whether that code goes on to read them.

Epochs that forget their result look just like tasks that share a start, but for one thing: a
task's result is put to some use.
"""

import contextlib
import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from enum import IntEnum, auto
from types import CodeType, FrameType
from typing import Any

import jax

from jaxguard.cli._loops.calls import user_frames


class Fate(IntEnum):
    """What becomes of an array after the call in progress. The greater of two holds."""

    DROPPED = auto()
    RETURNED = auto()
    USED = auto()
    """Or it is somewhere that cannot be followed."""


def variables_of(frame: FrameType) -> dict[str, Any]:
    local = frame.f_locals
    variables = dict(local)
    # Before Python 3.13 that is a snapshot, which the frame would keep with all that it holds.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        local.clear()
    return variables


def fate_of(array: Any) -> Fate:
    fates = [
        _fate_of_name(name, frame)
        for frame in user_frames()
        for name, value in variables_of(frame).items()
        if _holds(value, array)
    ]
    return max(fates, default=Fate.USED)


def is_a_result_watched() -> bool:
    """Whether the calling line unpacks the results, and its loop reads one, as it would a loss."""
    for frame in user_frames()[:1]:
        later = [x for x in _later_instructions(frame, in_the_loop=True) if x.opname != "CALL"]
        if not later or later[0].opname != "UNPACK_SEQUENCE":
            return False
        stores = itertools.takewhile(lambda each: each.opname.startswith("STORE"), later[1:])
        names = [name for each in stores for name in jax.tree.leaves(each.argval)]
        return any(_loads(each, name) for each in later for name in names)
    return False


def _holds(tree: Any, array: Any) -> bool:
    with contextlib.suppress(Exception):  # Not every dict can be flattened.
        return any(leaf is array for leaf in jax.tree.leaves(tree))
    return False


def _fate_of_name(name: str, frame: FrameType) -> Fate:
    code = frame.f_code
    if name in code.co_cellvars or _is_read_as_global(name, code):
        return Fate.USED
    later = _later_instructions(frame)
    loads = [each for each in later if _loads(each, name)]
    if not loads:
        return Fate.DROPPED
    returns = {_span(each)[0][0] for each in later if each.opname.startswith("RETURN")}
    operations = [_span(each) for each in later if each.opname.startswith(("CALL", "BINARY"))]
    for start, end in map(_span, loads):
        is_operand = any(first <= start and end <= last for first, last in operations)
        if is_operand or start[0] not in returns:
            return Fate.USED
    return Fate.RETURNED


def _later_instructions(frame: FrameType, *, in_the_loop: bool = False) -> list[dis.Instruction]:
    """Those after the call in progress. What follows a script's loops sees only the last run."""
    now, instructions = frame.f_lasti, list(dis.get_instructions(frame.f_code))
    jumps = (each for each in instructions if "JUMP_BACKWARD" in each.opname)
    ends = [jump.offset for jump in jumps if jump.argval <= now <= jump.offset]
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    end = max(ends) if ends and (in_the_loop or not is_function) else sys.maxsize
    return [each for each in instructions if now < each.offset <= end]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which its expression starts, and those at which it ends."""
    line, last_line, column, last_column = (x or 0 for x in instruction.positions or (0,) * 4)
    return (line, column), (last_line, last_column)


def _loads(instruction: dis.Instruction, name: str) -> bool:
    operation, names = instruction.opname, instruction.argval
    if operation == "STORE_FAST_LOAD_FAST":
        return bool(names[1] == name)
    if not operation.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF", "LOAD_GLOBAL")):
        return False
    return name in (names if isinstance(names, tuple) else (names,))


def _is_read_as_global(name: str, code: CodeType) -> bool:
    if code.co_flags & inspect.CO_OPTIMIZED:
        return False
    instructions = (each for inner in _nested(code) for each in dis.get_instructions(inner))
    return any(each.opname == "LOAD_GLOBAL" and each.argval == name for each in instructions)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
