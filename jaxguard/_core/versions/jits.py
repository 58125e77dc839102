"""The insides of a jitted or pmapped function."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax.extend.core import (
    Jaxpr,
)
from jaxlib import _jax, xla_client

from jaxguard._core.files import is_jax_file, is_plumbing_file
from jaxguard._core.versions.libraries import is_filter_jit


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that `fn` holds static, if it came from `jax.jit`."""
    info = getattr(fn, "_jit_info", None)
    return (info.static_argnums, info.static_argnames) if info else ((), ())


def split_compiler_options(fn: Any) -> tuple[Any, dict[str, Any]]:
    """`fn` without its jit's compiler options, which JAX refuses inside a trace, and those."""
    info = getattr(fn, "_jit_info", None)
    if info is None or not info.compiler_options_kvs:
        return fn, {}
    jit = sys.modules["jax._src.pjit"]._cpp_pjit
    return jit(fn._fun, info._replace(compiler_options_kvs=())), dict(info.compiler_options_kvs)


def slow_path(jitted: Any) -> Callable[..., Any]:
    """The Python function that a jit calls when it has no program ready for its arguments."""
    return cast(Callable[..., Any], jitted.__getstate__()["cache_miss"])


def with_slow_path(jitted: Any, replacement: Callable[..., Any], *, own_dispatch: bool) -> Any:
    """A copy of `jitted` without its attributes, and with another slow path."""
    parts = jitted.__getstate__()
    cache = parts["cache"]
    return _jax.pjit(
        parts["function_name"],
        parts["fun"],
        replacement,
        parts["static_argnums"],
        parts["static_argnames"],
        parts["global_cache_key"],
        parts["pytree_registry"],
        parts["shard_arg_fallback"],
        _jax.PjitFunctionCache(capacity=cache.capacity()) if own_dispatch else cache,
    )


# With no kind of node, it takes each argument for a leaf. Pickle looks it up by these names.
LEAVES_ONLY: Any = type(jax.tree_util.default_registry)(False, False, False, False, False)
LEAVES_ONLY.__module__, LEAVES_ONLY.__name__ = __name__, "LEAVES_ONLY"


def jit_shell(jitted: Any, call: Callable[..., Any]) -> Any:
    """An object of jit's class that only hands its arguments to `call`, in under a microsecond.

    `call` is its slow path. It gives the result with `NO_FAST_PATH`, and so is asked each time.
    """
    parts = jitted.__getstate__()
    return _jax.pjit(
        parts["function_name"],
        parts["fun"],
        call,
        (),
        (),
        parts["global_cache_key"],
        LEAVES_ONLY,
        parts["shard_arg_fallback"],
        _jax.PjitFunctionCache(capacity=8),
    )


NO_FAST_PATH = None, False
CACHE_METHODS = "_cache_size", "_clear_cache", "clear_cache"


def stored_array(x: Any) -> Any:
    """The array itself, or the integers in an array of keys. `None` for anything else."""
    array = getattr(x, "_base_array", x)
    return array if isinstance(array, xla_client.ArrayImpl) else None


def donated_inputs(traced: Any) -> tuple[bool, ...]:
    """For each input of a `Traced`. Its `args_info` would build the pytrees from placeholders."""
    return tuple(traced._params["donated_invars"])


def jit_params(traced: Any) -> Mapping[str, Any]:
    """The parameters that the equation of this call would have."""
    return cast(Mapping[str, Any], traced._params)


def closed_over_tracers(traced: Any) -> list[Any]:
    return list(traced._consts)


def jit_name(fn: Any) -> str:
    """What JAX calls the program of `jax.jit(fn)`."""
    while not hasattr(fn, "__name__") and isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", "<unnamed function>"))


# What `jax.monitoring` calls the three stages of making a program.
TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def dispatch_cache_size(fn: Any) -> int | None:
    """How many kinds of call a `jax.jit` or `equinox.filter_jit` has had; `None` for others."""
    jitted = fn._cached if is_filter_jit(fn) else fn
    return jitted._cache_size() if hasattr(type(jitted), "_cache_size") else None


def is_under_pmap() -> bool:
    """Whether a `pmap` is being traced. It is a `shard_map` that types do not tell from others."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(map(_is_pmap_file, files))


def _is_pmap_file(file: str) -> bool:
    return is_jax_file(file) and file.endswith("pmap.py")


UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


def is_pmap_body(jaxpr: Jaxpr) -> bool:
    """Whether this body of a `shard_map` is that of a `pmap`."""
    place = (jaxpr.debug_info.func_src_info or "").rpartition(" at ")[2]
    return _is_pmap_file(place.rpartition(":")[0])


class PmapCall(NamedTuple):
    """A call of a `pmap`: its leaves with their device axis, and the specs of its `shard_map`."""

    leaves: Sequence[Any]
    axes: Mapping[Any, int]
    in_specs: Sequence[Any]
    out_specs: Any


def pmap_calling(leaves: Sequence[Any]) -> PmapCall | None:
    """The `pmap` that hands just these leaves to the caller with no user's code between."""
    given = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if given is None and not is_plumbing_file(code.co_filename):
            return None
        if not _is_pmap_file(code.co_filename):
            continue
        names = frame.f_locals
        if code.co_name == "_fun":
            given = jax.tree.leaves((names["args"], names["kwargs"]))
            if list(map(id, given)) != list(map(id, leaves)):
                return None
        elif given is not None and code.co_name == "wrapped":
            cached = names["cached"]
            specs = cached.in_specs_flat, cached.out_specs
            return PmapCall(names["dyn_args_flat"], cached.mesh.shape, *specs)
    return None


def is_inside_a_jitted_call() -> bool:
    """Whether JAX's own Python for a call of a jit, a `pmap` or a compiled function is running."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(is_jax_file(x) and x.endswith(("pjit.py", "pmap.py", "stages.py")) for x in files)
