"""Following bounds through a jaxpr."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core.dataflow import Dataflow
from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.markers import marker_p
from jaxguard._core.meta import TensorMeta, UpperBound
from jaxguard._core.source import equation_source
from jaxguard._core.versions import is_backward, padded_result_axis
from jaxguard._core.walker import Body, Scan, control_of, walk
from jaxguard.shapes import totals
from jaxguard.shapes.axis_rules import result_axes, shape_of
from jaxguard.shapes.constants import constant_after, number
from jaxguard.shapes.findings import KeyFinding
from jaxguard.shapes.padding import (
    AxisFact,
    Bounded,
    Exact,
    Fact,
    Fill,
    Pad,
    declared_pad,
    excused,
    join,
    merged,
    names_a_mask,
    plain_axes,
)

_IDENTITIES = frozenset(
    {"copy", "stop_gradient", "name", "optimization_barrier", "device_put", "pvary"}
    | {"sharding_constraint", "reshard"}
)
_CARRIES_LOG = frozenset({"add", "sub", "convert_element_type", "broadcast_in_dim", "reshape"})


def has_padding(body: Body, arguments: Sequence[Any]) -> bool:
    """Whether anything but a marker bounds an axis."""
    if any(isinstance(leaf, TensorMeta) and not leaf.is_exact for leaf in arguments):
        return True
    return any(padded_result_axis(eqn) for eqn, _ in walk(body.jaxpr))


class PaddingFlow(Dataflow[Fact]):
    """The padding of each value, in `facts`, and the faults that it shows."""

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[Any, Fact] = {}
        self._misuses: dict[Source | None, totals.Misuse] = {}
        self._rescaled: set[Source | None] = set()
        self._renormalised: set[Source | None] = set()
        self._inexact: list[Finding] = []
        self._masks: list[Any] = []

    @classmethod
    def over(cls, body: Body, arguments: Sequence[Any], paths: Sequence[str]) -> Self:
        """Analyse `body`. `arguments` and `paths` each have an entry for each input, or none."""
        flow, inputs = cls(), body.jaxpr.invars
        flow._masks = [var for var, path in zip(inputs, paths, strict=False) if names_a_mask(path)]
        flow.facts.update(zip(inputs, map(flow._input, inputs, arguments or inputs), strict=True))
        flow.run(body, [flow.facts[var] for var in inputs])
        return flow

    def findings(self) -> list[Finding]:
        """At most one warning for each line, and an error for each failed `require_exact`."""
        warnings = [
            misuse.finding(source)
            for source, misuse in self._misuses.items()
            if not (misuse.total.is_masked and source in self._rescaled)
            and not (misuse.normalises and source in self._renormalised)
        ]
        return [*dict.fromkeys(self._inexact), *warnings]

    def constant(self, value: Any, aval: Any) -> Fact:
        is_number = isinstance(value, int | float | np.generic | np.ndarray) and not aval.shape
        if not is_number or aval.dtype.kind == "c" or aval.dtype.itemsize == 0:
            return Fact(plain_axes(aval))
        return Fact((), number(value))

    def join(self, first: Fact, second: Fact) -> Fact:
        return join(first, second)

    def unstack(self, fact: Fact) -> Fact:
        return Fact(fact.axes[1:], fact.constant)

    def stack(self, fact: Fact) -> Fact:
        return Fact(("varying", *fact.axes))

    def equation(self, eqn: JaxprEqn, operands: Sequence[Fact]) -> Sequence[Fact]:
        results = super().equation(eqn, operands)
        if padded := padded_result_axis(eqn):
            axis, is_filled = padded
            fill, origin = Fill.CHOSEN if is_filled else Fill.RAW, self._source(eqn)
            results = [
                _with_axis(Fact(plain_axes(var.aval)), axis, Pad(fill, shape_of(var)[axis], origin))
                for var in eqn.outvars
            ]
        elif isinstance(scan := control_of(eqn), Scan):
            results = _with_scanned_padding(scan, operands, results)
        elif misuse := totals.as_statistic(eqn, operands, results):
            self._misuses.setdefault(self._source(eqn), misuse)
        for var, fact in zip(eqn.outvars, results, strict=True):
            self.facts[var] = join(self.facts[var], fact) if var in self.facts else fact
        return results

    def primitive(self, eqn: JaxprEqn, operands: Sequence[Fact]) -> Sequence[Fact]:
        if eqn.primitive is marker_p:
            return [self._marker(eqn, operands[0])]
        if eqn.primitive.name in _IDENTITIES:
            return operands
        results = [Fact(result_axes(eqn, operands, var.aval)) for var in eqn.outvars]
        if len(results) != 1:
            return results
        if not any(operand.total or operand.pads or operand.logged_at for operand in operands):
            return [Fact(results[0].axes, constant_after(eqn, [x.constant for x in operands]))]
        if any(map(is_backward, (*self.enclosing, eqn))):
            return [_refilled(results[0], Fill.GRADIENT)]
        return [self._judged(eqn, operands, results[0])]

    def _judged(self, eqn: JaxprEqn, operands: Sequence[Fact], result: Fact) -> Fact:
        self._renormalised.update(totals.renormalised(eqn, operands))
        if undone := set(totals.rescaled(eqn, operands)):
            self._rescaled |= undone
            return result
        total, source = totals.total_after(eqn, operands), self._source(eqn)
        misuse = totals.misuse(eqn, operands, source)
        if eqn.primitive.name in ("reduce_sum", "reduce_max") and self._is_in_norm():
            misuse = totals.as_norm(totals.reduced(eqn, operands[0]))
        if misuse is None:
            return _with_logs_of(eqn, operands, Fact(result.axes, total=total))
        self._misuses.setdefault(source, misuse)
        if misuse.total.is_masked:
            return Fact(result.axes, total=dataclasses.replace(misuse.total, divided_at=(source,)))
        # What follows from this fault is not another one.
        after = Fact(tuple(map(excused, result.axes)))
        if not misuse.normalises:
            return after
        if eqn.primitive.name == "log":
            return Fact(after.axes, logged_at=(source,))
        return _normalised(after, operands[-1], (source,))

    def _marker(self, eqn: JaxprEqn, fact: Fact) -> Fact:
        tag, shape = eqn.params["tag"], shape_of(eqn.invars[0])
        own_axes = [index for index in range(len(shape)) if index not in eqn.params["mapped"][0]]
        if isinstance(tag, Exact) and (pads := [fact.pads[i] for i in own_axes if i in fact.pads]):
            extents = fact.extents(shape)
            aval: Any = eqn.invars[0].aval
            meta = TensorMeta(aval.dtype, tuple(extents[index] for index in own_axes))
            self._inexact.append(_inexact(tag, meta, pads[0]))
        if not isinstance(tag, Bounded):
            return fact
        index = own_axes[tag.axis]
        if tag.length is not None and tag.length == shape[index]:
            return _with_axis(fact, index, "varying")
        return _with_axis(fact, index, self._declared(eqn, tag, fact, index))

    def _declared(self, eqn: JaxprEqn, tag: Bounded, fact: Fact, index: int) -> Pad:
        atom, origin = eqn.invars[0], self._source(eqn)
        is_mask = tag.is_mask or atom in self._masks
        pad = declared_pad(atom.aval, index, origin, is_mask=is_mask, zero_padded=tag.zero_padded)
        fill = min(pad.fill, fact.pads.get(index, pad).fill)
        return dataclasses.replace(pad, fill=fill, length=tag.length)

    def _input(self, var: Any, leaf: Any) -> Fact:
        axes = list(plain_axes(var.aval))
        for index, extent in enumerate(leaf.shape if isinstance(leaf, TensorMeta) else ()):
            if isinstance(extent, UpperBound):
                axes[index] = declared_pad(var.aval, index, None, is_mask=var in self._masks)
        return Fact(tuple(axes))

    def _is_in_norm(self) -> bool:
        return any(outer.params.get("name") == "norm" for outer in self.enclosing[-1:])

    def _source(self, eqn: JaxprEqn) -> Source | None:
        return equation_source(eqn, *self.enclosing)


def _with_axis(fact: Fact, index: int, axis: AxisFact) -> Fact:
    axes = list(fact.axes)
    axes[index] = axis
    return Fact(tuple(axes))


def _normalised(result: Fact, normaliser: Fact, at: tuple[Source | None, ...]) -> Fact:
    """`result`, with the fault noted on each padded axis along which `normaliser` is the same."""
    for index, pad in result.pads.items():
        if not normaliser.axes or normaliser.axes[index] == "uniform":
            noted = dataclasses.replace(pad, fill=Fill.RAW, normalised_at=at)
            result = _with_axis(result, index, noted if pad.fill <= Fill.RAW else pad)
    return result


def _with_logs_of(eqn: JaxprEqn, operands: Sequence[Fact], result: Fact) -> Fact:
    """Carry a log-sum-exp that took padding in to the subtraction that makes a log-softmax."""
    logged = next((operand for operand in operands if operand.logged_at), None)
    if logged is None or eqn.primitive.name not in _CARRIES_LOG:
        return result
    if eqn.primitive.name == "sub":
        return _normalised(result, logged, logged.logged_at)
    return dataclasses.replace(result, logged_at=logged.logged_at)


def _refilled(fact: Fact, fill: Fill) -> Fact:
    return Fact(tuple(a.holding(max(a.fill, fill)) if isinstance(a, Pad) else a for a in fact.axes))


def _with_scanned_padding(
    scan: Scan, operands: Sequence[Fact], results: Sequence[Fact]
) -> Sequence[Fact]:
    """A scan along a padded axis stacks its outputs along a padded axis."""
    scanned = [fact.axes[0] for fact in operands[scan.num_consts + scan.num_carry :]]
    pad = merged(scanned)
    if not isinstance(pad, Pad):
        return results
    may_mask = any(e.primitive.name in ("select_n", "cond", "lt") for e, _ in walk(scan.body.jaxpr))
    is_raw = not may_mask and all(isinstance(a, Pad) and a.fill is Fill.RAW for a in scanned)
    stacked = [_with_axis(f, 0, pad if is_raw else excused(pad)) for f in results[scan.num_carry :]]
    return [*results[: scan.num_carry], *stacked]


def _inexact(tag: Exact, meta: TensorMeta, pad: Pad) -> Finding:
    notes = [f"the axis is bounded at {pad.origin or 'its spec'}"]
    if tag.derivative_rule:
        notes.append(f"the derivative rule {tag.derivative_rule} requires it")
    return KeyFinding(
        kind=ShapeGuardKind.NON_EXACT_SHAPE,
        message=f"{tag.path} must be exact, but it is {meta}",
        source=tag.source,
        notes=tuple(notes),
        help="reduce over the padded axis first, with a mask",
        key=tag.path,
        derivative_rule=tag.derivative_rule,
    )
