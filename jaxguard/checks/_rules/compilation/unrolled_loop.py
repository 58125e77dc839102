"""A Python loop runs the same lines on the same shapes a hundred times or more.

Tracing copies the body into the program once for each turn, and autodiff copies it again, so the
time to compile grows with the number of turns. `scan` and `vmap` hold it once. A loop of fewer than
200 equations in all gets a note.

Left alone: turns that each have arrays of their own, as layers with their own parameters and a map
over leaves do, turns on different shapes, loops that only slice, stack or split keys, and a few
operations on a single number.

Bad:

```python
def final_state(w, xs):
    h = jnp.zeros(4)
    for x in xs:
        h = jnp.tanh(w @ h + x)
    return h

report = jg.check(final_state, jnp.ones((4, 4)), jnp.ones((100, 4)))
```

Good:

```python
def final_state(w, xs):
    return jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), None), jnp.zeros(4), xs)[0]

report = jg.check(final_state, jnp.ones((4, 4)), jnp.ones((100, 4)))
```
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxguard._core import versions
from jaxguard._core.findings import Severity, Source
from jaxguard._core.source import equation_stack
from jaxguard._ir import primitives
from jaxguard._ir.control import inner_jaxprs, walk
from jaxguard._ir.nodes import Phase, Scope, phase_within
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.source.places import place_in
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_LEAST_TURNS, _LEAST_EQUATIONS, _LEAST_ON_ONE_NUMBER = 100, 200, 1000
_PARTS = ("slice", "dynamic_slice", "split", "unstack", "squeeze")
_ARITHMETIC = primitives.of_kind(Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION) - {ops.CAST}
_ARITHMETIC |= ops.SCATTERS | {"dynamic_update_slice"}
_DRAWS = primitives.of_kind(Kind.RANDOM)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnrolledLoop(Suspicion):
    turns: int
    equations: int


class _UnrolledTurns(NamedTuple):
    """The equations of one jaxpr, and where among them each turn starts.

    The graph does not serve here, since it stops going into a call that is repeated very often.
    """

    eqns: Sequence[JaxprEqn]
    starts: Sequence[int]

    def turn(self, number: int) -> Sequence[JaxprEqn]:
        return self.eqns[self.starts[number] : self.starts[number + 1]]


@rule(RuleKind.UNROLLED_LOOP)
def find(program: Program) -> Iterator[Suspicion]:
    wholes = _wholes(program)
    for jaxpr, scope in _long_jaxprs(program).items():
        sites = _repeated_sites(jaxpr)
        judged_until = -1
        for starts in sorted(sites.values()):
            # The first line of a loop stands for all of its lines.
            if starts[0] <= judged_until:
                continue
            loop = _UnrolledTurns(jaxpr.eqns, starts)
            if _has_arrays_of_its_own(loop, wholes):
                continue
            judged_until = starts[-1]
            body = {site: places for site, places in sites.items() if _is_within(places, starts)}
            if not _is_one_computation(loop, wholes) or not _keeps_its_shapes(loop, body):
                continue
            if _initialises_layers(loop, jaxpr, scope):
                continue
            finding = _finding(loop, body, scope)
            if finding.equations >= _LEAST_ON_ONE_NUMBER or not _nudges_a_number(loop, scope):
                yield finding


def _wholes(program: Program) -> dict[Any, Any]:
    """For each variable that is a part of another, that other."""
    wholes = {}
    for part in program.graph.named(*_PARTS):
        # A flat vector is split into the leaves of a tree, as `ravel_pytree` undoes itself.
        is_unravelled = part.name == "split" and len(part.inputs[0].shape) == 1
        if part.eqn and not is_unravelled:
            wholes.update(dict.fromkeys(part.eqn.outvars, part.eqn.invars[0]))
    return wholes


def _long_jaxprs(program: Program) -> dict[Jaxpr, Scope]:
    found = {program.graph.body.jaxpr: Scope()}
    for scope in program.graph.scopes:
        for body in scope.control.bodies if scope.control else ():
            is_long = len(body.jaxpr.eqns) >= _LEAST_TURNS and not scope.library
            if is_long and scope.phase in (Phase.PLAIN, Phase.FORWARD):
                found.setdefault(body.jaxpr, scope)
    return found


def _repeated_sites(jaxpr: Jaxpr) -> dict[Hashable, list[int]]:
    """For each stack of lines that ran often, the first equation of each of its runs."""
    # All that one run makes has the very same traceback, its derivative included.
    tracebacks = versions.tracebacks(jaxpr.eqns)
    places = reversed(range(len(tracebacks)))
    firsts = dict(zip(map(id, reversed(tracebacks)), places, strict=True))
    sites = collections.defaultdict(list)
    for place in sorted(firsts.values()):
        sites[tracebacks[place]].append(place)
    return {site: runs for site, runs in sites.items() if site and len(runs) >= _LEAST_TURNS}


def _is_within(places: Sequence[int], starts: Sequence[int]) -> bool:
    return starts[0] <= places[0] <= starts[-1]


def _whole(var: Any, wholes: dict[Any, Any]) -> Any:
    while isinstance(var, Var) and var in wholes:
        var = wholes[var]
    return var


def _has_arrays_of_its_own(loop: _UnrolledTurns, wholes: dict[Any, Any]) -> bool:
    """Whether so many turns bring new arrays that no set of them is used often enough."""
    allowed, known = len(loop.starts) // _LEAST_TURNS, set()
    for number in range(len(loop.starts) - 1):
        is_new = number == 0
        for eqn in loop.turn(number):
            for var in eqn.invars:
                if isinstance(var, Var) and var not in known and _whole(var, wholes) not in known:
                    known.add(_whole(var, wholes))
                    is_new = True
            known.update(eqn.outvars)
        allowed -= is_new
        if allowed < 0:
            return True
    return False


def _is_one_computation(loop: _UnrolledTurns, wholes: dict[Any, Any]) -> bool:
    """Whether the turns compute on what they share or hand on, and are no layers or leaves."""
    middle = len(loop.starts) // 2
    earlier, turn = loop.turn(middle - 1), loop.turn(middle)
    if not any(_holds(eqn, _ARITHMETIC) for eqn in turn):
        return False
    made = {var for eqn in turn for var in eqn.outvars}
    handed_on = {var for eqn in earlier for var in eqn.outvars}
    given = {var for eqn in turn for var in eqn.invars if _is_numbers(var) and var not in made}
    is_chained = not handed_on.isdisjoint(given)
    # What is made from keys and scalars alone, turn by turn, is the leaves of a new tree.
    if not is_chained and not any(var.aval.shape for var in given):  # type: ignore[attr-defined]
        return False
    return not (is_chained and _are_stacked_layers(turn, given - handed_on, wholes))


def _are_stacked_layers(turn: Sequence[JaxprEqn], given: set[Any], wholes: dict[Any, Any]) -> bool:
    """Whether a turn multiplies by a slice of its own, and by no matrix that all turns share."""
    sliced = {var for var in given if var in wholes}
    shared, has_own = given - sliced, False
    for eqn in turn:
        operands = {var for var in eqn.invars if _is_numbers(var) and var.aval.shape}  # type: ignore[attr-defined]
        name = eqn.primitive.name
        if _holds(eqn, ops.MATMULS):
            if not shared.isdisjoint(operands):
                return False
            has_own = has_own or not sliced.isdisjoint(operands)
        elif name in ops.PICKS and not shared.isdisjoint(operands):
            sliced.update(eqn.outvars)
        elif name in ops.COPIES or name in ops.PICKS:
            for group in (sliced, shared):
                if not group.isdisjoint(operands):
                    group.update(eqn.outvars)
    return has_own


def _initialises_layers(loop: _UnrolledTurns, jaxpr: Jaxpr, scope: Scope) -> bool:
    """Whether each turn draws arrays that are returned, as a model's `init` does."""
    turn = loop.turn(1)
    if phase_within(scope.phase, turn[0], scope.eqn) is not Phase.PLAIN:
        return False  # A forward pass returns what the backward pass needs of each turn.
    returned = {var for var in jaxpr.outvars if isinstance(var, Var)}
    is_returned = any(not returned.isdisjoint(eqn.outvars) for eqn in turn)
    return is_returned and any(_holds(eqn, _DRAWS) for eqn in turn)


def _nudges_a_number(loop: _UnrolledTurns, scope: Scope) -> bool:
    """Whether a turn reads nothing but the number that the last one gave. XLA fuses all of them."""
    turn = loop.turn(1)
    made = {var for eqn in (*loop.turn(0), *turn) for var in eqn.outvars}
    read = [var for eqn in turn for var in eqn.invars if isinstance(var, Var)]
    rank = int(scope.is_mapped or versions.MAPPED in versions.transformations(turn[0]))
    return all(var in made and len(primitives.shape_of(var)) <= rank for var in read)


def _is_numbers(var: Any) -> bool:
    """Whether it is a variable, and no key of either kind."""
    dtype = getattr(var.aval, "dtype", None)
    return (
        isinstance(var, Var) and dtype is not None and not ops.is_key(dtype) and dtype != "uint32"
    )


def _holds(eqn: JaxprEqn, names: frozenset[str]) -> bool:
    inner = (each for jaxpr in inner_jaxprs(eqn) for each, _ in walk(jaxpr))
    return any(each.primitive.name in names for each in itertools.chain([eqn], inner))


def _keeps_its_shapes(loop: _UnrolledTurns, body: dict[Hashable, list[int]]) -> bool:
    """Whether each line gives one shape often enough. A prefix that grows cannot be scanned."""
    for places in body.values():
        results = (loop.eqns[place].outvars for place in places)
        shapes = collections.Counter(tuple(map(primitives.shape_of, each)) for each in results)
        if len(shapes) > len(places) // 2:
            return False
    return True


def _finding(loop: _UnrolledTurns, body: dict[Hashable, list[int]], scope: Scope) -> UnrolledLoop:
    sizes: dict[Jaxpr, int] = {}
    eqns, turns = loop.eqns, len(loop.starts)
    tracebacks = versions.tracebacks(eqns)
    equations = sum(
        _size(eqn, sizes) for eqn, site in zip(eqns, tracebacks, strict=True) if site in body
    )
    firsts = sorted(places[0] for places in body.values())
    stacks = [list(equation_stack(*scope.enclosing, eqns[first])) for first in firsts]
    return UnrolledLoop(
        kind=RuleKind.UNROLLED_LOOP,
        severity=Severity.WARNING if equations >= _LEAST_EQUATIONS else Severity.NOTE,
        message=f"a Python loop runs this {turns} times on the same shapes",
        notes=(f"its copies are {equations:,} equations, where one is {equations // turns:,}",),
        help="use `jax.lax.scan` where a turn needs the one before, and `jax.vmap` where not",
        turns=turns,
        equations=equations,
        **place_in(_around_all(stacks)),
    )


def _size(eqn: JaxprEqn, sizes: dict[Jaxpr, int]) -> int:
    """How many equations it is once the compiler has inlined its calls."""
    inner = inner_jaxprs(eqn)
    for jaxpr in inner:
        if jaxpr not in sizes:
            sizes[jaxpr] = sum(_size(each, sizes) for each in jaxpr.eqns)
    return sum(sizes[jaxpr] for jaxpr in inner) or 1


def _around_all(stacks: list[list[Source]]) -> list[Source]:
    """The first stack, from the innermost function that all have in common: it has the loop."""
    depth = 0
    for lines in zip(*map(reversed, stacks), strict=False):
        if len({(line.file, line.function) for line in lines}) > 1:
            break
        depth += 1
        if len(set(lines)) > 1:
            break
    return stacks[0][-depth:]
