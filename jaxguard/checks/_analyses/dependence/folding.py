"""The pattern of each value, from those of its operands.

Most values are activations, and all of those have the one pattern `ORDINARY`. An expression is kept
only where constants, positions or masks shape the numbers.
"""

from collections.abc import Container, Hashable, Mapping, Sequence

from jaxguard._core import versions
from jaxguard._ir import primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.links import Axis, Indexed, Kept, Shifted
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.primitives import Kind
from jaxguard._ir.solver import Forward
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.dependence import entrywise
from jaxguard.checks._analyses.dependence.moves import (
    ENTRYWISE,
    MOVES,
    Moves,
    joins_columns,
    moved_operands,
    signature,
)
from jaxguard.checks._analyses.dependence.patterns import (
    CHANCE,
    IRREGULAR,
    NOISE,
    ORDINARY,
    Nature,
    Pattern,
    counter_of,
    discrete,
    filled,
    own_axes,
    tokens,
)

_COMBINATIONS = primitives.of_kind(Kind.REDUCTION, Kind.CONTRACTION, Kind.COLLECTIVE)
_SUMMARIES = ops.MATMULS | {"reduce_sum", "reduce_max"}
_RANDOM = primitives.of_kind(Kind.RANDOM)
_GIVEN = frozenset({Nature.TRAINED, Nature.FLOATS, Nature.DISCRETE, Nature.TOKENS})


class Patterns(Forward[Pattern]):
    """`patterns[value]` is the `Pattern` of `value`.

    Args:
        assumed: The patterns of some arguments, in place of what their types tell.
        trained: The arguments that are parameters which the step trains.
        is_thorough: Without it, every matmul and sum of floats is ordinary. That is quick, and
            overlooks zeros, so it serves only to tell what may be read.
    """

    def __init__(
        self,
        assumed: Mapping[Value, Pattern] | None = None,
        trained: Container[Value] = (),
        *,
        is_thorough: bool = True,
    ) -> None:
        super().__init__(assumed)
        self._is_thorough = is_thorough
        self._trained = trained
        self._known: dict[Hashable, Pattern] = {}

    def needs(self, operation: Operation) -> Sequence[Value]:
        if operation.name in _RANDOM or _is_coin(operation):
            return ()
        if operation.name in _SUMMARIES and not self._is_thorough:
            return ()
        if operation.name == "carry":
            return () if counter_of(operation.results[0]) else operation.inputs[:1]
        return operation.inputs

    def transfer(self, operation: Operation, operands: Sequence[Pattern]) -> list[Pattern]:
        return self.primitive(operation, operands)

    def join(self, first: Pattern, second: Pattern) -> Pattern:
        raise NotImplementedError("no pattern goes round a loop")

    def primitive(self, operation: Operation, operands: Sequence[Pattern]) -> list[Pattern]:
        return [self._pattern(value, operands) for value in operation.results]

    def _pattern(self, value: Value, operands: Sequence[Pattern]) -> Pattern:
        if not operands:
            return self._shared(self._source(value))
        if value.op in ("carry", "exit"):
            return self._shared(_looped(value, operands[0]))
        # Layers repeat, so each distinct operation on distinct patterns is worked out once.
        if value.op in ENTRYWISE:
            key = entrywise.signature(value), *operands
        elif operands == [ORDINARY] and ops.is_float(value.dtype):
            return ORDINARY
        else:
            key = signature(value), *operands
        if key not in self._known:
            self._known[key] = self._shared(_derive(value, operands))
        return self._known[key]

    def _shared(self, pattern: Pattern) -> Pattern:
        """The one object for all patterns that are equal to this one."""
        if pattern.nature in IRREGULAR or pattern.operands:
            return pattern
        value = pattern.value
        key: Hashable = pattern.nature, pattern.axes, pattern.number
        if value is not None:
            # Two iotas along one axis are the same. Two arrays or two counters need not be.
            identities = {"constant": id(value.data), "carry": id(value)}
            key = key, value.op, identities.get(value.op)
        return self._known.setdefault(key, pattern)

    def _source(self, value: Value) -> Pattern:
        """The pattern of a value whose operands are not looked at."""
        if value.op in _RANDOM:
            return NOISE
        if _is_coin(value):
            return CHANCE
        if value.op == "constant" and (number := literal(value)) is not None:
            return filled(number)
        if (axes := _generated_axes(value)) is not None:
            return Pattern(Nature.FIXED, axes, axes, value=value)

        axes = own_axes(value)
        if not ops.is_float(value.dtype):
            return discrete(axes)
        if value.op != "input":
            return ORDINARY
        if value not in self._trained:
            return Pattern(Nature.FLOATS, axes)
        # A mask that is kept among the parameters has an axis of queries and one of keys.
        return Pattern(Nature.TRAINED, axes) if len(axes) > 1 else ORDINARY


def _is_coin(operation: Operation) -> bool:
    """Whether `random.bernoulli` returns it. Every dropout has one, so its insides are skipped."""
    call = getattr(operation, "returned_by", None)
    return call is not None and call.name == versions.BERNOULLI


def _generated_axes(value: Value) -> frozenset[Axis] | None:
    """The axes along which it varies, if it is a table of constants or a position."""
    match value.op:
        case "iota":
            return frozenset({value.params["dimension"]})
        case "constant" if ops.is_number(value.dtype):
            return own_axes(value)
        case "axis_index" if len(links := value.links()) == 1:
            return frozenset({links[0].target})  # type: ignore[union-attr]
        case "carry" if counter_of(value):
            return frozenset({value.scope})
    return None


def _looped(value: Value, known: Pattern) -> Pattern:
    """The pattern of a carry given its initial value's, or of an exit given the last turn's."""
    if value.op == "carry" and value.inputs[1] is value:
        return known
    # A loop may do anything to a mask that it carries.
    is_activation = ops.is_float(value.dtype) and not known.is_masked
    return ORDINARY if is_activation else discrete(own_axes(value))


def _derive(value: Value, operands: Sequence[Pattern]) -> Pattern:
    if value.op in ENTRYWISE:
        return entrywise.derive(value, operands)
    if value.op in MOVES:
        return _moved(value, operands)
    if value.op == "cumsum" and losses.is_fixed(value.inputs[0]):  # Positions, as `cumsum(ones)`.
        axes = frozenset({value.params["axis"]})
        if operands[0].axes <= axes:
            return Pattern(Nature.FIXED, axes, axes, value=value, operands=operands)

    is_float = ops.is_float(value.dtype)
    if NOISE in operands and value.op not in ops.MATMULS:
        # The order of noise, or the place of its maximum, is a random choice.
        is_choice = value.op in _COMBINATIONS and not is_float
        return CHANCE if is_choice else NOISE
    if not is_float or value.op in ops.SCATTERS:  # A scatter can add a mask.
        return discrete(own_axes(value))
    if value.op in _COMBINATIONS:
        return _combined(value, operands)
    return ORDINARY if ORDINARY in operands else discrete(own_axes(value))


def _combined(value: Value, operands: Sequence[Pattern]) -> Pattern:
    """A sum or a matmul is ordinary, unless it is a mask or the zeros of one may outlast it."""
    if all(operand.nature in (Nature.FIXED, Nature.DISCRETE) for operand in operands):
        return discrete(own_axes(value))
    if value.op == "conv_general_dilated":  # It fills its padding in.
        return ORDINARY
    masks = list(map(_as_mask, operands))
    if set(masks) == {ORDINARY}:
        return ORDINARY

    # Attention sums its mask's keys away. Mixing its heads leaves both of the mask's axes, and so
    # does a product of two triangular matrices.
    layout = Moves(value)
    left = [layout.carried(place, mask.mask_axes) for place, mask in enumerate(masks)]
    if all(mask.has_flags for mask in masks):
        left = [frozenset[Axis]().union(*left)]
    for axes in left:
        if len(axes) > 1:
            return discrete(axes)
    return ORDINARY


def _as_mask(pattern: Pattern) -> Pattern:
    """`pattern` if it is masked, or else `ORDINARY`. One-hot tokens are no mask."""
    is_masked = pattern.is_masked and pattern.nature is not Nature.DISCRETE
    return pattern if is_masked else ORDINARY


def _moved(value: Value, operands: Sequence[Pattern]) -> Pattern:
    """The pattern of a reshape, a slice, a join, a lookup or a write."""
    held = [operands[place] for place in moved_operands(value)]
    if value.op == "pad":
        held.append(operands[1])
    first, is_uniform = held[0], len(set(held)) == 1
    # Moving the entries changes nothing if they are all equal, or lie in no order.
    if is_uniform and (first.number is not None or first.nature in IRREGULAR):
        return first
    if _is_embedding(value, operands):
        return ORDINARY
    if _holds_tokens(value, held):
        return tokens(value)

    layout = Moves(value)
    axes = layout.carried_from([operand.axes for operand in operands])
    mask_axes = layout.carried_from([operand.mask_axes for operand in operands])
    # The numbers of an argument are not known, so only its axes are kept track of.
    if first.nature in _GIVEN and all(pattern.nature is first.nature for pattern in held):
        return discrete(axes) if first.nature is Nature.DISCRETE else Pattern(first.nature, axes)
    if len(operands) == 1 and axes == first.axes and _keeps_places(layout):
        return first
    if not is_uniform:
        seams = _seams(layout)
        axes, mask_axes = axes | seams, mask_axes | seams

    is_fixed = all(operand.nature is Nature.FIXED for operand in operands)
    nature = Nature.FIXED if is_fixed else Nature.MIXED
    is_plain = all(pattern.is_plain for pattern in held)
    return Pattern(nature, axes, mask_axes, is_plain, value, operands)


def _is_embedding(value: Value, operands: Sequence[Pattern]) -> bool:
    """Whether it looks up weights. A frozen table that positions index may be a mask instead."""
    if value.op != "gather":
        return False
    table, index = operands
    if table.nature is Nature.FLOATS:
        return index.nature is Nature.TOKENS
    return table.nature is Nature.TRAINED


def _holds_tokens(value: Value, held: Sequence[Pattern]) -> bool:
    """Whether it is tokens, perhaps with a constant start or end."""
    if joins_columns(value):
        return False  # The columns of an index stay apart.
    return {pattern.nature for pattern in held} - {Nature.FIXED} == {Nature.TOKENS}


def _keeps_places(layout: Moves) -> bool:
    return all(isinstance(link, Kept) and link.source == link.target for link in layout.of(0))


def _seams(layout: Moves) -> frozenset[Axis]:
    """The axes along which different parts were put together."""
    links = [link for place in moved_operands(layout.value) for link in layout.of(place)]
    return frozenset(link.target for link in links if isinstance(link, Shifted | Indexed)) - {None}
