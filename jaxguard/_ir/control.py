"""Which jaxprs an equation runs, and how values reach them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxguard._core import versions
from jaxguard._core.body import Body

T = TypeVar("T")

Enclosing: TypeAlias = tuple[JaxprEqn, ...]
"""The equations around an equation, outermost first."""


@dataclasses.dataclass(frozen=True)
class Call:
    """Runs `body` once on all operands: jit, remat, custom_jvp, custom_vjp and their kin."""

    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@dataclasses.dataclass(frozen=True)
class ShardMap(Call):
    """Runs `body` on each shard. `pmap` is one too.

    Attributes:
        axes: The axes of the mesh that become manual here, in the mesh's order.
        is_checked: Whether JAX tracks which values vary over them (`check_vma`).
    """

    mesh: Any
    axes: tuple[Any, ...]
    in_specs: tuple[Any, ...]
    out_specs: tuple[Any, ...]
    is_checked: bool


@dataclasses.dataclass(frozen=True)
class Cond:
    """The first operand picks the branch, which gets the others."""

    branches: tuple[Body, ...]

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.branches


@dataclasses.dataclass(frozen=True)
class Scan:
    """Operands are constants, carry and stacked inputs; results are carry and stacked outputs."""

    body: Body
    num_consts: int
    num_carry: int
    length: int
    reverse: bool
    unroll: int = 1

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants, the carry and the stacked inputs."""
        return _in_three(operands, self.num_consts, self.num_carry)


@dataclasses.dataclass(frozen=True)
class While:
    """Operands are the constants of `cond`, those of `body`, and the carry."""

    cond: Body
    body: Body
    num_cond_consts: int
    num_body_consts: int

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.cond, self.body

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants of `cond`, those of `body`, and the carry."""
        return _in_three(operands, self.num_cond_consts, self.num_body_consts)


Control: TypeAlias = Call | Cond | Scan | While

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_RULES | {
    "closed_call",
    "composite",
    "custom_vmap_call",
    "eval_jaxpr",
    "jit",
    "remat2",
    "xla_metadata_call",
}
CONTROL_PRIMITIVES = CALLS | {"cond", "scan", "shard_map", "while"}
_COMMONEST = frozenset({"broadcast_in_dim", "convert_element_type", "dot_general", "integer_pow"})
_COMMONEST |= {"mul", "reduce_sum", "reshape", "sqrt", "transpose"}


def control_of(eqn: JaxprEqn) -> Control | None:
    """How `eqn` runs its jaxprs. `None` if it has none, or if their wiring is not known."""
    name = versions.primitive_name(eqn)
    if name not in CONTROL_PRIMITIVES:
        return None
    params = versions.primitive_params(eqn)
    if name == "cond":
        return Cond(tuple(map(Body.of, params["branches"])))
    if name == "while":
        cond, body = Body.of(params["cond_jaxpr"]), Body.of(params["body_jaxpr"])
        return While(cond, body, params["cond_nconsts"], params["body_nconsts"])
    body = Body.of(versions.called_jaxpr(eqn))
    if name == "scan":
        counts = versions.scan_counts(eqn)
        return Scan(body, *counts, params["length"], params["reverse"], params["unroll"])
    if name == "shard_map":
        mesh = params["mesh"]
        axes = tuple(axis for axis in mesh.axis_names if axis in params["newly_manual_axes"])
        specs = tuple(params["in_specs"]), tuple(params["out_specs"])
        return ShardMap(body, mesh, axes, *specs, params["check_vma"])
    return Call(body)


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr that `eqn` holds, whether its wiring is known or not."""
    if control := control_of(eqn):
        return [body.jaxpr for body in control.bodies]
    return list(jaxprs_in_params(versions.primitive_params(eqn)))


def walk(jaxpr: Any) -> Iterator[tuple[JaxprEqn, Enclosing]]:
    """Every equation at any depth, in program order. A shared jaxpr is visited once."""
    seen: set[Jaxpr] = set()

    def visit(jaxpr: Jaxpr, enclosing: Enclosing) -> Iterator[tuple[JaxprEqn, Enclosing]]:
        for eqn in jaxpr.eqns:
            yield eqn, enclosing
            for inner in inner_jaxprs(eqn) if _may_hold_jaxprs(eqn) else ():
                if inner not in seen:
                    seen.add(inner)
                    yield from visit(inner, (*enclosing, eqn))

    return visit(Body.of(jaxpr).jaxpr, ())


def _may_hold_jaxprs(eqn: JaxprEqn) -> bool:
    """Searching the parameters is most of what a walk costs, and most primitives need none."""
    return bool(eqn.params) and eqn.primitive.name not in _COMMONEST


def _in_three(items: Sequence[T], first: int, second: int) -> tuple[list[T], list[T], list[T]]:
    end = first + second
    return list(items[:first]), list(items[first:end]), list(items[end:])
