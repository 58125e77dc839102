"""Catching the user's own derivative rules while a function is traced.

Differentiation leaves no `custom_jvp` or `custom_vjp` in a jaxpr, and JAX has no hook for them. So
their `__call__` is wrapped for the time of one trace. Other threads pass straight through.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax

from jaxguard._core import versions
from jaxguard._core.files import is_plumbing_file
from jaxguard._core.findings import Source
from jaxguard._core.source import function_source
from jaxguard._ir.control import CUSTOM_RULES
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Phase

_CLASSES: tuple[Any, ...] = (jax.custom_jvp, jax.custom_vjp)
_lock = threading.RLock()


class CustomCall(NamedTuple):
    """One call of a `custom_jvp` or `custom_vjp` function, whose rule is defined at `rule`."""

    function: Any
    rule: Source
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_listener: ContextVar[Callable[[CustomCall], None] | None] = ContextVar("listener", default=None)


def may_have_custom_rules(graph: Graph) -> bool:
    """Whether the jaxpr shows a trace of a rule that may not be JAX's."""
    for scope in graph.scopes:
        if scope.control and scope.primitive in CUSTOM_RULES and not scope.library:
            _, _, place = versions.traced_function(scope.control.bodies[0].jaxpr).rpartition(" at ")
            if not is_plumbing_file(place):
                return True
    return any(_is_from_a_rule(each) for each in graph.operations if each.phase is not Phase.PLAIN)


def _is_from_a_rule(operation: Operation) -> bool:
    """Under a jit or a loop a traceback shows that a rule ran, but no longer whose it was."""
    if operation.eqn is None or operation.scope.library:
        return False
    is_inside_jax = True
    for code, _ in versions.equation_frames(operation.eqn):
        if code.co_name in versions.RULE_CALLERS:
            return not is_inside_jax
        if code.co_name in versions.CUSTOM_RULE_FRAMES:
            return True
        is_inside_jax = is_inside_jax and is_plumbing_file(code.co_filename)
    return False


@contextlib.contextmanager
def catching(listener: Callable[[CustomCall], None]) -> Iterator[None]:
    """Tell `listener` of each call of a function with a rule of the user's, just after it."""
    with _lock, contextlib.ExitStack() as undo:
        for cls in _CLASSES:
            undo.callback(setattr, cls, "__call__", cls.__call__)
            cls.__call__ = _overheard(cls.__call__)
        undo.callback(_listener.reset, _listener.set(listener))
        yield


def _overheard(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, listener = plain(self, *args, **kwargs), _listener.get()
        rule = _users_rule(self) if listener else None
        # A rule often calls its own function, and so does the listener.
        if listener and rule and not versions.running_derivative_rule():
            token = _listener.set(None)
            try:
                listener(CustomCall(self, rule, args, kwargs))
            finally:
                _listener.reset(token)
        return result

    return call


def _users_rule(function: Any) -> Source | None:
    """Where the user wrote its rule, which Equinox, Flax or `defjvps` may have wrapped."""
    layer = [getattr(function, "bwd", None) or getattr(function, "jvp", None)]
    for _ in range(3):
        for each in filter(callable, layer):
            if source := function_source(each):
                return source
        layer = [inner for each in layer for inner in _wrapped(each)]
    return None


def _wrapped(wrapper: Any) -> list[Any]:
    if isinstance(wrapper, functools.partial):
        return [wrapper.func]
    if isinstance(wrapper, tuple):
        return list(wrapper)
    if not inspect.isfunction(wrapper):
        return []
    held = inspect.getclosurevars(wrapper).nonlocals
    # Equinox keeps the rule on the object whose method made the wrapper.
    return [getattr(each, "fn_bwd", each) for each in held.values()]
