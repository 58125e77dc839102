"""One exported trace for all the sizes that the guards admit."""

import dataclasses
import functools
from typing import Any

import jax
from jax import export

from jaxguard._core.paths import leaf_path, named_arguments
from jaxguard._core.spec import with_sizes
from jaxguard.shapes._domain import Domain
from jaxguard.shapes._guards.attempts import SymbolicCall
from jaxguard.shapes._guards.questions import Questions
from jaxguard.shapes._sizes.assumptions import Assumptions


@dataclasses.dataclass(frozen=True)
class GuardedExport:
    """An exported function behind its guards.

    To store it, keep `exported.serialize()` and `domain.to_json()`.
    """

    exported: export.Exported
    domain: Domain

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it as the function was called. Other sizes get `constraint_violation`."""
        self.domain.check(*args, **kwargs)
        return self.exported.call(*_traced_parts(self.domain.by_name(args, kwargs), self.domain))


@dataclasses.dataclass(frozen=True)
class Exporter:
    """A call, with all that its sizes are known to meet."""

    call: SymbolicCall
    domain: Domain
    assumed: Assumptions

    @functools.cached_property
    def _for_export(self) -> Assumptions:
        return Assumptions(self.assumed.names, self.assumed.conditions, for_export=True)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Each argument by name, with `ShapeDtypeStruct`s in a scope that holds the guards."""
        sizes = self._for_export.sizes
        arguments = dict(named_arguments(self.call.fn, self.call.args, self.call.kwargs))
        return {name: with_sizes(value, sizes) for name, value in arguments.items()}

    def export(self, **options: Any) -> GuardedExport:
        arguments, domain = self.arguments, self.domain

        def exported(*dynamic: Any) -> Any:
            given = dict(arguments)
            for name, traced in zip(domain.dynamic, dynamic, strict=True):
                given[name] = _with_static_leaves(traced, arguments[name])
            positional = [given.pop(name) for name in domain.positional]
            return self.call.fn(*positional, **given)

        exported.__name__ = getattr(self.call.fn, "__name__", exported.__name__)
        specs = _traced_parts(arguments, domain)
        with Questions(self._for_export).overhearing(), self.call.running():
            return GuardedExport(export.export(jax.jit(exported), **options)(*specs), domain)


def _with_static_leaves(traced: Any, example: Any) -> Any:
    """Undo `_traced_parts`: each `None` gets the example's static leaf back."""
    return jax.tree.map(lambda static, leaf: static if leaf is None else leaf, example, traced)


def _traced_parts(arguments: dict[str, Any], domain: Domain) -> list[Any]:
    """The arguments that are not static, with `None` for their static leaves."""

    def traced(name: str) -> Any:
        return jax.tree.map_with_path(
            lambda keys, leaf: None if leaf_path(name, keys) in domain.static else leaf,
            arguments[name],
        )

    if not domain.static:
        return [arguments[name] for name in domain.dynamic]
    return [traced(name) for name in domain.dynamic]
