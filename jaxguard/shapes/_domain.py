"""The arguments for which a table holds. They can be stored and checked without the function."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
from jax import export

from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.paths import named_leaves
from jaxguard._core.sizes import Expression, expression
from jaxguard._core.spec import Range, match_shapes, stored_size
from jaxguard.shapes._findings import GuardFinding, ShapeFinding
from jaxguard.shapes._sizes.conditions import RELATIONS, split_comparison

FORMAT = "jaxguard-domain"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on the names of the specs. It prints as that condition.

    A guard that says just what a failed check asks for is exact: other sizes fail. Any other may be
    stricter than needed, so it is broken on purpose at a few sizes, and marked `sufficient_only` if
    the function still traces. That is evidence and not proof. Size 1 is not tried, since it
    broadcasts against anything.

    Attributes:
        condition: Such as `m == n`, `d % 4 == 0` or `n >= 4`.
        source: The line that needs it.
        sufficient_only: Whether the function may also take sizes of 2 or more that break it.
    """

    condition: str
    source: Source | None
    sufficient_only: bool = False

    def __str__(self) -> str:
        return self.condition


@dataclasses.dataclass(frozen=True)
class _GuardTest:
    """A guard as it is evaluated. Stored text is never multiplied out, which could take long."""

    left: Expression
    relation: str
    right: Expression

    @classmethod
    def parse(cls, text: str) -> Self:
        left, relation, right = split_comparison(text)
        return cls(expression(left), relation, expression(right))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.left.names + self.right.names))

    def holds(self, values: Mapping[str, int]) -> bool:
        try:
            sides = self.left.evaluate(values), self.right.evaluate(values)
        except ZeroDivisionError:
            return False
        return bool(RELATIONS[self.relation](*sides))


@dataclasses.dataclass(frozen=True)
class Domain:
    """Specs and guards. It answers for a call without tracing, and can be stored as JSON.

    Attributes:
        positional: What the function calls its positional arguments.
        dynamic: The names of the arguments that are not static.
        arrays: The dtype and the axes of each traced leaf, by path.
        static: A description of each other leaf, by path.
        ranges: Those of the specs.
        guards: The inferred conditions.
        structure: The arguments' pytree, with its static fields. It is not stored.
    """

    positional: tuple[str, ...]
    dynamic: tuple[str, ...]
    arrays: Mapping[str, tuple[str, tuple[int | str, ...]]]
    static: Mapping[str, str]
    ranges: tuple[Range, ...]
    guards: tuple[Guard, ...]
    structure: Any = dataclasses.field(default=None, compare=False, repr=False)

    def accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether these arguments fit the specs and meet the guards."""
        return next(self._violations(args, kwargs), None) is None

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Raise `constraint_violation` for all that `accepts` objects to."""
        raise_findings(list(self._violations(args, kwargs)))

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        spare = (f"args[{index}]" for index in range(len(self.positional), len(args)))
        return dict(zip((*self.positional, *spare), args, strict=False), **kwargs)

    def to_json(self) -> str:
        fields = dataclasses.asdict(dataclasses.replace(self, structure=None))
        del fields["structure"]
        return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote, in this release or an earlier one, or raise `ValueError`."""
        # Only here, since every check imports this module and few read a domain.
        from jaxguard.shapes._stored import read_domain

        try:
            return cls._from_stored(read_domain(text, FORMAT, VERSION))
        except ValueError as error:
            raise ValueError(f"this is not the text of a stored domain: {error}") from None

    @classmethod
    def _from_stored(cls, stored: Any) -> Self:
        names: set[str] = set()
        for path, (_, axes) in stored.arrays.items():
            with _naming(f"the axes of {path!r}"):
                names.update(name for axis in axes for name in expression(str(axis)).names)
        for guard in stored.guards:
            with _naming(f"the guard {guard.condition!r:.200}"):
                if unknown := set(_GuardTest.parse(guard.condition).names) - names:
                    raise ValueError(f"no argument has the size {unknown.pop()!r}")
        guards = tuple(
            Guard(g.condition, _source(g.source), g.sufficient_only) for g in stored.guards
        )
        fields = stored.positional, stored.dynamic, stored.arrays, stored.static, stored.ranges
        return cls(*fields, guards)

    @functools.cached_property
    def _conditions(self) -> list[_GuardTest]:
        return [_GuardTest.parse(guard.condition) for guard in self.guards]

    @functools.cached_property
    def _paths(self) -> list[str]:
        """The paths of `structure`'s leaves. A call with that structure need not find its own."""
        return list(leaves_by_path(self.structure.unflatten([0] * self.structure.num_leaves)))

    def _violations(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Finding]:
        arguments = self.by_name(args, kwargs)
        flat, structure = jax.tree.flatten(arguments)
        if self.structure is not None and structure == self.structure:
            leaves = dict(zip(self._paths, flat, strict=True))
        else:
            leaves = leaves_by_path(arguments)
            if misfits := list(self._misfits_of_structure(leaves)):
                yield from (_misfit(*misfit) for misfit in misfits)
                return
        shapes, misfits = self._symbolic_shapes(leaves)
        values, mismatches = match_shapes(shapes, self.ranges)
        yield from (_misfit(*misfit) for misfit in misfits + mismatches)
        for guard, condition in zip(self.guards, self._conditions, strict=True):
            if all(name in values for name in condition.names) and not condition.holds(values):
                yield _broken(guard, {name: values[name] for name in condition.names})

    def _misfits_of_structure(self, leaves: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        known = {**self.arrays, **self.static}
        yield from ((path, "it is missing") for path in known if path not in leaves)
        yield from ((path, "there was no such leaf") for path in leaves if path not in known)
        if self.structure is not None and known.keys() == leaves.keys():
            yield "the arguments", "their containers or static fields differ"

    def _symbolic_shapes(self, leaves: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The shapes that are left to match, and the misfits in dtypes and static leaves."""
        shapes, misfits = [], []
        for path, expected in self.static.items():
            if (found := describe_static(leaves[path])) != expected:
                misfits.append((path, f"it is {found}, not {expected}"))
        for path, (dtype, axes) in self.arrays.items():
            found, shape = _dtype_and_shape(leaves[path])
            if found != dtype:
                misfits.append((path, f"the dtype is {found}, not {dtype}"))
            if shape != axes:
                shapes.append((path, axes, _concrete(path, shape)))
        return shapes, misfits


def _source(stored: Any) -> Source | None:
    return Source(stored.file, stored.line, stored.function) if stored else None


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{error}, in {place}") from None


def leaves_by_path(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of named arguments, in the order in which JAX flattens that dict."""
    return dict(leaf for name in sorted(arguments) for leaf in named_leaves(arguments[name], name))


def describe_static(value: Any) -> str:
    """Text that is the same for an equal value in another process."""
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: Any, x64: bool) -> str:
    return str(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))


def _dtype_and_shape(leaf: Any) -> tuple[str, tuple[Any, ...]]:
    if isinstance(leaf, int | float | complex):
        leaf = jax.typeof(leaf)
    if not hasattr(leaf, "dtype"):
        return type(leaf).__name__, ()
    return _dtype_name(leaf.dtype, jax.enable_x64.value), leaf.shape


def _concrete(path: str, shape: Sequence[Any]) -> list[int]:
    sizes = list(map(stored_size, shape))
    if any(size is None or export.is_symbolic_dim(size) for size in sizes):
        raise TypeError(f"guards are checked on concrete sizes, but {path} has the shape {shape}")
    return sizes  # type: ignore[return-value]


def _misfit(path: str, reason: str) -> Finding:
    message = f"{path} does not fit what was traced: {reason}"
    return ShapeFinding(kind=ShapeGuardKind.CONSTRAINT_VIOLATION, message=message, path=path)


def _broken(guard: Guard, values: Mapping[str, int]) -> Finding:
    sizes = " and ".join(f"{name} is {value}" for name, value in values.items())
    caveat = "the guard is only sufficient: the function may take these sizes in another trace"
    return GuardFinding(
        kind=ShapeGuardKind.CONSTRAINT_VIOLATION,
        message=f"this line needs {guard}, but {sizes}",
        source=guard.source,
        notes=(caveat,) if guard.sufficient_only else (),
        condition=guard.condition,
    )
