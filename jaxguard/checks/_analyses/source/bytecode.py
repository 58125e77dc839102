"""What Python does with the result of a call, which a jaxpr cannot tell from a caller's choice."""

import bisect
import dis
from collections.abc import Sequence
from enum import Enum, auto

from jaxguard._core.versions import Frame


class ResultUse(Enum):
    """What the calling function does with a result."""

    DROPPED = auto()
    RETURNED = auto()
    OTHER = auto()


def fate(frame: Frame) -> ResultUse:
    """What becomes of the result of the call that `frame` had reached."""
    code, offset = frame
    instructions = list(dis.get_instructions(code))
    place = bisect.bisect_right(instructions, offset, key=lambda each: each.offset)
    if instructions[place - 1].opname == "PRECALL":  # Python 3.11 may call one instruction early.
        place += 1
    steps = _steps(instructions[place:])
    match steps:
        case [("POP_TOP", _), *_]:  # The call is a statement.
            return ResultUse.DROPPED
        case [("RETURN_VALUE", _), *_]:
            return ResultUse.RETURNED
        case [("STORE_FAST", name), ("LOAD_FAST", read), ("RETURN_VALUE", _), *_] if name == read:
            return ResultUse.RETURNED  # As in `y = f(x); return y`.
        case [("STORE_FAST", name), *_]:
            # A loop may come back to a line that reads it.
            has_loop = any(step.startswith("JUMP_BACKWARD") for step, _ in steps)
            later = _steps(instructions) if has_loop else steps
            return ResultUse.OTHER if ("LOAD_FAST", name) in later else ResultUse.DROPPED
    return ResultUse.OTHER


def _steps(instructions: Sequence[dis.Instruction]) -> list[tuple[str, object]]:
    """The name and the argument of each instruction, spelt alike on every version of Python.

    Newer versions fuse loads and stores, as in `STORE_FAST_LOAD_FAST`, and have variants of a load,
    such as `LOAD_FAST_CHECK`. These become plain `LOAD_FAST` and `STORE_FAST` steps.
    """
    steps: list[tuple[str, object]] = []
    for instruction in instructions:
        name, argument = instruction.opname, instruction.argval
        if "_FAST" not in name or name.startswith("DELETE"):
            steps.append((name, argument))
            continue
        actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        variables = argument if isinstance(argument, tuple) else (argument,)
        for action, variable in zip(actions, variables, strict=True):
            steps.append((f"{action}_FAST", variable))
    return steps
