"""What the graph is made of: operations, the values that they give, and the scopes around them.

A training step has tens of thousands of each, so making one does the least that it can. An
operation with one result is that result, in one object. Phases and source lines are read on demand.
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
from jaxguard._ir import counters, primitives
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
        return counters.trips(self) if self.is_loop else 1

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

    def excludes(self, other: "Scope") -> bool:
        """Whether the two lie in different branches of one cond."""
        pairs = zip(self.chain, other.chain, strict=False)
        return any(
            ours is not theirs and ours.operands is theirs.operands for ours, theirs in pairs
        )

    @property
    def source(self) -> Source | None:
        return equation_source(self.enclosing[-1], *self.enclosing[:-1]) if self.eqn else None


class Operation:
    """One application of a primitive, or one of the graph's own operations.

    Attributes:
        name: The primitive's.
        inputs: Its operands.
        eqn: The equation, if it comes from one.
        scope: The call, branch or loop that it lies in.
        order: Its place in the program.
        is_live: Whether it has an effect, or one or a result of the program needs it.
    """

    __slots__ = ("_phase", "eqn", "inputs", "name", "order", "scope")
    name: str
    inputs: Sequence["Value"]
    eqn: JaxprEqn | None
    scope: Scope
    order: int
    is_live: bool
    _phase: Phase | None
    implicit: Sequence["Value"] = ()
    """What else it depends on: see `Wire`."""

    @property
    def results(self) -> Sequence["Value"]:
        raise NotImplementedError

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
            if eqn is None or eqn is scope.eqn:
                self._phase = scope.phase
            else:
                self._phase = phase_within(scope.phase, eqn, scope.eqn)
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


class Value(Operation):
    """One array, and the operation that gave it.

    Attributes:
        op: The operation's `name`.
        users: The values that have it as an operand.
        aval: Its abstract value, with its `shape` and `dtype`.
        returned_by: The call of one of JAX's own functions whose result it is.
        data: A constant's contents.
    """

    __slots__ = ("aval", "dtype", "is_live", "returned_by", "shape", "users")
    op: str = vars(Operation)["name"]  # The same slot.
    data: Any = None

    def __init__(
        self, name: str, inputs: Sequence["Value"], eqn: JaxprEqn | None, scope: Scope, aval: Any
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.eqn = eqn
        self.scope = scope
        self.order = next_order()
        self._phase = None
        self.aval = aval
        try:
            self.shape: tuple[Any, ...] = aval.shape
            self.dtype: Any = aval.dtype
        except AttributeError:  # A token.
            self.shape, self.dtype = (), None
        self.is_live = False
        self.returned_by: Scope | None = None
        self.users: list[Value] = []
        for operand in inputs:
            operand.users.append(self)

    @property
    def operation(self) -> Operation:
        """What the graph lists for it: itself, unless it is one of several results."""
        return self

    @property
    def results(self) -> Sequence["Value"]:
        return (self,)

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a backward pass, what remat computes again included."""
        phase = self._phase or self.phase
        return phase is Phase.BACKWARD or phase is Phase.RECOMPUTED

    @property
    def is_forward(self) -> bool:
        """Whether it belongs to the forward pass of a function that is differentiated."""
        return (self._phase or self.phase) is Phase.FORWARD

    @property
    def is_mapped(self) -> bool:
        """Whether it lies under a `vmap`."""
        if self.scope.is_mapped:
            return True
        return self.eqn is not None and versions.MAPPED in versions.transformations(self.eqn)

    @property
    def labels(self) -> frozenset[str]:
        """The name of each `jax.named_scope` that lies around it."""
        own = versions.scope_names(self.eqn) if self.eqn else None
        return self.scope.labels.union(own) if own else self.scope.labels

    def is_under(self, label: str) -> bool:
        return label in self.labels

    def __repr__(self) -> str:
        return str(TensorMeta(self.dtype, self.shape))


class Constant(Value):
    """A literal, or an array that the function closes over. The graph sets its `data`."""

    __slots__ = ("data",)


class Wire(Value):
    """An operation of the graph's own, which takes a value into or out of control flow.

    Attributes:
        implicit: For the `exit` of a loop that may not run at all, the initial value. After it, for
            that of a while, the condition.
    """

    __slots__ = ("_params", "implicit")

    def __init__(
        self, name: str, inputs: list[Value], eqn: Any, scope: Scope, aval: Any, **params: Any
    ) -> None:
        super().__init__(name, inputs, eqn, scope, aval)
        self._params = params
        self.implicit = ()

    @property
    def params(self) -> Mapping[str, Any]:
        return self._params


class Bundle(Operation):
    """An operation with any number of results, each of which is a `Result`."""

    __slots__ = ("_results", "has_effect")

    def __init__(self, name: str, inputs: Sequence[Value], eqn: JaxprEqn, scope: Scope) -> None:
        self.name = name
        self.inputs = inputs
        self.eqn = eqn
        self.scope = scope
        self.order = next_order()
        self._phase = None
        self.has_effect = False
        self._results = [Result(self, var.aval) for var in eqn.outvars]

    @property
    def results(self) -> list["Result"]:
        return self._results

    @property
    def is_live(self) -> bool:  # type: ignore[override]
        return self.has_effect or any(result.is_live for result in self._results)


class Subgraph(Bundle):
    """A `call` that the graph does not go into. Its operands are the inputs of `graph`."""

    __slots__ = ("graph",)
    graph: "Graph"


class Result(Value):
    """One of the results of a `Bundle`."""

    __slots__ = ("_bundle",)

    def __init__(self, bundle: Bundle, aval: Any) -> None:
        super().__init__(bundle.name, bundle.inputs, bundle.eqn, bundle.scope, aval)
        self._bundle = bundle

    @property
    def operation(self) -> Operation:
        return self._bundle

    def links(self, result: int = 0) -> list[Link]:
        return self._bundle.links(self._bundle.results.index(self))
