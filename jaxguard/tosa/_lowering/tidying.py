"""Once a block is lowered: dead operators go, biases join convolutions, and transposes cancel."""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxguard.tosa._format.graph import Attributes, Block, Operator, TosaValue

_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D")
_BY_ENTRY = ("CLAMP", "RESCALE", "TABLE")
_BIAS = 2


def tidied(block: Block, kept: Iterable[str]) -> Block:
    """`kept` names the values that stay although nothing reads them."""
    roots = {*block.inputs, *block.outputs, *kept}
    block = _without_dead_operators(block, roots)
    convolutions = (operator for operator in block.operators if operator.name in _CONVOLUTIONS)
    if not any(_field(operator, "acc_type") == "i32" for operator in convolutions):
        return block
    return _without_dead_operators(_with_transposes_last(_BiasFuser(block).fused()), roots)


def _without_dead_operators(block: Block, roots: set[str]) -> Block:
    live, operators = set(roots), []
    for operator in reversed(block.operators):
        if not live.isdisjoint(operator.outputs):
            operators.append(operator)
            live.update(operator.inputs, operator.outputs)
    values = [value for value in block.values if value.name in live]
    return block._replace(values=values, operators=operators[::-1])


def _with_transposes_last(block: Block) -> Block:
    """Move each TRANSPOSE past the operators that act on single entries, until it meets another.

    A model with its channels first has one on each side of every convolution, and they cancel.
    """
    values = {value.name: value for value in block.values}
    operators: list[Operator] = []
    transposed: dict[str, tuple[str, tuple[int, ...]]] = {}  # Its source, and the order of axes.
    same: dict[str, str] = {}  # The source of each value whose transposes have cancelled.

    def transpose(source: str, order: tuple[int, ...], like: Operator) -> None:
        if order == tuple(sorted(order)):
            same[like.outputs[0]] = source
            return
        transposed[like.outputs[0]] = source, order
        attributes = Attributes("TRANSPOSE", (("perms", order),))
        operators.append(like._replace(name="TRANSPOSE", inputs=(source,), attributes=attributes))

    for operator in block.operators:
        inputs = [same.get(name, name) for name in operator.inputs]
        source, order = transposed.get(inputs[0], (None, ())) if inputs else (None, ())
        if operator.name == "TRANSPOSE":
            own = _field(operator, "perms")
            composed = tuple(order[axis] for axis in own) if source else own
            transpose(source or inputs[0], composed, operator)
        elif source and operator.name in _BY_ENTRY and not _field(operator, "per_channel"):
            early = f"early-{operator.outputs[0]}"
            values[early] = TosaValue(
                early, values[operator.outputs[0]].dtype, values[source].shape
            )
            operators.append(operator._replace(inputs=(source, *inputs[1:]), outputs=(early,)))
            transpose(early, order, operator)
        else:
            operators.append(operator._replace(inputs=tuple(inputs)))
    return block._replace(values=list(values.values()), operators=operators)


def _field(operator: Operator, name: str) -> Any:
    assert operator.attributes
    return dict(operator.attributes.fields).get(name)


class _ConvolutionResult(NamedTuple):
    """An `int32` result of a convolution, perhaps reshaped or transposed since.

    `producer` and `convolution` are places in the list of operators.
    """

    producer: int
    convolution: int
    channel_axis: int


class _BiasFuser:
    """An NPU adds a bias for nothing. An ADD of its own would store every sum in 32 bits."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.values = {value.name: value for value in block.values}
        self.readers = collections.Counter(name for op in block.operators for name in op.inputs)
        self.operators: list[Operator] = []
        self.biases: list[Operator] = []
        self.sums: dict[str, _ConvolutionResult] = {}

    def fused(self) -> Block:
        for operator in self.block.operators:
            if not self._joins_convolution(operator):
                self._follow(operator)
                self.operators.append(operator)
        operators = self.biases + self.operators
        return self.block._replace(values=list(self.values.values()), operators=operators)

    def _follow(self, operator: Operator) -> None:
        """Record the operator's result in `sums`, if it is a convolution's or only moves one."""
        result, here = self.values[operator.outputs[0]], len(self.operators)
        if result.dtype != "i32":
            return
        if operator.name in _CONVOLUTIONS:
            self.sums[result.name] = _ConvolutionResult(here, here, len(result.shape) - 1)
        if operator.name not in ("RESHAPE", "TRANSPOSE") or not self._is_sum(operator.inputs[0]):
            return
        _, convolution, axis = self.sums[operator.inputs[0]]
        if operator.name == "TRANSPOSE":
            new = _field(operator, "perms").index(axis)
            self.sums[result.name] = _ConvolutionResult(here, convolution, new)
            return
        # A reshape keeps an axis if it keeps its size and its stride.
        before = self.values[operator.inputs[0]].shape
        for new, size in enumerate(result.shape):
            if size == before[axis] and math.prod(result.shape[new:]) == math.prod(before[axis:]):
                self.sums[result.name] = _ConvolutionResult(here, convolution, new)

    def _is_sum(self, name: str) -> bool:
        return name in self.sums and self.readers[name] == 1

    def _joins_convolution(self, operator: Operator) -> bool:
        """Make the operator part of a convolution's bias, if it adds a constant by channel."""
        if operator.name not in ("ADD", "SUB"):
            return False
        total, addend = (self.values[name] for name in operator.inputs)
        if operator.name == "ADD" and total.data:
            total, addend = addend, total
        if not self._is_sum(total.name) or not addend.data:
            return False
        producer, convolution, axis = self.sums[total.name]
        is_by_channel = math.prod(addend.shape) == addend.shape[axis]
        if not is_by_channel or self.values[operator.outputs[0]].shape != total.shape:
            return False

        inputs = list(self.operators[convolution].inputs)
        combine = np.add if operator.name == "ADD" else np.subtract
        old_bias = np.frombuffer(self.values[inputs[_BIAS]].data, "<i4")
        bias = combine(old_bias, np.frombuffer(addend.data, "<i4"))
        name = inputs[_BIAS] = f"bias-{operator.outputs[0]}"
        self.values[name] = TosaValue(name, "i32", bias.shape, bias.tobytes())
        self.biases.append(Operator("CONST", (), (name,), Attributes("CONST"), operator.location))
        self.operators[convolution] = self.operators[convolution]._replace(inputs=tuple(inputs))
        self.operators[producer] = self.operators[producer]._replace(outputs=operator.outputs)
        self.sums[operator.outputs[0]] = self.sums[total.name]
        return True
