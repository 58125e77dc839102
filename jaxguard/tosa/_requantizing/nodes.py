"""A quantized model's jaxpr as a graph, with its elementwise steps summarized.

Between two integer tensors, such a model scales, shifts, clips and rounds floats in many small
equations. Each node records what those add up to, so that `rewriting` can do it in one operator.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core.body import Body
from jaxguard._core.versions import primitive_name
from jaxguard._ir.control import Call, Cond, Enclosing, Scan, control_of
from jaxguard._ir.evaluator import Evaluator
from jaxguard._ir.primitives import CAST, ELEMENTWISE, IDENTITIES
from jaxguard.tosa._lowering.builder import Tensor
from jaxguard.tosa._lowering.constants import can_fold, compact, constant, fold, stand_in
from jaxguard.tosa._requantizing.refusals import NoIntegerFormError

_CONVOLUTION = "conv_general_dilated"
_MOST_LAYERS = 256
# Each is rounding to the nearest, after this is added.
_ROUNDINGS = {"round": 0.0, "floor": -0.5, "ceil": 0.5}


class Scaled(NamedTuple):
    """`clip(base * scale + offset, low, high)`. The numbers are broadcast against the base."""

    base: "Node"
    scale: Any = 1.0
    offset: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf

    def times(self, factor: Any) -> "Scaled":
        # A factor of 0 gives 0, whatever the bounds were.
        ends = [end * np.where(factor == 0, 1, factor) for end in (self.low, self.high)]
        low = np.where(factor == 0, -math.inf, np.minimum(*ends))
        high = np.where(factor == 0, math.inf, np.maximum(*ends))
        return Scaled(self.base, self.scale * factor, self.offset * factor, low, high)

    def plus(self, term: Any) -> "Scaled":
        return Scaled(self.base, self.scale, self.offset + term, self.low + term, self.high + term)

    def clipped(self, low: Any = -math.inf, high: Any = math.inf) -> "Scaled":
        return self._replace(low=np.clip(self.low, low, high), high=np.clip(self.high, low, high))

    def of(self, inner: "Scaled") -> "Scaled":
        """The same scaling, shift and clipping, applied to `inner` in place of the base."""
        return inner.times(self.scale).plus(self.offset).clipped(self.low, self.high)

    def compacted(self) -> "Scaled":
        return Scaled(self.base, *map(settled, self[1:]))

    @property
    def is_uniform(self) -> bool:
        return all(np.size(settled(numbers)) == 1 for numbers in self[1:])


@dataclasses.dataclass(eq=False)
class Node:
    """A value of the jaxpr. An input has neither `chain` nor `value`.

    Attributes:
        chain: The calls around its equation, and then the equation.
        result: Its place among the equation's results.
        value: The array of a constant.
        form: Set if it is a float that only scales, shifts and clips an earlier value.
        rounds: Set if it quantizes a float: it is the nearest integer to this.
        root: Set if it is one function of an earlier value, the same for every entry, as a GELU
            is. That value is not looked for beyond a rounding.
        source: Set if it is one function of an 8-bit value, even through roundings. Then a table
            of 256 entries gives it.
        zero_point: What a convolution subtracts from its image first.
    """

    dtype: Any
    shape: tuple[int, ...]
    chain: Enclosing = ()
    operands: Sequence["Node"] = ()
    result: int = 0
    value: Any = None
    form: Scaled | None = None
    rounds: Scaled | None = None
    root: "Node | None" = None
    source: "Node | None" = None
    zero_point: int = 0

    @property
    def eqn(self) -> JaxprEqn:
        return self.chain[-1]

    @property
    def name(self) -> str:
        return primitive_name(self.eqn) if self.chain else ""

    @property
    def scaled(self) -> Scaled:
        return self.form or Scaled(self)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_8_bit(self) -> bool:
        return self.rounds is not None if self.is_float else self.dtype in (np.int8, np.uint8)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    @property
    def numbers(self) -> Any:
        """A constant in `float64`, with size 1 along the axes where it repeats."""
        return compact(self.value).astype(np.float64)


def settled(numbers: Any) -> Any:
    """`numbers` as a single one, if they differ only by the rounding of `float64`."""
    numbers = compact(numbers)
    first = numbers.flat[0]
    return first if np.allclose(numbers, first, rtol=1e-12, atol=0) else numbers


def read(body: Body) -> tuple[list[Node], list[Node], list[Node]]:
    """The inputs, what is computed from them in order, and the results."""
    inputs = [Node(x.dtype, x.shape) for x in (stand_in(var.aval) for var in body.jaxpr.invars)]
    reader = _NodeReader()
    results = list(map(_computed, reader.run(body, inputs)))
    live = set(results)
    for node in reversed(reader.nodes):
        if node in live:
            live.update(node.operands)
    return inputs, [node for node in reader.nodes if node in live], results


class _NodeReader(Evaluator[Node]):
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._constants: dict[tuple[int, Any], tuple[Any, Node]] = {}

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> Node:
        key = id(data), aval
        if key not in self._constants:
            x = constant(data, aval)
            self._constants[key] = data, Node(x.dtype, x.shape, value=x.value)
        return self._constants[key][1]

    def equation(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        if _is_inlined(eqn, operands):
            return super().equation(eqn, operands)
        # The graph has no order but that of its values, and an effect is in none of them.
        if eqn.effects or not all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.outvars):
            place = Node(None, (), (*self.enclosing, eqn))
            raise NoIntegerFormError(f"TOSA has no operator for {place.name}", "remove it", place)
        if primitive_name(eqn) in IDENTITIES:
            return operands[: len(eqn.outvars)]
        nodes = [
            Node(x.dtype, x.shape, (*self.enclosing, eqn), operands, place)
            for place, x in enumerate(stand_in(var.aval) for var in eqn.outvars)
        ]
        if len(nodes) == 1 and (same := self._simplified(nodes[0])):
            return [same]
        operands[:] = map(_computed, operands)
        if can_fold(eqn, _tensors(operands)):
            # A convolution of constants is put off. It may be only the correction for a zero
            # point, and then it is never run.
            if eqn.primitive.name == _CONVOLUTION:
                return nodes
            return [Node(x.dtype, x.shape, value=x.value) for x in fold(eqn, _tensors(operands))]
        for node in nodes:
            _describe(node)
        self.nodes += nodes
        return nodes

    def cond(self, cond: Cond, operands: list[Node]) -> Sequence[Node]:
        chosen = int(np.clip(operands[0].value, 0, len(cond.branches) - 1))
        return self.run(cond.branches[chosen], operands[1:])

    def scan(self, scan: Scan, operands: list[Node]) -> Sequence[Node]:
        consts, carry, stacked = scan.split(operands)
        for turn in range(scan.length)[:: -1 if scan.reverse else 1]:
            slices = [Node(x.dtype, x.shape[1:], value=x.value[turn, ...]) for x in stacked]
            carry = self.run(scan.body, [*consts, *carry, *slices])
        return carry

    def _simplified(self, node: Node) -> Node | None:
        """A simpler node with the same value, if there is one."""
        if node.name == "select_n" and node.operands[0].is_constant:
            which = node.operands[0].numbers
            return node.operands[1 + int(which.item())] if which.size == 1 else None
        if node.name == "add":
            return _straight_through(node)
        if node.name == "sub" and (zero_point := _zero_point(*node.operands)) is not None:
            self.nodes.append(dataclasses.replace(node.operands[0], zero_point=zero_point))
            return self.nodes[-1]
        return None


def _straight_through(total: Node) -> Node | None:
    """The `quantized` of `x + stop_gradient(quantized - x)`, which is how training writes it."""
    for x, difference in (total.operands, total.operands[::-1]):
        if x.is_float and difference.name == "sub" and difference.operands[1] is x:
            quantized = difference.operands[0]
            return quantized if quantized.shape == total.shape else None
    return None


def _is_inlined(eqn: JaxprEqn, operands: Sequence[Node]) -> bool:
    match control_of(eqn):
        case Call():
            return True
        case Cond():
            return operands[0].is_constant
        case Scan() as scan:  # A scan over layers is unrolled, since each has its own scales.
            _, carry, stacked = scan.split(operands)
            has_stacked_results = len(eqn.outvars) > len(carry)
            if has_stacked_results or not any(x.is_float for x in carry):
                return False
            return scan.length <= _MOST_LAYERS and all(x.is_constant for x in stacked)
    return False


def _tensors(nodes: Sequence[Node]) -> list[Tensor]:
    return [Tensor(node.dtype, node.shape, value=node.value) for node in nodes]


def _is_put_off(node: Node) -> bool:
    return node.name == _CONVOLUTION and all(x.is_constant for x in node.operands)


def _computed(node: Node) -> Node:
    """The node, after running it if it is a convolution of constants that was put off."""
    if _is_put_off(node) and not node.is_constant:
        node.value = fold(node.eqn, _tensors(node.operands))[0].value
    return node


def _zero_point(total: Node, correction: Node) -> int | None:
    """The `z` of `conv(x, w) - conv(full_like(x, z), w)`, which is `conv(x - z, w)`."""
    if total.name != _CONVOLUTION or _is_put_off(total) or not _is_put_off(correction):
        return None
    (image, kernel), (filled, same_kernel) = total.operands, correction.operands
    if kernel is not same_kernel or total.eqn.params != correction.eqn.params:
        return None
    is_full_like_image = filled.shape == image.shape and filled.numbers.size <= 1
    if total.dtype != np.int32 or not is_full_like_image:
        return None
    return total.zero_point + int(filled.numbers.item())


def _describe(node: Node) -> None:
    """Fill in `form`, `rounds`, `root` and `source`."""
    if node.name not in ELEMENTWISE:
        return
    source = _shared(node, lambda x: x.source or x)
    node.source = source if source and source.is_8_bit else None
    node.root = _root(node)
    if node.is_float:
        node.form = _form(node)
        rounds = _rounded(node.scaled)
        # A float is quantized once it has been both rounded and clipped to 8 bits.
        if rounds and np.max(rounds.high) - np.min(rounds.low) < 256:
            node.form, node.root, node.rounds = None, None, rounds
    elif node.name == CAST and node.operands[0].is_float and node.dtype != bool:
        # A cast saturates. If no rounding comes first it truncates, like any other curve.
        limits = jnp.iinfo(node.dtype)
        rounds = _rounded(node.operands[0].scaled) or Scaled(dataclasses.replace(node))
        node.root, node.rounds = None, rounds.clipped(float(limits.min), float(limits.max))


def _root(node: Node) -> Node | None:
    if not any(x.is_float or x.root for x in node.operands):  # Integers are computed as they are.
        return None
    # In `x * quantized(sigmoid(x))` the roots differ, but all is still a function of 8 bits.
    return _shared(node, lambda x: x.root or x) or node.source


def _shared(node: Node, origin_of: Callable[[Node], Node]) -> Node | None:
    """The origin that all variable operands have, if the constants are single numbers."""
    if any(x.numbers.size > 1 for x in node.operands if x.is_constant):
        return None
    origins = {origin_of(x) for x in node.operands if not x.is_constant}
    if len(origins) != 1:
        return None
    [origin] = origins
    if origin.shape != node.shape:
        return None
    return origin if origin.is_float or origin.is_8_bit else None


def _form(node: Node) -> Scaled | None:
    """The node as a scaling, shift and clipping of an earlier value, if it is no more than that."""
    # In half precision, the model's own rounding is as large as a step of int8.
    if node.dtype.itemsize < 4:
        return None
    variables = [x for x in node.operands if not x.is_constant]
    constants = [x.numbers for x in node.operands if x.is_constant]
    if len(variables) != 1 or any(np.isnan(each).any() for each in constants):
        return None
    form, is_first = variables[0].scaled, variables[0] is node.operands[0]
    match node.name, constants:
        case "convert_element_type", []:
            return form
        case "neg", []:
            return form.times(-1.0)
        case "max", [low]:
            return form.clipped(low=low)
        case "min", [high]:
            return form.clipped(high=high)
        case "clamp", [low, high] if variables[0] is node.operands[1]:
            return form.clipped(low, high)
        case _, [number] if not np.isfinite(number).all():
            return None
        case "add" | "add_any", [term]:
            return form.plus(term)
        case "sub", [term]:
            return form.plus(-term) if is_first else form.times(-1.0).plus(term)
        case "mul", [factor]:
            return form.times(factor)
        case "div", [divisor] if is_first and divisor.all():
            return form.times(1 / divisor)
    return None


def _rounded(form: Scaled) -> Scaled | None:
    """What `form` is the nearest integer to. Whole offsets and bounds commute with rounding."""
    base = form.base
    if base.name not in _ROUNDINGS or not np.all(form.scale == 1):
        return None
    if not all(np.all(np.floor(each) == each) for each in (form.offset, form.low, form.high)):
        return None
    inner = form.of(base.operands[0].scaled.plus(_ROUNDINGS[base.name]))
    return inner._replace(low=np.floor(inner.low + 0.5), high=np.floor(inner.high + 0.5))
