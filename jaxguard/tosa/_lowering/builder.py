"""Building a TOSA graph, one operator at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxguard.tosa._format.graph import Attributes, Block, Operator, Region, TosaGraph, TosaValue
from jaxguard.tosa._format.schema import ATTRIBUTES, SHAPE
from jaxguard.tosa._lowering.tidying import tidied
from jaxguard.tosa._target import Level

TYPE_NAMES: dict[Any, str] = {
    np.dtype(bool): "bool",
    np.dtype(np.int8): "i8",
    np.dtype(np.uint8): "i8",  # TOSA's integers have no sign: each operator reads the bits its way.
    np.dtype(np.int16): "i16",
    np.dtype(np.int32): "i32",
    np.dtype(np.float16): "f16",
    np.dtype(jnp.bfloat16): "bf16",
    np.dtype(np.float32): "f32",
}
_SHORT_CONSTANT = 64


class Lookup(NamedTuple):
    """A value that is `values[source + 128]`, for an `int8` source of the same shape."""

    source: "Tensor"
    values: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """What stands for a value of the jaxpr.

    It has a `name` in the block being built, or it is a constant with a `value`, which any block
    may use. With neither, it stands in for a value that could not be lowered.

    `shape` may have 1 where the value has more: TOSA's elementwise operators broadcast, so a
    broadcast is carried out only for an operator that needs it.

    What else is known of it can lead to better operators. `lookup` gives it as a function of an
    8-bit tensor, `clipped` as another tensor with its least and greatest value, and `columns` holds
    those entries along its last axis that are constants.
    """

    dtype: Any
    shape: tuple[int, ...]
    name: str | None = None
    value: Any = None
    lookup: Lookup | None = None
    clipped: "tuple[Tensor, int, int] | None" = None
    columns: Mapping[int, Any] | None = None

    @classmethod
    def constant(cls, value: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(value, dtype)
        return cls(array.dtype, array.shape, value=array)

    @property
    def is_constant(self) -> bool:
        return self.value is not None


@dataclasses.dataclass
class _Draft:
    values: list[TosaValue] = dataclasses.field(default_factory=list)
    operators: list[Operator] = dataclasses.field(default_factory=list)
    constants: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    kept: set[str] = dataclasses.field(default_factory=set)


class Builder:
    """Operators go to the innermost open region, and carry the current `location`."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.location = ""
        self._regions: list[Region] = []
        self._draft = _Draft()
        # The reference model looks names up across regions, so they are unique in the graph.
        self._numbers = itertools.count()

    def graph(self) -> TosaGraph:
        """The regions so far. The one that was opened first and closed last is the entry."""
        return TosaGraph(self._regions[::-1])

    def region(
        self,
        name: str,
        inputs: Sequence[Tensor],
        body: Callable[[list[Tensor]], Sequence[Tensor]],
        input_names: Iterable[str] = (),
        output_names: Iterable[str] = (),
    ) -> None:
        """Add a region whose inputs are like `inputs`, and whose outputs `body` makes of them."""
        outer, location, self._draft = self._draft, self.location, _Draft()
        given = iter(input_names)
        formals = [self._declare(x.dtype, x.shape, next(given, None)) for x in inputs]
        results, given, outputs = body(formals), iter(output_names), []
        self.location = location
        for result in results:  # Each output is a tensor of its own, also if it repeats an input.
            outputs.append(self._declare(result.dtype, result.shape, next(given, None)))
            self._add("IDENTITY", [result], outputs[-1:])
        draft, names = self._draft, [list(map(self._name, side)) for side in (formals, outputs)]
        block = Block(name, names[0], names[1], draft.values, draft.operators)
        self._regions.append(Region(name, [tidied(block, draft.kept)]))
        self._draft = outer

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Have the validator judge what leads to these, although their reader was not lowered."""
        self._draft.kept.update(x.name for x in tensors if x.name)

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}-{next(self._numbers)}"

    def emit(
        self,
        operator: str,
        inputs: Sequence[Tensor | Sequence[int]],
        shape: Sequence[int],
        dtype: Any = None,
        **attributes: Any,
    ) -> Tensor:
        """Add an operator with one result, by default of the first input's type.

        A sequence of integers among the inputs is a shape operand.
        """
        if dtype is None:
            dtype = next(x.dtype for x in inputs if isinstance(x, Tensor))
        return self.emit_many(operator, inputs, [Tensor(dtype, tuple(shape))], **attributes)[0]

    def emit_many(
        self,
        operator: str,
        inputs: Sequence[Tensor | Sequence[int]],
        like: Sequence[Tensor],
        **attributes: Any,
    ) -> list[Tensor]:
        outputs = [self._declare(x.dtype, x.shape) for x in like]
        self._add(operator, inputs, outputs, **attributes)
        return outputs

    def _add(
        self,
        operator: str,
        inputs: Sequence[Tensor | Sequence[int]],
        outputs: Sequence[Tensor],
        **attributes: Any,
    ) -> None:
        if "nan_mode" in ATTRIBUTES[operator]:
            attributes["nan_mode"] = "PROPAGATE"
        read, written = tuple(map(self._name, inputs)), tuple(map(self._name, outputs))
        table = Attributes(operator, tuple(attributes.items()))
        self._draft.operators.append(Operator(operator, read, written, table, self.location))

    def _declare(self, dtype: Any, shape: Sequence[int], name: str | None = None) -> Tensor:
        name, shape = name or self.fresh_name("value"), tuple(map(int, shape))
        self._draft.values.append(TosaValue(name, TYPE_NAMES[dtype], shape))
        return Tensor(dtype, shape, name)

    def _name(self, operand: Tensor | Sequence[int]) -> str:
        if not isinstance(operand, Tensor):
            return self._constant("CONST_SHAPE", SHAPE, np.array(operand, "<i8"), None)
        if operand.name is not None:
            return operand.name
        if operand.is_constant:
            return self._constant("CONST", TYPE_NAMES[operand.dtype], operand.value, operand)
        # The graph will not be written, but the validator can go on to judge the rest of it.
        return self._name(self.emit_many("CUSTOM", [], [operand])[0])

    def _constant(self, operator: str, dtype: str, array: Any, owner: Tensor | None) -> str:
        is_short = owner is None or array.size <= _SHORT_CONSTANT
        key = (dtype, array.shape, array.tobytes()) if is_short else owner
        if key not in self._draft.constants:
            name = self._draft.constants[key] = self.fresh_name("const")
            data = np.ravel(array).view(np.uint8).data
            self._draft.values.append(TosaValue(name, dtype, array.shape, data))
            self._add(operator, [], [Tensor(array.dtype, array.shape, name)])
        return self._draft.constants[key]
