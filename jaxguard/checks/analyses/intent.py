"""What the author of an operation wrote, as far as its traceback tells."""

import itertools
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.source import Frame, equation_frames, is_jax_file
from jaxguard.checks.analyses.graph import Value


def written(value: Value) -> JaxprEqn | None:
    """The equation for the call that was written: `jnp.where`'s, not that of its `select_n`."""
    return library.eqn if (library := value.scope.library) else value.eqn


def callers(value: Value) -> tuple[Frame, ...]:
    """The frames outside JAX that made `value`, innermost first."""
    frames = equation_frames(eqn) if (eqn := written(value)) else ()
    return tuple(frame for frame in frames if not is_jax_file(frame[0].co_filename))


def caller(value: Value) -> Frame | None:
    """The expression, of the user or of a library on top of JAX, that made `value`."""
    frames = equation_frames(eqn) if (eqn := written(value)) else ()
    return next((frame for frame in frames if not is_jax_file(frame[0].co_filename)), None)


def traced_function(eqn: JaxprEqn | None) -> CodeType | None:
    """The function whose trace made `eqn`, such as the body of a loop."""
    codes = [code for code, _ in equation_frames(eqn)] if eqn else []
    return next((code for code in reversed(codes) if not is_jax_file(code.co_filename)), None)


def jax_functions(value: Value) -> set[str]:
    """The functions of JAX that stand between that expression and `value`."""
    codes = (code for code, _ in equation_frames(value.eqn)) if value.eqn else ()
    inside = itertools.takewhile(lambda code: is_jax_file(code.co_filename), codes)
    return {code.co_name for code in inside}


def is_flax_promotion(cast: Value) -> bool:
    frame = caller(cast)
    return frame is not None and frame[0].co_qualname in versions.PROMOTING_CALLERS


def is_explicit_cast(cast: Value) -> bool:
    """Whether someone asked for this dtype, as opposed to promotion giving it."""
    if versions.CAST_FRAMES.isdisjoint(jax_functions(cast)):
        return False
    return cast.scope.library is None and not is_flax_promotion(cast)


def is_in_jacobian(value: Value) -> bool:
    return _is_called_from(value, versions.JACOBIAN_FRAMES)


def is_in_backward_rule(value: Value) -> bool:
    return value.is_backward and _is_called_from(value, versions.BACKWARD_RULE_FRAMES)


def is_in_custom_rule(value: Value) -> bool:
    """Whether a `custom_jvp` or a `custom_vjp` says what its derivative is."""
    calls = (eqn.primitive.name for eqn in value.scope.enclosing)
    is_inside = any(name in ("custom_jvp_call", "custom_vjp_call") for name in calls)
    return is_inside or _is_called_from(value, versions.CUSTOM_RULE_FRAMES)


def _is_called_from(value: Value, functions: frozenset[str]) -> bool:
    frames = equation_frames(eqn) if (eqn := written(value)) else ()
    return any(code.co_name in functions and is_jax_file(code.co_filename) for code, _ in frames)
