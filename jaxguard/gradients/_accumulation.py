"""Weighted accumulation: the one way in which a microbatch joins a running sum.

`accumulated` does that inside the backward pass, so that no gradient is stored whole.
A scan over layers stacks its weights' gradients, and a lookup scatters its own into zeros. Here the
scan adds each layer's slice as it gets it, and the lookup scatters into the sum. JAX's `with_refs`
does that too, but can only add: it cannot widen a bfloat16 gradient, divide a float16 one by its
loss scale, or leave out the NaNs of a microbatch that has no weight.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.errors import refusal
from jaxguard._core.kinds import AccumulationKind
from jaxguard._ir import primitives
from jaxguard._ir.control import Scan, control_of
from jaxguard._ir.evaluator import Evaluator, as_written
from jaxguard.gradients._devices import device_count
from jaxguard.gradients._leaves import PyTree, checked_scalar, is_traced, scalar_problem, times
from jaxguard.gradients._lookups import Patched, touched_rows, whole

# Calls whose equations can as well stand in their caller.
_INLINED = frozenset({"jit", "closed_call", "remat2"})


class Addition(NamedTuple):
    """How one microbatch is added to each sum. A part that is `None` costs nothing.

    Attributes:
        is_open: Whether the sums hold anything. Stale ones are dropped as they are read, which
            saves a pass to clear them.
        keep: The factor for the sums so far.
        counts: Whether the microbatch has weight. If not, even its NaNs are left out.
        factor: The factor for the microbatch.
    """

    is_open: jax.Array | None = None
    keep: jax.Array | None = None
    counts: jax.Array | None = None
    factor: jax.Array | None = None

    @classmethod
    def weighted(cls, weight: jax.Array, before: jax.Array, after: jax.Array) -> "Addition":
        """For a gradient of this `weight`, while the total weight goes from `before` to `after`."""
        unit = weight_unit(after)
        keep = jnp.where(before > 0, weight_unit(before) / unit, 1)
        return cls(keep=keep, counts=weight != 0, factor=weight / unit)

    def over(self, scale: jax.Array | None) -> "Addition":
        """The same, for gradients that are still multiplied by a loss scale."""
        if scale is None:
            return self
        reciprocal = 1 / scale  # XLA stores a quotient, but fuses a product into its users.
        factor = reciprocal if self.factor is None else times(self.factor, reciprocal)
        return self._replace(factor=factor)

    def earlier(self, total: jax.Array) -> jax.Array:
        """What remains of a sum."""
        if self.is_open is not None:
            total = jnp.where(self.is_open, total, 0)
        return total if self.keep is None else times(total, self.keep)

    def term(self, x: Any, dtype: Any) -> jax.Array:
        """What is added to a sum of `dtype`."""
        term = jnp.asarray(x, dtype)
        if self.counts is not None:
            term = jnp.where(self.counts, term, 0)
        return term if self.factor is None else times(term, self.factor)

    def add(self, total: jax.Array, x: Any) -> jax.Array:
        """The next sum. `x` is `None` for an absent gradient."""
        if x is None:
            return self.earlier(total)
        return self.earlier(total) + self.term(x, total.dtype).reshape(total.shape)


def weight_unit(total: jax.Array) -> jax.Array:
    """What weights are measured in while they add up to `total`: 1, or a smaller total itself.

    A weight of 1e-30 would otherwise flush a gradient of 1e-10 to zero.
    """
    return lax.stop_gradient(jnp.where((total > 0) & (total < 1), total, 1))


def divisor_of(total: jax.Array) -> jax.Array:
    """What sums of this total weight are divided by to give their mean. 0 if they have none."""
    return total / weight_unit(total)


def require_weight(weight: Any) -> None:
    """Refuse a weight that is no scalar, or a concrete one that is negative or not finite."""
    problem = scalar_problem(weight, jnp.finfo(jnp.float32), divisor=False)
    if not problem and not is_traced(weight) and float(weight) < 0:
        problem = f"is {weight}, which is negative"
    if problem:
        remedy = "pass one number, 0 or more, such as the microbatch's count of tokens"
        raise refusal(AccumulationKind.INVALID_WEIGHT, f"the weight {problem}", remedy)


def screened_weight(weight: ArrayLike, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The weight in `dtype`, or 0 if it is invalid; and whether it is."""
    x = checked_scalar(weight, "the weight", dtype)
    invalid = ~(x >= 0)
    return jnp.where(invalid, 0, x), invalid


class Viewer(NamedTuple):
    """Is shown a gradient on its way into a sum, which is computed as it would be unseen.

    Attributes:
        whole: Gets the gradient, once.
        layer: If there is one, and a scan alone makes the gradient, it gets each slice instead.
    """

    whole: Callable[[jax.Array], object]
    layer: Callable[[jax.Array], object] | None = None


def accumulated(
    differentiate: Callable[[], tuple[list[Any], PyTree]],
    sums: Sequence[Any],
    addition: Addition,
    viewers: Sequence[Viewer] = (),
) -> tuple[list[Any], PyTree]:
    """What `differentiate()` gives, with each gradient added to its entry of `sums`.

    A gradient whose entry is `None` comes back as it is. `viewers` need a call that is staged.
    """
    if not versions.is_staging():
        grads, others = differentiate()
        pairs = zip(sums, grads, strict=True)
        return [x if total is None else addition.add(total, x) for total, x in pairs], others
    closed, shapes = jax.make_jaxpr(differentiate, return_shape=True)()
    targets = {i: _Sum(total, addition) for i, total in enumerate(sums) if total is not None}
    for place, viewer in enumerate(viewers):
        if place in targets:
            targets[place].viewer = viewer
    results = _run(Body.of(closed), [], targets)
    grads, others = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return grads, others


@dataclasses.dataclass
class _Sum:
    """A sum that takes one gradient, in one or more parts.

    Attributes:
        casts: The dtypes that the gradient is rounded to on its way here, in order.
        viewer: Is shown each part.
    """

    total: jax.Array
    addition: Addition
    casts: tuple[Any, ...] = ()
    viewer: Viewer | None = None

    def add(self, part: Any) -> None:
        for dtype in self.casts:
            part = part.astype(dtype) if isinstance(part, Patched) else jnp.asarray(part, dtype)
        if self.viewer:
            self.viewer.whole(whole(part))
        if isinstance(part, Patched):
            self.become(part.added_to(self.total, self.addition.add))
        else:
            self.become(self.addition.add(self.total, part))

    def become(self, total: jax.Array) -> None:
        """Take a total in which the earlier microbatches have been dealt with, once and for all."""
        self.total, self.addition = total, self.addition._replace(is_open=None, keep=None)


def _run(
    body: Body, inputs: Sequence[Any], sums: Mapping[int, _Sum], patchable: Sequence[int] = ()
) -> list[Any]:
    """The results of `body`, with new totals in the places of those that go into `sums`.

    Those in the `patchable` places may come back `Patched`.
    """
    flow, adder = _JaxprUses(body.jaxpr), _Adder()
    for place in patchable:
        adder.patchable.update(flow.terms(body.jaxpr.outvars[place]))
    results_to_add = {}
    to_join: list[tuple[Viewer, list[jax.Array]]] = []
    for place, target in sums.items():
        var = body.jaxpr.outvars[place]
        if not flow.is_private(var):
            results_to_add[place] = target
            continue
        is_exact = all(_is_wide(dtype) for dtype in target.casts)
        parts = list(flow.parts(var, adder.skipped, may_split=is_exact))
        for part, casts in parts:
            adder.parts[part] = target, casts
            if device_count(target.total) == 1:  # Rows of other shards would have to be fetched.
                adder.patchable.update(flow.terms(part))
        if target.viewer and len(parts) > 1:  # No part alone tells of their sum's range or norm.
            seen: list[jax.Array] = []
            to_join.append((target.viewer, seen))
            target.viewer = Viewer(seen.append)
    adder.flow = flow
    results = adder.run(body, inputs)
    for place, target in results_to_add.items():
        target.add(results[place])
    for viewer, seen in to_join:
        viewer.whole(functools.reduce(operator.add, seen))
    return [sums[place].total if place in sums else x for place, x in enumerate(results)]


class _JaxprUses:
    """Where the values of one jaxpr come from, and how often they are read."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
        self._reads = collections.Counter(atom for atom in atoms if isinstance(atom, Var))

    def is_private(self, atom: Any) -> bool:
        """Whether it is computed here for one reader alone."""
        return isinstance(atom, Var) and atom in self._makers and self._reads[atom] == 1

    def parts(
        self, var: Any, skipped: set[Var], *, may_split: bool
    ) -> Iterator[tuple[Var, tuple[Any, ...]]]:
        """The values that add up to `var`, each with its casts. Those between go into `skipped`."""
        pending: list[tuple[Var, tuple[Any, ...]]] = [(var, ())]
        while pending:
            var, casts = pending.pop()
            eqn = self._makers[var]
            name, dtype = versions.primitive_name(eqn), var.aval.dtype  # type: ignore[attr-defined]
            # Parts that are rounded apart would not give the rounded whole.
            splits = name == "add_any" and may_split and all(map(_is_wide, (dtype, *casts)))
            passes = splits or name in (primitives.CAST, "sharding_constraint")
            if passes and all(map(self.is_private, eqn.invars)):
                skipped.add(var)
                pending += [(operand, (dtype, *casts)) for operand in eqn.invars]  # type: ignore[misc]
            else:
                yield var, casts

    def terms(self, var: Any) -> list[Var]:
        """`var`, and the values that are only cast and added on their way to it."""
        terms = [var] if self.is_private(var) else []
        for term in terms:
            eqn = self._makers[term]
            if versions.primitive_name(eqn) in ("add_any", primitives.CAST):
                terms += filter(self.is_private, eqn.invars)
        return terms

    def scatters_into_zeros(self, eqn: JaxprEqn) -> bool:
        if versions.primitive_name(eqn) != "scatter-add":
            return False
        atom = eqn.invars[0]
        while isinstance(atom, Var) and atom in self._makers:
            maker = self._makers[atom]
            if versions.primitive_name(maker) not in {"broadcast_in_dim", "pvary"}:
                return False
            atom = maker.invars[0]
        return isinstance(atom, Literal) and not jnp.ndim(atom.val) and bool(atom.val == 0)

    def gains(self, var: Any) -> bool:
        """Whether any part of `var` can be added before it is whole."""
        if not self.is_private(var):
            return False
        parts = self.parts(var, set(), may_split=True)
        return any(self.makes_piecemeal(term) for part, _ in parts for term in self.terms(part))

    def makes_piecemeal(self, var: Var) -> bool:
        eqn = self._makers[var]
        control, place = control_of(eqn), eqn.outvars.index(var)
        if isinstance(control, Scan):
            return place >= control.num_carry
        if control and versions.primitive_name(eqn) in _INLINED:
            jaxpr = control.bodies[0].jaxpr
            return _JaxprUses(jaxpr).gains(jaxpr.outvars[place])
        return self.scatters_into_zeros(eqn)


class _Adder(Evaluator[Any]):
    """Runs equations as they are, but for those that give a part of a gradient."""

    flow: _JaxprUses

    def __init__(self) -> None:
        self.parts: dict[Var, tuple[_Sum, tuple[Any, ...]]] = {}
        self.skipped: set[Var] = set()
        self.patchable: set[Var] = set()

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.outvars and eqn.outvars[0] in self.skipped:
            return [None]
        # Each sum gets one part from inside the equation. Any others are added afterwards.
        inside: dict[int, _Sum] = {}
        owners: dict[int, int] = {}
        for place, var in enumerate(eqn.outvars):
            if var in self.parts and id(self.parts[var][0]) not in owners:
                target, casts = self.parts[var]
                if self.flow.makes_piecemeal(var):
                    inside[place] = dataclasses.replace(target, casts=(*casts, *target.casts))
                    owners[id(target)] = place
        results = self._piecemeal(eqn, operands, inside) if inside else None
        if results is None:
            results, inside = (
                self._patched(eqn, operands) or list(self.primitive(eqn, operands)),
                {},
            )
        for place in inside:
            self.parts[eqn.outvars[place]][0].become(results[place])
        for place, var in enumerate(eqn.outvars):
            if var in self.parts and place not in inside:
                target, casts = self.parts[var]
                part = results[place]
                for dtype in casts:
                    part = part.astype(dtype)
                target.add(part)
        return results

    def _patched(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """The results of `eqn`, if it gives or takes a lookup's gradient as the rows it touches."""
        if not self._patchable_places(eqn) and not any(isinstance(x, Patched) for x in operands):
            return None
        name = versions.primitive_name(eqn)
        if name in _INLINED:
            return self._piecemeal(eqn, operands, {})
        if name == "scatter-add":
            return None if (rows := touched_rows(eqn, operands)) is None else [rows]
        if name == primitives.CAST:
            return [operands[0].astype(eqn.params["new_dtype"])]
        if name == "add_any":
            first, second = operands if isinstance(operands[0], Patched) else reversed(operands)
            return [first.plus(second)]
        return None

    def _patchable_places(self, eqn: JaxprEqn) -> list[int]:
        places = (place for place, var in enumerate(eqn.outvars) if var in self.patchable)
        return [place for place in places if self.flow.makes_piecemeal(eqn.outvars[place])]

    def _piecemeal(
        self, eqn: JaxprEqn, operands: list[Any], sums: Mapping[int, _Sum]
    ) -> list[Any] | None:
        """The results of `eqn` with new totals at the places of `sums`, if that is exact."""
        control = control_of(eqn)
        if control is None:
            (target,), (_, indices, updates) = sums.values(), operands
            if {updates.dtype, *target.casts} != {target.total.dtype}:
                return None
            if target.viewer:  # Rows may repeat, so it needs a scatter of its own.
                target.viewer.whole(*self.primitive(eqn, operands))
            total, addition = target.total, target.addition
            term = addition.term(updates, total.dtype)
            return list(self.primitive(eqn, [addition.earlier(total), indices, term]))
        with as_written(eqn):
            if isinstance(control, Scan):
                return _scanned(control, operands, sums)
            if eqn.params.get("prevent_cse"):  # That is all that is left of a remat by now.
                operands = lax.optimization_barrier(operands)
            patchable = [place for place in self._patchable_places(eqn) if place not in sums]
            return _run(control.bodies[0], operands, sums, patchable)


def _scanned(scan: Scan, operands: Sequence[Any], sums: Mapping[int, _Sum]) -> list[Any]:
    """The scan, now carrying the sums and adding to one slice of each in each turn."""
    consts, initial, stacked = scan.split(operands)
    viewers = {place: target.viewer for place, target in sums.items() if target.viewer}
    to_stack = [place for place, viewer in viewers.items() if viewer.layer is None]

    def turn(carried: Any, inputs: Any) -> Any:
        (carry, totals), (index, slices) = carried, inputs
        rows = {
            place: dataclasses.replace(
                sums[place], total=lax.dynamic_index_in_dim(x, index, 0, False)
            )
            for place, x in totals.items()
        }
        seen: dict[int, jax.Array] = {}
        for place, viewer in viewers.items():
            rows[place].viewer = Viewer(viewer.layer or functools.partial(seen.__setitem__, place))
        results = _run(scan.body, [*consts, *carry, *slices], rows)
        totals = {
            place: lax.dynamic_update_index_in_dim(x, results[place], index, 0)
            for place, x in totals.items()
        }
        outputs = [seen.get(place) if place in sums else x for place, x in enumerate(results)]
        return (results[: scan.num_carry], totals), outputs[scan.num_carry :]

    start = initial, {place: target.total for place, target in sums.items()}
    inputs = jnp.arange(scan.length, dtype=jnp.uint32), stacked
    (final, totals), outputs = lax.scan(turn, start, inputs, scan.length, scan.reverse, scan.unroll)
    results = [*final, *outputs]
    for place in to_stack:
        viewers[place].whole(results[place])
    return [totals.get(place, x) for place, x in enumerate(results)]


def _is_wide(dtype: Any) -> bool:
    return bool(jnp.finfo(dtype).bits >= 32)
