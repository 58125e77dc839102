"""`jit`: `jax.jit`, with the checks once per trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxguard import shapes
from jaxguard._core.errors import raise_findings
from jaxguard._core.walker import Body


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    if fn is None:
        return functools.partial(jit, **options)
    shared = {k: v for k, v in options.items() if k.startswith(("static_", "donate_"))}
    inner = jax.jit(fn, inline=True, **shared)

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with shapes.checking() as contracts:
            body = Body.of(inner.trace(*args, **kwargs).jaxpr)
            raise_findings([f for f in contracts.findings(body) if f.severity == "error"])
            if not contracts.marked:
                return inner(*args, **kwargs)
        return inner(*args, **kwargs)

    return jax.jit(wrapper, **options)
