"""What is known of the insides of Equinox, Flax and Optax."""

import inspect
import sys
import traceback
from typing import Any, TypeAlias

from jaxguard._core.paths import named_arguments

Named: TypeAlias = list[tuple[str, Any]]


def is_filter_jit(fn: Any) -> bool:
    """Whether `fn` came from `equinox.filter_jit`, which traces arrays only."""
    return type(fn).__module__ == "equinox._jit"


# Functions of other packages, each by its package and the start of its qualified name.
TABULATING_CALLERS = [("equinox", "RotaryPositionalEmbedding.")]
"""Equinox computes this layer's table while it traces."""
PROMOTING_CALLERS = [("flax", "promote_dtype")]
"""Flax casts to the promoted type, so what looks explicit to JAX is a promotion to its user."""
ASSERTING_FUNCTIONS = frozenset({("equinox", "_error"), ("equinox", "branched_error_if_impl")})
"""`eqx.error_if` calls back only to raise."""


def is_jitted_by_filter_jit(fn: Any) -> bool:
    """Whether `fn` is the wrapper that `eqx.filter_jit` hands to `jax.jit`."""
    return getattr(fn, "__module__", None) == "equinox._jit" and inspect.isfunction(fn)


def filter_jit_traces(leaf: Any) -> bool:
    return bool(sys.modules["equinox"].is_array(leaf))


def filter_jit_arguments(args: Any) -> tuple[Any, Named]:
    """The user's function, and its arguments in the jaxpr's order, from those of that wrapper."""
    donated, kept, static = args
    arrays, parts = donated | kept, {}
    for part, (others, structure) in zip(("fun", "first", "rest"), static, strict=True):
        leaves = zip(arrays[part], others, strict=True)
        parts[part] = structure.unflatten([other if x is None else x for x, other in leaves])
    rest, kwargs = parts["rest"]
    positional = [parts["first"], *rest][:-1]  # Equinox adds a `None`.
    named = named_arguments(parts["fun"], positional, kwargs)
    first = len(positional[:1])
    groups = {"fun": [("self", parts["fun"])], "first": named[:first], "rest": named[first:]}
    return parts["fun"], [x for part in (*sorted(donated), *sorted(kept)) for x in groups[part]]


def filter_jit_results(result: Any) -> Named:
    """That wrapper's results, with the user's put together again."""
    marker, arrays, others = result
    return [("marker", marker), ("result", sys.modules["equinox"].combine(arrays, others.value))]


def is_flax_wrapper(fn: Any) -> bool:
    """Whether `fn` is what `nnx.jit` jits, which packs arguments and results differently."""
    return type(fn).__module__.startswith("flax.")


def is_nnx_jit(fn: Any) -> bool:
    """Whether `fn` came from `nnx.jit`. Its `jitted_fn` has the same static arguments."""
    return is_flax_wrapper(fn) and type(fn).__name__ in ("JitWrapped", "SimpleJitWrapped")


def is_optax_placeholder(params: Any) -> bool:
    """Whether `optax.tree_map_params` is calling `init`, to find the copies of the parameters."""
    return type(params).__name__ == "_ParamsPlaceholder"


def state_being_mapped(placeholder: Any) -> Any:
    """The state that `optax.tree_map_params` was given. It shows `init` only the placeholder."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_caller = frame.f_code.co_name == "tree_map_params"
        if is_caller and frame.f_locals.get("placeholder") is placeholder:
            return frame.f_locals.get("state")
    return None
