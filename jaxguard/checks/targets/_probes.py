"""The rules that JAX itself decides: what it can lower for a platform, and what it can export.

JAX stops at its first error, which names no line. So each distinct equation is lowered on its own
terms: all of them in one go, and then in halves until those that fail are found.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.tree_util import PyTreeDef

from jaxguard._core.findings import Severity
from jaxguard._ir.control import Enclosing, control_of
from jaxguard._ir.obstacles import Obstacle, ObstacleKind as Kind, Obstacles
from jaxguard.checks.targets._target import Target

# A host callback is lowered only for a backend that is present, but works on any.
_NEEDS_THE_BACKEND = "is different from the lowering platform"


def check_lowering(sites: Sequence[Enclosing], target: Target, found: Obstacles) -> None:
    uses: dict[Any, list[Enclosing]] = {}
    for site in filter(_is_lowered_alone, sites):
        eqn = site[-1]
        key = eqn.primitive, tuple(x.aval for x in eqn.invars), tuple(eqn.params.items())
        uses.setdefault(key, []).append(site)
    distinct = {own[0][-1]: own for own in uses.values()}
    failures = _failures(list(distinct), target)
    reasons = {site: str(error) for eqn, error in failures for site in distinct[eqn]}
    for site in filter(reasons.__contains__, sites):
        if target.exportable or _NEEDS_THE_BACKEND not in reasons[site]:
            found.add(_obstacle(site, reasons[site], target), *site)


def check_serialization(
    arrays: Sequence[tuple[str, Any]], structures: Sequence[PyTreeDef], found: Obstacles
) -> None:
    """`Exported.serialize` also stores the dtypes and the pytrees of arguments and results."""
    for dtype, path in {aval.dtype: path for path, aval in reversed(arrays)}.items():
        if _serialization_error(dtype):
            message = f"jax.export cannot serialise an argument or a result of {dtype}"
            found.add(
                Obstacle(kind=Kind.UNSUPPORTED_DTYPE, message=message, path=path, dtype=str(dtype))
            )
    for error in filter(None, (_serialization_error("float32", out_tree=s) for s in structures)):
        found.add(
            Obstacle(
                kind=Kind.UNREGISTERED_PYTREE,
                severity=Severity.NOTE,
                message="Exported.serialize() needs the types of the pytrees to be registered",
                help=str(error),
            )
        )


def _serialization_error(dtype: Any, **changes: Any) -> Exception | None:
    exported = jax.export.export(jax.jit(lambda x: x))(jax.ShapeDtypeStruct((), dtype))
    try:
        dataclasses.replace(exported, **changes).serialize()
    except (KeyError, TypeError, ValueError) as error:
        return error
    except ImportError:  # Without flatbuffers, JAX exports but serialises nothing.
        pass
    return None


def _is_lowered_alone(site: Enclosing) -> bool:
    """Not control flow, nor a part of another primitive such as a kernel."""
    return not control_of(site[-1]) and all(map(control_of, site[:-1]))


def _failures(eqns: Sequence[JaxprEqn], target: Target) -> Iterator[tuple[JaxprEqn, Exception]]:
    def run(operands: Sequence[Any]) -> list[Any]:
        return [
            eqn.primitive.bind(*xs, **eqn.params) for eqn, xs in zip(eqns, operands, strict=True)
        ]

    jitted, is_traced = jax.jit(run), False
    platforms = (target.platform,) if target.platform else None
    try:
        operands = [[_abstract(atom.aval) for atom in eqn.invars] for eqn in eqns]
        traced, is_traced = jitted.trace(operands), True
        if target.exportable:
            jax.export.export(jitted, platforms=platforms)(operands)
        else:
            traced.lower(lowering_platforms=platforms)
    except Exception as error:  # Each lowering rule raises what it likes.
        if len(eqns) > 1:
            yield from _failures(eqns[: len(eqns) // 2], target)
            yield from _failures(eqns[len(eqns) // 2 :], target)
        elif is_traced:  # Otherwise it needs its surroundings, as a collective needs its mesh.
            yield eqns[0], error


def _abstract(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _obstacle(site: Enclosing, reason: str, target: Target) -> Obstacle:
    name, headline = site[-1].primitive.name, reason.strip().partition("\n")[0]
    notes: tuple[str, ...] = (f"JAX says: {headline[:300]}",)
    if not target.exportable:
        message = f"JAX cannot lower {name} for {target.platform}"
        remedy = "compute it outside this function, or on the host through jax.pure_callback"
    elif name.endswith("callback") or name == "debug_print":
        message, notes = f"jax.export cannot serialise {name}, which calls back into Python", ()
        remedy = "return the values instead, and handle them outside the exported function"
    else:
        message = f"jax.export cannot serialise {name}"
        remedy = "compute it outside the exported function"
    return Obstacle(kind=Kind.UNSUPPORTED_PRIMITIVE, message=message, notes=notes, help=remedy)
