"""A random key, typed or raw, gives the same numbers twice.

It is used for two draws, or for a draw and a split. Or it is used in every turn of a loop, in every
row of a `vmap`, on every shard of a `shard_map`, or in every step: the state returns it unadvanced,
or it is made from a constant.

Left alone: `fold_in` with different data, draws in branches that exclude each other, draws that
nothing uses, one shuffle, choice or flip for several arrays, the difference of one random function
at two points, and one key on all shards for a sample that meets replicated values, or that a whole
batch shares.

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

from jaxguard._core import versions
from jaxguard._ir.control import Scan
from jaxguard._ir.nodes import Phase, Scope, Value
from jaxguard.checks.analyses import intent, keys, ops, places, search
from jaxguard.checks.analyses.keys import Changes, KeyNumbers, Use, Variation, earliest
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_REPLICATING = ops.SHARD_SUMS | {"pmax", "pmin", "all_gather", "all_gather_invariant"}


class _Reuse(NamedTuple):
    """One use of a key that repeats another. Those with one `cause` are mended together."""

    use: Use
    cause: Hashable
    message: str
    remedy: str
    place: places.Place | None = None


@rule(RuleKind.KEY_REUSE)
def find(program: Program) -> Iterator[Suspicion]:
    uses = [use for use in keys.key_uses(program.values(*keys.USES)) if _has_effect(use)]
    draws, numbers = [use for use in uses if use.is_draw], KeyNumbers(program.ranges)
    if not draws:
        return
    reported = set()
    for reuse in itertools.chain(
        _used_twice(uses, numbers, program),
        _repeated(draws, program),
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


def _has_effect(use: Use) -> bool:
    """`jax.grad` leaves the loss unused, so a sample also counts if it meets the model."""
    for value in search.reach(use.results, lambda each: each.users):
        if value.is_live:
            return True
        for operand in value.inputs:
            if ops.is_float(operand.dtype) and _is_from_an_argument(operand):
                return True
    return False


def _is_from_an_argument(value: Value) -> bool:
    """Whether floats lead to it from one. A sample comes from its key through integers."""
    earlier = search.reach([value], lambda each: [x for x in each.inputs if ops.is_float(x.dtype)])
    return any(each.op == "input" for each in earlier)


def _path(key: Value, program: Program) -> str | None:
    while key.inputs:
        key = key.inputs[0]
    return program.path(key)


def _used_twice(uses: Sequence[Use], numbers: KeyNumbers, program: Program) -> Iterator[_Reuse]:
    by_key = collections.defaultdict(list)
    for use in uses:
        key = earliest(use.key)
        by_key[numbers.number(key)].append(use)
        while key.op == "carry":  # The first turn uses the key that the loop was given.
            key = earliest(key.inputs[0])
            by_key[numbers.number(key)].append(use)

    for number, own in by_key.items():
        of_whole = by_key.get(numbers.whole.get(number, -1), [])
        for pair in itertools.chain(
            itertools.combinations(own, 2), itertools.product(own, of_whole)
        ):
            search.spend(1)
            first, second = sorted(pair, key=lambda use: use.value.order)
            # Two splits give the same keys, and those are compared where they are used.
            if not first.is_draw and not second.is_draw:
                continue
            if not _is_meant(first, second) and not _are_exclusive(first, second, program):
                yield _second_use(first, second, numbers)
                break


def _second_use(first: Use, second: Use, numbers: KeyNumbers) -> _Reuse:
    """Blame the place where two ways from one key part."""
    ours, theirs = keys.derivation(first.key), keys.derivation(second.key)
    fork = next((key for key in theirs if key in ours), None)
    cause = fork or numbers.number(theirs[-1])

    earlier, later = places.stack(first.value), places.stack(second.value)
    if places.written_at(first.value) == places.written_at(second.value):
        # One helper draws twice. What must change is the call that hands it the key again.
        for depth, (one, other) in enumerate(zip(earlier, later, strict=False)):
            if one != other:
                earlier, later = earlier[depth:], later[depth:]
                break
    line = places.authors_line(earlier)
    if line == places.authors_line(later):
        message = "this line uses the same key more than once"
    else:
        message = f"this key was already used at {line}"
    return _Reuse(
        second, cause, message, "split it, and use each part once", places.place_in(later)
    )


def _is_meant(first: Use, second: Use) -> bool:
    """Whether two draws are supposed to give the same numbers."""
    if not (first.is_draw and second.is_draw) or first.value.shape != second.value.shape:
        return False
    if intent.jax_function(first.value) != intent.jax_function(second.value):
        return False
    # One shuffle for several arrays keeps the rows of a batch together.
    if _draws_rows(first) and _draws_rows(second) and _inputs(first) != _inputs(second):
        return True
    if intent.caller(first.value) != intent.caller(second.value):
        return False
    # One expression that is run twice: for an image and its mask, or at two points.
    return (_decides(first) and _decides(second)) or _are_subtracted(first, second)


def _decides(draw: Use) -> bool:
    """Whether it is one toss of a coin, on which a whole argument is changed or not."""
    if any(result.shape for result in draw.results):
        return False
    for toss in search.downstream(draw.results[0], ops.ENTRYWISE - {"select_n"}):
        for choice in toss.users:
            if choice.op in ops.CHOICES and choice.inputs[0] is toss and choice.shape:
                return any(ops.original(case).op == "input" for case in choice.inputs[1:])
    return False


def _are_subtracted(first: Use, second: Use) -> bool:
    """Whether one random function is taken at two points, as for a Brownian increment."""

    def later(value: Value) -> list[Value]:
        return [user for user in value.users if user.order > value.order and not user.is_backward]

    ours, theirs = set(search.reach(first.results, later)), search.reach(second.results, later)
    meeting = min(ours.intersection(theirs), key=lambda value: value.order, default=None)
    if meeting is None or meeting.op != "sub":
        return False
    # Two bare samples would only cancel.
    return {ops.original(side) for side in meeting.inputs}.isdisjoint(first.results)


def _draws_rows(draw: Use) -> bool:
    if versions.INDEX_DRAW_FRAMES & intent.jax_functions(draw.value, as_written=True):
        return True
    return intent.jax_function(draw.value) == versions.RANDINT and bool(_inputs(draw))


def _inputs(draw: Use) -> set[Value]:
    """The arrays that a draw shuffles, or that its result indexes."""
    call = draw.value.scope.library
    found = {ops.original(x) for x in call.operands[1:] if not ops.is_scalar(x)} if call else set()
    for result in draw.results:
        for index in search.downstream(result, ops.ENTRYWISE | {"slice"}):
            lookups = [user for user in index.users if user.op in ("gather", "dynamic_slice")]
            found.update(lookup.inputs[0] for lookup in lookups if lookup.inputs[0] is not index)
    return found


def _are_exclusive(first: Use, second: Use, program: Program) -> bool:
    """Whether they lie in different branches of one `cond`, or only ever meet in a `where`."""
    for ours, theirs in zip(first.scope.chain, second.scope.chain, strict=False):
        if ours is not theirs and ours.operands is theirs.operands:
            return True
    our_cases, their_cases = _cases_entered(first), _cases_entered(second)
    for condition, case in our_cases:
        others = [other for tested, other in their_cases if tested is condition and other != case]
        if not others or not _is_confined(first, condition, case, program):
            continue
        if any(_is_confined(second, condition, other, program) for other in others):
            return True
    return False


def _forward_users(value: Value) -> list[Value]:
    return [user for user in value.users if not user.is_backward and user.op != "carry"]


def _cases_entered(use: Use) -> set[tuple[Value, int]]:
    """The condition of each `where` that the sample leads to, and by which case."""
    later = set(search.reach(use.results, _forward_users))
    return {
        (_condition(select), case)
        for select in later
        if select.op == "select_n"
        for case, operand in enumerate(select.inputs[1:])
        if operand in later
    }


def _condition(select: Value) -> Value:
    """`vmap` turns a cond into one `where` for each result, which each compare its index."""
    *_, root = search.chain(select.inputs[0])
    return (
        root if root.dtype == bool or ops.is_integer(root.dtype) else ops.original(select.inputs[0])
    )


def _is_confined(use: Use, condition: Value, case: int, program: Program) -> bool:
    """Whether the sample has no effect unless `condition` picks `case`."""

    def unselected(value: Value) -> Iterator[Value]:
        for user in _forward_users(value):
            is_gate = user.op == "select_n" and _condition(user) is condition
            if not is_gate or [i for i, x in enumerate(user.inputs) if x is value] != [case + 1]:
                yield user

    outputs = set(program.graph.outputs)
    for value in search.reach(use.results, unselected):
        is_loss = value.is_forward and not value.shape and not value.users
        if value in outputs or is_loss or any(user.op == "carry" for user in value.users):
            return False
    return True


def _repeated(draws: Sequence[Use], program: Program) -> Iterator[_Reuse]:
    variation = Variation({slot.old for slot in program.state if earliest(slot.new) is slot.old})
    is_step = any(subtree.is_fed_back for subtree in program.subtrees)
    bodies = _differentiated_bodies(program)

    def reuse(draw: Use, message: str, remedy: str) -> _Reuse:
        return _Reuse(draw, (message, keys.derivation(draw.key)[-1]), message, remedy)

    for draw in draws:
        changes = variation[draw.key]
        loops = [loop for loop in draw.scope.loops if loop.trips != 1]
        if not changes.issuperset(loops) or _was_hoisted(draw, bodies):
            remedy = "fold the index into it, or split it and carry one part"
            yield reuse(draw, "every turn of the loop draws from the same key", remedy)
        elif Changes.EACH_CALL not in changes:
            if path := _path(draw.key, program):
                remedy = "return a new key from `jax.random.split`, or fold the step number into it"
                yield reuse(
                    draw, f"{path} comes back unadvanced, so every step draws the same", remedy
                )
            elif is_step and _is_noise_of_a_step(draw, program):
                remedy = "pass the key in, and give each step a new one"
                yield reuse(draw, "the key is a constant, so every step draws the same", remedy)
        elif _is_shared_by_rows(draw):
            remedy = "split it into one key for each row, and map over those"
            yield reuse(draw, "every row of the `vmap` draws from the same key", remedy)
        elif draw.scope.mesh_axes and Changes.EACH_SHARD not in changes and _meets_shards(draw):
            remedy = "fold `jax.lax.axis_index` into it, or pass in one key for each shard"
            yield reuse(draw, "every shard draws from the same key, for data of its own", remedy)


def _is_noise_of_a_step(draw: Use, program: Program) -> bool:
    """Whether it is a loss's noise, or moves the state. Elsewhere it may define a fixed problem."""
    state = {slot.new for slot in program.state}
    for result in draw.results:
        for value in search.downstream(result, ops.ENTRYWISE | ops.PICKS | {"carry", "merge"}):
            if value in state or any(user.is_forward for user in value.users):
                return True
    return False


def _differentiated_bodies(program: Program) -> dict[Scope, int]:
    """The function of each loop in a forward pass."""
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


def _was_hoisted(draw: Use, bodies: dict[Scope, int]) -> bool:
    """Autodiff may move what all turns share out of a scan, but its traceback still ends there."""
    if not bodies:
        return False
    # What moved is the draw itself, or a call or an inner loop around it.
    moved = [(intent.written(draw.value), draw.scope)]
    moved += [(scope.eqn, scope.parent) for scope in draw.scope.chain if scope.parent]
    for eqn, around in moved:
        function = intent.traced_function(eqn)
        if bodies.get(around) == function:
            continue  # It is where it was written.
        taken = {x for loop, body in bodies.items() if body == function for x in loop.operands}
        if taken and not taken.isdisjoint(search.reach(draw.results, _forward_users)):
            return True
    return False


def _is_shared_by_rows(draw: Use) -> bool:
    """A Jacobian also uses `vmap`, but over directions at one point, which rightly share a key."""
    if not (draw.value.scope.library or draw.scope).is_mapped:
        return False
    is_one_key = not draw.key.shape or keys.has_duplicates(draw.key)
    return is_one_key and not intent.is_in_jacobian(draw.value)


def _meets_shards(draw: Use) -> bool:
    """Whether a replicated sample meets, entry by entry, an array that is split over the shards."""

    def later(value: Value) -> Iterator[Value]:
        for user in value.users:
            is_entrywise = user.op in ops.ENTRYWISE and user.op != "unshard"
            if is_entrywise and ops.size(user.shape) == ops.size(value.shape) > 1:
                yield user

    def earlier(value: Value) -> Sequence[Value]:
        return () if value.op == "shard" or value.op in _REPLICATING else value.inputs

    met = search.reach(search.reach(draw.results, later), earlier)
    return any(map(keys.differs_by_shard, met))


def _handed_on(draws: Sequence[Use], numbers: KeyNumbers, program: Program) -> Iterator[_Reuse]:
    drawn = {numbers.number(draw.key): draw for draw in draws}
    for key in [*program.graph.outputs, *(slot.new for slot in program.carries)]:
        if earliest(key).op in ops.PICKS and (draw := drawn.get(numbers.number(key))):
            message = "this key is drawn from, and also handed on to be split next time"
            remedy = "draw from one part of the split, and hand on the other"
            yield _Reuse(draw, earliest(key), message, remedy)
