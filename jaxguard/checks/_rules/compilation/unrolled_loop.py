"""A Python loop runs the same lines on the same shapes a hundred times or more.

Tracing copies the body into the program once for each turn, and autodiff copies it again, so the
time to compile grows with the number of turns. `scan` and `vmap` hold the body once. A loop of
fewer than 200 equations in all gets a note.

Left alone:

- Turns that each have arrays of their own, such as layers with their own parameters, or a map over
  the leaves of a tree.
- Turns on different shapes.
- Loops that only slice, stack or split keys.
- A few operations on a single number.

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

_LEAST_TURNS = 100
_LEAST_EQUATIONS = 200  # A smaller loop gets a note.
_LEAST_ON_ONE_NUMBER = 1000  # XLA fuses a loop on one number, so a smaller one is left alone.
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
            if finding.equations >= _LEAST_ON_ONE_NUMBER or not _works_on_one_number(loop, scope):
                yield finding


def _wholes(program: Program) -> dict[Any, Any]:
    """For each variable that is a slice of another, the one that it was cut from."""
    wholes = {}
    for part in program.graph.named(*_PARTS):
        # A flat vector is split into the leaves of a tree, as `ravel_pytree` undoes itself.
        is_unravelled = part.name == "split" and len(part.inputs[0].shape) == 1
        if part.eqn and not is_unravelled:
            wholes.update(dict.fromkeys(part.eqn.outvars, part.eqn.invars[0]))
    return wholes


def _long_jaxprs(program: Program) -> dict[Jaxpr, Scope]:
    """The user's jaxprs that are long enough to hold such a loop, each with its first scope."""
    found = {program.graph.body.jaxpr: Scope()}
    for scope in program.graph.scopes:
        if scope.control is None:
            continue
        for body in scope.control.bodies:
            if len(body.jaxpr.eqns) < _LEAST_TURNS or scope.library:
                continue
            # A backward pass only mirrors the loop of its forward pass.
            if scope.phase in (Phase.PLAIN, Phase.FORWARD):
                found.setdefault(body.jaxpr, scope)
    return found


def _repeated_sites(jaxpr: Jaxpr) -> dict[Hashable, list[int]]:
    """For each stack of lines that ran often, the first equation of each of its runs."""
    # All that one run makes has the very same traceback, its derivative included.
    tracebacks = versions.tracebacks(jaxpr.eqns)
    # Going backwards leaves the first place of each run in the dictionary.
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
    """Whether new arrays come so often that no set of them lasts for `_LEAST_TURNS` turns."""
    sets_left = len(loop.starts) // _LEAST_TURNS
    known: set[Any] = set()
    for number in range(len(loop.starts) - 1):
        brings_new_arrays = number == 0
        for eqn in loop.turn(number):
            for var in eqn.invars:
                if not isinstance(var, Var) or var in known:
                    continue
                whole = _whole(var, wholes)  # `xs[t]` is no new array once `xs` is known.
                if whole not in known:
                    known.add(whole)
                    brings_new_arrays = True
            known.update(eqn.outvars)
        if brings_new_arrays:
            sets_left -= 1
        if sets_left < 0:
            return True
    return False


def _is_one_computation(loop: _UnrolledTurns, wholes: dict[Any, Any]) -> bool:
    """Whether the turns compute on what they share or hand on, and are no layers or leaves."""
    middle = len(loop.starts) // 2
    turn = loop.turn(middle)
    if not any(_contains(eqn, _ARITHMETIC) for eqn in turn):
        return False  # It only slices, stacks or splits keys.
    given = set(filter(_is_numeric, _operands(turn))) - _results(turn)
    handed_on = _results(loop.turn(middle - 1))
    if handed_on.isdisjoint(given):
        # What is made from keys and scalars alone, turn by turn, is the leaves of a new tree.
        return any(map(primitives.shape_of, given))
    return not _are_stacked_layers(turn, given - handed_on, wholes)


def _operands(eqns: Sequence[JaxprEqn]) -> set[Var]:
    return {var for eqn in eqns for var in eqn.invars if isinstance(var, Var)}


def _results(eqns: Sequence[JaxprEqn]) -> set[Var]:
    return {var for eqn in eqns for var in eqn.outvars}


def _are_stacked_layers(turn: Sequence[JaxprEqn], given: set[Any], wholes: dict[Any, Any]) -> bool:
    """Whether a turn multiplies by a slice of its own, and by no matrix that all turns share."""
    sliced = {var for var in given if var in wholes}
    shared = given - sliced
    has_own_weights = False
    for eqn in turn:
        arrays = {var for var in _operands([eqn]) if _is_numeric(var) and primitives.shape_of(var)}
        name = eqn.primitive.name
        if _contains(eqn, ops.MATMULS):
            if arrays & shared:
                return False  # As in `w @ h + xs[t]`.
            if arrays & sliced:
                has_own_weights = True
        elif name in ops.PICKS and arrays & shared:
            sliced.update(eqn.outvars)  # As in `stacked[index]`.
        elif name in ops.COPIES or name in ops.PICKS:
            for group in (sliced, shared):
                if arrays & group:
                    group.update(eqn.outvars)
    return has_own_weights


def _initialises_layers(loop: _UnrolledTurns, jaxpr: Jaxpr, scope: Scope) -> bool:
    """Whether each turn draws arrays that are returned, as a model's `init` does."""
    turn = loop.turn(1)
    if phase_within(scope.phase, turn[0], scope.eqn) is not Phase.PLAIN:
        return False  # A forward pass returns what the backward pass needs of each turn.
    returned = {var for var in jaxpr.outvars if isinstance(var, Var)}
    if returned.isdisjoint(_results(turn)):
        return False
    return any(_contains(eqn, _DRAWS) for eqn in turn)


def _works_on_one_number(loop: _UnrolledTurns, scope: Scope) -> bool:
    """Whether a turn reads nothing but the number that the turn before it gave."""
    turn = loop.turn(1)
    read = _operands(turn)
    if not read <= _results([*loop.turn(0), *turn]):
        return False
    # Under `vmap` a number has one axis.
    is_mapped = scope.is_mapped or versions.MAPPED in versions.transformations(turn[0])
    return all(len(primitives.shape_of(var)) <= int(is_mapped) for var in read)


def _is_numeric(var: Var) -> bool:
    """Whether `var` is no token and no key, typed or raw."""
    dtype = getattr(var.aval, "dtype", None)
    if dtype is None or ops.is_key(dtype):
        return False
    return bool(dtype != "uint32")


def _contains(eqn: JaxprEqn, names: frozenset[str]) -> bool:
    """Whether `eqn` is one of these primitives, or runs a jaxpr that has one."""
    inner = (each for jaxpr in inner_jaxprs(eqn) for each, _ in walk(jaxpr))
    return any(each.primitive.name in names for each in itertools.chain([eqn], inner))


def _keeps_its_shapes(loop: _UnrolledTurns, body: dict[Hashable, list[int]]) -> bool:
    """Whether each line gives one shape often enough. A prefix that grows cannot be scanned."""
    for places in body.values():
        shapes = {tuple(map(primitives.shape_of, loop.eqns[place].outvars)) for place in places}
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
        **place_in(_stack_of_the_loop(stacks)),
    )


def _size(eqn: JaxprEqn, sizes: dict[Jaxpr, int]) -> int:
    """How many equations `eqn` is once the compiler has inlined its calls."""
    inner = inner_jaxprs(eqn)
    for jaxpr in inner:
        if jaxpr not in sizes:
            sizes[jaxpr] = sum(_size(each, sizes) for each in jaxpr.eqns)
    return sum(sizes[jaxpr] for jaxpr in inner) or 1


def _stack_of_the_loop(stacks: list[list[Source]]) -> list[Source]:
    """The first of the body's stacks, cut at the function that has the loop.

    That is the innermost function which all the stacks reach by the same calls.
    """
    depth = 0
    for lines in zip(*map(reversed, stacks), strict=False):
        if len({(line.file, line.function) for line in lines}) > 1:
            break  # These are different functions.
        depth += 1
        if len(set(lines)) > 1:
            break  # These are different lines of one function.
    return stacks[0][-depth:]
