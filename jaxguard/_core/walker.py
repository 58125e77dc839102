"""The one way through a jaxpr: which jaxprs an equation holds, and how values reach them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxguard._core.versions import called_jaxpr, scan_counts, split_consts

Enclosing: TypeAlias = tuple[JaxprEqn, ...]
"""The equations around an equation, outermost first."""


@dataclasses.dataclass(frozen=True)
class Body:
    """A jaxpr, and the values of its `constvars`."""

    jaxpr: Jaxpr
    consts: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Body":
        return cls(*split_consts(jaxpr))


@dataclasses.dataclass(frozen=True)
class Call:
    """Runs `body` once on all operands: jit, remat, shard_map, custom_jvp and custom_vjp."""

    body: Body


@dataclasses.dataclass(frozen=True)
class Cond:
    """The first operand picks the branch, which gets the others."""

    branches: tuple[Body, ...]


@dataclasses.dataclass(frozen=True)
class Scan:
    """Operands are constants, carry and stacked inputs; results are carry and stacked outputs."""

    body: Body
    num_consts: int
    num_carry: int
    length: int
    reverse: bool


@dataclasses.dataclass(frozen=True)
class While:
    """Operands are the constants of `cond`, those of `body`, and the carry."""

    cond: Body
    body: Body
    num_cond_consts: int
    num_body_consts: int


Control: TypeAlias = Call | Cond | Scan | While

_CALLS = frozenset(
    {"jit", "remat2", "shard_map", "closed_call", "composite"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
)
CONTROL_PRIMITIVES = frozenset({*_CALLS, "cond", "scan", "while"})


def control_of(eqn: JaxprEqn) -> Control | None:
    """How `eqn` runs its jaxprs. `None` if it has none, or if their wiring is not known."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return Call(Body.of(called_jaxpr(eqn)))
    if name == "cond":
        return Cond(tuple(map(Body.of, params["branches"])))
    if name == "scan":
        body = Body.of(params["jaxpr"])
        return Scan(body, *scan_counts(eqn), params["length"], params["reverse"])
    if name == "while":
        cond, body = Body.of(params["cond_jaxpr"]), Body.of(params["body_jaxpr"])
        return While(cond, body, params["cond_nconsts"], params["body_nconsts"])
    return None


def walk(jaxpr: Any) -> Iterator[tuple[JaxprEqn, Enclosing]]:
    """Every equation at any depth, in program order. A shared jaxpr is visited once."""
    seen: set[int] = set()

    def visit(jaxpr: Jaxpr, enclosing: Enclosing) -> Iterator[tuple[JaxprEqn, Enclosing]]:
        for eqn in jaxpr.eqns:
            yield eqn, enclosing
            for inner in jaxprs_in_params(eqn.params) if eqn.params else ():
                if id(inner) not in seen:
                    seen.add(id(inner))
                    yield from visit(inner, (*enclosing, eqn))

    return visit(Body.of(jaxpr).jaxpr, ())
