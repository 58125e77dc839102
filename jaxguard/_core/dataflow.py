"""Forward analyses: one fact for each value, carried through calls, branches and loops."""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import JaxprEqn, Literal

from jaxguard._core.walker import Body, Call, Cond, Enclosing, Scan, While, control_of

Fact = TypeVar("Fact", bound=Hashable)


class Dataflow(abc.ABC, Generic[Fact]):
    """Subclasses say what a constant and a primitive give, and how two facts merge.

    Loops run to a fixed point, so `widen` must reach one in a few steps. A shared jaxpr is
    analysed once for each combination of facts that enters it.
    """

    def __init__(self) -> None:
        self.enclosing: Enclosing = ()
        self._summaries: dict[tuple[Any, tuple[Fact, ...]], list[Fact]] = {}

    @abc.abstractmethod
    def constant(self, value: Any, aval: Any) -> Fact:
        """The fact of a literal or of a closed-over array."""

    @abc.abstractmethod
    def primitive(self, eqn: JaxprEqn, operands: Sequence[Fact]) -> Sequence[Fact]:
        """The facts of the results of an equation that is no known control flow."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """What holds for a value that may be either."""

    def widen(self, earlier: Fact, later: Fact) -> Fact:
        """`join` for a loop's carry."""
        return self.join(earlier, later)

    def unstack(self, fact: Fact) -> Fact:
        """The fact of one slice of a scan's input."""
        return fact

    def stack(self, fact: Fact) -> Fact:
        """The fact of a scan's stacked output, from that of one slice."""
        return fact

    def run(self, body: Body, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of the results of `body`."""
        key = (body.jaxpr, tuple(inputs))
        if key not in self._summaries:
            self._summaries[key] = self._analyse(body, inputs)
        return self._summaries[key]

    def equation(self, eqn: JaxprEqn, operands: Sequence[Fact]) -> Sequence[Fact]:
        """Override this to treat a call or a loop as a whole, or to see every result."""
        control = control_of(eqn)
        if control is None:
            return self.primitive(eqn, operands)
        outer, self.enclosing = self.enclosing, (*self.enclosing, eqn)
        try:
            match control:
                case Call():
                    return self.run(control.body, operands)
                case Cond():
                    return self._cond(control, operands)
                case Scan():
                    return self._scan(control, operands)
                case While():
                    return self._while(control, operands)
        finally:
            self.enclosing = outer

    def _analyse(self, body: Body, inputs: Sequence[Fact]) -> list[Fact]:
        jaxpr = body.jaxpr
        facts = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, body.consts, strict=True):
            facts[var] = self.constant(value, var.aval)

        def read(atom: Any) -> Fact:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else facts[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [read(atom) for atom in eqn.invars])
            facts.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _cond(self, cond: Cond, operands: Sequence[Fact]) -> list[Fact]:
        results = [self.run(branch, operands[1:]) for branch in cond.branches]
        return [functools.reduce(self.join, facts) for facts in zip(*results, strict=True)]

    def _scan(self, scan: Scan, operands: Sequence[Fact]) -> list[Fact]:
        start, end = scan.num_consts, scan.num_consts + scan.num_carry
        slices = [self.unstack(fact) for fact in operands[end:]]
        carry, outputs = self._fixed_point(scan.body, operands[:start], operands[start:end], slices)
        return [*carry, *map(self.stack, outputs)]

    def _while(self, loop: While, operands: Sequence[Fact]) -> list[Fact]:
        start, end = loop.num_cond_consts, loop.num_cond_consts + loop.num_body_consts
        carry, _ = self._fixed_point(loop.body, operands[start:end], operands[end:], ())
        self.run(loop.cond, [*operands[:start], *carry])
        return carry

    def _fixed_point(
        self, body: Body, consts: Sequence[Fact], initial: Sequence[Fact], slices: Sequence[Fact]
    ) -> tuple[list[Fact], list[Fact]]:
        carry = list(initial)
        while True:
            results = self.run(body, [*consts, *carry, *slices])
            widened = list(map(self.widen, carry, results))
            if widened == carry:
                return carry, results[len(carry) :]
            carry = widened
