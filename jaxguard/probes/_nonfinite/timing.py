"""A time for each execution of each equation, and an evaluator that knows it.

Times are laid out beforehand, so that no operation has to wait for a clock. An equation takes one
for the constants that it reads, one for itself, and then those of the jaxprs that it runs.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard._core.body import Body
from jaxguard._ir.control import Cond, Control, Enclosing, Scan, While, control_of
from jaxguard._ir.evaluator import where_leading
from jaxguard.probes._tapping import CALLBACKS, Tapping, blank_taps

V = TypeVar("V")

END_OF_TIME = 2**30 - 1
_OWN_TIMES = 2


class Moment(NamedTuple):
    """What a time stands for. `turns` are those of the loops around it, outermost first."""

    time: int
    enclosing: Enclosing
    eqn: JaxprEqn
    is_constant: bool
    turns: tuple[int, ...]


class Timetable:
    """The times of a jaxpr. Those before `start` are its inputs'.

    Attributes:
        most_turns: How many turns of a loop have times of their own. Later ones share the last's.
    """

    def __init__(self, body: Body) -> None:
        self.body, self.start = body, len(body.jaxpr.invars)
        self.most_turns = END_OF_TIME
        self._spans: dict[int, int] = {}
        while self.start + self.length(body) >= END_OF_TIME:
            if self.most_turns == 1:
                raise ValueError("the function has more than 500 million operations")
            self.most_turns //= 2
            self._spans.clear()

    def length(self, body: Body) -> int:
        return sum(map(self.span, body.jaxpr.eqns))

    def span(self, eqn: JaxprEqn) -> int:
        if id(eqn) not in self._spans:
            control = control_of(eqn)
            inside = self.turns(control) * self.turn(control) if control else 0
            self._spans[id(eqn)] = _OWN_TIMES + inside
        return self._spans[id(eqn)]

    def turn(self, control: Control) -> int:
        return sum(map(self.length, control.bodies))

    def turns(self, control: Control) -> int:
        if isinstance(control, Scan):
            return min(control.length, self.most_turns)
        return self.most_turns if isinstance(control, While) else 1

    def moment(self, time: int) -> Moment:
        rest, eqns = time - self.start, self.body.jaxpr.eqns
        enclosing: Enclosing = ()
        turns: tuple[int, ...] = ()
        while True:
            for eqn in eqns:
                if rest < self.span(eqn):
                    break
                rest -= self.span(eqn)
            control = control_of(eqn)
            if control is None or rest < _OWN_TIMES:
                return Moment(time, enclosing, eqn, rest == 0, turns)
            turn, rest = divmod(rest - _OWN_TIMES, self.turn(control))
            if isinstance(control, Scan | While):
                turns += (slice_of_turn(control, turn),)
            enclosing += (eqn,)
            eqns = [inner for body in control.bodies for inner in body.jaxpr.eqns]


def slice_of_turn(loop: Scan | While, turn: Any) -> Any:
    """A scan's turns go by the slices that they get, whichever way it runs."""
    return loop.length - 1 - turn if isinstance(loop, Scan) and loop.reverse else turn


class Timed(Tapping[V]):
    """Knows the time of each equation. What it keeps in a loop is merged from turn to turn.

    Attributes:
        turns: The turns of the loops that are running.
    """

    # What a callback computes may be the cause, so only those that print are left out.
    unheard = Tapping.unheard - CALLBACKS

    def __init__(self, timetable: Timetable) -> None:
        super().__init__()
        self.timetable = timetable
        self.turns: tuple[Any, ...] = ()
        # The time is their sum. Most of it is known while tracing, and needs no arithmetic.
        self._base: Any = 0
        self._offset = timetable.start
        self._starts: dict[int, int] = {}

    def now(self, *, is_constant: bool = False) -> Any:
        return self._base + (self._offset + (not is_constant))

    def merged(self, name: Hashable, earlier: Any, later: Any) -> Any:
        """What is kept of two turns. Zeros stand for none."""
        raise NotImplementedError

    def carried(self, value: V) -> V:
        """`value` in the form in which control flow hands it on."""
        return value

    def run(self, body: Body, inputs: Sequence[V]) -> list[V]:
        if id(body) not in self._starts:
            return super().run(body, inputs)
        self._offset = self._starts[id(body)]  # JAX may trace a branch or a turn again.
        return list(map(self.carried, super().run(body, inputs)))

    def equation(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        start = self._offset
        if control_of(eqn):
            self._offset += _OWN_TIMES
        results = super().equation(eqn, operands)
        self._offset = start + self.timetable.span(eqn)
        return results

    def _lay_out(self, control: Control) -> dict[int, int]:
        """Note where each of its jaxprs starts, and give the notes of the control flow outside."""
        outer, self._starts, start = self._starts, {}, self._offset
        for body in control.bodies:
            self._starts[id(body)] = start
            start += self.timetable.length(body)
        return outer

    def cond(self, cond: Cond, operands: list[V]) -> Sequence[V]:
        outer = self._lay_out(cond)
        results = super().cond(cond, operands)
        self._starts = outer
        return results

    def _in_turn(self, loop: Scan | While, turn: Any, body: Body, inputs: list[V]) -> Any:
        outer = self._base, self.turns
        own = jnp.minimum(turn, self.timetable.turns(loop) - 1)
        self._base += own * self.timetable.turn(loop)
        self.turns += (slice_of_turn(loop, turn),)
        try:
            return self._keeping(self.run, body, inputs)
        finally:
            self._base, self.turns = outer

    def _merge(self, earlier: dict[int, Any], later: dict[int, Any]) -> dict[int, Any]:
        names = {number: name for name, number in self._numbers.items()}
        return {n: self.merged(names[n], earlier[n], later[n]) for n in later}

    def scan(self, scan: Scan, operands: list[V]) -> Sequence[V]:
        consts, initial, stacked = scan.split(operands)
        outer = self._lay_out(scan)

        def turn(carry: Any, slices: list[V]) -> Any:
            number, values = carry
            results, kept = self._in_turn(scan, number, scan.body, [*consts, *values, *slices])
            return (number + 1, results[: scan.num_carry]), (results[scan.num_carry :], kept)

        start = jnp.int32(0), list(map(self.carried, initial))
        (_, final), (outputs, kept) = lax.scan(turn, start, stacked, scan.length, scan.reverse)
        if kept:
            blank = jax.tree.map(lambda x: jnp.zeros_like(x.sum(0), x.dtype), kept)
            merged, _ = lax.scan(
                lambda a, b: (self._merge(a, b), ()), blank, kept, None, scan.reverse
            )
            self._kept |= merged
        self._starts = outer
        return [*final, *outputs]

    def while_loop(self, loop: While, operands: list[V]) -> Sequence[V]:
        cond_consts, body_consts, initial = loop.split(operands)
        outer = self._lay_out(loop)

        def goes_on(number: Any, values: list[V]) -> Any:
            (answer,), _ = self._in_turn(loop, number, loop.cond, [*cond_consts, *values])
            return self.shared(answer)

        @jax.jit
        def turn(number: Any, values: list[V]) -> Any:
            results, kept = self._in_turn(loop, number, loop.body, [*body_consts, *values])
            if loop.cond.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
                keep_finished = functools.partial(where_leading, goes_on(number, values))
                results = jax.tree.map(keep_finished, results, values)
            return results, kept

        def body(carry: Any) -> Any:
            number, values, earlier = carry
            results, kept = turn(number, values)
            return number + 1, results, self._merge(earlier, kept)

        start = jnp.int32(0), list(map(self.carried, initial))
        _, final, kept = lax.while_loop(
            lambda carry: jnp.any(goes_on(*carry[:2])), body, (*start, blank_taps(turn, *start))
        )
        self._kept |= kept
        self._starts = outer
        return list(final)
