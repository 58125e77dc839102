"""All that jaxguard knows of the differences between JAX's versions."""

import functools
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from jaxguard._core.paths import named_arguments

Named: TypeAlias = list[tuple[str, Any]]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in eqn.params:  # 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def split_consts(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The equations of a jaxpr, open or closed, and the values of its `constvars`."""
    # 0.10 has a `ClosedJaxpr` around the `Jaxpr`; later versions have one class for both.
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that `fn` holds static, if it came from `jax.jit`."""
    info = getattr(fn, "_jit_info", None)
    return (info.static_argnums, info.static_argnames) if info else ((), ())


def is_filter_jit(fn: Any) -> bool:
    """Whether `fn` came from `equinox.filter_jit`, which traces arrays only."""
    return type(fn).__module__ == "equinox._jit"


def stack_names(eqn: JaxprEqn) -> list[str]:
    """The named scopes and the transformations around `eqn`, inside its own jaxpr."""
    return [entry.name for entry in eqn.source_info.name_stack.stack]


# What JAX calls its transformations in a name stack.
FORWARD_PASS, BACKWARD_PASS, RECOMPUTED, MAPPED = "jvp", "transpose", "rematted_computation", "vmap"

# The same equation can be meant or accidental. These functions of JAX, in its traceback, tell.
CAST_FRAMES = frozenset({"astype", "asarray", "array", "convert_element_type"})
NEW_AXIS_FRAMES = frozenset({"rewriting_take", "expand_dims", "broadcast_to", "outer", "meshgrid"})
ZERO_GRADIENT_FRAMES = frozenset({"instantiate_zeros", "zeros_like_aval"})
CUSTOM_RULE_FRAMES = frozenset(
    {"process_custom_jvp_call", "process_custom_vjp_call", "_flatten_fwd"}
)
BACKWARD_RULE_FRAMES = frozenset({"_flatten_bwd"})
CLIPPING_FRAMES = frozenset({"dynamic_slice", "dynamic_update_slice"})
BATCHING_FRAMES = frozenset({"vmap_f", "matchaxis", "_pjit_batcher", "bdim_at_front"})
JACOBIAN_FRAMES = frozenset({"jacfun"})

# Equinox computes this layer's table while it traces.
TABULATING_CALLERS = ("RotaryPositionalEmbedding.",)
# Flax casts to the promoted type, so what looks explicit to JAX is a promotion to its user.
PROMOTING_CALLERS = ("promote_dtype", "promote_dtype.<locals>.<listcomp>")
PROMOTING_CALLERS += ("promote_dtype.<locals>.<genexpr>",)


def unpack_filter_jit(fn: Any, args: Any, result: Any) -> tuple[Any, Named, Named] | None:
    """The user's function, arguments and result, if `fn` is what `eqx.filter_jit` jits.

    The arguments and the results come in the order of the jaxpr, with `None` for static leaves.
    """
    if getattr(fn, "__module__", None) != "equinox._jit":
        return None
    donated, kept, static = args
    parts, flat = dict(zip(("fun", "first", "rest"), static, strict=True)), donated | kept
    (constants, structure), (rest, kwargs) = parts["fun"], parts["rest"][1].unflatten(flat["rest"])
    leaves = zip(flat["fun"], constants, strict=True)
    function = structure.unflatten([fixed if leaf is None else leaf for leaf, fixed in leaves])
    positional = [parts["first"][1].unflatten(flat["first"]), *rest][:-1]  # Equinox adds a `None`.
    named = named_arguments(function, positional, kwargs)
    groups = {"first": named[: bool(positional)], "rest": named[bool(positional) :]}
    groups["fun"] = [("self", flat["fun"])]
    arguments = [each for part in (*sorted(donated), *sorted(kept)) for each in groups[part]]
    return function, arguments, [("marker", result[0]), ("result", result[1])]


def is_flax_wrapper(fn: Any) -> bool:
    """Whether `fn` is what `nnx.jit` jits, which packs arguments and results differently."""
    return type(fn).__module__.startswith("flax.")


def is_jit_disabled() -> bool:
    return bool(getattr(jax.config, "jax_disable_jit"))  # noqa: B009  # JAX adds it at run time.


def jit_name(fn: Any) -> str:
    """What JAX calls the program of `jax.jit(fn)`."""
    while not hasattr(fn, "__name__") and isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", "<unnamed function>"))
