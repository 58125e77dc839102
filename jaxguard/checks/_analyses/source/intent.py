"""What the author of an operation wrote, as far as its traceback tells.

Reading a traceback is slow, so rules ask these questions last.
"""

import itertools
from collections.abc import Hashable, Iterable
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.files import framework_of, is_jax_file, is_plumbing_file
from jaxguard._core.versions import Frame, equation_frames
from jaxguard._ir.control import CUSTOM_RULES
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses.source import bytecode, places


def written(value: Value) -> JaxprEqn | None:
    """The equation for the call that was written: `jnp.where`'s, not that of its `select_n`."""
    library = value.scope.library
    return library.eqn if library else value.eqn


def caller(value: Value) -> Frame | None:
    """The expression, of the user or of a library on top of JAX, that made `value`."""
    return next(iter(_callers(written(value))), None)


def call_site(value: Value) -> Hashable:
    """What is equal for two values that one expression made, called in the same way."""
    # Code objects of two files can be equal, so these go by identity.
    return tuple((id(code), offset) for code, offset in _callers(written(value)))


def call_stack(value: Value) -> list[tuple[int, int]]:
    """The functions outside JAX that led to `value`, each with its offset, outermost first."""
    frames = (frame for frame in _all_frames(value) if not is_plumbing_file(frame[0].co_filename))
    return [(id(code), offset) for code, offset in frames]


def gradient_call(value: Value) -> list[tuple[int, int]]:
    """The part of the `call_stack` that leads to the outermost `grad` or `vjp`. It may be empty."""
    depth = 0
    for code, _ in _all_frames(value):
        if is_jax_file(code.co_filename) and code.co_name in versions.GRADIENT_FRAMES:
            return call_stack(value)[:depth]
        if not is_plumbing_file(code.co_filename):
            depth += 1
    return []


def is_dropped_by_python(value: Value) -> bool:
    """Whether the call that made `value` is a statement, or sets a variable that nothing reads."""
    frames = _frames(written(value))
    # For as long as each function returns the result, its caller decides.
    for frame in itertools.dropwhile(lambda frame: is_jax_file(frame[0].co_filename), frames):
        if is_jax_file(frame[0].co_filename):
            break  # It is returned to a transformation.
        fate = bytecode.fate(frame)
        if fate is not bytecode.ResultUse.RETURNED:
            return fate is bytecode.ResultUse.DROPPED
    return False


def is_same_call(first: Value, second: Value) -> bool:
    """Whether one call of one of JAX's functions made both."""
    ours, theirs = written(first), written(second)
    if ours is None or theirs is None:
        return False  # Arguments and constants have no equation.
    return versions.share_a_traceback(ours, theirs)


def traced_function(eqn: JaxprEqn | None) -> int | None:
    """The identity of the function whose trace made `eqn`, such as the body of a loop."""
    frames = list(_callers(eqn))
    return id(frames[-1][0]) if frames else None


def jax_functions(value: Value, *, as_written: bool = False) -> set[str]:
    """The functions of JAX that stand between the expression that was written and `value`.

    For a value inside one of JAX's jitted functions, those are the functions within that jit. With
    `as_written`, they are the ones that called the jit.
    """
    return {code.co_name for code in _jax_frames(written(value) if as_written else value.eqn)}


def jax_function(value: Value) -> str | None:
    """The name of the jitted function of JAX's that `value` lies in."""
    library = value.scope.library
    return library.name if library else None


def is_plain_indexing(access: Value) -> bool:
    """Whether someone wrote this index. JAX's other functions answer for their own."""
    name = jax_function(access)
    if name is not None and name not in versions.INDEXING_FUNCTIONS:
        return False
    frames = _jax_frames(written(access))
    return not any(versions.indexes_on_its_own(code) for code in frames)


def is_called_by(value: Value, callers: Iterable[tuple[str, str]]) -> bool:
    """Whether one of `callers` made `value`. Each is a package and a prefix of qualified names."""
    frame = caller(value)
    if frame is None:
        return False
    package, name = framework_of(frame[0].co_filename), frame[0].co_qualname
    return any(package == owner and name.startswith(start) for owner, start in callers)


def is_flax_promotion(cast: Value) -> bool:
    return is_called_by(cast, versions.PROMOTING_CALLERS)


def is_explicit_cast(cast: Value) -> bool:
    """Whether someone asked for this dtype, as opposed to promotion giving it."""
    if cast.scope.library or versions.CAST_FRAMES.isdisjoint(jax_functions(cast)):
        return False
    # Flax promotes a layer's operands with the same calls that a user would cast with.
    return not is_flax_promotion(cast)


def is_in_jacobian(value: Value) -> bool:
    return _is_anywhere_under(value, versions.JACOBIAN_FRAMES)


def is_in_backward_rule(value: Value) -> bool:
    return value.is_backward and _is_anywhere_under(value, versions.BACKWARD_RULE_FRAMES)


def is_in_custom_rule(value: Value) -> bool:
    """Whether a `custom_jvp` or a `custom_vjp` gives the derivative of `value`."""
    if any(scope.primitive in CUSTOM_RULES for scope in value.scope.chain):
        return True
    return _is_anywhere_under(value, versions.CUSTOM_RULE_FRAMES)


def _frames(eqn: JaxprEqn | None) -> Iterable[Frame]:
    """The traceback of `eqn`, innermost first. Arguments and constants have none."""
    return equation_frames(eqn) if eqn else ()


def _callers(eqn: JaxprEqn | None) -> Iterable[Frame]:
    """The frames outside JAX, innermost first."""
    return (frame for frame in _frames(eqn) if not is_jax_file(frame[0].co_filename))


def _all_frames(value: Value) -> list[Frame]:
    """The frames that led to `value`, outermost first, through all the scopes around it.

    They end at the call of one of JAX's jitted functions, if `value` lies inside one.
    """
    chain = places.equations_to(value.scope.library or value)
    return [frame for eqn in chain for frame in reversed(list(equation_frames(eqn)))]


def _jax_frames(eqn: JaxprEqn | None) -> Iterable[CodeType]:
    """The functions of JAX's between `eqn` and its first caller outside JAX."""
    codes = (code for code, _ in _frames(eqn))
    return itertools.takewhile(lambda code: is_jax_file(code.co_filename), codes)


def _is_anywhere_under(value: Value, functions: frozenset[str]) -> bool:
    # A traceback ends at the function that was traced, so those of the scopes tell the rest.
    for eqn in filter(None, (value.eqn, *value.scope.enclosing)):
        for code, _ in equation_frames(eqn):
            is_named = code.co_name in functions or code.co_qualname in functions
            if is_named and is_jax_file(code.co_filename):
                return True
    return False
