"""A random key, typed or raw, gives the same numbers twice.

The rule finds a key that is used:

- For two draws, or for a draw and a split.
- In every turn of a loop, in every row of a `vmap`, or on every shard of a `shard_map`.
- In every step, because the state returns it unadvanced or it is made from a constant.

Left alone:

- `fold_in` with different data.
- Draws in branches that exclude each other, and draws that nothing uses.
- Weights that are initialised under a `vmap`, and leave it as one array.
- One shuffle, choice or flip for several arrays.
- The difference of one random function at two points, such as a Brownian increment.
- One key on all shards, for a sample that meets replicated values or that a whole batch shares.

Bad:

```python
def step(state):
    noise = jax.random.normal(state["key"], (4,))
    return {"x": state["x"] + noise, "key": state["key"]}

report = jg.check(step, {"x": jnp.zeros(4), "key": jax.random.key(0)})
```

Good:

```python
def step(state):
    key, now = jax.random.split(state["key"])
    return {"x": state["x"] + jax.random.normal(now, (4,)), "key": key}

report = jg.check(step, {"x": jnp.zeros(4), "key": jax.random.key(0)})
```
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jaxguard._ir.control import Scan
from jaxguard._ir.nodes import Phase, Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.randomness import keys, samples
from jaxguard.checks._analyses.randomness.keys import (
    Changes,
    KeyNumbers,
    KeyUse,
    Variation,
    earliest,
)
from jaxguard.checks._analyses.source import intent, places
from jaxguard.checks._program import Program, is_judged
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_REPLICATING = ops.SHARD_SUMS | {"pmax", "pmin", "all_gather", "all_gather_invariant"}


class _Reuse(NamedTuple):
    """One use of a key that repeats another. Those with one `cause` are mended together."""

    use: KeyUse
    cause: Hashable
    message: str
    remedy: str
    place: places.Place | None = None


@rule(RuleKind.KEY_REUSE)
def find(program: Program) -> Iterator[Suspicion]:
    uses = [use for use in keys.key_uses(program.values(*keys.USES)) if samples.has_effect(use)]
    draws, numbers = [use for use in uses if use.is_draw], KeyNumbers(program.ranges)
    if not draws:
        return
    reported = set()
    for reuse in itertools.chain(
        _used_twice(uses, numbers, program),
        _repeated(draws, numbers, program),
        _handed_on(draws, numbers, program),
    ):
        if reuse.cause in reported:
            continue
        reported.add(reuse.cause)
        yield Suspicion(
            kind=RuleKind.KEY_REUSE,
            message=reuse.message,
            path=_path(reuse.use.key, program),
            notes=("the same key always gives the same bits, so the samples are not independent",),
            help=reuse.remedy,
            **(reuse.place or places.place(reuse.use.value)),
        )


def _path(key: Value, program: Program) -> str | None:
    """The path of the argument that `key` is derived from, if there is one."""
    while key.inputs:
        key = key.inputs[0]
    return program.path(key)


def _used_twice(uses: Sequence[KeyUse], numbers: KeyNumbers, program: Program) -> Iterator[_Reuse]:
    by_key = collections.defaultdict(list)
    for use in uses:
        key = earliest(use.key)
        by_key[numbers.number(key)].append(use)
        while key.op == "carry":  # The first turn uses the key that the loop was given.
            key = earliest(key.inputs[0])
            by_key[numbers.number(key)].append(use)

    for number, own in by_key.items():
        # Using a whole array of keys also uses each key in it.
        of_whole = by_key.get(numbers.whole.get(number, -1), [])
        pairs = itertools.chain(itertools.combinations(own, 2), itertools.product(own, of_whole))
        for pair in pairs:
            search.spend(1)
            first, second = sorted(pair, key=lambda use: use.value.order)
            # Two splits give the same keys, and those are compared where they are used.
            if not first.is_draw and not second.is_draw:
                continue
            if samples.are_meant_to_agree(first, second):
                continue
            if not samples.are_exclusive(first, second, program.graph):
                yield _second_use(first, second, numbers)
                break


def _second_use(first: KeyUse, second: KeyUse, numbers: KeyNumbers) -> _Reuse:
    """The reuse by `second`, placed at the line where its calls part from those of `first`."""
    ours, theirs = keys.derivation(first.key), keys.derivation(second.key)
    fork = next((key for key in theirs if key in ours), None)
    cause = fork or numbers.number(theirs[-1])

    # What must change is the call that hands the key on again, and not the helper that draws.
    earlier, later = places.parting(places.stack(first.value), places.stack(second.value))
    line = places.authors_line(earlier)
    if line == places.authors_line(later):
        message = "this line uses the same key more than once"
    else:
        message = f"this key was already used at {line}"
    remedy = "split it, and use each part once"
    return _Reuse(second, cause, message, remedy, places.place_in(later))


def _repeated(draws: Sequence[KeyUse], numbers: KeyNumbers, program: Program) -> Iterator[_Reuse]:
    """The draws that get the same key in each turn, step, row or shard."""
    unchanged = {slot.old for slot in program.state if earliest(slot.new) is slot.old}
    variation = Variation(unchanged)
    is_step = any(subtree.is_fed_back for subtree in program.subtrees)
    bodies = _differentiated_bodies(program)

    def reuse(draw: KeyUse, message: str, remedy: str) -> _Reuse:
        # All that one key leads to in one loop is mended together.
        cause = message, keys.derivation(draw.key)[-1], *draw.scope.loops[:1]
        return _Reuse(draw, cause, message, remedy)

    for draw in draws:
        changes = variation[draw.key]
        loops = [loop for loop in draw.scope.loops if loop.trips != 1]
        if not changes.issuperset(loops) or _was_hoisted(draw, bodies):
            if not _is_brownian_increment(draw, draws, numbers):
                remedy = "fold the index into it, or split it and carry one part"
                yield reuse(draw, "every turn of the loop draws from the same key", remedy)
        elif Changes.EACH_CALL not in changes:
            if path := _path(draw.key, program):
                message = f"{path} comes back unadvanced, so every step draws the same"
                remedy = "return a new key from `jax.random.split`, or fold the step number into it"
                yield reuse(draw, message, remedy)
            elif is_step and _is_noise_of_a_step(draw, program):
                remedy = "pass the key in, and give each step a new one"
                yield reuse(draw, "the key is a constant, so every step draws the same", remedy)
        elif _is_shared_by_rows(draw):
            remedy = "split it into one key for each row, and map over those"
            yield reuse(draw, "every row of the `vmap` draws from the same key", remedy)
        elif Changes.EACH_SHARD not in changes and _meets_shards(draw):
            remedy = "fold `jax.lax.axis_index` into it, or pass in one key for each shard"
            yield reuse(draw, "every shard draws from the same key, for data of its own", remedy)


def _is_brownian_increment(draw: KeyUse, draws: Sequence[KeyUse], numbers: KeyNumbers) -> bool:
    """Whether `draw` is one side of `path(t1) - path(t0)`. A solver keeps one path on purpose."""
    for other in draws:
        has_same_key = numbers.number(other.key) == numbers.number(draw.key)
        if other is not draw and has_same_key and samples.are_subtracted(draw, other):
            return True
    return False


def _is_noise_of_a_step(draw: KeyUse, program: Program) -> bool:
    """Whether the sample enters a loss or moves the state. If not, it may be fixed on purpose."""
    state = {slot.new for slot in program.state}
    for result in draw.results:
        for value in search.downstream(result, ops.ENTRYWISE | ops.PICKS | {"carry", "merge"}):
            if value in state or any(user.is_forward for user in value.users):
                return True
    return False


def _differentiated_bodies(program: Program) -> dict[Scope, int]:
    """For each scan in a forward pass, the identity of the Python function that is its body."""
    bodies = {}
    for loop in program.graph.scopes:
        if not isinstance(loop.control, Scan) or loop.library or loop.phase is not Phase.FORWARD:
            continue
        functions = map(intent.traced_function, loop.control.body.jaxpr.eqns)
        function = next(filter(None, functions), None)
        # A library may build a loop from equations that were traced outside it.
        if function and function != intent.traced_function(loop.eqn) and loop.trips != 1:
            bodies[loop] = function
    return bodies


def _was_hoisted(draw: KeyUse, bodies: dict[Scope, int]) -> bool:
    """Whether autodiff has moved `draw` out of a scan, because all turns share it.

    The traceback of such a draw still ends in the scan's body.
    """
    if not bodies:
        return False
    # What moved is the draw itself, or a call or an inner loop around it.
    moved = [(intent.written(draw.value), draw.scope)]
    moved += [(scope.eqn, scope.parent) for scope in draw.scope.chain if scope.parent]
    for eqn, around in moved:
        function = intent.traced_function(eqn)
        if bodies.get(around) == function:
            continue  # It is where it was written.
        # The loop that it was moved out of takes the sample as an operand.
        operands: set[Value] = set()
        for loop, body in bodies.items():
            if body == function:
                operands.update(loop.operands)
        if operands and not operands.isdisjoint(search.reach(draw.results, samples.forward_users)):
            return True
    return False


def _is_shared_by_rows(draw: KeyUse) -> bool:
    """Whether all rows of a `vmap` draw from one key."""
    call = draw.value.scope.library or draw.scope
    if not call.is_mapped:
        return False
    if draw.key.shape and not keys.has_duplicates(draw.key):
        return False  # Each row has its own.
    # A Jacobian also uses `vmap`, but over directions at one point, which rightly share a key.
    if intent.is_in_jacobian(draw.value):
        return False
    return bool(draw.key.shape) or _meets_rows(draw)


def _meets_rows(draw: KeyUse) -> bool:
    """Whether a sample under `vmap` meets other data there, or is repeated for each row.

    If not, it leaves as one array, as a layer's weights do when it is initialised under a `vmap`.
    """

    def later(value: Value) -> list[Value]:
        if not value.is_mapped:
            return []
        return [user for user in value.users if is_judged(user) and not user.is_backward]

    made = set(search.reach(draw.results, later))
    entries = max(ops.size(result.shape) for result in draw.results)
    for value in made:
        # `vmap` broadcasts each result that is the same for all rows, as it returns.
        is_last = not any(user.is_mapped for user in value.users)
        if (is_last and value.op == "broadcast_in_dim") or ops.size(value.shape) > entries:
            return True
    operands = [x for value in made if value.is_mapped for x in value.inputs if x not in made]
    from_the_key = set(keys.derivation(draw.key))
    earlier = search.reach(operands, lambda each: () if each in from_the_key else each.inputs)
    return any(each.op == "input" and each not in from_the_key for each in earlier)


def _meets_shards(draw: KeyUse) -> bool:
    """Whether a replicated sample meets, entry by entry, an array that is split over the shards."""
    if not draw.scope.mesh_axes:
        return False

    def later(value: Value) -> Iterator[Value]:
        for user in value.users:
            is_entrywise = user.op in ops.ENTRYWISE and user.op != "unshard"
            # A sample that is broadcast, or is one number, is meant for the whole batch.
            if is_entrywise and ops.size(user.shape) == ops.size(value.shape) > 1:
                yield user

    def earlier(value: Value) -> Sequence[Value]:
        # After a collective all shards agree, and noise that is added then has to agree too.
        if value.op == "shard" or value.op in _REPLICATING:
            return ()
        return value.inputs

    met = search.reach(search.reach(draw.results, later), earlier)
    return any(map(keys.differs_by_shard, met))


def _handed_on(draws: Sequence[KeyUse], numbers: KeyNumbers, program: Program) -> Iterator[_Reuse]:
    """The draws from a part of a split that is also returned, or carried to the next turn."""
    drawn = {numbers.number(draw.key): draw for draw in draws}
    for key in [*program.graph.outputs, *(slot.new for slot in program.carries)]:
        if earliest(key).op in ops.PICKS and (draw := drawn.get(numbers.number(key))):
            message = "this key is drawn from, and also handed on to be split next time"
            remedy = "draw from one part of the split, and hand on the other"
            yield _Reuse(draw, earliest(key), message, remedy)
