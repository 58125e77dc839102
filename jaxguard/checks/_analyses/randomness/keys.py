"""Which random keys are the same, what they vary with, and where they are used."""

from collections.abc import Container, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from jaxguard._ir.nodes import Operation, Scope, Value
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.numerics.ranges import Ranges

DERIVATIONS = frozenset({"random_split", "random_fold_in", "random_seed"})
USES = ("random_split", "random_bits", "random_gamma", "random_poisson")
_SAME_KEY = (ops.COPIES - {"exit"}) | {"random_wrap", "random_unwrap"}
_PARTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})


class KeyUse(NamedTuple):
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


def key_uses(candidates: Sequence[Value]) -> Iterator[KeyUse]:
    """The splits and draws among `candidates`, which are values of the operations in `USES`."""
    samplers: set[Scope] = set()
    for value in candidates:
        call, is_draw = value.scope.library, value.op != "random_split"
        if call in samplers or value.is_backward:  # Remat draws again on purpose.
            continue
        # A sampler may split its key or draw many times inside. It counts once, at its first draw.
        if call is None or call.parent is None:
            yield KeyUse(value.inputs[0], value, value.scope, [value], is_draw)
        elif is_draw:
            samplers.add(call)
            for key in call.operands:
                if ops.is_key(key.dtype):
                    yield KeyUse(key, value, call.parent, call.results, is_draw)


class KeyNumbers(Forward[int]):
    """Numbers the keys, so that two which are derived in the same way get the same number.

    Attributes:
        whole: From the number of a key that was picked out of an array, to that of the array.
    """

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.whole: dict[int, int] = {}
        self._ranges = ranges
        self._by_recipe: dict[Hashable, int] = {}

    def number(self, key: Value) -> int:
        return self[earliest(key)]

    def needs(self, operation: Operation) -> Sequence[Value]:
        if operation.name in DERIVATIONS:
            return [earliest(operand) for operand in operation.inputs]
        return [earliest(operation.inputs[0])] if operation.name in ops.PICKS else ()

    def transfer(self, operation: Operation, operands: Sequence[int]) -> list[int]:
        return self.primitive(operation, operands)

    def primitive(self, operation: Operation, operands: Sequence[int]) -> list[int]:
        numbers = []
        for key in operation.results:
            number = self._by_recipe.setdefault(self._recipe(key, operands), len(self._by_recipe))
            numbers.append(number)
            if key.op in ops.PICKS:
                self.whole[number] = operands[0]
        return numbers

    def join(self, first: int, second: int) -> int:
        raise AssertionError("a carry and a merge are keys of their own, so no numbers meet")

    def _recipe(self, key: Value, operands: Sequence[int]) -> Hashable:
        """How `key` is made from the keys with these numbers. Equal recipes give equal keys."""
        if key.op in DERIVATIONS:
            return key.op, *operands
        if key.op == "constant":
            number = self._ranges.constant(key)
            if number is None:
                return key.op, id(key.data)  # A key that is closed over is known by identity.
            return key.op, number
        if key.op not in _PARTS:
            return key  # Nothing shows that it equals another.
        # Two splits into different numbers of keys agree on their first ones.
        starts = tuple((axis, start) for axis, start in enumerate(self._starts(key)) if start != 0)
        return operands[0], key.inputs[0].shape[1:], starts, ops.size(key.shape)

    def _starts(self, part: Value) -> Sequence[Hashable]:
        """Where `part` starts along the leading axes of the array that it is taken from."""
        if part.op == "slice":
            return tuple(part.params["start_indices"])
        if part.op == "dynamic_slice":
            return [self._index(index) for index in part.inputs[1:]]
        # It is one of the results of a `split` or an `unstack`.
        return [0] * int(part.params["axis"]) + [part.operation.results.index(part)]

    def _index(self, index: Value) -> Hashable:
        number = self._ranges.constant(index)
        return ops.original(index) if number is None else number


class Changes(Enum):
    """What a key can change with, beside the turns of a loop."""

    EACH_CALL = auto()
    EACH_SHARD = auto()


_ChangesWith: TypeAlias = frozenset[Changes | Scope]


class Variation(Forward[_ChangesWith]):
    """What a value changes with: the call, the shard, and the turns of which loops."""

    def __init__(self, unchanged: Container[Value]) -> None:
        """`unchanged` are the inputs that the next call gets again."""
        super().__init__()
        self._unchanged = unchanged

    def transfer(
        self, operation: Operation, operands: Sequence[_ChangesWith]
    ) -> list[_ChangesWith]:
        return self.primitive(operation, operands)

    def primitive(
        self, operation: Operation, operands: Sequence[_ChangesWith]
    ) -> list[_ChangesWith]:
        value, changes = operation.results[0], set().union(*operands)
        if value.op == "input" and value not in self._unchanged:
            changes.add(Changes.EACH_CALL)
        elif value.op in ("scan_in", "carry") and not is_idle(value):
            changes.add(operation.scope)
        elif differs_by_shard(value):
            changes.add(Changes.EACH_SHARD)
        elif value.op == "io_callback":  # The host may hand out a new seed each time.
            changes.update([*Changes, *operation.scope.loops])
        return [frozenset(changes)] * len(operation.results)

    def join(self, first: _ChangesWith, second: _ChangesWith) -> _ChangesWith:
        return first | second


def differs_by_shard(value: Value) -> bool:
    """Whether the shards begin to differ at `value`: an `axis_index`, or a split argument."""
    if value.op == "shard":
        return any(value.params["spec"])
    return value.op == "axis_index"


def earliest(key: Value) -> Value:
    """The first value that held the same key."""
    while True:
        key = _uncopied(key)
        if key.op == "exit":
            # A key that a loop only hands on leaves it as it came.
            carry = _uncopied(key.inputs[0])
            if carry.scope is not key.params["loop"] or not is_idle(carry):
                return key
            key = carry
        if not is_idle(key):
            return key
        key = key.inputs[0]


def derivation(key: Value) -> list[Value]:
    """The key, and each that it was split, folded or picked from."""
    keys = [earliest(key)]
    while keys[-1].op in DERIVATIONS or keys[-1].op in ops.PICKS:
        keys.append(earliest(keys[-1].inputs[0]))
    return keys


def has_duplicates(keys: Value) -> bool:
    """Whether an array of keys was made by repeating one."""
    # A turn or a shard gets a part of the array, and the repeats may all lie in other parts.
    while keys.op in _SAME_KEY and keys.op not in ("scan_in", "shard"):
        if keys.op in ops.RESHAPES and ops.size(keys.shape) > ops.size(keys.inputs[0].shape):
            return True  # As in `broadcast_to(key, (rows,))`.
        keys = keys.inputs[0]
    if keys.op not in ops.JOINS:
        return False
    distinct = set(map(_uncopied, keys.inputs))
    return len(distinct) < len(keys.inputs)  # As in `stack([key, key])`.


def is_idle(value: Value) -> bool:
    """Whether `value` is a carry that every turn hands on as it is."""
    return value.op == "carry" and _uncopied(value.inputs[1]) is value


def _uncopied(key: Value) -> Value:
    while key.op in _SAME_KEY:
        key = key.inputs[0]
    return key
