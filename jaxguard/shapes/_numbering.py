"""The values of a jaxpr, numbered, with what is known of each."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard._core.findings import Finding, Source
from jaxguard._core.meta import Extent, Size, TensorMeta, UpperBound
from jaxguard._core.source import equation_source
from jaxguard._core.spec import UNKNOWN_PREFIX, size_names, symbolic
from jaxguard._ir.control import Enclosing, walk
from jaxguard.shapes._padding.flow import PaddingFlow, has_padding


@dataclasses.dataclass(frozen=True)
class Local:
    """An input, or a result of `eqn`."""

    atom: Any
    eqn: JaxprEqn | None = None
    enclosing: Enclosing = ()

    @property
    def source(self) -> Source | None:
        return equation_source(self.eqn, *self.enclosing) if self.eqn else None


class Numbering:
    """`values` has the inputs, then the results of each equation, nested ones included.

    Args:
        body: The jaxpr.
        arguments: The specs of its inputs, if there are any.
        rename: Gives a size of the jaxpr as a spec would hold it.
    """

    def __init__(
        self,
        body: Body,
        arguments: Sequence[Any] = (),
        rename: Callable[[Size], Size] = lambda size: symbolic(str(size)),
    ) -> None:
        self._body, self._rename = body, functools.cache(rename)
        self.values = [Local(var) for var in body.jaxpr.invars]
        for eqn, enclosing in walk(body.jaxpr):
            self.values += [Local(var, eqn, enclosing) for var in eqn.outvars]
        is_padded = has_padding(body, arguments)
        self._flow = PaddingFlow.over(body, arguments) if is_padded else PaddingFlow()

    def findings(self) -> list[Finding]:
        return self._flow.findings()

    def results(self) -> list[Local]:
        by_atom = {id(value.atom): value for value in self.values}
        return [by_atom.get(id(atom), Local(atom)) for atom in self._body.jaxpr.outvars]

    def named(self) -> Iterator[tuple[str, Local]]:
        """The values that `observe` named."""
        for tag, value in self._markers():
            if isinstance(tag, markers.Named):
                yield tag.name, value

    def metadata(self, value: Local) -> TensorMeta | None:
        """`None` for a value that is no array, such as a token."""
        aval = value.atom.aval
        if not isinstance(aval, jax.core.ShapedArray):
            return None
        # A literal cannot be hashed, and has no padding.
        fact = self._flow.facts.get(value.atom) if value.atom.__hash__ else None
        extents = fact.extents(aval.shape) if fact else aval.shape
        return dataclasses.replace(TensorMeta.of(aval), shape=tuple(map(self._extent, extents)))

    def _markers(self) -> Iterator[tuple[markers.Tag, Local]]:
        for value in self.values:
            eqn = value.eqn
            if eqn and eqn.primitive is markers.marker_p and eqn.params["phase"] == "value":
                yield eqn.params["tag"], value

    def _extent(self, extent: Extent) -> Extent:
        if isinstance(extent, UpperBound):
            size = self._extent(extent.size)
            return None if size is None else UpperBound(size)
        if extent is None or isinstance(extent, int):
            return extent
        size = self._rename(extent)
        is_unknown = any(name.startswith(UNKNOWN_PREFIX) for name in size_names([size]))
        return None if is_unknown else size
