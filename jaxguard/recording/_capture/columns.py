"""Which markers of a program are measured, and under what names."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxguard._core import markers
from jaxguard._ir.control import walk
from jaxguard.recording._capture.observing import ToMeasure
from jaxguard.recording._capture.statistics import is_measurable
from jaxguard.recording._store.records import Column, Role

PROBES = (ToMeasure, markers.Gradient)
"""The tags that are bound only to be measured."""


def is_probe(eqn: JaxprEqn) -> bool:
    return eqn.primitive is markers.marker_p and isinstance(eqn.params["tag"], PROBES)


def assign_columns(jaxpr: Any) -> tuple[dict[int, Column], list[Column]]:
    """The column of each marker to measure, by its equation's `id`, and the missing gradients."""
    probes = [eqn for eqn, _ in walk(jaxpr) if is_probe(eqn)]
    received, missing = _received_gradients(probes)
    # Observed parameters would count twice if a transform receives their gradients too.
    taken = {column.id for column in (*received.values(), *missing)}
    observed = [eqn for eqn in probes if isinstance(eqn.params["tag"], ToMeasure)]
    columns = {}
    for eqn in observed:
        column, phase = eqn.params["tag"].column, eqn.params["phase"]
        if phase == "cotangent":
            column = Column(column.id, Role.GRADIENT)
        repeated = column.role == Role.GRADIENT and column.id in taken
        if phase != "tangent" and not repeated and _can_measure(eqn):
            columns[id(eqn)] = column
    missing += [column for column in _without_cotangent(observed) if column.id not in taken]
    return columns | received, missing


def _can_measure(probe: Any) -> bool:
    """What was put in the host's memory stays there: the device may have no room for it."""
    is_on_host = probe.outvars[0].aval.memory_space == jax.memory.Space.Host
    return is_measurable(_dtype(probe)) and not is_on_host


def _dtype(probe: Any) -> Any:
    return probe.outvars[0].aval.dtype


def _received_gradients(probes: list[JaxprEqn]) -> tuple[dict[int, Column], list[Column]]:
    """The gradients that reach `guard` or `check_gradients`. A second optimizer's are numbered."""
    columns, missing = {}, []
    seen: collections.Counter[str] = collections.Counter()
    handed_on: set[int] = set()
    shown: set[tuple[int, str]] = set()  # In `a + b`, one array is the gradient of both.
    for eqn in probes:
        tag = eqn.params["tag"]
        if not isinstance(tag, markers.Gradient):
            continue
        operand = id(eqn.invars[0])
        is_new = operand not in handed_on and (operand, tag.path) not in shown
        if tag.absent:
            missing.append(Column(tag.path, Role.MISSING_GRADIENT))
        elif is_new and _can_measure(eqn):
            seen[tag.path] += 1
            number = f" ({seen[tag.path]})" if seen[tag.path] > 1 else ""
            columns[id(eqn)] = Column(tag.path + number, Role.GRADIENT)
        handed_on.add(id(eqn.outvars[0]))
        shown.add((operand, tag.path))
    return columns, list(dict.fromkeys(missing))


def _without_cotangent(observed: list[JaxprEqn]) -> list[Column]:
    """The float leaves that get no gradient, in observed pytrees whose other leaves do."""
    reached = {eqn.params["tag"] for eqn in observed if eqn.params["phase"] == "cotangent"}
    trees = {tag.tree for tag in reached}
    floats = [e.params["tag"] for e in observed if jnp.issubdtype(_dtype(e), jnp.inexact)]
    unreached = dict.fromkeys(tag for tag in floats if tag.tree in trees and tag not in reached)
    return [Column(tag.column.id, Role.MISSING_GRADIENT) for tag in unreached]
