"""`jax.jit`, `jax.pmap` and `lax.scan` as an interception hands them out."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxguard.checks._hooking import hooked, relayed, relayed_pmap
from jaxguard.checks._jitting import Checker, CommandChecker, through_command
from jaxguard.cli._scans import check_scan


def jit(real: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    plain = real(*args, **options)
    if not args:  # As in `@jax.jit(static_argnums=0)`.
        return lambda fn: jit(real, fn, **options)
    return relayed(hooked(plain, options, CommandChecker()), through_command)


def pmap(real: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    real(*args, **options)  # JAX refuses bad arguments in its own words.
    fn, *others = args or [options.pop("fun")]
    static = options.get("static_broadcasted_argnums", ())
    static = tuple(static) if isinstance(static, Iterable) else (static,)
    jit_options = {"static_argnums": static, "donate_argnums": options.get("donate_argnums", ())}
    mapped = real(_Mapped(fn, jit_options, CommandChecker()), *others, **options)
    return relayed_pmap(mapped, fn, static, through_command)


def scan(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with contextlib.suppress(Exception):  # The real call raises it again, in JAX's own words.
        check_scan(real, *args, **kwargs)
    return real(*args, **kwargs)


class _Mapped:
    """What `pmap` gets in place of a function, since it shows its trace to nobody.

    JAX caches by function, so two of these are equal if their functions are.
    """

    __slots__ = ("__dict__", "__weakref__", "_checker", "_fn", "_options")

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any], checker: Checker) -> None:
        self._fn, self._options, self._checker = fn, options, checker
        functools.update_wrapper(self, fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True

        # A new function each time, so that the body runs as often as `pmap` asks for it.
        @functools.wraps(self._fn)
        def body(*args: Any, **kwargs: Any) -> Any:
            return self._fn(*args, **kwargs)

        # Not `inline=True`, with which JAX 0.10 gives every operation the line of this call.
        plain = jax.jit(body, **self._options)
        return hooked(plain, self._options, self._checker)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Mapped) and self._fn == other._fn

    def __hash__(self) -> int:
        return hash(self._fn)
