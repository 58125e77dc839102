"""Several runs of one jaxpr side by side, in one compiled program.

Each value is a tuple with an array for each run, so a hook can compare the runs at any operation
and keep one number of it. No intermediate array has to leave the device, or outlive its use.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.nodes import Value
from jaxguard._ir.obstacles import without_dead_code
from jaxguard.checks._analyses import ops
from jaxguard.probes._tapping import Site, Tap, Tapping, has_equation, site_of
from jaxguard.probes._widening import bind_wide, widened

Runs: TypeAlias = tuple[Any, ...]
"""One value in each of the runs."""
Reader: TypeAlias = Callable[[Runs], Any]
Editor: TypeAlias = Callable[[list[Runs]], Sequence[Runs]]

_FIRST = operator.itemgetter(0)
_REFERENCES = primitives.of_kind(primitives.Kind.REFERENCE)


class Lockstep(Tapping[Runs]):
    """Runs a jaxpr on several sets of inputs. All take the branches and turns of the first.

    Args:
        wide: For each run, whether it computes in float32 where the jaxpr has a narrower float.
    """

    def __init__(self, *wide: bool) -> None:
        super().__init__()
        self._wide = wide
        self._readers: dict[Site, list[tuple[Hashable, Tap, Reader]]] = defaultdict(list)
        self._before: dict[Site, list[Editor]] = defaultdict(list)
        self._after: dict[Site, list[Editor]] = defaultdict(list)

    def tap(self, value: Value, read: Reader = _FIRST, name: Hashable = None) -> None:
        """Keep what `read` makes of `value`: by default the first run's array, under `value`."""
        tap = Tap.of(value)
        self._readers[tap.site].append((name or value, tap, read))

    def edit_operands(self, value: Value, edit: Editor) -> None:
        """Change what the operation that gives `value` reads."""
        self._before[site_of(value)].append(edit)

    def edit_results(self, value: Value, edit: Editor) -> None:
        self._after[site_of(value)].append(edit)

    def start(self, body: Body, *inputs: Sequence[Any]) -> list[Runs]:
        """The results, for a list of inputs for each run. A reference is given by what it holds."""
        jaxpr = body.jaxpr
        consts = [
            self._own(var.aval, (data[...],) * len(inputs)) if isinstance(data, jax.Ref) else data
            for var, data in zip(jaxpr.constvars, body.consts, strict=True)
        ]
        given = zip(jaxpr.invars, zip(*inputs, strict=True), strict=True)
        return self.run(Body(jaxpr, consts), [self._own(var.aval, runs) for var, runs in given])

    def _own(self, aval: Any, runs: Runs) -> Runs:
        runs = self._widen(runs)
        # The caller's reference stays as it is, since each run writes to a new one.
        return tuple(map(jax.new_ref, runs)) if isinstance(aval, jax.ref.AbstractRef) else runs

    def _widen(self, runs: Runs) -> Runs:
        pairs = zip(runs, self._wide, strict=True)
        return tuple(widened(array) if is_wide else array for array, is_wide in pairs)

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> Runs:
        if isinstance(data, tuple):  # `start` made it.
            return data
        if ops.is_half(getattr(aval, "dtype", None)):
            data = jnp.asarray(data, aval.dtype)  # A literal may be a Python number.
        return self._widen((data,) * len(self._wide))

    def shared(self, value: Runs) -> Any:
        return value[0]

    def equation(self, eqn: JaxprEqn, operands: list[Runs]) -> Sequence[Runs]:
        site = self.site(eqn)
        for edit in self._before.get(site, ()):
            operands = list(edit(operands))
        results = super().equation(eqn, operands)
        for edit in self._after.get(site, ()):
            results = edit(list(results))
        for name, tap, read in self._readers.get(site, ()):
            self.keep(name, read((operands if tap.is_operand else results)[tap.place]))
        return results

    def primitive(self, eqn: JaxprEqn, operands: list[Runs]) -> Sequence[Runs]:
        bind, can_share = super().primitive, versions.primitive_name(eqn) not in _REFERENCES
        results: list[Sequence[Any]] = []
        for run, is_wide in enumerate(self._wide):
            own = [operand[run] for operand in operands]
            # Until the runs part, one computation serves them all.
            is_same = all(operand[run] is operand[0] for operand in operands)
            if run and is_same and can_share and is_wide == self._wide[0]:
                results.append(results[0])
            else:
                results.append(bind_wide(bind, eqn, own) if is_wide else bind(eqn, own))
        return list(zip(*results, strict=True))


def as_in_the_first(values: list[Runs]) -> list[Runs]:
    """An editor that gives every run what the first one has."""
    return [(runs[0],) * len(runs) for runs in values]


def pruned(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn` without what its results do not need, which may have no derivative."""
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    body, structure = without_dead_code(Body.of(jaxpr)), jax.tree.structure(results)

    def run(*args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(body.jaxpr, body.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return run


class Movement(NamedTuple):
    """How far a value of a second run is from that of a first.

    Attributes:
        size: The norm of the difference, over the norm of the first.
        share: The share of the entries that differ.
    """

    value: Value
    size: float
    share: float


def movements(
    body: Body, first: Sequence[Any], second: Sequence[Any], values: Iterable[Value]
) -> list[Movement]:
    """Those of `values`, of the graph of `body`, that differ between two runs, in program order."""
    watched = sorted(filter(_is_comparable, values), key=operator.attrgetter("order"))

    def compare(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        lockstep = Lockstep(False, False)
        for value in watched:
            lockstep.tap(value, _difference)
        lockstep.start(body, first, second)
        kept = lockstep.kept
        return [kept.get(value, jnp.zeros(4)).reshape(-1, 4).sum(0) for value in watched]

    found = []
    for value, sums in zip(watched, jax.device_get(jax.jit(compare)(first, second)), strict=True):
        squares, scale, moved, count = map(float, sums)
        if moved:
            size = np.sqrt(squares / scale) if scale else np.inf
            found.append(Movement(value, float(size), moved / count))
    return found


def _is_comparable(value: Value) -> bool:
    if not has_equation(value) or value.dtype is None:
        return False
    return value.dtype == bool or jax.dtypes.issubdtype(value.dtype, jnp.number)


def _difference(runs: Runs) -> Any:
    first, second = map(jnp.asarray, runs)
    moved = differs(first, second)
    gap = jnp.where(moved, _finite(second) - _finite(first), 0)
    sums = [jnp.sum(abs(gap) ** 2), jnp.sum(abs(_finite(first)) ** 2), moved.sum(), first.size]
    return jnp.stack([jnp.asarray(total, jnp.float32) for total in sums])


def differs(first: Any, second: Any) -> Any:
    """Where two arrays are not the same. Here a NaN equals a NaN."""
    return (first != second) & ((first == first) | (second == second))


def _finite(array: Any) -> Any:
    wide = array if jnp.iscomplexobj(array) else array.astype(jnp.float32)
    return jnp.where(jnp.isfinite(wide), wide, 0)
