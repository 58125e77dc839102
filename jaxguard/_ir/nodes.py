"""What the graph is made of: operations, the values that they give, and the scopes around them.

A training step has tens of thousands of each, so making one does the least that it can. Phases and
source lines are read when someone asks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard._core.meta import TensorMeta
from jaxguard._core.source import equation_source
from jaxguard._ir import primitives
from jaxguard._ir.axes import Application
from jaxguard._ir.control import Control, Enclosing, Scan, ShardMap, While
from jaxguard._ir.links import Link

if TYPE_CHECKING:
    from jaxguard._ir.graph import Graph

next_order = itertools.count().__next__


class Phase(Enum):
    """Where an operation stands in a derivative."""

    PLAIN = auto()
    """Nothing differentiates it: an optimizer, an evaluation."""
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()
    """Remat repeats it during the backward pass."""


def phase_within(outer: Phase, eqn: JaxprEqn, holder: JaxprEqn | None) -> Phase:
    """The phase of `eqn`, which lies in a jaxpr of `holder`, whose phase is `outer`."""
    phase = outer
    for transformation in versions.transformations(eqn, holder):
        if transformation == versions.BACKWARD_PASS:
            phase = Phase.BACKWARD
        elif transformation == versions.FORWARD_PASS and phase is Phase.PLAIN:
            phase = Phase.FORWARD
        elif transformation == versions.RECOMPUTED and phase is Phase.BACKWARD:
            phase = Phase.RECOMPUTED
    return phase


def phase_of(*chain: JaxprEqn) -> Phase:
    """The phase of the last of these equations, given those around it, outermost first."""
    phase = Phase.PLAIN
    for holder, eqn in zip((None, *chain), chain, strict=False):
        phase = phase_within(phase, eqn, holder)
    return phase


@dataclasses.dataclass(eq=False)
class Scope:
    """One entry into a jaxpr: a call, a branch or a loop. The outermost has no `eqn`.

    Attributes:
        operands: Those of `eqn`. The branches of one cond share this very list.
        results: What a call or a branch returns.
        condition: The index of a cond, or what a while's test gives.
        end: The place in the program at which a loop's body ends.
    """

    parent: "Scope | None" = None
    eqn: JaxprEqn | None = None
    control: Control | None = None
    operands: Sequence["Value"] = ()
    results: Sequence["Value"] = ()
    condition: "Value | None" = None
    end: int = 0

    @functools.cached_property
    def chain(self) -> tuple["Scope", ...]:
        """The scopes down to this one, without the outermost."""
        return (*self.parent.chain, self) if self.parent else ()

    @functools.cached_property
    def enclosing(self) -> Enclosing:
        return tuple(scope.eqn for scope in self.chain if scope.eqn)

    @functools.cached_property
    def library(self) -> "Scope | None":
        """The outermost call of one of JAX's own functions that this scope lies in."""
        if self.parent is None or self.eqn is None:
            return None
        return self.parent.library or (self if versions.is_jax_function(self.eqn) else None)

    @functools.cached_property
    def phase(self) -> Phase:
        if self.parent is None or self.eqn is None:
            return Phase.PLAIN
        return phase_within(self.parent.phase, self.eqn, self.parent.eqn)

    @functools.cached_property
    def labels(self) -> frozenset[str]:
        """The named scopes around it."""
        if self.parent is None or self.eqn is None:
            return frozenset()
        return self.parent.labels.union(versions.scope_names(self.eqn))

    @functools.cached_property
    def is_mapped(self) -> bool:
        """Whether it lies under a `vmap`."""
        if self.parent is None or self.eqn is None:
            return False
        return self.parent.is_mapped or versions.MAPPED in versions.transformations(self.eqn)

    @functools.cached_property
    def mesh_axes(self) -> Mapping[Any, int]:
        """The size of each axis that a shard_map around it has made manual."""
        sizes = dict(self.parent.mesh_axes) if self.parent else {}
        if isinstance(self.control, ShardMap):
            sizes.update((axis, self.control.mesh.shape[axis]) for axis in self.control.axes)
        return sizes

    @functools.cached_property
    def trips(self) -> int | None:
        """How often its body runs each time that it is entered, if that is known."""
        from jaxguard._ir.counters import trips  # It reads values, which are defined below.

        return trips(self) if self.is_loop else 1

    @property
    def primitive(self) -> str:
        return versions.primitive_name(self.eqn) if self.eqn else ""

    @property
    def name(self) -> str:
        """The name of a jitted function, or else that of the primitive."""
        return str(self.eqn.params.get("name", self.primitive)) if self.eqn else ""

    @property
    def is_loop(self) -> bool:
        return isinstance(self.control, Scan | While)

    @property
    def loops(self) -> list["Scope"]:
        """The loops that it is or lies in, outermost first."""
        return [scope for scope in self.chain if scope.is_loop]

    @property
    def source(self) -> Source | None:
        return equation_source(self.enclosing[-1], *self.enclosing[:-1]) if self.eqn else None


class Operation:
    """One application of a primitive, or one of the graph's own operations.

    Attributes:
        name: The primitive's.
        inputs: Its operands.
        results: The values that it gives.
        eqn: The equation, if it comes from one.
        scope: The call, branch or loop that it lies in.
        order: Its place in the program.
        is_live: Whether a result of the program or an effect needs it. XLA drops the rest.
    """

    __slots__ = ("_phase", "eqn", "inputs", "is_live", "name", "order", "results", "scope")
    implicit: Sequence["Value"] = ()
    """What else it depends on: see `Wire`."""

    def __init__(
        self, name: str, inputs: Sequence["Value"], eqn: JaxprEqn | None, scope: Scope
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.results: list[Value] = []
        self.eqn = eqn
        self.scope = scope
        self.order = next_order()
        self.is_live = False
        self._phase: Phase | None = None

    @property
    def kind(self) -> primitives.Kind:
        return primitives.entry(self.name).kind

    @property
    def params(self) -> Mapping[str, Any]:
        return versions.primitive_params(self.eqn) if self.eqn else {}

    @property
    def phase(self) -> Phase:
        if self._phase is None:
            scope, eqn = self.scope, self.eqn
            is_own = eqn is not None and eqn is not scope.eqn
            self._phase = phase_within(scope.phase, eqn, scope.eqn) if is_own else scope.phase  # type: ignore[arg-type]
        return self._phase

    @property
    def source(self) -> Source | None:
        """The user's line."""
        return equation_source(self.eqn, *self.scope.enclosing) if self.eqn else self.scope.source

    def links(self, result: int = 0) -> list[Link]:
        """How the axes of its operands become those of one of its results."""
        shapes = [operand.shape for operand in self.inputs]
        application = Application(self.params, shapes, self.results[result].shape, result)
        return list(primitives.entry(self.name).axis_rule(application))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.inputs))})"


class Wire(Operation):
    """An operation of the graph's own, which takes a value into or out of control flow.

    Attributes:
        implicit: For the `exit` of a loop that may not run at all, the initial value. After it, for
            that of a while, the condition.
    """

    __slots__ = ("_params", "implicit")

    def __init__(
        self, name: str, inputs: Sequence["Value"], eqn: JaxprEqn, scope: Scope, **params: Any
    ) -> None:
        super().__init__(name, inputs, eqn, scope)
        self._params = params
        self.implicit = ()

    @property
    def params(self) -> Mapping[str, Any]:
        return self._params


class Subgraph(Operation):
    """A `call` that the graph does not go into. Its operands are the inputs of `graph`."""

    __slots__ = ("graph",)
    graph: "Graph"


class Value:
    """One array, and the operation that gave it.

    Attributes:
        operation: What gave it. `op`, `inputs`, `scope` and `order` are the operation's.
        users: The values that have it as an operand.
        aval: Its abstract value, with its `shape` and `dtype`.
        data: A constant's contents.
        returned_by: The call of one of JAX's own functions whose result it is.
    """

    __slots__ = (
        "aval",
        "data",
        "dtype",
        "inputs",
        "op",
        "operation",
        "returned_by",
        "shape",
        "users",
    )

    def __init__(self, operation: Operation, aval: Any) -> None:
        self.operation = operation
        self.op = operation.name
        self.inputs = operation.inputs
        self.users: list[Value] = []
        self.aval = aval
        try:
            self.shape: tuple[Any, ...] = aval.shape
            self.dtype: Any = aval.dtype
        except AttributeError:  # A token.
            self.shape, self.dtype = (), None
        self.data: Any = None
        self.returned_by: Scope | None = None
        operation.results.append(self)
        for operand in operation.inputs:
            operand.users.append(self)

    @property
    def eqn(self) -> JaxprEqn | None:
        return self.operation.eqn

    @property
    def scope(self) -> Scope:
        return self.operation.scope

    @property
    def order(self) -> int:
        return self.operation.order

    @property
    def params(self) -> Mapping[str, Any]:
        return self.operation.params

    @property
    def source(self) -> Source | None:
        """The user's line."""
        return self.operation.source

    @property
    def phase(self) -> Phase:
        return self.operation.phase

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a backward pass, what remat computes again included."""
        phase = self.operation.phase
        return phase is Phase.BACKWARD or phase is Phase.RECOMPUTED

    @property
    def is_forward(self) -> bool:
        """Whether it belongs to the forward pass of a function that is differentiated."""
        return self.operation.phase is Phase.FORWARD

    @property
    def is_live(self) -> bool:
        return self.operation.is_live

    @property
    def is_mapped(self) -> bool:
        """Whether it lies under a `vmap`."""
        if self.scope.is_mapped:
            return True
        return self.eqn is not None and versions.MAPPED in versions.transformations(self.eqn)

    def is_under(self, label: str) -> bool:
        """Whether a `jax.named_scope` of this name lies around it."""
        if label in self.scope.labels:
            return True
        return self.eqn is not None and label in versions.scope_names(self.eqn)

    def links(self) -> list[Link]:
        """How the axes of its operands become its own."""
        return self.operation.links(self.operation.results.index(self))

    def __repr__(self) -> str:
        return str(TensorMeta(self.dtype, self.shape))
