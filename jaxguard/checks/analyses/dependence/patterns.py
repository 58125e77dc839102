"""What is known of a value's numbers: where a mask is open, and where attention weights are zero.

A pattern is an expression that gives numbers at the positions that it is asked for, so a mask is
never built whole. An activation stands in as one ordinary number, and what data decides is NaN.
`exp(where(mask, scores, -1e9) - max)` is then zero just where the real weights are. Equal
expressions are one object, so that all layers share the work.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto

import numpy as np

from jaxguard._core import versions
from jaxguard._ir import primitives
from jaxguard._ir.counters import increment, literal
from jaxguard._ir.links import Axis, Indexed, Kept, Shifted
from jaxguard._ir.nodes import Operation, Result, Value
from jaxguard._ir.primitives import Kind
from jaxguard._ir.solver import Forward
from jaxguard.checks.analyses import losses, ops
from jaxguard.checks.analyses.dependence import arithmetic, moves
from jaxguard.checks.analyses.dependence.moves import Grid, Moves, Numbers


class Nature(Enum):
    FIXED = auto()
    """Constants and positions decide it."""
    MIXED = auto()
    """They decide a part of it."""
    ORDINARY = auto()
    """An activation: neither zero nor huge."""
    TRAINED = auto()
    """A parameter that the step trains."""
    FLOATS = auto()
    """Other floats that are passed in: data, frozen weights, or a mask."""
    DISCRETE = auto()
    """Integers or flags that data decides."""
    TOKENS = auto()
    """Integers that are taken to be ordinary tokens: positive, and no special one."""
    NOISE = auto()
    CHANCE = auto()
    """Flags that are drawn at random."""
    CHOICE = auto()
    """Flags that activations decide, as those of a ReLU."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """How to get the numbers of a value.

    Attributes:
        axes: Those along which it may vary.
        mask_axes: Those of them along which constants or discrete data make it vary.
        is_plain: Whether it is nowhere zero.
        value: One of the values that it describes, unless its nature says all.
    """

    nature: Nature
    axes: frozenset[Axis] = frozenset()
    mask_axes: frozenset[Axis] = frozenset()
    is_plain: bool = False
    value: Value | None = None
    operands: Sequence["Pattern"] = ()
    number: float | None = None

    @functools.cached_property
    def moves(self) -> Moves:
        assert self.value is not None
        return Moves(self.value)

    @functools.cached_property
    def float_axes(self) -> frozenset[Axis]:
        """The axes along which floats that are passed in make it vary."""
        if self.nature is not Nature.MIXED or self.value is None:
            return self.axes if self.nature is Nature.FLOATS else frozenset()
        parts = [operand.float_axes for operand in self.operands]
        if self.value.op not in _ENTRYWISE:
            parts = [self.moves.carried(place, axes) for place, axes in enumerate(parts)]
        return frozenset[Axis]().union(*parts)

    def numbers(self, at: Grid, stand_ins: Mapping[Nature, float]) -> Numbers:
        """Its numbers at these positions. A nature without a stand-in gives NaN."""
        value = self.value
        if self.number is not None:
            return np.asarray(self.number)
        if value is None:
            return np.asarray(stand_ins.get(self.nature, np.nan))
        at = {axis: positions for axis, positions in at.items() if axis in self.axes}
        if not self.operands:
            return _generated(value, at)

        def lookup(operand: int, positions: Grid) -> Numbers:
            return self.operands[operand].numbers(positions, stand_ins)

        if value.op in _ENTRYWISE:
            return arithmetic.apply(value, [lookup(i, at) for i in range(len(self.operands))])
        if value.op == "cumsum":
            axis = value.params["axis"]
            size, step = value.shape[axis], -1 if value.params["reverse"] else 1
            terms = np.broadcast_to(lookup(0, {axis: np.arange(size)}), size)
            return np.asarray(terms[::step].cumsum()[::step][at.get(axis, 0)])
        # An entry that no operand gives is padding. Of a write, the last operand wins.
        result = lookup(1, {}) if value.op == "pad" else np.asarray(np.nan)
        try:
            for operand in moved_operands(value):
                positions, exists = self.moves.back(operand, at, lookup)
                result = np.where(exists, lookup(operand, positions), result)
        except moves.UnknownPositionsError:
            return np.asarray(np.nan)
        return result


ORDINARY = Pattern(Nature.ORDINARY, is_plain=True)
_NOISE = Pattern(Nature.NOISE, is_plain=True)
_CHANCE = Pattern(Nature.CHANCE, is_plain=True)
_CHOICE = Pattern(Nature.CHOICE, is_plain=True)
ONES = Pattern(Nature.FIXED, is_plain=True, number=1.0)
_ZEROS = Pattern(Nature.FIXED, number=0.0)

_ENTRYWISE = (ops.ELEMENTWISE | {"merge"}) - {"carry", "exit"}
_SETS = frozenset({"scatter", "dynamic_update_slice"})
_WIRES = frozenset({"scan_in", "scan_out", "shard", "unshard"})
MOVES = primitives.of_kind(Kind.LAYOUT) | _WIRES | _SETS | {"gather", "dynamic_slice"}
_COMBINATIONS = primitives.of_kind(Kind.REDUCTION, Kind.CONTRACTION, Kind.COLLECTIVE)
_SUMMARIES = ops.MATMULS | {"reduce_sum", "reduce_max"}
_RANDOM = primitives.of_kind(Kind.RANDOM)
_UNDERFLOWING = frozenset({"exp", "exp2", "logistic", "max"})
_UNEVEN = frozenset({Nature.ORDINARY, Nature.NOISE, Nature.CHANCE, Nature.CHOICE})
_GIVEN = frozenset({Nature.TRAINED, Nature.FLOATS, Nature.DISCRETE, Nature.TOKENS})


def moved_operands(value: Value) -> Sequence[int]:
    """The operands whose entries the result holds. The others are indices or padding."""
    if value.op in ops.JOINS:
        return range(len(value.inputs))
    if value.op in moves.WRITES:
        return (0, 2) if value.op in ops.SCATTERS else (0, 1)
    return (0,)


def signature(value: Value) -> Hashable:
    """What is equal for two values that are computed in the same way from their operands."""
    key = [value.op, value.shape, value.dtype, *value.params.values()]
    key += [operand.shape for operand in value.inputs]
    if type(value) is Result:  # Those of a split differ in nothing but their place.
        key.append(value.operation.results.index(value))
    if value.scope.mesh_axes:
        key += value.scope.mesh_axes.items()
    return tuple(key)


class Patterns(Forward[Pattern]):
    """`patterns[value]` is the `Pattern` of `value`.

    Args:
        assumed: The patterns of some arguments, in place of what their types tell.
        is_trained: Whether an argument is a parameter that is trained.
        is_thorough: Without it, every matmul and sum of floats is ordinary. That is quick, and
            overlooks zeros, so it serves only to tell what may be read.
    """

    def __init__(
        self,
        assumed: Mapping[Value, Pattern] | None = None,
        is_trained: Callable[[Value], bool] = lambda _: False,
        *,
        is_thorough: bool = True,
    ) -> None:
        super().__init__(assumed)
        self._is_thorough = is_thorough
        self._is_trained = is_trained
        self._known: dict[Hashable, Pattern] = {}

    def needs(self, operation: Operation) -> Sequence[Value]:
        if operation.name in _RANDOM or operation.name == "exit" or _is_coin(operation):
            return ()
        if operation.name in _SUMMARIES and not self._is_thorough:
            return ()
        if operation.name == "carry":
            # Only what a loop passes on unchanged keeps its pattern.
            return operation.inputs[:1] if operation.inputs[1] is operation else ()
        return operation.inputs

    def transfer(self, operation: Operation, operands: Sequence[Pattern]) -> list[Pattern]:
        return self.primitive(operation, operands)

    def join(self, first: Pattern, second: Pattern) -> Pattern:
        raise NotImplementedError("no pattern goes round a loop")

    def primitive(self, operation: Operation, operands: Sequence[Pattern]) -> list[Pattern]:
        return [self._pattern(value, operands) for value in operation.results]

    def _pattern(self, value: Value, operands: Sequence[Pattern]) -> Pattern:
        op = value.op
        if op == "carry" and operands:
            return operands[0]
        if not operands:
            return self._source(value)
        if op in _ENTRYWISE:
            key: Hashable = op, value.dtype, *operands
            if op == "integer_pow" or value.dtype == bool:
                key = key, value.params.get("y"), value.inputs[0].dtype, len(set(value.inputs))
        elif operands[0] is ORDINARY and len(operands) == 1 and ops.is_float(value.dtype):
            return ORDINARY
        else:
            key = signature(value), *operands
        if key not in self._known:
            self._known[key] = self._shared(_derive(value, operands))
        return self._known[key]

    def _shared(self, pattern: Pattern) -> Pattern:
        if pattern.value is not None or pattern.nature in _UNEVEN:
            return pattern
        return self._known.setdefault((pattern.nature, pattern.axes, pattern.number), pattern)

    def _source(self, value: Value) -> Pattern:
        op = value.op
        if op in _RANDOM:
            return _NOISE
        if _is_coin(value):
            return _CHANCE
        if op == "constant" and (number := literal(value)) is not None:
            return self._shared(_number(number))
        if op == "input" and ops.is_float(value.dtype):
            axes = _own_axes(value)
            if not self._is_trained(value):
                return self._shared(Pattern(Nature.FLOATS, axes))
            # A mask that is kept among the parameters has an axis of queries and one of keys.
            return self._shared(Pattern(Nature.TRAINED, axes)) if len(axes) > 1 else ORDINARY

        if op == "iota":
            axes = frozenset({value.params["dimension"]})
        elif op == "constant" and arithmetic.is_real(value.dtype):
            axes = _own_axes(value)
        elif op == "axis_index" and len(value.links()) == 1:
            axes = frozenset(link.target for link in value.links())  # type: ignore[union-attr]
        elif op == "carry" and _counter(value):
            axes = frozenset({value.scope})
        elif op in _SUMMARIES | {"carry", "exit"} and ops.is_float(value.dtype):
            return ORDINARY
        else:
            return self._shared(_discrete(_own_axes(value)))
        key: Hashable = (op, axes) if op in ("iota", "axis_index") else value
        if op == "constant":
            key = id(value.data)
        return self._known.setdefault(key, Pattern(Nature.FIXED, axes, axes, value=value))


def tokens(value: Value) -> Pattern:
    """The pattern of an argument that is taken to hold ordinary tokens."""
    return Pattern(Nature.TOKENS, _own_axes(value))


def _is_coin(operation: Operation) -> bool:
    """Whether `random.bernoulli` returns it. Every dropout has one, so its insides are skipped."""
    call = getattr(operation, "returned_by", None)
    return call is not None and call.name == versions.BERNOULLI


def _number(number: float) -> Pattern:
    return Pattern(Nature.FIXED, is_plain=number != 0, number=float(number))


def _discrete(axes: frozenset[Axis]) -> Pattern:
    return Pattern(Nature.DISCRETE, axes, axes)


def _own_axes(value: Value) -> frozenset[Axis]:
    return frozenset(axis for axis, size in enumerate(value.shape) if size != 1)


def _counter(carry: Value) -> tuple[float, float] | None:
    """The start and the stride of a carry that counts the turns of its loop."""
    step = increment(carry)
    if step is None or not carry.scope.trips:
        return None
    start, stride = literal(carry.inputs[0]), literal(step.term)
    return None if start is None or stride is None else (start, stride * step.sign)


def _generated(value: Value, at: Grid) -> Numbers:
    if value.op == "constant":
        index = tuple(at.get(axis, 0) for axis in range(len(value.shape)))
        return np.asarray(np.asarray(value.data)[index], float)
    position = np.asarray(next(iter(at.values()), 0), float)
    if value.op == "carry" and (counter := _counter(value)):
        start, stride = counter
        loop = value.scope
        if loop.eqn and loop.eqn.params.get("reverse"):
            position = (loop.trips or 0) - 1 - position
        return np.asarray(start + stride * position)
    return position


def _derive(value: Value, operands: Sequence[Pattern]) -> Pattern:
    if value.op in _ENTRYWISE:
        return _entrywise(value, operands)
    if value.op in MOVES:
        return _moved(value, operands)
    if value.op == "cumsum" and losses.is_fixed(value.inputs[0]):  # Positions, as `cumsum(ones)`.
        axes = frozenset({value.params["axis"]})
        if operands[0].axes <= axes:
            return Pattern(Nature.FIXED, axes, axes, value=value, operands=operands)
    if any(operand is _NOISE for operand in operands) and value.op not in ops.MATMULS:
        return _NOISE if ops.is_float(value.dtype) or value.op not in _COMBINATIONS else _CHANCE
    if value.op in _COMBINATIONS and ops.is_float(value.dtype):
        return _combined(value, operands)
    if ops.is_float(value.dtype) and ORDINARY in operands:
        return ORDINARY
    return _discrete(_own_axes(value))


def _combined(value: Value, operands: Sequence[Pattern]) -> Pattern:
    """A sum or a matmul is ordinary, unless it is a mask or the zeros of one may outlast it."""
    if all(operand.nature in (Nature.FIXED, Nature.DISCRETE) for operand in operands):
        return _discrete(_own_axes(value))
    for place, operand in enumerate(operands):
        # One-hot tokens are no mask, and a convolution fills its padding in.
        is_masked = operand.nature is Nature.MIXED and not operand.is_plain
        if not is_masked or len(operand.mask_axes) < 2 or value.op == "conv_general_dilated":
            continue
        # Attention sums its mask's keys away. Mixing its heads leaves both of the mask's axes.
        left = Moves(value).carried(place, operand.mask_axes)
        if len(left) > 1:
            return _discrete(left)
    return ORDINARY


def _moved(value: Value, operands: Sequence[Pattern]) -> Pattern:
    places = moved_operands(value)
    held = [operands[place] for place in places]
    if value.op == "pad":
        held.append(operands[1])
    first = held[0]
    is_uniform = all(pattern is first for pattern in held)
    if is_uniform and (first.number is not None or first.nature in _UNEVEN):
        return first
    if value.op == "gather" and ops.is_float(value.dtype) and first.nature in _GIVEN:
        is_embedding = operands[1].nature is Nature.TOKENS
        if is_embedding or first.nature is Nature.TRAINED:
            return ORDINARY

    layout = Moves(value)
    axes: frozenset[Axis] = frozenset()
    mask_axes = axes
    for place, operand in enumerate(operands):
        axes |= layout.carried(place, operand.axes)
        mask_axes |= layout.carried(place, operand.mask_axes)
    natures = {pattern.nature for pattern in held}
    # The columns of an index stay apart.
    is_index = value.op == "concatenate" and all(part.shape[-1] == 1 for part in value.inputs)
    if Nature.TOKENS in natures and natures <= {Nature.TOKENS, Nature.FIXED} and not is_index:
        return Pattern(Nature.TOKENS, _own_axes(value))
    if len(natures) == 1 and first.nature in _GIVEN:
        is_discrete = first.nature is Nature.DISCRETE
        return _discrete(axes) if is_discrete else Pattern(first.nature, axes)

    # Where the parts differ, the result varies along the axes on which they were put together.
    if not is_uniform:
        links = [link for place in places for link in layout.of(place)]
        seams = {x.target for x in links if isinstance(x, Shifted | Indexed)} - {None}
        axes, mask_axes = axes | seams, mask_axes | seams
    is_fixed = all(operand.nature is Nature.FIXED for operand in operands)
    is_plain = all(pattern.is_plain for pattern in held)
    nature = Nature.FIXED if is_fixed else Nature.MIXED
    keeps_places = all(isinstance(x, Kept) and x.source == x.target for x in layout.of(0))
    if len(operands) == 1 and keeps_places and axes == first.axes:
        return first
    return Pattern(nature, axes, mask_axes, is_plain, value, operands)


def _entrywise(value: Value, operands: Sequence[Pattern]) -> Pattern:
    axes = frozenset[Axis]().union(*(operand.axes for operand in operands))
    if short := _shortcut(value, operands, axes):
        return short
    if not arithmetic.knows(value):
        is_activation = ops.is_float(value.dtype) and all(x.is_plain for x in operands)
        return ORDINARY if is_activation else _discrete(axes)

    if value.op in ops.SUMS:
        # A sum with an activation is not zero, but the other term can still make it huge.
        is_plain = any(x.is_plain and x.nature is not Nature.FIXED for x in operands)
        operands = [Pattern(Nature.FLOATS, x.axes) if _is_trained(x) else x for x in operands]
    else:
        cases = operands[1:] if value.op in ops.CHOICES else operands
        is_plain = all(case.is_plain for case in cases) and value.op not in _UNDERFLOWING
    is_fixed = all(operand.nature is Nature.FIXED for operand in operands)
    mask_axes = frozenset[Axis]().union(*(operand.mask_axes for operand in operands))
    nature = Nature.FIXED if is_fixed else Nature.MIXED
    pattern = Pattern(nature, axes, mask_axes, is_plain and not is_fixed, value, operands)
    if is_fixed and not axes and not np.isnan(number := pattern.numbers({}, {})):
        return _number(float(number))
    return pattern


def _is_trained(pattern: Pattern) -> bool:
    return pattern.nature is Nature.TRAINED


def _shortcut(value: Value, operands: Sequence[Pattern], axes: frozenset[Axis]) -> Pattern | None:
    """The pattern of an elementwise operation, if the natures of its operands decide it."""
    op, first = value.op, operands[0]
    variables = [operand for operand in operands if operand.number is None]
    natures = {variable.nature for variable in variables}
    if not variables:
        return None
    if op in ops.COMPARISONS or op == "is_finite":
        return _comparison(value, operands, natures, axes)
    if op in ops.CHOICES:
        return _choice(first, operands[1:])
    if op == "stop_gradient":
        # A mask that is kept among the parameters is guarded in this way.
        return Pattern(Nature.FLOATS, axes) if _is_trained(first) else first
    if op in ops.PLACEMENTS or (op == ops.CAST and ops.is_float(value.dtype)):
        return first
    if op == "mul" and any(operand.number == 0 for operand in operands):
        return _ZEROS
    if op == "div" and ops.is_float(value.dtype) and operands[1].nature is not Nature.FIXED:
        return ORDINARY if first.number else first  # A divisor closes nothing.
    if op == "rsqrt":
        return ORDINARY

    if Nature.NOISE in natures:
        if op == "floor":
            return _CHANCE
        return ORDINARY if op in ops.SUMS and Nature.ORDINARY in natures else _NOISE
    if natures <= _UNEVEN:
        if ops.is_float(value.dtype) or value.dtype == bool:
            return variables[0] if len(natures) == 1 and op != ops.CAST else _uneven(value, natures)
        return _discrete(axes)
    if natures == {Nature.TOKENS} and op in (ops.CAST, "add"):
        return variables[0]
    if natures == {Nature.DISCRETE} and len(variables) == len(operands):
        return _discrete(axes)
    return None


def _uneven(value: Value, natures: set[Nature]) -> Pattern:
    if ops.is_float(value.dtype):
        return ORDINARY
    return _CHANCE if Nature.CHANCE in natures else _CHOICE


def _choice(which: Pattern, cases: Sequence[Pattern]) -> Pattern | None:
    if which.number is not None:
        return cases[int(np.clip(which.number, 0, len(cases) - 1))]
    if all(case is cases[0] for case in cases):
        return cases[0]
    if which.nature in _UNEVEN:
        # Dropout and ReLUs leave most entries as they are.
        kept = [case for case in cases if case.number != 0]
        if len(kept) == 1:
            return which if kept[0].number else kept[0]
        if all(case is ORDINARY or case.number for case in kept):
            return ORDINARY
    return None


def _comparison(
    value: Value, operands: Sequence[Pattern], natures: set[Nature], axes: frozenset[Axis]
) -> Pattern | None:
    if natures == {Nature.FIXED}:
        return None
    limit = operands[-1].number
    if ops.is_float(value.inputs[0].dtype) and natures <= {Nature.ORDINARY, Nature.MIXED}:
        # Tests for NaN and infinity, as in `nan_to_num`, find none in an ordinary run.
        if value.op == "is_finite":
            return ONES
        is_reflexive = value.inputs[0] is value.inputs[1]
        if value.op in ("eq", "ne") and (is_reflexive or limit == np.inf):
            return ONES if (value.op == "eq") == is_reflexive else _ZEROS
    if natures == {Nature.TOKENS} and limit is not None:
        if value.op in ("eq", "ne"):
            return ONES if value.op == "ne" else _ZEROS
        if limit <= 0:
            return ONES if value.op in ("gt", "ge") else _ZEROS
    if natures & {Nature.NOISE, Nature.CHANCE}:
        return _CHANCE
    if natures <= _UNEVEN:
        return _CHOICE
    return None if Nature.MIXED in natures and value.inputs[0].dtype == bool else _discrete(axes)
