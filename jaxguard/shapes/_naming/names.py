"""The names that contracts have bound, and the disagreements among them."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax.numpy as jnp

from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.meta import Size, TensorMeta
from jaxguard._core.sizes import Bindings, Claim, expression
from jaxguard.shapes._findings import ContractFinding
from jaxguard.shapes._naming.notation import AxisWord, line_up, parse_axes


@dataclasses.dataclass(frozen=True)
class Contract:
    """What one `expect` asks of one leaf."""

    path: str
    meta: TensorMeta
    axes: str
    source: Source | None


@dataclasses.dataclass(frozen=True)
class _AxisPlace:
    description: str
    source: Source | None
    contract: Contract | None = None


@dataclasses.dataclass(frozen=True)
class _VariadicSizes:
    """The sizes of a `*name` or a `?name`."""

    sizes: tuple[Size, ...]
    broadcasts: bool
    place: _AxisPlace


class Names:
    """Each name keeps the value that it was first seen with."""

    def __init__(self) -> None:
        self._bindings: Bindings[_AxisPlace] = Bindings(lowest=0)
        self._variadic: dict[tuple[str, str | None], _VariadicSizes] = {}

    def give(self, name: str, size: Size, source: Source | None) -> list[Finding]:
        """Bind a name to a size that the caller knows."""
        place = _AxisPlace(f"the keyword {name}", source)
        return list(self._claim(Claim(expression(name), size, place)))

    def hold(self, contract: Contract) -> list[Finding]:
        """Bind the contract's new names, and give all the ways in which it is broken."""
        path, meta = contract.path, contract.meta
        lined_up = line_up(parse_axes(contract.axes), meta.shape)
        if lined_up is None:
            place = _AxisPlace(path, contract.source, contract)
            return [_violation(place, f"has rank {meta.ndim}, unlike {contract.axes!r}", ())]
        findings: list[Finding] = []
        for axis, index, sizes in lined_up:
            if axis.size is None:  # `_` and `...` match anything.
                continue
            if axis.broadcasts and not axis.variadic and sizes == (1,):  # `#n` also matches 1.
                continue
            where = path if axis.variadic else f"axis {index} of {path}"
            place = _AxisPlace(where, contract.source, contract)
            if axis.variadic or axis.per_leaf:
                key = (axis.size.text, path if axis.per_leaf else None)
                seen = _VariadicSizes(sizes, axis.broadcasts, place)
                findings += self._match_variadic(key, axis, seen)
            else:
                findings += self._claim(Claim(axis.size, sizes[0], place))
        return findings

    def _claim(self, claim: Claim[_AxisPlace]) -> Iterator[Finding]:
        bindings = self._bindings
        bindings.add(claim)
        while bindings.broken:
            broken = bindings.broken.pop(0)
            names = (name for name in broken.declared.names if name in bindings.origins)
            causes = [(f"{n} is {bindings.values[n]}", bindings.origins[n].place) for n in names]
            yield _violation(broken.place, bindings.explain(broken), causes)

    def _match_variadic(
        self, key: tuple[str, str | None], axis: AxisWord, seen: _VariadicSizes
    ) -> Iterator[Finding]:
        known = self._variadic.setdefault(key, seen)
        if (sizes := _common_sizes(known, seen)) is None:
            value = f"{'*' if axis.variadic else '?'}{key[0]} is {list(known.sizes)}"
            problem = f"has the sizes {list(seen.sizes)}, but {value}"
            yield _violation(seen.place, problem, [(value, known.place)])
        elif known.broadcasts:
            self._variadic[key] = dataclasses.replace(seen, sizes=sizes)


def _common_sizes(*uses: _VariadicSizes) -> tuple[Size, ...] | None:
    """What the uses of one name broadcast to. A use without `#` must have just those sizes."""
    try:
        sizes: tuple[Size, ...] = jnp.broadcast_shapes(*(use.sizes for use in uses))
    except ValueError:
        return None
    return sizes if all(use.broadcasts or use.sizes == sizes for use in uses) else None


def _violation(
    place: _AxisPlace, problem: str, causes: Iterable[tuple[str, _AxisPlace]]
) -> Finding:
    contract, causes = place.contract, list(causes)
    notes = [
        f"{value} by {cause.description}" + (f", at {cause.source}" if cause.source else "")
        for value, cause in causes
    ]
    if contract:
        notes.insert(0, f"{contract.path} is {contract.meta}, and should be {contract.axes!r}")
    return ContractFinding(
        kind=ShapeGuardKind.CONSTRAINT_VIOLATION,
        message=f"{place.description} {problem}",
        path=contract.path if contract else None,
        source=place.source,
        notes=tuple(notes),
        help="if the sizes may differ, use another name or `local_names()`" if causes else None,
        bound_at=tuple(cause.source for _, cause in causes if cause.source),
    )
