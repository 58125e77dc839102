"""A random key, typed or raw, gives the same numbers twice.

It is used for two draws, or for a draw and a split. Or it is used in every turn of a loop, in every
row of a `vmap`, on every shard of a `shard_map`, or in every step: the state returns it unadvanced,
or it is made from a constant.

Left alone: `fold_in` with different data, draws in branches that exclude each other, and one key on
all shards for a sample that meets replicated values, or that a whole batch shares.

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
from collections.abc import Callable, Iterator, Sequence

from jaxguard._core import versions
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Scope, Value, reach
from jaxguard.checks.analyses.keys import (
    KeyNumbers,
    Use,
    earliest,
    has_duplicates,
    is_idle,
    key_uses,
)
from jaxguard.checks.analyses.ranges import turns
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_LONGEST_DERIVATION = 256
_MOST_PAIRS = 64
_ENTRYWISE = ops.ELEMENTWISE | ops.RESHAPES
_REPLICATING = ("psum", "pmax", "pmin", "all_gather")

_Reuses = Iterator[tuple[Use, str, str]]
"""Each use, what is wrong with it, and the remedy."""


@rule(RuleKind.KEY_REUSE)
def find(program: Program) -> Iterator[Suspicion]:
    uses = list(key_uses(program.graph))
    draws, numbers = [use for use in uses if use.is_draw], KeyNumbers(program.graph, program.ranges)
    for use, message, remedy in itertools.chain(
        _used_twice(uses, numbers), _repeated(draws, program), _handed_on(draws, numbers, program)
    ):
        yield Suspicion(
            kind=RuleKind.KEY_REUSE,
            message=message,
            source=use.value.source,
            path=_path(use.key, program),
            notes=("the same key always gives the same bits, so the samples are not independent",),
            help=remedy,
        )


def _path(key: Value, program: Program) -> str | None:
    earlier = reach([key], lambda each: each.inputs[:1], _LONGEST_DERIVATION)
    return next((program.path(each) for each in earlier if each.op == "input"), None)


def _used_twice(uses: Sequence[Use], numbers: KeyNumbers) -> _Reuses:
    by_key = collections.defaultdict(list)
    for use in uses:
        by_key[numbers[key := earliest(use.key)]].append(use)
        while key.op == "carry":  # The first turn uses the key that the loop was given.
            by_key[numbers[key := earliest(key.inputs[0])]].append(use)
    for number, own in by_key.items():
        of_whole = by_key.get(numbers.whole.get(number, -1), [])
        pairs = itertools.chain(itertools.combinations(own, 2), itertools.product(own, of_whole))
        for pair in itertools.islice(pairs, _MOST_PAIRS):
            first, second = sorted(pair, key=lambda use: use.value.order)
            # Two splits give the same keys, and those are compared where they are used.
            if (first.is_draw or second.is_draw) and not _are_exclusive(first, second):
                message = f"this key was already used at {first.value.source}"
                yield second, message, "split it, and use each part once"


def _are_exclusive(first: Use, second: Use) -> bool:
    """Whether they lie in different branches of one `cond`, or on both sides of one `where`."""
    scopes = zip(first.scope.chain, second.scope.chain, strict=False)
    if any(a is not b and a.operands is b.operands for a, b in scopes):
        return True
    ours, theirs = _sides(first), _sides(second)
    return any({side, theirs.get(where)} == {1, 2} for where, side in ours.items())


def _sides(use: Use) -> dict[Value, int]:
    """Each `where` that the sample soon enters, and as which operand."""
    through = _ENTRYWISE - {"select_n"}
    near = reach(use.results, lambda each: (user for user in each.users if user.op in through), 16)
    return {u: u.inputs.index(each) for each in near for u in each.users if u.op == "select_n"}


def _repeated(draws: Sequence[Use], program: Program) -> _Reuses:
    unchanged = {slot.old for slot in program.state if earliest(slot.new) is slot.old}
    is_step = any(subtree.is_fed_back for subtree in program.subtrees)
    for draw in draws:
        loops = [s for s in draw.scope.chain if s.is_loop and turns(s) != 1]
        if any(_is_fixed(draw.key, _changes_in(loop)) for loop in loops) or _was_hoisted(draw):
            remedy = "fold the index into it, or split it and carry one part"
            yield draw, "every turn of the loop draws from the same key", remedy
        elif _is_fixed(draw.key, lambda each: each.op == "input" and each not in unchanged):
            if path := _path(draw.key, program):
                remedy = "return a new key from `jax.random.split`, or fold the step number into it"
                yield draw, f"{path} comes back unadvanced, so every step draws the same", remedy
            elif is_step:
                remedy = "pass the key in, and give each step a new one"
                yield draw, "the key is a constant, so every step draws the same", remedy
        elif _is_shared_by_rows(draw):
            remedy = "split it into one key for each row, and map over those"
            yield draw, "every row of the `vmap` draws from the same key", remedy
        elif _is_shared_by_shards(draw):
            remedy = "fold `jax.lax.axis_index` into it, or pass in one key for each shard"
            yield draw, "every shard draws from the same key, for data of its own", remedy


def _is_fixed(key: Value, changes: Callable[[Value], bool]) -> bool:
    derivation = reach([key], lambda each: each.inputs)
    return not any(
        changes(each) or count > _LONGEST_DERIVATION for count, each in enumerate(derivation)
    )


def _changes_in(loop: Scope) -> Callable[[Value], bool]:
    return lambda each: each.scope is loop and each.op in ("scan_in", "carry") and not is_idle(each)


def _was_hoisted(draw: Use) -> bool:
    """Autodiff may move what all turns share out of a scan, but its traceback still ends there."""
    around = draw.scope.chain

    def in_later_loop(value: Value) -> bool:
        return any(s.is_loop and not s.library and s not in around for s in value.scope.chain)

    later = reach(draw.results, lambda each: () if in_later_loop(each) else each.users, 16)
    entered = [value for value in later if in_later_loop(value)]
    inside = [intent.written(value) for value in entered if value.op not in ("carry", "scan_in")]
    inside += [v.scope.eqn for v in entered if v.scope.parent and v.scope.parent.is_loop]
    bodies = set(map(intent.traced_function, inside)) - {None}
    # What moved is the draw itself, or a call or an inner loop around it.
    moved = [(intent.written(draw.value), draw.scope), *((s.eqn, s.parent) for s in around)]
    return bool(bodies) and any(
        intent.traced_function(eqn) in bodies for eqn, scope in moved if scope and not scope.is_loop
    )


def _is_shared_by_rows(draw: Use) -> bool:
    """A Jacobian also uses `vmap`, but over directions at one point, which rightly share a key."""
    is_mapped = versions.MAPPED in (draw.value.scope.library or draw.scope).labels
    is_shared = is_mapped and (not draw.key.shape or has_duplicates(draw.key))
    return is_shared and not intent.is_in_jacobian(draw.value)


def _is_shared_by_shards(draw: Use) -> bool:
    """Whether a replicated sample meets, entry by entry, an array that is split over the shards."""
    if all(scope.name != "shard_map" for scope in draw.scope.chain):
        return False

    def differs(each: Value) -> bool:
        return each.op == "axis_index" or (each.op == "shard" and any(each.data or ()))

    def later(each: Value) -> Iterator[Value]:
        users = (user for user in each.users if user.op in _ENTRYWISE and user.op != "shard")
        return (user for user in users if ops.size(user.shape) == ops.size(each.shape) > 1)

    def earlier(each: Value) -> Sequence[Value]:
        return () if each.op == "shard" or each.op.startswith(_REPLICATING) else each.inputs

    met = reach(reach(draw.results, later, 16), earlier, _LONGEST_DERIVATION)
    return _is_fixed(draw.key, differs) and any(map(differs, met))


def _handed_on(draws: Sequence[Use], numbers: KeyNumbers, program: Program) -> _Reuses:
    drawn = {numbers[draw.key]: draw for draw in draws}
    for key in [*program.graph.outputs, *(slot.new for slot in program.carries)] if drawn else ():
        if earliest(key).op in ops.PICKS and (draw := drawn.get(numbers[key])):
            message = "this key is drawn from, and also handed on to be split next time"
            yield draw, message, "draw from one part of the split, and hand on the other"
