"""Activations as tables.

A curve is any function of one value that is the same for each entry, and its root is that value.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxguard.tosa._lowering.constants import on_samples
from jaxguard.tosa._lowering.lookups import CODES
from jaxguard.tosa._requantizing.fixed_point import FULL_RANGE, Fixed
from jaxguard.tosa._requantizing.nodes import Node, Scaled
from jaxguard.tosa._requantizing.refusals import NoIntegerFormError
from jaxguard.tosa._requantizing.rounding import look_up

_SAMPLES = 2**16
_MOST_TABLES = 8
_SLACK = 0.125
"""The error of a table's index before it is rounded, in entries."""
_SEGMENT_BITS = 15


def evaluate(node: Node, points: Any, root: Node | None = None) -> Any:
    """`node` where its root is `points`, as JAX computes it."""
    root = root or node.root
    assert root
    # Each length would compile JAX's operations anew, so there are only two.
    length = len(CODES) if points.size <= len(CODES) else _SAMPLES
    runs = np.resize(points, (math.ceil(points.size / length), length)).astype(root.dtype)
    values = np.concatenate([_evaluate(node, {root: run}) for run in runs])
    return values[: points.size].reshape(points.shape).astype(np.float64)


def _evaluate(result: Node, known: dict[Node, Any]) -> Any:
    waiting = [result]  # A chain of steps can be longer than Python's stack is deep.
    while waiting:
        node = waiting[-1]
        if node in known:
            waiting.pop()
        elif node.is_constant:
            known[node] = node.numbers.astype(node.dtype)
        elif missing := [x for x in node.operands if x not in known]:
            waiting += missing
        else:
            known[node] = on_samples(node.eqn, [known[x] for x in node.operands])
    return known[result]


def quantized(form: Scaled, root: Fixed, index_of: Callable[[Scaled, float], Array]) -> Array:
    """`form`, whose base is a curve, rounded to `int8`. `index_of` rounds a form to a tolerance."""

    def steps(points: Any) -> Any:
        values = evaluate(form.base, points) * form.scale + form.offset
        # JAX casts a NaN to 0.
        return np.nan_to_num(np.round(np.clip(values, form.low, form.high)))

    if root.zero_point is not None:
        return look_up(steps(CODES * root.scale + root.offset), root.codes)

    # The root is wide, and a table's index is not. So the tables span only the part where the
    # result changes, and there are as many as it takes to stay within a step.
    assert form.base.root
    start, stop = _where_it_changes(steps, *root.extent)
    for count in range(1, _MOST_TABLES + 1):
        width = (stop - start) / (255 * count)
        entries = _entries(steps, start + width * np.arange(255 * count + 1), width)
        if entries is None:
            continue
        position = form.base.root.scaled.plus(-start).times(1 / width)
        parts = []
        for first in range(0, 255 * count, 255):
            index = index_of(position.plus(-first - 128.0).clipped(-128.0, 127.0), _SLACK)
            parts.append(look_up(entries[first : first + 256], index))
        if count == 1:
            return parts[0]
        # The tables before the right one give their last entry, and those after it their first.
        # Those are the entries at the seams, each once.
        seams = int(entries[255:-1:255].sum())
        total: Any = sum((part.astype(np.int32) for part in parts), -seams)
        return jnp.asarray(total, np.int8)
    raise NoIntegerFormError("this function is too steep for tables to follow within one step")


def _where_it_changes(
    steps: Callable[[Any], Any], least: float, most: float
) -> tuple[float, float]:
    """The part of the range outside which the rounded result is constant."""
    # The worst input's range is far wider than an activation's bend, which lies near 0.
    near_zero = np.geomspace(1e-6, max(-least, most, 1.0), _SAMPLES // 2)
    points = np.concatenate([np.linspace(least, most, _SAMPLES), near_zero, -near_zero])
    points = np.sort(points.clip(least, most))
    changes = np.flatnonzero(np.diff(steps(points)))
    if not changes.size:
        return least, most + 1
    return points[changes[0]], points[changes[-1] + 1]


def _entries(steps: Callable[[Any], Any], centers: Any, width: float) -> Any:
    """For each center, a result within one step of all that round to it, or else `None`."""
    around = steps(centers[:, None] + width * np.linspace(-0.5 - _SLACK, 0.5 + _SLACK, 31))
    least, most = around.min(1), around.max(1)
    if np.any(most - least > 2):
        return None
    return np.clip(around[:, 15], most - 1, least + 1)


def interpolated(node: Node, root: Fixed) -> Fixed:
    """A curve whose result is not rounded at once, and so needs more than 8 bits."""
    if root.zero_point is not None:
        values = _finite(node, CODES * root.scale + root.offset)
        unit = (np.abs(values).max() or 1.0) / FULL_RANGE
        codes = _gather(np.round(values / unit), root.codes.astype(np.int32) + 128)
        return Fixed(codes, -FULL_RANGE, FULL_RANGE, unit, 0.0, unit / 2)

    # With the root at its full range, there are up to 16,384 segments.
    x, length = root.in_units_of(root.unit_for()).without_offset(), 2**_SEGMENT_BITS
    first, last = int(np.min(x.least)), int(np.max(x.most))
    knots = first + length * np.arange((last - first) // length + 2)
    samples = _finite(node, (knots[:-1, None] + np.linspace(0, length, 5)) * x.scale)
    values = np.append(samples[:, 0], samples[-1, -1])
    # A segment's rise times the position within it must fit in 31 bits.
    unit = max(np.abs(values).max() / FULL_RANGE, np.abs(np.diff(values)).max() / 2**15) or 1.0
    table = np.round(values / unit)
    position = x.codes - first
    segment, within = position >> _SEGMENT_BITS, position & (length - 1)
    codes = _gather(table, segment) + (_gather(np.diff(table), segment) * within >> _SEGMENT_BITS)

    # Between the samples, a kink is at most twice as far from the chord as they are.
    bend = np.abs(samples - np.linspace(values[:-1], values[1:], 5, axis=1)).max()
    slope = np.abs(np.diff(samples)).max() / (length / 4 * x.scale)
    error = 2 * bend + slope * np.max(x.error) + 2 * unit
    return Fixed(codes, table.min() - 1, table.max() + 1, unit, 0.0, error)


def _finite(node: Node, points: Any) -> Any:
    values = evaluate(node, points)
    if not np.isfinite(values).all():
        raise NoIntegerFormError(f"{node.name} is not finite for every input", node=node)
    return values


def _gather(table: Any, indices: Array) -> Array:
    return (
        jnp.asarray(table.astype(np.int32))
        .at[indices]
        .get(mode="clip", wrap_negative_indices=False)
    )
