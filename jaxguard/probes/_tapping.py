"""Running a jaxpr again inside a jit: without its callbacks and donations, and with taps.

A tap is an array that a hook keeps. It leaves loops, branches and shard_maps as a further result,
so it needs no callback, and XLA drops whatever no tap or result needs.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxguard._core import versions
from jaxguard._core.markers import marker_p
from jaxguard._ir import primitives
from jaxguard._ir.control import Cond, Enclosing, Scan, ShardMap, While, inner_jaxprs, walk
from jaxguard._ir.evaluator import Evaluator, where_leading
from jaxguard._ir.nodes import Operation, Value, Wire
from jaxguard._ir.primitives import Kind

V = TypeVar("V")

Site: TypeAlias = tuple[int, ...]
"""One place where an equation runs. A jaxpr that is called twice has two for each equation."""

CALLBACKS = frozenset({"pure_callback", "io_callback", "buffer_callback"})
_UNHEARD = CALLBACKS | {"debug_callback", "debug_print", "inspect_sharding", "check"}
# The graph gives these other operands and results than their equations have.
_REWIRED = primitives.of_kind(Kind.REFERENCE) | {"input", "constant"}


@contextlib.contextmanager
def experimenting() -> Iterator[None]:
    """Experiments make NaNs and move data on purpose, whatever the function itself may do."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def site_of(operation: Operation) -> Site:
    return _site(operation.scope.enclosing, operation.eqn)


def _site(enclosing: Enclosing, eqn: JaxprEqn | None) -> Site:
    return (*map(id, enclosing), id(eqn))


def has_equation(value: Value) -> bool:
    """Whether an evaluator meets `value` as the result of an equation."""
    return not isinstance(value, Wire) and value.op not in _REWIRED


class Tap(NamedTuple):
    """Where an evaluator meets a value of the graph: among an equation's results or operands."""

    site: Site
    place: int
    is_operand: bool = False

    @classmethod
    def of(cls, value: Value) -> "Tap":
        if has_equation(value):
            return cls(site_of(value), value.operation.results.index(value))
        for user in filter(has_equation, value.users):
            return cls(site_of(user), list(user.inputs).index(value), is_operand=True)
        if isinstance(value, Wire):  # It only leaves control flow, so take it inside.
            return cls.of(value.inputs[-1])
        raise LookupError(f"no equation gives or reads this {value}")


class Tapping(Evaluator[V]):
    """An evaluator whose hooks can `keep` arrays, and which leaves out every callback.

    Its values may be any pytrees of arrays. What is kept in a scan or a shard_map gains a leading
    axis. A while gives that of its last turn, and a branch that is not taken gives zeros.

    Attributes:
        unheard: The primitives that do not run. Zeros stand for their results.
    """

    unheard: frozenset[str] = _UNHEARD

    def __init__(self) -> None:
        # JAX sorts the keys of a dict, so the taps go by number while they travel.
        self._numbers: dict[Hashable, int] = {}
        self._kept: dict[int, Any] = {}

    def site(self, eqn: JaxprEqn) -> Site:
        return _site(self.enclosing, eqn)

    def keep(self, name: Hashable, arrays: Any) -> None:
        self._kept[self._numbers.setdefault(name, len(self._numbers))] = arrays

    @property
    def kept(self) -> dict[Any, Any]:
        """After a run, all that was kept, by name."""
        return {name: self._kept[n] for name, n in self._numbers.items() if n in self._kept}

    def primitive(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        if eqn.primitive is marker_p:  # Compiling one would tell whoever listens for its tag.
            return operands[:1]
        if self._calls_back(eqn):
            zeros: list[Any] = [_zeros(var.aval) for var in eqn.outvars]
            return zeros
        return super().primitive(eqn, operands)

    def _calls_back(self, eqn: JaxprEqn) -> bool:
        name = versions.primitive_name(eqn)
        if name in self.unheard:
            return True
        if not eqn.effects:
            return False
        inside = (inner for jaxpr in inner_jaxprs(eqn) for inner, _ in walk(jaxpr))
        return any(versions.primitive_name(inner) in self.unheard for inner in inside)

    def shared(self, value: V) -> Any:
        """The array that decides a branch or a loop."""
        return value

    def _keeping(self, run: Callable[..., list[V]], *args: Any) -> tuple[list[V], dict[int, Any]]:
        """The results of an inner jaxpr, and what was kept in it."""
        outer, self._kept = self._kept, {}
        try:
            return run(*args), self._kept
        finally:
            self._kept = outer

    def scan(self, scan: Scan, operands: list[V]) -> Sequence[V]:
        consts, initial, stacked = scan.split(operands)

        def turn(carry: list[V], slices: list[V]) -> tuple[list[V], Any]:
            results, kept = self._keeping(self.run, scan.body, [*consts, *carry, *slices])
            return results[: scan.num_carry], (results[scan.num_carry :], kept)

        final, (outputs, kept) = lax.scan(turn, initial, stacked, scan.length, scan.reverse)
        self._kept |= kept
        return [*final, *outputs]

    def cond(self, cond: Cond, operands: list[V]) -> Sequence[V]:
        index, *passed = operands
        # Every branch must give every tap, so each is traced first. The jit saves a second trace.
        branches = [
            jax.jit(functools.partial(self._keeping, self.run, body, passed))
            for body in cond.branches
        ]
        blanks: dict[int, Any] = {}
        for branch in branches:
            blanks |= blank_taps(branch)

        def filled(branch: Any) -> Any:
            results, kept = branch()
            return results, blanks | kept

        whole = [functools.partial(filled, branch) for branch in branches]
        if platforms := self.enclosing[-1].params.get("branches_platforms"):
            named = {
                name: branch
                for names, branch in zip(platforms, whole, strict=True)
                for name in names or ["default"]
            }
            results, kept = lax.platform_dependent(**named)
        else:
            results, kept = lax.switch(self.shared(index), whole)
        self._kept |= kept
        return list(results)

    def while_loop(self, loop: While, operands: list[V]) -> Sequence[V]:
        cond_consts, body_consts, initial = loop.split(operands)

        def goes_on(carry: list[V]) -> Any:
            (answer,), _ = self._keeping(self.run, loop.cond, [*cond_consts, *carry])
            return self.shared(answer)

        @jax.jit
        def turn(carry: list[V]) -> Any:
            results, kept = self._keeping(self.run, loop.body, [*body_consts, *carry])
            if loop.cond.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
                results = jax.tree.map(
                    functools.partial(where_leading, goes_on(carry)), results, carry
                )
            return results, kept

        final, kept = lax.while_loop(
            lambda both: jnp.any(goes_on(both[0])),
            lambda both: turn(both[0]),
            (initial, blank_taps(turn, initial)),
        )
        self._kept |= kept
        return list(final)

    def shard_map(self, call: ShardMap, operands: list[V]) -> Sequence[V]:
        def on_each(*shards: V) -> Any:
            results, kept = self._keeping(self.run, call.body, shards)
            return tuple(results), jax.tree.map(lambda array: jnp.asarray(array)[None], kept)

        mapped: Any = jax.shard_map(
            on_each,
            mesh=call.mesh,
            in_specs=call.in_specs,
            out_specs=(call.out_specs, PartitionSpec(call.axes)),
            axis_names=frozenset(call.axes),
            check_vma=call.is_checked,
        )
        results, kept = mapped(*operands)
        self._kept |= kept
        return list(results)


def blank_taps(jitted: Any, *args: Any) -> dict[int, Any]:
    """Zeros in the place of the taps that are the second result of a jitted function."""
    traced = jitted.trace(*args)
    _, avals = traced.out_tree.unflatten(traced.jaxpr.out_avals)
    return dict(jax.tree.map(_zeros, avals))


def _zeros(aval: Any) -> Any:
    # Unlike `jnp.zeros`, this keeps the sharding, and the mesh axes that the value varies over.
    return ad.instantiate_zeros(ad.Zero(aval))
