"""The equations that a platform would run, once for each place that calls them."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jaxguard._core.body import Body
from jaxguard._core.markers import marker_p
from jaxguard._ir.control import Enclosing, inner_jaxprs


def sites(jaxpr: Any, platform: str | None, enclosing: Enclosing = ()) -> Iterator[Enclosing]:
    """Each equation, after those around it.

    Unlike `walk`, this enters a shared jaxpr again from each caller: every call of `jnp.sort` is
    an obstacle of its own, at a line and a depth of its own.
    """
    for eqn in Body.of(jaxpr).jaxpr.eqns:
        if eqn.primitive is marker_p:
            continue
        yield (*enclosing, eqn)
        for inner in _bodies(eqn, platform):
            yield from sites(inner, platform, (*enclosing, eqn))


def _bodies(eqn: JaxprEqn, platform: str | None) -> list[Any]:
    choices = eqn.params.get("branches_platforms")  # From `lax.platform_dependent`.
    if choices is None or platform is None:
        return inner_jaxprs(eqn)
    branches = zip(choices, eqn.params["branches"], strict=True)
    return [branch for names, branch in branches if names is None or platform in names][:1]
