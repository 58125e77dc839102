"""Tracing a program of integers that stands for the nodes of a quantized model.

Integer nodes are computed as they were. A float is held as a `Fixed`: integer codes with a constant
scale and offset. A rounding turns such a value into `int8` again, by RESCALE or by a table.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxguard._core.source import equation_source
from jaxguard._ir.evaluator import as_written, bind
from jaxguard._ir.obstacles import Obstacles
from jaxguard._ir.primitives import CAST, ELEMENTWISE, Kind, of_kind
from jaxguard.tosa._lowering.lookups import CODES
from jaxguard.tosa._requantizing import curves, fixed_point, products
from jaxguard.tosa._requantizing.fixed_point import Fixed
from jaxguard.tosa._requantizing.nodes import Node, Scaled
from jaxguard.tosa._requantizing.refusals import QUANTIZE_STATICALLY, NoIntegerFormError
from jaxguard.tosa._requantizing.rounding import TOLERANCE, look_up, rounded

_MOVES = of_kind(Kind.LAYOUT) | {
    *("dynamic_slice", "dynamic_update_slice", "gather", "max", "min", "select_n"),
    *("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"),
}
"""Moves only choose among their operands' entries, so rounding before or after is the same."""
_PRODUCTS = ("conv_general_dilated", "dot_general")
_SUMS = ("reduce_sum", "reduce_window_sum")
_ADDITIONS = ("add", "add_any", "sub")


class Rewriter:
    """Goes through the nodes in order, under a trace. What no result needs is dropped afterwards.

    Attributes:
        input_forms: How each float input is quantized. Its codes stand in its place.
        requantized: The nodes whose rounding can differ from JAX's.
    """

    def __init__(self) -> None:
        self.obstacles = Obstacles()
        self.input_forms: dict[Node, Scaled] = {}
        self.requantized: list[Node] = []
        self._arrays: dict[Node, Array] = {}
        # A value with no integer form is an obstacle only once something asks for that form.
        self._fixed: dict[Node, Fixed | NoIntegerFormError] = {}
        self._results: dict[Any, list[Array]] = {}
        self._quantized: dict[Any, Array] = {}

    def run(
        self, inputs: dict[Node, Array], nodes: Sequence[Node], results: Sequence[Node]
    ) -> list[Array | Fixed]:
        self._arrays |= inputs
        for node in nodes:
            self._visit(node)
        return list(map(self._result, results))

    def _visit(self, node: Node) -> None:
        with _at_the_line_of(node):
            if node.rounds:
                self._visit_rounding(node, node.rounds)
            elif node.form or node.root:
                return  # The steps of a scaling or a curve wait for the node that reads them.
            elif node.is_float:
                # It is done now, so that no recursion goes back through the whole model.
                with contextlib.suppress(NoIntegerFormError):
                    self._fixed_base(node)
            else:
                self._visit_integer(node)

    def _result(self, node: Node) -> Array | Fixed:
        """An integer as it is, and a float with one scale."""
        with _at_the_line_of(node), self._reporting(node):
            if not node.is_float:
                return jnp.asarray(self._array(node))
            if node.is_constant:
                raise NoIntegerFormError("a result is a constant float", "leave it out")
            x = self._fixed_value(node)
            return x.plain() if x.zero_point is None else x
        return jnp.zeros(node.shape, np.int32)

    @contextlib.contextmanager
    def _reporting(self, node: Node) -> Iterator[None]:
        try:
            yield
        except NoIntegerFormError as error:
            self.obstacles.add(error.obstacle, *(error.node or node).chain)

    def _visit_rounding(self, node: Node, form: Scaled) -> None:
        low, high = np.min(form.low), np.max(form.high)
        # What spans 256 values is computed in int8, wherever those lie.
        is_narrow = high - low < 256
        shift = min(max(0.0, -128 - low), 127 - high) if is_narrow else 0.0
        # After an obstacle zeros stand in, so that the later obstacles are found too.
        codes = jnp.zeros(node.shape, np.int8 if is_narrow else np.int32)
        with self._reporting(node):
            if not is_narrow:
                x = self._fixed_base(form.base).times(form.scale).plus(form.offset)
                codes = rounded(_broadcast(x, node), form.low, form.high, np.int32)
                self.requantized.append(node)
            elif node.source:  # JAX itself can say what each of the source's 256 values becomes.
                x = self._fixed_base(node.source)
                table = curves.evaluate(node, CODES + x.offset, node.source) + shift
                codes = look_up(np.nan_to_num(table), x.codes)
            else:
                codes = self._quantize(form.plus(shift), node.shape)
                self.requantized.append(node)
        self._fixed[node] = Fixed(codes, low + shift, high + shift, offset=-shift)
        if not node.is_float:
            shifted = codes.astype(np.int32) - int(shift) if shift else codes
            self._arrays[node] = shifted.astype(node.dtype)

    def _quantize(self, form: Scaled, shape: Sequence[int], tolerance: float = TOLERANCE) -> Array:
        """Round a `form` whose bounds fit `int8`. Two readers often ask for the same rounding."""
        form = form.compacted()
        numbers = [(np.shape(each), each.tobytes()) for each in form[1:]]
        key = form.base, tuple(shape), tolerance, *numbers
        if key not in self._quantized:
            codes = self._round(form, shape, tolerance)
            is_whole = codes.shape == tuple(shape)
            self._quantized[key] = codes if is_whole else jnp.broadcast_to(codes, shape)
        return self._quantized[key]

    def _round(self, form: Scaled, shape: Sequence[int], tolerance: float) -> Any:
        base = form.base
        if base.is_constant:
            exact = np.clip(base.value * form.scale + form.offset, form.low, form.high)
            return np.asarray(np.nan_to_num(np.round(exact)), np.int8)
        _check_precision(base)
        if base.is_float and not base.chain:  # It is an input.
            return self._input_codes(form)
        # Rounding first lets 8 bits be moved and pooled, where it would be 32.
        if _is_move(base) and form.is_uniform and form.scale > 0:
            parts = [self._quantize(form.of(x.scaled), x.shape, tolerance) for x in _floats(base)]
            return self._move(base, parts)
        # A table can be a whole step off, which is too much for the index of another.
        if base.root and form.is_uniform and tolerance == TOLERANCE:
            root = self._fixed_value(base.root)
            return curves.quantized(form, root, lambda x, t: self._quantize(x, base.shape, t))
        x = self._fixed_base(base).times(form.scale).plus(form.offset)
        x = x._replace(codes=jnp.broadcast_to(x.codes, shape))
        return rounded(x, form.low, form.high, np.int8, tolerance)

    def _input_codes(self, form: Scaled) -> Array:
        """The caller does the model's first rounding, so all readers must agree on it."""
        first = self.input_forms.setdefault(form.base, form)
        pairs = ((form.scale, first.scale), (form.offset, first.offset))
        agrees = all(np.allclose(own, earlier, rtol=1e-6, atol=0) for own, earlier in pairs)
        if not agrees or not np.all(form.scale):
            raise _unquantized_input("is quantized in more than one way")
        codes = Fixed.of(self._arrays[form.base])
        return rounded(codes, form.low, form.high, np.int8)

    def _move(self, node: Node, parts: Sequence[Any]) -> Array:
        """Run `node`'s equation with `parts` in place of its `_floats`. Its indices stay."""
        remaining, eqn = iter(parts), node.eqn
        operands = [next(remaining) if x.is_float else self._array(x) for x in node.operands]
        if node.name == "gather":
            eqn = eqn.replace(params=eqn.params | {"fill_value": int(next(remaining))})
        moved: Array = bind(eqn, operands)[node.result]
        return moved

    def _fixed_value(self, node: Node) -> Fixed:
        """Any node in fixed point, with the scaling and clipping of its `form` applied."""
        if node.form is None:
            return self._fixed_base(node)
        if node not in self._fixed:
            base, scale, offset, low, high = node.form.compacted()
            x = _broadcast(self._fixed_base(base).times(scale).plus(offset), node)
            self._fixed[node] = fixed_point.clip(x, low, high)
        return self._fixed_base(node)

    def _fixed_base(self, node: Node) -> Fixed:
        """The base of a form in fixed point. It is computed once, and a refusal is kept too."""
        if node not in self._fixed:
            try:
                self._fixed[node] = self._computed(node)
            except NoIntegerFormError as error:
                error.node = error.node or (node if node.chain else None)
                self._fixed[node] = error
        if isinstance(known := self._fixed[node], NoIntegerFormError):
            raise known.with_traceback(None)
        return known

    def _computed(self, node: Node) -> Fixed:
        _check_precision(node)
        if node in self._arrays and not node.is_float:
            return Fixed.of(self._arrays[node])
        if not node.chain:
            raise _unquantized_input("is read before it is quantized with a constant scale")
        name, variables = node.name, [x for x in node.operands if not x.is_constant]
        if name in _PRODUCTS:
            return self._computed_product(node)
        if name in _SUMS:
            return products.total(node, self._fixed_value(node.operands[0]))
        if _is_move(node):
            parts = [x.value if x.is_constant else self._fixed_value(x) for x in _floats(node)]
            codes, grid = fixed_point.on_one_grid(parts)
            return grid._replace(codes=self._move(node, codes))
        if name in _ADDITIONS and len(variables) == 2:
            x, y = map(self._fixed_value, variables)
            return fixed_point.add(x, y.times(-1.0) if name == "sub" else y)
        if node.root:
            return curves.interpolated(node, self._fixed_value(node.root))
        if name == "mul" and len(variables) == 2:
            return fixed_point.multiply(*map(self._fixed_value, variables))
        raise _no_integer_form(node)

    def _array(self, node: Node) -> Any:
        if node.is_constant:
            return node.value
        if node.is_float or node not in self._arrays:
            raise _no_integer_form(node)
        return self._arrays[node]

    def _visit_integer(self, node: Node) -> None:
        """Integers are computed as they were. What is known of their range spares bits later."""
        self._arrays[node] = jnp.zeros(node.shape, node.dtype)
        with self._reporting(node):
            if any(x.is_float and not x.is_constant for x in node.operands):
                raise _no_integer_form(node)
            if node.name in _PRODUCTS and node.dtype == np.int32:
                with contextlib.suppress(NoIntegerFormError):  # Then the operands are wider.
                    self._fixed[node] = x = self._computed_product(node)
                    self._arrays[node] = x.codes
                    return
            operands = list(map(self._array, node.operands))
            if node.zero_point:
                operands = [x.astype(np.int32) for x in operands]
                operands[0] -= node.zero_point
            call = id(node.eqn), node.zero_point, *node.operands
            if call not in self._results:  # A loop with several results runs once.
                self._results[call] = bind(node.eqn, operands)
            self._arrays[node] = self._results[call][node.result]
            if shifted := self._shifted_integer(node):
                self._fixed[node] = shifted

    def _computed_product(self, node: Node) -> Fixed:
        factors = [None if x.is_constant else self._fixed_value(x) for x in node.operands]
        return products.product(node, factors)

    def _shifted_integer(self, node: Node) -> Fixed | None:
        """An integer that is another plus a constant, unless it can wrap."""
        if node.name not in (CAST, "add", "sub") or node.dtype == bool:
            return None
        x, *terms = node.operands
        if node.name == "add" and x.is_constant:
            x, terms = terms[0], [x]
        if x.is_constant or not all(term.is_constant for term in terms):
            return None
        offset = sum(term.numbers for term in terms)
        if node.name == "sub":
            offset = -offset
        shifted = _broadcast(self._fixed_base(x).plus(offset), node)
        (least, most), limits = shifted.extent, jnp.iinfo(node.dtype)
        return shifted if limits.min <= least and most <= limits.max else None


def _is_move(node: Node) -> bool:
    return node.is_float and node.name in _MOVES and not node.root and not node.rounds


def _floats(node: Node) -> list[Node]:
    """What a move's entries come from."""
    floats = [x for x in node.operands if x.is_float]
    if node.name != "gather":
        return floats
    # By default an index that is out of range gives a NaN, for which no integer stands.
    fill = np.nan_to_num(node.eqn.params["fill_value"] or 0.0)
    return [*floats, Node(node.dtype, (), value=np.asarray(fill))]


def _broadcast(x: Fixed, node: Node) -> Fixed:
    return x._replace(codes=jnp.broadcast_to(x.codes, node.shape))


def _at_the_line_of(node: Node) -> contextlib.AbstractContextManager[Any]:
    """An equation within one of JAX's functions has no line of the user's, but the call has."""
    eqn = next((eqn for eqn in reversed(node.chain) if equation_source(eqn)), None)
    return as_written(eqn) if eqn else contextlib.nullcontext()


def _check_precision(node: Node) -> None:
    if node.is_float and node.dtype.itemsize < 4:
        message = f"the rounding of {node.dtype} is as large as a step of int8, so no bound holds"
        raise NoIntegerFormError(message, "run the model in float32", node)


def _unquantized_input(problem: str) -> NoIntegerFormError:
    remedy = f"{QUANTIZE_STATICALLY}; or take int8 or uint8, and scale it inside the function"
    return NoIntegerFormError(f"a float input {problem}", remedy)


def _no_integer_form(node: Node) -> NoIntegerFormError:
    message = f"{node.name} of floats that depend on the inputs has no integer form"
    if node.name in ELEMENTWISE:
        remedy = f"{QUANTIZE_STATICALLY}; and leave a softmax or a norm to the application"
        return NoIntegerFormError(message, remedy, node)
    return NoIntegerFormError(message, "compute it outside the exported function", node)
