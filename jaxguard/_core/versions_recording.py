"""What the recorder knows of JAX's internals."""

from typing import Any

from jax.extend import source_info_util

from jaxguard._core.versions import RECOMPUTED, is_filter_jit

# What `jax.monitoring` calls the three stages of making a program.
TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def dispatch_cache_size(fn: Any) -> int | None:
    """How many kinds of call a `jax.jit` or `equinox.filter_jit` has had; `None` for others."""
    jitted = fn._cached if is_filter_jit(fn) else fn
    return jitted._cache_size() if hasattr(type(jitted), "_cache_size") else None


def is_recomputing() -> bool:
    """Whether the operation that is running repeats a forward one for `jax.checkpoint`."""
    return RECOMPUTED in str(source_info_util.current_name_stack())
