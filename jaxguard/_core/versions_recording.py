"""What the recorder knows of JAX's internals."""

from typing import Any

from jaxguard._core.versions import is_filter_jit

# What `jax.monitoring` calls the three stages of making a program.
TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def dispatch_cache_size(fn: Any) -> int | None:
    """How many kinds of call a `jax.jit` or `equinox.filter_jit` has had; `None` for others."""
    jitted = fn._cached if is_filter_jit(fn) else fn
    return jitted._cache_size() if hasattr(type(jitted), "_cache_size") else None
