"""The columns that each part of a step measures: tensors, and their layers and members."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxguard._core import markers
from jaxguard._ir.control import Scan, control_of, inner_jaxprs, walk
from jaxguard.recording._capture.columns import assign_columns, is_probe
from jaxguard.recording._capture.flow import KEEP_AXES, Fact, Flow, input_fact
from jaxguard.recording._capture.loops import training_loop
from jaxguard.recording._capture.observing import ToMeasure
from jaxguard.recording._store.records import Column, Makeup, Role

MOST_LAYERS, MOST_MEMBERS = 96, 32
"""Longer scans and wider vmaps are measured only as a whole."""
_MOST_LOOP_ROWS = 2**21  # 64 MiB on the device.


class Layout:
    """What to measure in one jaxpr.

    Attributes:
        assigned: The column of each probe to measure, by the `id` of its equation.
        missing: The gradients that are absent.
        loop: The training loop, after the jits around it, if the step holds one.
        lineages: What each value is made of, if the step differentiates.
        differentiated: The positions of the inputs that a gradient depends on.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._plan(jaxpr, training_loop(jaxpr))
        if self.loop:
            scan: Any = control_of(self.loop[-1])
            if scan.length * len(self.inside(self.loop[-1])) > _MOST_LOOP_ROWS:
                self._plan(jaxpr, ())

    def _plan(self, jaxpr: Any, loop: tuple[JaxprEqn, ...]) -> None:
        self.loop = loop
        self.assigned, self.missing = assign_columns(jaxpr)
        inputs = [Fact.VARIES | (Fact.SOURCE if var.aval.shape else 0) for var in jaxpr.invars]
        own = [input_fact(position) for position in range(len(inputs))]
        facts = [int(common) | fact for common, fact in zip(inputs, own, strict=True)]
        self._flow = Flow(jaxpr, facts, loop[-1] if loop else None)
        self.differentiated = [i for i, fact in enumerate(own) if self._flow.differentiated & fact]
        self._columns: dict[Any, list[Column]] = {}
        self._orders: dict[Any, dict[Var, list[int]]] = {}
        self._with_members: set[Column] = set()
        probes = [eqn for eqn, _ in walk(jaxpr) if id(eqn) in self.assigned]
        for probe in probes:
            if self.split_axis(probe) is not None:
                self._with_members.add(self.assigned[id(probe)])
            elif _is_vector_result(probe) and not self.is_by_step(probe):
                del self.assigned[id(probe)]
        self.lineages = self._lineages(probe for probe in probes if id(probe) in self.assigned)

    def facts(self, probe: JaxprEqn) -> int:
        return self._flow.marked.get(id(probe), Fact.VARIES) & (input_fact(0) - 1)

    def is_by_step(self, probe: JaxprEqn) -> bool:
        """Whether it marks a result in which the training loop has stacked a scalar."""
        return _is_vector_result(probe) and bool(self.facts(probe) & Fact.STEPS)

    def split_axis(self, probe: Any) -> int | None:
        """The axis along which a marked tensor holds members or layers, if it is to be split."""
        facts, shape = self.facts(probe), probe.invars[0].aval.shape
        axis, most = 0, MOST_MEMBERS
        if _is_vector_result(probe):
            losses = Fact.MEMBERS | Fact.FORWARD
            is_split = facts & (losses | Fact.BACKWARD | Fact.STEPS) == losses
        elif mapped := probe.params["mapped"][0]:
            axis, is_split = mapped[0], id(probe) in self._flow.in_members
        elif _is_layer(probe):  # The scan around it does the splitting.
            return None
        else:
            is_gradient = self.assigned[id(probe)].role == Role.GRADIENT
            is_split, most = is_gradient and bool(facts & Fact.LAYERS and shape), MOST_LAYERS
        return axis if is_split and 1 < shape[axis] <= most else None

    def stored_order(self, probe: Any, jaxpr: Any) -> list[int] | None:
        """If a marked tensor is a transposition, as a weight's gradient is, what undoes that."""
        if jaxpr not in self._orders:
            self._orders[jaxpr] = _stored_orders(jaxpr)
        return self._orders[jaxpr].get(probe.outvars[0])

    def of(self, eqn: Any) -> list[Column]:
        """The columns that an equation gives to the jaxpr that it is in."""
        if is_probe(eqn):
            if id(eqn) not in self.assigned or self.is_by_step(eqn):
                return []
            whole, axis = self.assigned[id(eqn)], self.split_axis(eqn)
            parts = 0 if axis is None else eqn.invars[0].aval.shape[axis]
            return [whole, *(whole._replace(part=(index,)) for index in range(parts))]
        control = control_of(eqn)
        if control is None or (self.loop and eqn is self.loop[-1]):
            return []
        inner = self.inside(eqn)
        if not isinstance(control, Scan):
            return inner
        split = [inner[position] for position in self.by_layer(control, inner)]
        turns = range(control.length if split else 0)
        return inner + [c._replace(part=(*c.part, turn)) for turn in turns for c in split]

    def inside(self, eqn: JaxprEqn) -> list[Column]:
        """The columns of the jaxprs that an equation holds."""
        return list(dict.fromkeys(c for jaxpr in inner_jaxprs(eqn) for c in self.within(jaxpr)))

    def within(self, jaxpr: Any) -> list[Column]:
        if jaxpr not in self._columns:
            found = (column for eqn in jaxpr.eqns for column in self.of(eqn))
            self._columns[jaxpr] = list(dict.fromkeys(found))
        return self._columns[jaxpr]

    def by_layer(self, scan: Scan, columns: list[Column]) -> list[int]:
        """The positions of the columns to split by turn: those that no scan inside has split."""
        if not 1 < scan.length <= MOST_LAYERS:
            return []
        depths: dict[Column, int] = {}
        for column in columns:
            whole = column._replace(part=())
            depths[whole] = max(depths.get(whole, 0), len(column.part))
        positions = []
        for position, column in enumerate(columns):
            whole = column._replace(part=())
            if len(column.part) == depths[whole] == int(whole in self._with_members):
                positions.append(position)
        return positions

    def _lineages(self, probes: Iterable[Any]) -> tuple[tuple[str, Makeup], ...]:
        if not self._flow.differentiated:
            return ()
        lineages, may_be_the_loss, has_loss = {}, [], False
        for probe in probes:
            column, facts = self.assigned[id(probe)], self.facts(probe)
            if column.role != Role.VALUE:
                continue
            if facts & Fact.BACKWARD:
                lineages[column.id] = Makeup.BACKWARD
            elif facts & Fact.FORWARD:
                lineages[column.id] = Makeup.FORWARD
                has_loss |= _is_vector_result(probe) or not probe.invars[0].aval.shape
            else:
                lineages[column.id] = Makeup.NEITHER
                if facts & Fact.SOURCE:  # It comes from arrays, as no counter does.
                    may_be_the_loss.append(column.id)
        if not has_loss:  # The step may compute its loss apart from the gradient.
            lineages |= dict.fromkeys(may_be_the_loss, Makeup.FORWARD)
        return tuple(lineages.items())


def _stored_orders(jaxpr: Any) -> dict[Var, list[int]]:
    """The inverse of each transposition, by its result and by what is only a rescaling of that."""
    orders = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "transpose":
            orders[eqn.outvars[0]] = np.argsort(eqn.params["permutation"]).tolist()
        elif eqn.primitive.name in KEEP_AXES:
            variables = [x for x in eqn.invars if isinstance(x, Var)]
            arrays = [x for x in variables if getattr(x.aval, "ndim", 0) > 0]
            if len(arrays) == 1 and arrays[0] in orders:
                orders[eqn.outvars[0]] = orders[arrays[0]]
    return orders


def _is_layer(probe: JaxprEqn) -> bool:
    tag = probe.params["tag"]
    return isinstance(tag, markers.Gradient) and tag.is_layer


def _is_vector_result(probe: JaxprEqn) -> bool:
    tag = probe.params["tag"]
    return isinstance(tag, ToMeasure) and tag.only_if_scalars
