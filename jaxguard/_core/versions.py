"""All that jaxguard knows of the differences between JAX's versions."""

from typing import Any

from jax.extend.core import JaxprEqn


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
