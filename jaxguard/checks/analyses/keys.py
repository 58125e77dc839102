"""Which random keys are the same, and where they are used."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Graph, Scope, Value
from jaxguard.checks.analyses.ranges import Ranges

_DERIVATIONS = ("random_split", "random_fold_in", "random_seed")
_NO_USES = ("random_seed", "random_fold_in", "random_wrap", "random_unwrap", "random_clone")
_SAME_KEY = (ops.COPIES - {"exit"}) | {"random_wrap", "random_unwrap"}


class Use(NamedTuple):
    """A split, or a draw. A call of one of JAX's samplers is one draw, whatever it does inside.

    Attributes:
        key: The key as it was passed.
        value: An operation of this use, for its line and its place in the program.
        scope: Where the call was made.
        results: What it gave.
    """

    key: Value
    value: Value
    scope: Scope
    results: Sequence[Value]
    is_draw: bool


def key_uses(graph: Graph) -> Iterator[Use]:
    """Every use outside the backward pass, where remat draws again on purpose."""
    samplers: set[Scope] = set()
    for value in graph.values(
        *(op for op in graph.ops if op.startswith("random_") and op not in _NO_USES)
    ):
        call, is_draw = value.scope.library, value.op != "random_split"
        if call in samplers or (call and not is_draw) or value.is_backward:
            continue
        if call is None or call.parent is None:
            yield Use(value.inputs[0], value, value.scope, [value], is_draw)
            continue
        samplers.add(call)
        for key in call.operands:
            if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
                yield Use(key, value, call.parent, call.results, is_draw)


class KeyNumbers:
    """`numbers[key]` is the same for two keys that are derived in the same way.

    Attributes:
        whole: For the number of a part of an array of keys, that of the array.
    """

    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self.whole: dict[int, int] = {}
        self._ranges = ranges
        self._by_recipe: dict[Hashable, int] = {}
        self._known: dict[Value, int] = {}
        for value in graph.values(*_DERIVATIONS):  # In program order, so no chain is followed far.
            self[value]

    def __getitem__(self, key: Value) -> int:
        key = earliest(key)
        if key not in self._known:
            recipe = self._recipe(key)
            self._known[key] = number = self._by_recipe.setdefault(recipe, len(self._by_recipe))
            if key.op in ops.PICKS:
                self.whole[number] = self[key.inputs[0]]
        return self._known[key]

    def _recipe(self, key: Value) -> Hashable:
        if key.op in _DERIVATIONS:
            return key.op, *(self[operand] for operand in key.inputs)
        if key.op == "constant":
            number = self._ranges.constant(key)
            return key.op, id(key.data) if number is None else number
        if key.op not in ops.PICKS or key.op in ("gather", "rev"):
            return key
        # Two splits into different numbers of keys agree on their first ones.
        starts = tuple((axis, start) for axis, start in enumerate(self._starts(key)) if start != 0)
        return self[key.inputs[0]], key.inputs[0].shape[1:], starts, ops.size(key.shape)

    def _starts(self, part: Value) -> Sequence[Hashable]:
        if part.op == "slice":
            return tuple(part.params["start_indices"])
        if part.op == "dynamic_slice":
            known = ((self._ranges.constant(index), index) for index in part.inputs[1:])
            return [ops.original(index) if number is None else number for number, index in known]
        siblings = [user for user in part.inputs[0].users if user.inputs is part.inputs]
        return [0] * int(part.params["axis"]) + [siblings.index(part)]


def earliest(key: Value) -> Value:
    """The first value that held the same key."""
    while True:
        key = _uncopied(key)
        carry = _uncopied(key.inputs[0]) if key.op == "exit" else key
        if not (is_idle(carry) and carry.eqn is key.eqn):
            return key
        key = carry.inputs[0]


def has_duplicates(keys: Value) -> bool:
    """Whether an array of keys was made by repeating one."""
    while keys.op in _SAME_KEY - {"scan_in", "shard"}:
        if keys.op in ops.RESHAPES and ops.size(keys.shape) > ops.size(keys.inputs[0].shape):
            return True
        keys = keys.inputs[0]
    return keys.op in ops.JOINS and len(set(map(_uncopied, keys.inputs))) < len(keys.inputs)


def is_idle(value: Value) -> bool:
    """Whether it is a carry that every turn hands on as it is."""
    return value.op == "carry" and _uncopied(value.inputs[1]) is value


def _uncopied(key: Value) -> Value:
    while key.op in _SAME_KEY:
        key = key.inputs[0]
    return key
