"""From a result that differs from the reference's to the line that is to blame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxguard._core.files import is_jax_file
from jaxguard._core.findings import Source
from jaxguard._core.rendering import listed
from jaxguard._core.versions import traced_function
from jaxguard._ir.control import CUSTOM_RULES
from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.probes._assertions import contents
from jaxguard.probes._assertions.calls import TracedCall, exceeds, on_host, typical_size
from jaxguard.probes._assertions.contents import Bag, Recording, Reference, TooLargeError
from jaxguard.probes._assertions.departure import Walk
from jaxguard.probes._assertions.untraced import Untraced
from jaxguard.probes._subject import ancestors

# Right programs in float32 agree about ten times more closely than this.
_TOLERANCE = 1e-5


class Blame(NamedTuple):
    source: Source | None = None
    operation: str | None = None
    notes: tuple[str, ...] = ()


_ROUNDING = Blame(notes=("it is rounding: computed in float32, the two agree",))


def for_values(ours: TracedCall, theirs: TracedCall | Untraced, place: int) -> Blame:
    return _guarded(ours, theirs, place, is_derivative=False)


def for_gradients(ours: TracedCall, theirs: TracedCall, place: int) -> Blame:
    blamed = _guarded(ours, theirs, place, is_derivative=True)
    return blamed._replace(notes=("the values match", *blamed.notes))


def for_slopes(ours: TracedCall) -> Blame:
    """With no derivative to compare, the suspects are where the function sets its own."""
    stops = [value.source for value in _stops(ours)]
    rules = [scope.source for scope in ours.graph.scopes if _is_the_users_rule(scope)]
    notes = ("the values match",)
    if source := next(filter(None, [*rules, *stops]), None):
        return Blame(source, notes=(*notes, "this is the first line that sets its own derivative"))
    return Blame(notes=notes)


def _is_the_users_rule(scope: Scope) -> bool:
    if scope.control is None or scope.primitive not in CUSTOM_RULES:
        return False
    return not is_jax_file(traced_function(scope.control.bodies[0].jaxpr).rpartition(" at ")[2])


def _guarded(
    ours: TracedCall, theirs: TracedCall | Untraced, place: int, *, is_derivative: bool
) -> Blame:
    try:
        return _blame(ours, theirs, place, is_derivative)
    except TooLargeError:
        limit = f"{contents.MOST_ENTRIES:,} numbers on the way"
        return Blame(notes=(f"to have the line named, use inputs that make under {limit}",))
    except Exception as error:  # The assertion has failed, with a line or without.
        return Blame(notes=(f"the search for the line failed: {error!r:.200}",))


def _blame(
    ours: TracedCall, theirs: TracedCall | Untraced, place: int, is_derivative: bool
) -> Blame:
    own = Recording.of(ours)
    if isinstance(theirs, Untraced):
        if _agree(own.results[place], theirs.results()[place]):
            return _ROUNDING
        return _departure(own, contents.variables_during(theirs.run), place)
    other = Recording.of(theirs)
    if _agree(own.results[place], other.results[place]):
        return _ROUNDING
    if is_derivative and (stop := _stop_of_its_own(own, other)):
        note = "this line stops a gradient that the reference lets through"
        return Blame(stop.source, stop.op, (note,))
    if is_derivative and literal(ours.graph.outputs[place]) == 0:
        blamed = Blame(notes=("no result of the function is computed from that argument",))
    else:
        blamed = _departure(own, other.everything(), place)

    # The same search the other way round shows what the line should be, or a step that is missing.
    if is_derivative and (stop := _stop_of_its_own(other, own)):
        note = f"the reference stops a gradient at {stop.source}"
    elif (counterpart := _departure(other, own.everything(), place)).source:
        note = f"the reference goes its own way at {counterpart.source} ({counterpart.operation})"
    else:
        return blamed
    return blamed._replace(notes=(*blamed.notes, note))


def _agree(actual: Any, expected: Any) -> bool:
    actual, expected = on_host(actual), on_host(expected)
    allowed = _TOLERANCE * (np.abs(expected) + typical_size(expected))
    return not exceeds(actual, expected, allowed).any()


def _stop_of_its_own(own: Recording, other: Recording) -> Value | None:
    theirs = [other.arrays[stop] for stop in _stops(other.call) if stop in other.arrays]
    stopped = Reference(theirs, _TOLERANCE)
    ours = (stop for stop in _stops(own.call) if stop in own.arrays)
    return next((stop for stop in ours if not stopped.has(Bag(own.arrays[stop]))), None)


def _departure(own: Recording, known: Sequence[Any], place: int) -> Blame:
    graph = own.call.graph
    given = [on_host(x) for x in own.call.inputs if ops.is_float(x.dtype)]
    walk = Walk(graph, own.arrays, Reference([*known, *given], _TOLERANCE))
    found = walk.departure(graph.outputs[place])
    if found is None:
        return Blame()
    value, turns = found.step
    where = "in the backward pass, " * value.is_backward
    if turns:
        where += f"in loop turn {', then '.join(map(str, turns))}, "
    notes = [f"{where}the {value.op} on this line {found.how}"]
    lines = dict.fromkeys(each.source for each in walk.rearrangements(found.step))
    if others := [str(line) for line in lines if line not in (None, value.source)]:
        notes.append(f"if it is right, look at how its operands are arranged at {listed(others)}")
    return Blame(value.source, value.op, tuple(notes))


def _stops(call: TracedCall) -> list[Value]:
    """Where the function stops the gradient of an argument. A softmax does so to no effect."""
    floats = {value for value in call.graph.inputs if ops.is_float(value.dtype)}
    stops = [value for value in call.graph.values("stop_gradient") if ops.is_float(value.dtype)]
    return [x for x in stops if not search.is_maximum(x) and not floats.isdisjoint(ancestors([x]))]
