"""A real jitted function that tells of each call which may need a trace.

JAX is handed the user's own function and nothing in its place. So its caches of traces and of
programs have the keys that they would have without us, and its messages name the user's code.
We step in only where a call leaves jit's fast path, and in the methods that trace.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxguard._core import versions

Hook: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], jax.stages.Traced | None]
"""It gets the plain jitted function and its arguments, and gives their trace if it made that."""

Statics: TypeAlias = tuple[Sequence[int], Sequence[str]]
"""The positions and the names of a function's static arguments."""


class Callee(NamedTuple):
    """What `call`s the user's function `fn`, through a jit or a pmap."""

    call: Callable[..., Any]
    fn: Any
    statics: Statics
    is_pmap: bool = False


Relay: TypeAlias = Callable[[Callee, tuple[Any, ...], dict[str, Any]], Any]
"""It makes a call, and gives its result."""

_OWN_PACKAGES = __package__, "jaxguard.cli", "jaxguard.cli._loops"

# What each of jit's methods makes of a trace.
_TRACING_METHODS: Mapping[str, Callable[[Any], Any]] = {
    "trace": lambda traced: traced,
    "lower": lambda traced: traced.lower(),
    "eval_shape": lambda traced: traced.out_info,
}


def hooked(
    plain: Any,
    options: Mapping[str, Any],
    hook: Hook,
    *,
    own_dispatch: bool = False,
    **attributes: Any,
) -> Any:
    """A twin of `plain`, which came from `jax.jit(fn, **options)`, that calls `hook` first.

    All jits of one function share their fast path. With `own_dispatch` the twin does not, so that
    `hook` also hears of a kind of call that another jit has had.
    """
    try:
        weakref.ref(plain.__wrapped__)
    except TypeError:  # JAX refuses to call such a function, and a second jit of it crashes jaxlib.
        return plain
    slow_path = _SlowPath(plain, options, hook)
    twin = versions.with_slow_path(plain, slow_path, own_dispatch=own_dispatch)
    methods = {name: _hooked_method(plain, name, hook) for name in _TRACING_METHODS}
    twin.__dict__ = _UnlistedAttributes(vars(plain), unlisted=methods | attributes)
    return twin


def relayed(jitted: Any, relay: Relay) -> Any:
    """A stand-in for what `hooked` gave, which leaves every call of it to `relay`."""
    attributes = vars(jitted)
    if not isinstance(attributes, _UnlistedAttributes):  # JAX will refuse to call it.
        return jitted
    callee = Callee(jitted, jitted.__wrapped__, versions.static_arguments(jitted))
    shell = versions.jit_shell(jitted, _EveryCall(callee, relay))
    methods = {name: getattr(jitted, name) for name in versions.CACHE_METHODS}
    shell.__dict__ = attributes.with_unlisted(methods)
    return shell


def relayed_pmap(mapped: Any, fn: Any, static: Sequence[int], relay: Relay) -> Any:
    """The same for what `jax.pmap(fn)` gave, which is a Python function."""
    try:
        weakref.ref(fn)
    except TypeError:
        return mapped
    callee = Callee(mapped, fn, (static, ()), is_pmap=True)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return relay(callee, args, kwargs)
        except Exception as error:
            _drop_own_frames(error)
            raise

    functools.update_wrapper(wrapped, mapped)
    vars(wrapped).update(vars(mapped))  # With the `__wrapped__` that `mapped` has.
    return wrapped


class _EveryCall:
    def __init__(self, callee: Callee, relay: Relay) -> None:
        self._callee, self._relay = callee, relay

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return self._relay(self._callee, args, kwargs), *versions.NO_FAST_PATH
        except Exception as error:
            _drop_own_frames(error)
            raise


class _SlowPath:
    """What jit calls when it has no program ready: at a first call, and under a transformation."""

    def __init__(self, plain: Any, options: Mapping[str, Any], hook: Hook) -> None:
        self._plain, self._options, self._hook = plain, options, hook
        self._jaxs_own = versions.slow_path(plain)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            self._hook(self._plain, args, kwargs)
            return self._jaxs_own(*args, **kwargs)
        except Exception as error:
            _drop_own_frames(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # A jit comes back from a pickle without its `trace`, which the hook needs.
        return _restored_slow_path, (self._plain.__wrapped__, self._options, self._hook)


def _restored_slow_path(fn: Any, options: Mapping[str, Any], hook: Hook) -> _SlowPath:
    return _SlowPath(jax.jit(fn, **options), options, hook)


def _hooked_method(plain: Any, name: str, hook: Hook) -> Callable[..., Any]:
    method = getattr(plain, name)

    @functools.wraps(method)
    def hooked_method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            traced = hook(plain, args, kwargs)
            return method(*args, **kwargs) if traced is None else _TRACING_METHODS[name](traced)
        except Exception as error:
            _drop_own_frames(error)
            raise

    return hooked_method


def _drop_own_frames(error: Exception) -> None:
    """JAX takes its frames out of a traceback, so that only the user's are left. So do we."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") in _OWN_PACKAGES:
        frames = frames.tb_next
    error.__traceback__ = frames


class _UnlistedAttributes(dict[str, Any]):
    """An instance's attributes, of which some are found but not listed.

    `functools.wraps` copies what is listed. If it copied our `lower`, then
    `jax.jit(jax.grad(step)).lower` would lower `step` and not its gradient.
    """

    def __init__(self, listed: Mapping[str, Any], unlisted: Mapping[str, Any]) -> None:
        super().__init__({**listed, **unlisted})
        self._unlisted = frozenset(unlisted)

    def with_unlisted(self, more: Mapping[str, Any]) -> "_UnlistedAttributes":
        unlisted = {name: self[name] for name in self._unlisted}
        return _UnlistedAttributes(dict(self.items()), {**unlisted, **more})

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name not in self._unlisted)

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()
