"""Finding the user's own line, among the frames of JAX and other libraries."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from jaxguard._core.files import is_plumbing_file, is_user_file
from jaxguard._core.findings import Source

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn

    from jaxguard._core.versions import Frame


def equation_source(eqn: "JaxprEqn", *enclosing: "JaxprEqn") -> Source | None:
    """The user's line that made `eqn`. Pass the equations that enclose it, outermost first."""
    for code, offset in _frames([*enclosing, eqn]):
        if is_user_file(code.co_filename):
            return _source(code, offset)
    return None


def equation_stack(*chain: "JaxprEqn") -> Iterator[Source]:
    """Every line outside JAX that made the last of these nested equations, innermost first."""
    for code, offset in _frames(chain):
        if not is_plumbing_file(code.co_filename):
            yield _source(code, offset)


def caller_source() -> Source | None:
    """The innermost line of the user's code that is running now.

    There is none while a library is being imported: an `import` is never the line at fault.
    """
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_filename.startswith("<frozen importlib"):
            return None
        is_dataclass_init = (code.co_filename, code.co_name) == ("<string>", "__init__")
        if is_user_file(code.co_filename) and not is_dataclass_init:
            return Source(code.co_filename, line, code.co_name)
    return None


def function_source(fn: Any) -> Source | None:
    """Where the user defined `fn`, under any decorators."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    return Source(code.co_filename, code.co_firstlineno, code.co_name)


def _frames(chain: Sequence["JaxprEqn"]) -> Iterator["Frame"]:
    # Errors need this module, and the command loads those before JAX may be imported.
    from jaxguard._core.versions import equation_frames, is_jax_function

    # One of JAX's jitted functions is traced once, so the frames inside it belong to its first
    # caller, or stop short of any.
    for depth, outer in enumerate(chain):
        if is_jax_function(outer):
            chain = chain[: depth + 1]
            break
    for eqn in reversed(chain):
        yield from equation_frames(eqn)


def _source(code: CodeType, offset: int) -> Source:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return Source(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name)
