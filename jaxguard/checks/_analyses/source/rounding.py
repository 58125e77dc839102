"""What a constant was before JAX rounded it.

`x + 1e-8` in float16 is traced as `add x 0.0`. NumPy does that rounding and can announce an
underflow or an overflow, whichever library wrote the number. A number that rounds to 1 makes no
such signal, and is found only if it is a literal in the expression that uses it.
"""

import collections
import contextlib
import functools
import inspect
import math
import traceback
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxguard._core.files import is_jax_file
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.source import expressions, intent

Signals: TypeAlias = dict[expressions.Span, set[float]]
"""The numbers that overflowed or underflowed, by the expression outside JAX that passed them in."""

_NEAR_ONE = ("mul", "pow", "min")
# JAX caches the traces of inner functions, and so signals only once. This outlives that trace.
_originals: dict[int, float] = {}


@contextlib.contextmanager
def listening(*, warns_of_casts: bool) -> Iterator[Signals]:
    """Collect the numbers that overflow or underflow when JAX casts them.

    NumPy still warns of an overflow in the user's own NumPy code. It warns of one inside JAX only
    with `warns_of_casts`.
    """
    signals: Signals = collections.defaultdict(set)

    def hear(line: str) -> None:
        _, *stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next(frame for frame in stack if not is_jax_file(frame.f_code.co_filename))
        is_cast = caller is not stack[0]  # JAX called NumPy, and not the user.
        if is_cast:
            # NumPy does not say which number it was, but JAX's innermost frame still holds it.
            span = expressions.span_of((caller.f_code, caller.f_lasti))
            signals[span].update(_scalars(stack[0].f_locals.values()))
        message = line.removeprefix("Warning: ").strip()
        if message.startswith("overflow") and (warns_of_casts or not is_cast):
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    # What the user has set with `np.seterr` or `np.seterrcall` stays in force.
    defaults, settings = {"under": "ignore", "over": "warn"}, dict(np.geterr())
    events: Any = {name: "log" for name, mode in defaults.items() if settings[name] == mode}
    log: Any = types.SimpleNamespace(write=hear)
    with np.errstate(call=log, **events) if np.geterrcall() is None else contextlib.nullcontext():
        yield signals


@functools.lru_cache(maxsize=1024)
def rounded(number: float, dtype: Any) -> float:
    with np.errstate(all="ignore"):
        return float(np.asarray(number).astype(dtype))


def collapses(number: float, dtype: Any) -> bool:
    """Whether rounding to `dtype` changes a finite `number` into 0, 1, infinity or NaN."""
    result = rounded(number, dtype)
    if result == number or not math.isfinite(number):
        return False
    return result in (0, 1) or not math.isfinite(result)


def may_be_rounded(constant: Value, user: Value, signals: Signals) -> bool:
    """Whether `original_number` can find anything. This is quick, and most constants fail it."""
    if signals or id(constant.data) in _originals:
        return True
    return _may_be_written(float(constant.data), constant.dtype, user)


def original_number(constant: Value, user: Value, signals: Signals) -> float | None:
    """The number that collapsed to the scalar `constant`, an operand of `user`."""
    key, dtype = id(constant.data), constant.dtype
    if key in _originals:
        return _originals[key]
    value = float(constant.data)

    def first_match(numbers: Iterable[float]) -> float | None:
        """The first of `numbers` that collapses to the constant's value."""
        for number in numbers:
            # As text, NaN equals itself. Adding 0 drops the sign of a zero.
            if collapses(number, dtype) and repr(rounded(number, dtype) + 0.0) == repr(value + 0.0):
                return number
        return None

    # The traceback is slow to read, so it is read only if it can tell something.
    may_be_signalled = any(map(first_match, signals.values()))
    may_be_written = _may_be_written(value, dtype, user)
    if not (may_be_signalled or may_be_written):
        return None
    frame = intent.caller(user)
    if frame is None:
        return None
    if signalled := first_match(signals.get(expressions.span_of(frame), ())):
        if isinstance(constant.data, np.ndarray):
            # The entry must go with the array, whose id another object may get.
            _originals[key] = signalled
            weakref.finalize(constant.data, _originals.pop, key, None)
        return signalled
    if may_be_written:
        return first_match(expressions.written_numbers(frame))
    return None


def _may_be_written(value: float, dtype: Any, user: Value) -> bool:
    """Whether a literal that people write can have become `value` without a signal."""
    if user.scope.library:
        return False
    if value == 1:
        return ops.is_half(dtype) or user.op in _NEAR_ONE
    # A trace that JAX had cached gives no signals. bfloat16 has the range of float32.
    return ops.is_half(dtype) and dtype != jnp.bfloat16


def _scalars(values: Iterable[Any]) -> Iterator[float]:
    for value in values:
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fi"
        if isinstance(value, int | float) or (is_array and value.size == 1):
            yield float(np.asarray(value).item())
