"""Running a jaxpr on `Tensor`s, which adds its operators to a graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core.body import Body
from jaxguard._core.meta import TensorMeta
from jaxguard._core.source import equation_source
from jaxguard._core.versions import primitive_name
from jaxguard._ir.control import Cond, Control, Enclosing, Scan, ShardMap, While
from jaxguard._ir.evaluator import Evaluator
from jaxguard._ir.obstacles import Obstacle, ObstacleKind, Obstacles, without_dead_code
from jaxguard._ir.primitives import IDENTITIES, SCATTERS
from jaxguard.tosa._format.graph import location_text
from jaxguard.tosa._lowering import (
    arithmetic,
    control,
    indexing,
    integers,
    layout,
    linear,
    lookups,
    reductions,
)
from jaxguard.tosa._lowering.builder import TYPE_NAMES, Builder, Tensor
from jaxguard.tosa._lowering.constants import (
    can_fold,
    constant,
    fold,
    is_empty,
    is_worth_folding,
    stand_in,
)
from jaxguard.tosa._lowering.elementwise import OPERATOR_OF, elementwise
from jaxguard.tosa._lowering.natives import NotLowerableError, Rewrite, elementwise_p, operator_p
from jaxguard.tosa._rescaling import rescale_p
from jaxguard.tosa._target import Target

_REWRITES = arithmetic.REWRITES | indexing.REWRITES | linear.REWRITES | reductions.REWRITES
_NATIVES = (elementwise_p.name, operator_p.name)
_SIGNLESS = frozenset({*arithmetic.SIGNLESS, *indexing.REWRITES})
PRIMITIVES = frozenset(
    {rescale_p.name, *_REWRITES, *OPERATOR_OF, *layout.RULES, *layout.BROADCASTING_RULES}
)
"""All that have a rule, beside identities, calls and control flow."""


class Lowering(Evaluator[Tensor]):
    """What cannot be lowered goes to `obstacles`, and the rest is lowered around it."""

    def __init__(self, target: Target) -> None:
        self.builder = Builder(target.level)
        self._has_integers = "PRO-INT" in target.profiles
        self.obstacles = Obstacles()
        # The equation that is being lowered, after those around it. A rule's own do not count.
        self._blamed: Enclosing = ()
        self._is_rewriting = False
        self._constants: dict[tuple[int, Any], tuple[Any, Tensor]] = {}

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> Tensor:
        """One tensor for each array, so that the file holds shared weights once."""
        key = id(data), aval
        if key not in self._constants:
            self._constants[key] = data, constant(data, aval)  # Holding `data` keeps its id taken.
        return self._constants[key][1]

    def equation(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        if self._is_rewriting:
            return super().equation(eqn, operands)
        outer = self._blamed, self.builder.location
        self.builder.location = location_text(equation_source(eqn, *self._blamed))
        self._blamed = (*self._blamed, eqn)
        try:
            return super().equation(eqn, operands)
        finally:
            self._blamed, self.builder.location = outer

    def cond(self, cond: Cond, operands: list[Tensor]) -> Sequence[Tensor]:
        return self._control(control.lower_cond, cond, operands)

    def scan(self, scan: Scan, operands: list[Tensor]) -> Sequence[Tensor]:
        return self._control(control.lower_scan, scan, operands)

    def while_loop(self, loop: While, operands: list[Tensor]) -> Sequence[Tensor]:
        return self._control(control.lower_while, loop, operands)

    def shard_map(self, call: ShardMap, operands: list[Tensor]) -> Sequence[Tensor]:
        return self.primitive(self.enclosing[-1], operands)  # TOSA knows one device.

    def apply(
        self, fn: Callable[..., Any], operands: Sequence[Tensor], shapes: Any = None
    ) -> list[Tensor]:
        """Lower a JAX function of ours. Pass full `shapes` if operands are not yet broadcast."""
        shapes = shapes or [x.shape for x in operands]
        types = tuple((shape, x.dtype) for shape, x in zip(shapes, operands, strict=True))
        return self._inline(trace_plainly(fn, types), operands)

    def in_full(self, tensors: Sequence[Tensor], atoms: Sequence[Any]) -> list[Tensor]:
        pairs = zip(tensors, atoms, strict=True)
        return [layout.expand(self.builder, x, atom.aval.shape) for x, atom in pairs]

    def _inline(self, body: Body, operands: Sequence[Tensor]) -> list[Tensor]:
        was_rewriting, self._is_rewriting = self._is_rewriting, True
        try:
            return self.run(body, operands)
        finally:
            self._is_rewriting = was_rewriting

    def primitive(self, eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        name, results = primitive_name(eqn), [stand_in(var.aval) for var in eqn.outvars]
        if name in IDENTITIES:
            return operands[: len(results)]
        if results and all(map(is_empty, results)):
            return [Tensor.constant(np.zeros(x.shape, x.dtype)) for x in results]
        foldable = name not in _NATIVES and can_fold(eqn, operands)
        if foldable and is_worth_folding(eqn, operands):
            return fold(eqn, operands)
        if name not in PRIMITIVES and name not in _NATIVES:
            obstacle = _no_such(f"operator for {name}")
        elif misfit := _first_misfit([*_needed(name, operands), *results]):
            if any(map(_is_reported, operands)):
                self.builder.keep(operands)
                return results
            obstacle = misfit
        else:
            try:
                return self._lowered(eqn, operands)
            except NotLowerableError as error:
                obstacle = _no_such(str(error))
        if foldable:  # A large constant is better than no file.
            return fold(eqn, operands)
        self.obstacles.add(obstacle, *self._blamed)
        self.builder.keep(operands)
        return results

    def _control(
        self, lower: Callable[..., list[Tensor]], flow: Control, operands: list[Tensor]
    ) -> list[Tensor]:
        results = [stand_in(var.aval) for var in self.enclosing[-1].outvars]
        obstacle = _first_misfit([*(x for x in operands if not x.is_constant), *results])
        if obstacle is None:
            try:
                return lower(self, flow, operands)
            except NotLowerableError as error:
                self.obstacles.add(_no_such(str(error)), *self._blamed)
        # The graph will not be written, but the bodies may hold further obstacles.
        count = len(self.obstacles.findings)
        self.builder.keep(operands)
        for body in flow.bodies:
            self.builder.keep(self.run(body, [stand_in(var.aval) for var in body.jaxpr.invars]))
        explained = len(self.obstacles.findings) > count or any(map(_is_reported, operands))
        if obstacle and not explained:
            self.obstacles.add(obstacle, *self._blamed)
        return results

    def _lowered(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        """The results by its rule, with what is known of them for the integer operators."""
        results = self._by_rule(eqn, operands)
        if self._is_rewriting or not self._has_integers or len(results) != 1:
            return results
        # A RESCALE that was asked for stays one, and floats alone have nothing to tell.
        involves_integers = any(x.dtype.kind in "iu" or x.lookup for x in operands)
        if not involves_integers or eqn.primitive is rescale_p:
            return results
        result = integers.with_bounds(eqn, operands, results[0])
        lower = functools.partial(self._by_rule, eqn)
        return [lookups.follow(self.builder, eqn, operands, result, lower)]

    def _by_rule(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        name, params, builder = eqn.primitive.name, eqn.params, self.builder
        if name in OPERATOR_OF or eqn.primitive is elementwise_p:
            operator = OPERATOR_OF.get(name) or params["name"]
            return [elementwise(builder, operator, operands, stand_in(eqn.outvars[0].aval).dtype)]
        if name in layout.BROADCASTING_RULES:
            return [layout.BROADCASTING_RULES[name](builder, *operands, **params)]
        if eqn.primitive is rescale_p:
            return [integers.rescale(builder, eqn, *operands)]
        if name == "pad" and not operands[1].is_constant:
            return self._rewrite(eqn, indexing.pad_with_variable, operands, params)
        if name in _REWRITES:
            return self._by_rewrite(eqn, operands)
        # Only a concatenation can have empty operands here, and it has no need of them.
        full = [x for x in self.in_full(operands, eqn.invars) if 0 not in x.shape]
        if eqn.primitive is operator_p:
            attributes = {key: value for key, value in params.items() if key != "name"}
            return [builder.emit(params["name"], full, **attributes)]
        result = layout.RULES[name](builder, *full, **params)
        if name == "concatenate" and result.dtype.kind in "iu":
            result = indexing.with_columns(eqn, operands, result)
        return [result]

    def _by_rewrite(self, eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
        name, rule = eqn.primitive.name, _REWRITES[eqn.primitive.name]
        if name in SCATTERS:
            indexing.refuse_repeats(eqn, operands[1])
        # A rule's own sums stay as they are written, or the rule for sums would call itself.
        may_narrow = self._has_integers and not self._is_rewriting
        if may_narrow and (narrow := integers.in_8_bits(self.builder, eqn, operands)):
            return self._rewrite(eqn, *narrow)
        if name not in _SIGNLESS and any(x.dtype == np.uint8 for x in operands):
            rule = integers.widened(rule, tuple(stand_in(var.aval).dtype for var in eqn.outvars))
        return self._rewrite(eqn, rule, operands, eqn.params)

    def _rewrite(
        self, eqn: JaxprEqn, rule: Rewrite, operands: Sequence[Tensor], params: Mapping[str, Any]
    ) -> list[Tensor]:
        shapes = (stand_in(atom.aval).shape for atom in eqn.invars)
        types = tuple((shape, x.dtype) for shape, x in zip(shapes, operands, strict=True))
        return self._inline(_trace_rule(rule, types, tuple(params.items())), operands)


def type_obstacle(x: Tensor, subject: str = "") -> Obstacle | None:
    """Why TOSA cannot hold a tensor like `x`, if it cannot."""
    if x.dtype not in TYPE_NAMES:
        return Obstacle(
            kind=ObstacleKind.UNSUPPORTED_DTYPE,
            message=f"{x.dtype}{subject} cannot be exported to TOSA",
            help=f"use one of {', '.join(map(str, TYPE_NAMES))}",
            dtype=str(x.dtype),
        )
    if not all(isinstance(size, int) and size > 0 for size in x.shape):
        return Obstacle(
            kind=ObstacleKind.UNSUPPORTED_SHAPE,
            message=f"{TensorMeta(x.dtype, x.shape)}{subject} cannot be exported to TOSA",
            help="every size must be a number, and at least 1",
        )
    return None


def _needed(name: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """An empty part of a concatenation, or the empty index of `x.at[:]`, stays out of the graph."""
    if name == "concatenate":
        return [x for x in operands if not is_empty(x)]
    if name.startswith(("gather", "scatter")) and operands[1].shape == (0,):
        return [operands[0], *operands[2:]]
    return operands


def _first_misfit(tensors: Sequence[Tensor]) -> Obstacle | None:
    return next(filter(None, map(type_obstacle, tensors)), None)


def _is_reported(x: Tensor) -> bool:
    """A value that does not fit is reported where it is made, and a constant where it is used."""
    return not x.is_constant and type_obstacle(x) is not None


def _no_such(what: str) -> Obstacle:
    return Obstacle(
        kind=ObstacleKind.UNSUPPORTED_PRIMITIVE,
        message=f"TOSA has no {what}",
        help="compute it outside the exported function, or from supported primitives",
    )


def trace_plainly(fn: Callable[..., Any], types: tuple[Any, ...]) -> Body:
    """Trace a function of ours on these shapes and dtypes, whatever the user's settings are."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.enable_x64(False),
    ):
        traced = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(*each) for each in types))
    return without_dead_code(Body.of(traced))


@functools.lru_cache(maxsize=4096)
def _trace_rule(rule: Callable[..., Any], types: tuple[Any, ...], params: tuple[Any, ...]) -> Body:
    return trace_plainly(functools.partial(rule, **dict(params)), types)
