"""The shape table: what is known of each value, by key."""

import html
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxguard._core.body import Body
from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.meta import Size, TensorMeta
from jaxguard._core.rendering import printable
from jaxguard._core.report import Report
from jaxguard._core.source import caller_source
from jaxguard.shapes._domain import Domain, Guard
from jaxguard.shapes._exporting import Exporter, GuardedExport
from jaxguard.shapes._findings import KeyFinding, LocalFinding, ShapeFinding
from jaxguard.shapes._numbering import Local, Numbering

_MOST_PRINTED_LOCALS = 40


class ShapeTable:
    """The dtype and extents of values. `infer_shapes` fills one; `ShapeTable()` is empty.

    An `int` key is the local id of a value in the attached graph. Any other key is an argument's
    path, a result's path, a name given by `observe`, or whatever was inserted.

    >>> table = ShapeTable()
    >>> table.insert("cache", np.zeros((2, 8), "float32"))
    >>> table.shape("cache"), table.get_shape("other")
    ((2, 8), None)
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[TensorMeta, Source | None]] = {}
        self._graph: Numbering | None = None
        self._exporter: Exporter | None = None

    @classmethod
    def _inferred(
        cls, graph: Numbering, named: Sequence[tuple[str, Local]], exporter: Exporter
    ) -> "ShapeTable":
        table = cls()
        table._graph, table._exporter = graph, exporter
        repeats: dict[str, int] = {}
        for name, value in named:
            repeats[name] = repeats.get(name, 0) + 1
            if meta := graph.metadata(value):
                key = name if repeats[name] == 1 else f"{name}#{repeats[name]}"
                table._entries[key] = meta, value.source
        return table

    def insert(self, key: Hashable, value: Any) -> None:
        """Record a spec, or an array's description, under a key that is no local id."""
        if _is_local(key):
            raise TypeError(f"{key} is a local id, whose metadata comes from the attached graph")
        self._entries[key] = TensorMeta.of(value), caller_source()

    def attach(self, graph: Any) -> None:
        """Make local ids refer to the values of `graph`, a jaxpr as `jax.make_jaxpr` gives."""
        body = Body.of(graph)
        if not hasattr(body.jaxpr, "eqns"):
            body = Body.of(body.jaxpr)  # The result of `jax.jit(f).trace` holds a closed jaxpr.
        if not hasattr(body.jaxpr, "eqns"):
            raise TypeError(f"a graph is a jaxpr, not a {type(graph).__name__}")
        self._graph = Numbering(body)

    def keys(self) -> list[Hashable]:
        """All keys but the local ids."""
        return list(self._entries)

    @property
    def local_ids(self) -> range:
        return range(len(self._graph.values) if self._graph else 0)

    def metadata(self, key: Hashable) -> TensorMeta:
        """What is known of a value.

        Raises:
            ShapeGuardError: `local_without_attached_graph`, `local_out_of_bounds` or
                `missing_metadata`, in that order.
        """
        found = self._look_up(key)
        if isinstance(found, ShapeFinding):
            raise_findings([found])
        return cast(TensorMeta, found)

    def shape(self, key: Hashable) -> tuple[Size, ...]:
        """A value's exact sizes. Fails as `metadata` does, and then with `non_exact_shape`."""
        meta = self.metadata(key)
        if not meta.is_exact:
            message = f"{key!r} is {meta}, which is not exact"
            raise_findings([_key_finding(ShapeGuardKind.NON_EXACT_SHAPE, key, message)])
        return meta.shape

    def get_metadata(self, key: Hashable) -> TensorMeta | None:
        """`metadata`, or `None` where that raises."""
        found = self._look_up(key)
        return None if isinstance(found, ShapeFinding) else found

    def get_shape(self, key: Hashable) -> tuple[Size, ...] | None:
        """`shape`, or `None` where that raises."""
        meta = self.get_metadata(key)
        return meta.shape if meta and meta.is_exact else None

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The conditions under which the table holds, in the order in which the code needs them."""
        return self._exporter.domain.guards if self._exporter else ()

    @property
    def domain(self) -> Domain:
        """The specs and the guards, which can be stored."""
        return self._inference.domain

    @property
    def report(self) -> Report:
        """The warnings about padding."""
        return Report(self._graph.findings() if self._graph else ())

    def accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether the table holds for a call with these arguments. Nothing is traced.

        It also compares the dtypes, the pytree and the static arguments with those that were
        traced.
        """
        return self.domain.accepts(*args, **kwargs)

    def symbolic_args(self) -> tuple[Any, ...]:
        """The arguments for `jax.export.export(...)`, with the guards as their constraints.

        With these in place of `export`, NumPy weights cannot be sliced by a named size, and JAX may
        miss an equality of two sums that `export` proves.
        """
        return tuple(self._inference.arguments[name] for name in self.domain.positional)

    def symbolic_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that go with `symbolic_args`."""
        return {name: self._inference.arguments[name] for name in self._inference.call.kwargs}

    def export(self, **options: Any) -> GuardedExport:
        """Export the function once for all accepted sizes. `options` go to `jax.export.export`."""
        return self._inference.export(**options)

    def format(self, *, local_values: bool = True) -> str:
        """The table as text, with its guards and warnings."""
        rows = [(str(key), str(meta), _line(at)) for key, (meta, at) in self._entries.items()]
        if local_values:
            rows += self._local_rows()
        parts = [_columns([("key", "type", "source"), *rows])]
        if self.guards:
            parts.append(_columns([("guard", "", "needed at"), *map(_guard_row, self.guards)]))
        return "\n\n".join([*parts, *map(str, self.report.findings)])

    def __repr__(self) -> str:
        return self.format(local_values=len(self.local_ids) <= _MOST_PRINTED_LOCALS)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    @property
    def _inference(self) -> Exporter:
        if self._exporter is None:
            raise ValueError("this table is of no function; `infer_shapes` makes one that is")
        return self._exporter

    def _look_up(self, key: Any) -> TensorMeta | ShapeFinding:
        if not _is_local(key):
            meta = self._entries[key][0] if key in self._entries else None
        elif self._graph is None:
            message = f"the local id {key} needs a graph, and none is attached"
            return _local_finding(ShapeGuardKind.LOCAL_WITHOUT_ATTACHED_GRAPH, key, message)
        elif key not in self.local_ids:
            message = f"the local id {key} is not among the graph's {len(self.local_ids)} values"
            return _local_finding(ShapeGuardKind.LOCAL_OUT_OF_BOUNDS, key, message)
        else:
            meta = self._graph.metadata(self._graph.values[key])
        message = f"there is no metadata for {key!r}"
        return meta or _key_finding(ShapeGuardKind.MISSING_METADATA, key, message)

    def _local_rows(self) -> Iterator[tuple[str, str, str]]:
        for local_id, value in enumerate(self._graph.values if self._graph else ()):
            if value.eqn:
                meta = self.get_metadata(local_id) or value.atom.aval
                yield f"{local_id} ({value.eqn.primitive.name})", str(meta), _line(value.source)


def _is_local(key: Hashable) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _local_finding(kind: ShapeGuardKind, local_id: int, message: str) -> ShapeFinding:
    return LocalFinding(kind=kind, message=message, local_id=local_id, source=caller_source())


def _key_finding(kind: ShapeGuardKind, key: Hashable, message: str) -> ShapeFinding:
    return KeyFinding(kind=kind, message=message, key=key, source=caller_source())


def _guard_row(guard: Guard) -> tuple[str, str, str]:
    caveat = "only sufficient" if guard.sufficient_only else ""
    return guard.condition, caveat, _line(guard.source)


def _line(source: Source | None) -> str:
    return f"{Path(source.file).name}:{source.line} in {source.function}" if source else ""


def _columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
