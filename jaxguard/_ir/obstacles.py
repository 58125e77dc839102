"""What keeps a function from running on a target, each cause once."""

import dataclasses
from collections.abc import Hashable
from enum import StrEnum, auto

from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxguard._core.body import Body
from jaxguard._core.findings import Finding
from jaxguard._core.source import equation_source
from jaxguard._core.versions import is_jax_function
from jaxguard._ir.control import Call, Enclosing, control_of


class ObstacleKind(StrEnum):
    UNSUPPORTED_PRIMITIVE = auto()
    UNSUPPORTED_DTYPE = auto()
    UNSUPPORTED_SHAPE = auto()
    RANK_LIMIT = auto()
    SIZE_LIMIT = auto()
    LIST_LIMIT = auto()
    NESTING_LIMIT = auto()
    UNREGISTERED_PYTREE = auto()
    EMULATED_DTYPE = auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Obstacle(Finding):
    """Something that a target cannot do.

    Attributes:
        primitive: The primitive at fault, or the one that makes or first uses the value at fault.
        dtype: The name of a dtype that the target lacks.
        actual: The rank, bytes, length or depth that is past the target's `limit`.
    """

    primitive: str | None = None
    dtype: str | None = None
    actual: int | None = None
    limit: int | None = None


class Obstacles:
    """Collects obstacles, and puts each at the user's line."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._seen: set[Hashable] = set()

    def add(self, obstacle: Obstacle, *chain: JaxprEqn) -> None:
        """`chain` is the equation at fault after those around it, outermost first."""
        source = equation_source(chain[-1], *chain[:-1]) if chain else None
        # All that one of JAX's functions is made of has one remedy: not to call it.
        call = next(filter(is_jax_function, chain), None)
        name = call and call.params["name"].lstrip("_")
        cause = obstacle.kind, source, name or obstacle.message
        if cause in self._seen:
            return
        self._seen.add(cause)
        primitive = chain[-1].primitive.name if chain else None
        notes = (f"JAX's {name} uses it",) if name and name != primitive else ()
        self.findings.append(
            dataclasses.replace(
                obstacle, source=source, primitive=primitive, notes=obstacle.notes + notes
            )
        )


def without_dead_code(body: Body) -> Body:
    """JAX drops what no result needs before it lowers anything, so that is no obstacle."""
    jaxpr, _ = dce_jaxpr(body.jaxpr, [True] * len(body.jaxpr.outvars), instantiate=True)
    return Body(jaxpr, body.consts)


def first_use(body: Body, index: int) -> Enclosing:
    """The equations that lead, through calls, to the first use of an input."""
    var = body.jaxpr.invars[index]
    for eqn in body.jaxpr.eqns:
        for position in (i for i, operand in enumerate(eqn.invars) if operand is var):
            flow = control_of(eqn)
            return (eqn, *(first_use(flow.body, position) if isinstance(flow, Call) else ()))
    return ()
