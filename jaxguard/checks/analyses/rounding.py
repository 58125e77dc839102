"""What a constant was before JAX rounded it.

`x + 1e-8` in float16 is traced as `add x 0.0`. NumPy does that rounding and can announce an
underflow or an overflow, whichever library wrote the number. A number that rounds to 1 makes no
such signal, and is read from the user's source.
"""

import collections
import contextlib
import functools
import inspect
import math
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from jaxguard._core.source import is_jax_file, is_user_file
from jaxguard.checks.analyses import expressions, intent, ops
from jaxguard.checks.analyses.graph import Value

Signals: TypeAlias = dict[tuple[CodeType, Any], set[float]]
"""The numbers that overflowed or underflowed, by the expression outside JAX that passed them in."""

_NEAR_ONE = ("mul", "pow", "min")
# JAX caches the traces of inner functions, and so signals only once. This outlives that trace.
_originals: dict[int, float] = {}


@contextlib.contextmanager
def listening() -> Iterator[Signals]:
    signals: Signals = collections.defaultdict(set)

    def hear(event: str, _flags: int) -> None:
        _, *stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next(frame for frame in stack if not is_jax_file(frame.f_code.co_filename))
        if caller is not stack[0]:
            span = expressions.span_of((caller.f_code, caller.f_lasti))
            signals[caller.f_code, span].update(_scalars(stack[0].f_locals.values()))
        elif event == "overflow":  # The user's own arithmetic, of which NumPy would have warned.
            warnings.warn("overflow encountered", RuntimeWarning, stacklevel=2)

    defaults, settings = {"under": "ignore", "over": "warn"}, dict(np.geterr())
    events: Any = {name: "call" for name, mode in defaults.items() if settings[name] == mode}
    with np.errstate(call=hear, **events) if np.geterrcall() is None else contextlib.nullcontext():
        yield signals


@functools.lru_cache(maxsize=1024)
def rounded(number: float, dtype: Any) -> float:
    with np.errstate(all="ignore"):
        return float(np.asarray(number).astype(dtype))


def collapses(number: float, dtype: Any) -> bool:
    """Whether `number` becomes 0, 1 or no finite number in `dtype`, and was not."""
    result = rounded(number, dtype)
    is_special = result in (0, 1) or not math.isfinite(result)
    return is_special and math.isfinite(number) and result != number


def original_number(constant: Value, user: Value, signals: Signals) -> float | None:
    """The number that collapsed to the scalar `constant`, an operand of `user`."""
    key, dtype = id(constant.data), constant.dtype
    if key in _originals:
        return _originals[key]
    # Without a signal only the user's source can tell, and in float32 only of a factor or a limit.
    may_be_written = not user.scope.library and (ops.is_half(dtype) or user.op in _NEAR_ONE)
    if not (signals or may_be_written) or (frame := intent.caller(user)) is None:
        return None
    value = float(constant.data)
    outcome = repr(value + 0.0)  # As text, NaN equals itself.

    def became_it(numbers: Iterable[float]) -> float | None:
        collapsed = (number for number in numbers if collapses(number, dtype))
        return next((x for x in collapsed if repr(rounded(x, dtype) + 0.0) == outcome), None)

    signalled = became_it(signals.get((frame[0], expressions.span_of(frame)), ()))
    if signalled and isinstance(constant.data, np.ndarray):
        _originals[key] = signalled
        weakref.finalize(constant.data, _originals.pop, key, None)
    if signalled or user.scope.library or not is_user_file(frame[0].co_filename):
        return signalled
    operands = (numbers for numbers in expressions.written_numbers(frame) if value not in numbers)
    return became_it(number for numbers in operands for number in numbers)


def _scalars(values: Iterable[Any]) -> Iterator[float]:
    for value in values:
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fi"
        if isinstance(value, int | float) or (is_array and value.size == 1):
            yield float(np.asarray(value).item())
