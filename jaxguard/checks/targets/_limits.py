"""The rules that a target states as data: dtypes, primitives and limits."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from jaxguard._core.body import Body
from jaxguard._core.findings import Severity
from jaxguard._ir.control import Call, Enclosing, control_of
from jaxguard._ir.obstacles import Obstacle, ObstacleKind as Kind, Obstacles, first_use
from jaxguard.checks.targets._target import Target, dtype_name


def check_inputs(body: Body, paths: Sequence[str], target: Target, found: Obstacles) -> None:
    for index, (var, path) in enumerate(zip(body.jaxpr.invars, paths, strict=True)):
        for obstacle in _array_obstacles(var.aval, target):
            found.add(dataclasses.replace(obstacle, path=path), *first_use(body, index))


def check_equations(
    body: Body, sites: Sequence[Enclosing], target: Target, found: Obstacles
) -> None:
    constants = set(body.jaxpr.constvars)
    for site in sites:
        if isinstance(control_of(site[-1]), Call):
            continue
        for obstacle in (
            *_primitive_obstacles(site, target),
            *_new_misfits(site, constants, target),
        ):
            found.add(obstacle, *site)


def _primitive_obstacles(site: Enclosing, target: Target) -> Iterator[Obstacle]:
    eqn, name = site[-1], site[-1].primitive.name
    if not _is_allowed(name, target.primitives, target.forbidden_primitives):
        yield Obstacle(
            kind=Kind.UNSUPPORTED_PRIMITIVE,
            message=f"{target.name} has no {name}",
            help="compute it outside this function, or from primitives that the target has",
        )
    length = max(len(eqn.invars), len(eqn.outvars))
    what, remedy = f"{name} has a list of {length} arrays", "stack arrays, or work in groups"
    yield from _past(Kind.LIST_LIMIT, what, length, target.max_list_length, target, remedy)
    depth = sum(outer.primitive.name in ("cond", "while", "scan") for outer in site)
    if name in ("cond", "while", "scan") and depth - 1 == target.max_nesting:
        what, remedy = f"{name} is nested {depth} deep", "unroll a loop, or use jnp.where"
        yield from _past(Kind.NESTING_LIMIT, what, depth, target.max_nesting, target, remedy)


def _new_misfits(site: Enclosing, constants: set[Any], target: Target) -> Iterator[Obstacle]:
    """An array that does not fit is reported where it is made, and not again as it is passed on.

    A constant is reported where it is used. Python's numbers take the type that they are given.
    """
    eqn = site[-1]
    if control_of(eqn):
        return
    operands = [atom for atom in eqn.invars if not isinstance(atom, Literal)]
    inherited = {
        obstacle.kind
        for var in operands
        if var not in constants
        for obstacle in _array_obstacles(var.aval, target)
    }
    for var in (*eqn.outvars, *(var for var in operands if var in constants)):
        yield from (o for o in _array_obstacles(var.aval, target) if o.kind not in inherited)


def _array_obstacles(aval: Any, target: Target) -> Iterator[Obstacle]:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return
    dtype, rank, size = dtype_name(aval.dtype), aval.ndim, array_bytes(aval)
    if not _is_allowed(dtype, target.dtypes, target.forbidden_dtypes):
        yield Obstacle(
            kind=Kind.UNSUPPORTED_DTYPE,
            message=f"{target.name} has no {dtype}",
            help=f"use one of {', '.join(sorted(target.dtypes))}" if target.dtypes else None,
            dtype=dtype,
        )
    if dtype in target.emulated_dtypes:
        yield Obstacle(
            kind=Kind.EMULATED_DTYPE,
            severity=Severity.NOTE,
            message=f"{target.name} emulates {dtype}, which is slow",
            dtype=dtype,
        )
    what, remedy = f"an array has {rank} axes", "merge axes with a reshape"
    yield from _past(Kind.RANK_LIMIT, what, rank, target.max_rank, target, remedy)
    what, remedy = f"an array takes {size:,} bytes", "work on it in parts"
    yield from _past(Kind.SIZE_LIMIT, what, size, target.max_bytes, target, remedy)


def _past(
    kind: Kind, what: str, actual: int, limit: int | None, target: Target, remedy: str
) -> Iterator[Obstacle]:
    if limit is not None and actual > limit:
        message = f"{what}, and {target.name} allows {limit:,}"
        yield Obstacle(kind=kind, message=message, help=remedy, actual=actual, limit=limit)


def _is_allowed(name: str, only: Any, forbidden: Any) -> bool:
    return name not in forbidden and (only is None or name in only)


def array_bytes(aval: Any) -> int:
    """A symbolic size counts as 1, so that only what is certainly too large is reported."""
    if not isinstance(aval, jax.core.ShapedArray):
        return 0
    sizes = (size for size in aval.shape if isinstance(size, int))
    return int(aval.dtype.itemsize * math.prod(sizes))
