"""A traced call as the compiler will get it: a jaxpr, its inputs, and the options of its jit."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Source
from jaxguard._core.meta import TensorMeta
from jaxguard._core.tracing import Keys, Leaves, Trace
from jaxguard._ir.graph import Graph


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An input or a result of a step.

    Attributes:
        path: As the user would write it.
        keys: Its key path, which starts with the argument that it belongs to. Empty if none.
        aval: Its whole shape, and its dtype.
        sharding: Where the caller or the jit puts it. `None` leaves that to the compiler.
        is_donated: Whether the jit may overwrite it.
        argument: What the function calls the argument that it belongs to.
    """

    path: str
    keys: Keys
    aval: Any
    sharding: Sharding | None = None
    is_donated: bool = False
    argument: str = ""


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """One program. `inputs` and `results` line up with the `invars` and `outvars` of `body`."""

    name: str
    source: Source | None
    body: Body
    inputs: Sequence[Leaf]
    results: Sequence[Leaf]
    keep_unused: bool = False
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, call: Trace, name: str | None = None, source: Source | None = None) -> Self:
        """If all that was traced is one call of a jit, the step is that jit, with its options."""
        jaxpr = call.body.jaxpr
        inputs = _leaves(call.arguments, jaxpr.invars, list(map(_sharding, call.inputs)))
        results = _leaves(call.results, jaxpr.outvars, [None] * len(jaxpr.outvars))
        step = cls(name or "the function", source, call.body, inputs, results)
        if call.jit_params:
            return step._with_options(call.jit_params)
        if len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name == "jit":
            return step._inside(jaxpr.eqns[0])._with_options(jaxpr.eqns[0].params)
        return step

    def _inside(self, eqn: JaxprEqn) -> Self:
        jaxpr = self.body.jaxpr
        known = dict(zip(jaxpr.invars, self.inputs, strict=True))
        for var, value in zip(jaxpr.constvars, self.body.consts, strict=True):
            known[var] = Leaf("a captured array", (), var.aval, _sharding(value))
        for atom, result in zip(jaxpr.outvars, self.results, strict=True):
            if not isinstance(atom, Literal):
                known.setdefault(atom, result)

        def leaf(atom: Any) -> Leaf:
            found = None if isinstance(atom, Literal) else known.get(atom)
            return found or Leaf("an unnamed array", (), atom.aval)

        return dataclasses.replace(
            self,
            body=Body.of(versions.called_jaxpr(eqn)),
            inputs=list(map(leaf, eqn.invars)),
            results=list(map(leaf, eqn.outvars)),
        )

    def _with_options(self, jit_params: Mapping[str, Any]) -> Self:
        """JAX would ignore the donations and compiler options of a jit inside another."""

        def placed(leaf: Leaf, sharding: Any, is_donated: bool = False) -> Leaf:
            # What the jit leaves open is a placeholder of JAX's, and no `Sharding`.
            sharding = sharding if isinstance(sharding, Sharding) else leaf.sharding
            return dataclasses.replace(leaf, sharding=sharding, is_donated=is_donated)

        donated = jit_params["donated_invars"]
        return dataclasses.replace(
            self,
            inputs=list(map(placed, self.inputs, jit_params["in_shardings"], donated)),
            results=list(map(placed, self.results, jit_params["out_shardings"])),
            keep_unused=jit_params["keep_unused"],
            compiler_options=dict(jit_params["compiler_options_kvs"]),
        )

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.body)

    @property
    def device(self) -> Any:
        """One of the devices that its inputs or results are on, if they say."""
        for leaf in (*self.inputs, *self.results):
            is_abstract = isinstance(getattr(leaf.sharding, "mesh", None), AbstractMesh)
            if leaf.sharding and not is_abstract:
                return next(iter(leaf.sharding.device_set))
        return None

    @property
    def symbolic_input(self) -> Leaf | None:
        """An input of which some size is only a name."""
        for leaf in self.inputs:
            if any(map(jax.export.is_symbolic_dim, leaf.aval.shape)):
                return leaf
        return None


def _leaves(tree: Leaves, atoms: Sequence[Any], shardings: Sequence[Any]) -> list[Leaf]:
    all_keys = [tree.keys[place] for place in tree.traced]
    return [
        Leaf(tree.path(keys), keys, atom.aval, sharding, argument=tree.names[keys[0].idx])
        for keys, atom, sharding in zip(all_keys, atoms, shardings, strict=True)
    ]


def _sharding(given: Any) -> Sharding | None:
    """An array on the default device is left open: JAX moves it to wherever the others are."""
    sharding = (
        getattr(given, "sharding", None)
        if isinstance(given, jax.Ref)
        else TensorMeta.of(given).sharding
    )
    if sharding is None or isinstance(sharding, NamedSharding):
        return sharding
    default = jax.local_devices()[0]
    is_in_default_memory = sharding.memory_kind == default.default_memory().kind
    return None if sharding.device_set == {default} and is_in_default_memory else sharding
