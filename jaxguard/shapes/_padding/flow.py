"""Following bounds through a program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jaxguard._core.body import Body
from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.markers import marker_p
from jaxguard._core.meta import TensorMeta, UpperBound
from jaxguard._core.source import equation_source
from jaxguard._core.versions import padded_result_axis
from jaxguard._ir.control import Enclosing, Scan, walk
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Phase, Subgraph, Value, Wire, phase_of
from jaxguard._ir.primitives import Kind
from jaxguard._ir.solver import Forward
from jaxguard.shapes._findings import KeyFinding
from jaxguard.shapes._padding import totals
from jaxguard.shapes._padding.constants import constant_after, constant_fact
from jaxguard.shapes._padding.facts import (
    AxisFact,
    Bounded,
    Exact,
    Fill,
    Pad,
    PaddingFact,
    excused,
    join,
    merged,
    plain_axes,
)
from jaxguard.shapes._padding.masks import masks_in
from jaxguard.shapes._padding.padded_axes import result_axes

_CARRIES_LOG = frozenset({"add", "sub", "convert_element_type", "broadcast_in_dim", "reshape"})


def has_padding(body: Body, arguments: Sequence[Any]) -> bool:
    """Whether a spec, a marker or one of JAX's functions bounds an axis."""
    if any(isinstance(leaf, TensorMeta) and not leaf.is_exact for leaf in arguments):
        return True
    for eqn, _ in walk(body.jaxpr):
        if eqn.primitive is marker_p and isinstance(eqn.params["tag"], Bounded):
            return True
        if padded_result_axis(eqn):
            return True
    return False


class PaddingFlow(Forward[PaddingFact]):
    """The padding of each variable of a jaxpr, in `facts`, and the faults that it shows."""

    def __init__(self, masks: Mapping[Any, bool] | None = None) -> None:
        super().__init__()
        self.facts: dict[Any, PaddingFact] = {}
        self._misuses: dict[Source | None, totals.Misuse] = {}
        self._rescaled: set[Source | None] = set()
        self._renormalised: set[Source | None] = set()
        self._inexact: list[Finding] = []
        self._masks = masks or {}

    @classmethod
    def over(cls, body: Body, arguments: Sequence[Any]) -> Self:
        """Analyse `body`. `arguments` has an entry for each input, or none."""
        flow = cls()._solved(body, arguments)
        # A mask can only excuse what looks like a fault.
        if flow.findings() and (masks := masks_in(body, flow.facts)):
            return cls(masks)._solved(body, arguments)
        return flow

    def _solved(self, body: Body, arguments: Sequence[Any]) -> Self:
        graph, variables = Graph(body, verbatim=True), body.jaxpr.invars
        self.run(graph, list(map(self._input, variables, arguments or variables)))
        graph.dissolve()
        return self

    def findings(self) -> list[Finding]:
        """At most one warning for each line, and an error for each failed `require_exact`."""
        findings = list(dict.fromkeys(self._inexact))
        for source, misuse in self._misuses.items():
            if not self._is_repaired(misuse, source):
                findings.append(misuse.finding(source))
        return findings

    def _is_repaired(self, misuse: totals.Misuse, source: Source | None) -> bool:
        """Whether a later line rescaled the mean, or masked and normalised the softmax again."""
        if misuse.total.is_masked and source in self._rescaled:
            return True
        return misuse.normalises and source in self._renormalised

    def run(self, graph: Graph, inputs: Sequence[PaddingFact]) -> list[PaddingFact]:
        results = super().run(graph, inputs)
        for var, value in graph.variables:  # A jaxpr that is called twice has two values for each.
            fact = self[value]
            self.facts[var] = join(self.facts[var], fact) if var in self.facts else fact
        return results

    def join(self, first: PaddingFact, second: PaddingFact) -> PaddingFact:
        return join(first, second)

    def decided(self, fact: PaddingFact, predicate: PaddingFact) -> PaddingFact:
        return fact

    def needs(self, operation: Operation) -> Sequence[Value]:
        if operation.name != "scan_out":
            return super().needs(operation)
        # A scan's stacked outputs are padded where the arrays that it scans over are.
        loop = operation.params["loop"]
        _, _, scanned = loop.control.split(loop.operands)
        return [*operation.inputs, *scanned]

    def transfer(
        self, operation: Operation, operands: Sequence[PaddingFact]
    ) -> Sequence[PaddingFact]:
        results = super().transfer(operation, operands)
        if operation.name == "exit" and any(pad.is_growing for pad in operands[0].pads.values()):
            # A loop that writes into what it carries may leave no padding.
            return [_refilled(fact, Fill.OVERWRITTEN) for fact in results]
        if operation.eqn is None or isinstance(operation, Wire):
            return results
        if padded := padded_result_axis(operation.eqn):  # As in `jnp.nonzero(x, size=8)`.
            axis, is_filled = padded
            fill = Fill.CHOSEN if is_filled else Fill.RAW
            origin = self._source(operation)
            return [
                _with_axis(PaddingFact(plain_axes(x.aval)), axis, Pad(fill, x.shape[axis], origin))
                for x in operation.results
            ]
        if isinstance(operation, Subgraph):
            misuse = totals.as_statistic(operation, operands, results)
            if misuse:
                self._misuses.setdefault(self._source(operation), misuse)
        return results

    def primitive(
        self, operation: Operation, operands: Sequence[PaddingFact]
    ) -> Sequence[PaddingFact]:
        if operation.name == "constant":
            return [constant_fact(operation.results[0])]
        if operation.name == marker_p.name:
            return [self._marker(operation, operands[0])]
        if operation.kind is Kind.IDENTITY:
            return operands[: len(operation.results)]
        if isinstance(operation, Wire):
            return [_across(operation, operands)]
        results = [
            PaddingFact(result_axes(operation, operands, i)) for i in range(len(operation.results))
        ]
        if len(results) != 1:
            return results
        if not any(operand.total or operand.pads or operand.logged_at for operand in operands):
            constant = constant_after(operation, [operand.constant for operand in operands])
            return [PaddingFact(results[0].axes, constant)]
        if phase_of(*self._chain(operation)) in (Phase.BACKWARD, Phase.RECOMPUTED):
            return [_refilled(results[0], Fill.GRADIENT)]
        return [self._judged(operation, operands, results[0])]

    def _judged(
        self, operation: Operation, operands: Sequence[PaddingFact], result: PaddingFact
    ) -> PaddingFact:
        """Note the fault that `operation` makes or repairs, and give its result's whole fact."""
        self._renormalised.update(totals.renormalised(operation, operands))
        if undone := set(totals.rescaled(operation, operands)):
            self._rescaled |= undone
            return result
        total, source = totals.total_after(operation, operands), self._source(operation)
        misuse = totals.misuse(operation, operands, source)
        if operation.name in ("reduce_sum", "reduce_max") and self._is_in_norm(operation):
            misuse = totals.as_norm(totals.reduced(operation, operands))
        if misuse is None:
            return _with_logs_of(operation, operands, PaddingFact(result.axes, total=total))
        self._misuses.setdefault(source, misuse)
        if misuse.total.is_masked:  # It is followed further, since a factor may yet repair it.
            divided = dataclasses.replace(misuse.total, divided_at=(source,))
            return PaddingFact(result.axes, total=divided)
        # What follows from this fault is not another one.
        after = PaddingFact(tuple(map(excused, result.axes)))
        if not misuse.normalises:
            return after
        if operation.name == "log":
            return PaddingFact(after.axes, logged_at=(source,))
        return _normalised(after, operands[-1], (source,))

    def _marker(self, operation: Operation, fact: PaddingFact) -> PaddingFact:
        tag, shape = operation.params["tag"], operation.inputs[0].shape
        # Under `vmap`, a tag speaks of one example's axes.
        mapped = operation.params["mapped"][0]
        own_axes = [index for index in range(len(shape)) if index not in mapped]
        if isinstance(tag, Exact):
            self._require_exact(operation, tag, fact, own_axes)
        if not isinstance(tag, Bounded):
            return fact
        index = own_axes[tag.axis]
        if tag.length is not None and tag.length == shape[index]:  # It says that none is padding.
            return _with_axis(fact, index, "varying")
        return _with_axis(fact, index, self._declared(operation, tag, fact, index))

    def _require_exact(
        self, operation: Operation, tag: Exact, fact: PaddingFact, axes: Sequence[int]
    ) -> None:
        pads = [fact.pads[index] for index in axes if index in fact.pads]
        if pads:
            value = operation.inputs[0]
            extents = fact.extents(value.shape)
            meta = TensorMeta(value.dtype, tuple(extents[index] for index in axes))
            self._inexact.append(_inexact(tag, meta, pads[0]))

    def _declared(self, operation: Operation, tag: Bounded, fact: PaddingFact, index: int) -> Pad:
        """The pad that `bounded` declares. Padding that was masked before stays masked."""
        (variable,) = self._chain(operation)[-1].outvars
        pad = self._pad(variable, index, self._source(operation), tag.zero_padded)
        fill = min(pad.fill, fact.pads.get(index, pad).fill)
        return dataclasses.replace(pad, fill=fill, length=tag.length)

    def _input(self, variable: Any, leaf: Any) -> PaddingFact:
        axes = list(plain_axes(variable.aval))
        for index, extent in enumerate(leaf.shape if isinstance(leaf, TensorMeta) else ()):
            if isinstance(extent, UpperBound):
                axes[index] = self._pad(variable, index, None)
        return PaddingFact(tuple(axes))

    def _pad(self, variable: Any, index: int, origin: Source | None, is_zero: bool = False) -> Pad:
        """An axis that `bounded` or a spec says is padded."""
        is_mask = self._masks.get(variable, variable.aval.dtype == bool)
        is_zero = is_zero or is_mask or variable in self._masks
        size = variable.aval.shape[index]
        return Pad(Fill.ZERO if is_zero else Fill.RAW, size, origin, is_mask=is_mask)

    def _chain(self, operation: Operation) -> Enclosing:
        """Its equation, after those around it."""
        assert operation.eqn is not None
        return (*self.calls, *operation.scope.enclosing, operation.eqn)

    def _is_in_norm(self, operation: Operation) -> bool:
        """Whether the call directly around it is `jnp.linalg.norm`."""
        return any(outer.params.get("name") == "norm" for outer in self._chain(operation)[-2:-1])

    def _source(self, operation: Operation) -> Source | None:
        *enclosing, eqn = self._chain(operation)
        return equation_source(eqn, *enclosing)


def _with_axis(fact: PaddingFact, index: int, axis: AxisFact) -> PaddingFact:
    axes = list(fact.axes)
    axes[index] = axis
    return PaddingFact(tuple(axes))


def _normalised(
    result: PaddingFact, normaliser: PaddingFact, at: tuple[Source | None, ...]
) -> PaddingFact:
    """`result`, with the fault noted on each padded axis along which `normaliser` is the same."""
    for index, pad in result.pads.items():
        is_normalised = not normaliser.axes or normaliser.axes[index] == "uniform"
        if is_normalised:
            noted = dataclasses.replace(pad, fill=Fill.RAW, normalised_at=at)
            result = _with_axis(result, index, noted if pad.fill.is_judged else pad)
    return result


def _with_logs_of(
    operation: Operation, operands: Sequence[PaddingFact], result: PaddingFact
) -> PaddingFact:
    """Carry a log-sum-exp that took padding in to the subtraction that makes a log-softmax."""
    logged = next((operand for operand in operands if operand.logged_at), None)
    if logged is None or operation.name not in _CARRIES_LOG:
        return result
    if operation.name == "sub":
        return _normalised(result, logged, logged.logged_at)
    return dataclasses.replace(result, logged_at=logged.logged_at)


def _refilled(fact: PaddingFact, fill: Fill) -> PaddingFact:
    """The value with `fill` in all its padding, where that does not hold a greater one."""
    return PaddingFact(
        tuple(a.holding(max(a.fill, fill)) if isinstance(a, Pad) else a for a in fact.axes)
    )


def _across(wire: Wire, operands: Sequence[PaddingFact]) -> PaddingFact:
    """A value that enters or leaves a scan or a shard_map."""
    fact, *scanned = operands
    axes = result_axes(wire, [fact])
    if wire.name == "scan_in":
        return PaddingFact(axes, fact.constant)
    if wire.name != "scan_out":
        return dataclasses.replace(fact, axes=axes)
    # A scan along a padded axis stacks its outputs along a padded axis.
    leading = [each.axes[0] for each in scanned]
    pad = merged(leading)
    if not isinstance(pad, Pad):
        return PaddingFact(axes)
    is_raw = all(isinstance(axis, Pad) and axis.fill is Fill.RAW for axis in leading)
    is_unmasked = is_raw and not _may_mask(wire.params["loop"].control)
    return _with_axis(PaddingFact(axes), 0, pad if is_unmasked else excused(pad))


def _may_mask(scan: Scan) -> bool:
    """Whether the loop's body selects or compares, as one that skips padded steps must."""
    return any(eqn.primitive.name in ("select_n", "cond", "lt") for eqn, _ in walk(scan.body.jaxpr))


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
