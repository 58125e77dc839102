"""What a rule is given."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jaxguard._core.findings import Source
from jaxguard._core.tracing import Keys, Trace
from jaxguard._core.versions import PmapCall
from jaxguard._ir.control import Call
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Phase, Scope, Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.geometry.orders import Orders
from jaxguard.checks._analyses.numerics.ranges import Ranges
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.rounding import Signals
from jaxguard.checks._analyses.steps.lineage import Slot, carry_slot
from jaxguard.checks._analyses.steps.roles import is_declared_state
from jaxguard.checks._analyses.steps.state import StateFinder, Subtree


@dataclasses.dataclass
class Program:
    """A traced function, and the analyses of it. Each is made when a rule first asks.

    Attributes:
        trace: The jaxpr, and the names of its inputs and results.
        source: Where the function was jitted or defined.
        signals: The numbers that NumPy could not round while it was traced.
        donated: For each input, whether the jit around the jaxpr donates it. `None` without one.
        is_library_wrapper: Whether Flax packed the arguments and results.
        donates_all: Whether it cannot donate the state without the batch, as `eqx.filter_jit`.
        declared: The parts of the arguments that the user called state (true) or data (false).
        examples: For each input, the leaf of the call that is checked. The next call has others.
        pmap: The `pmap` whose whole function the jaxpr is, if there is one.
    """

    trace: Trace
    source: Source | None = None
    signals: Signals = dataclasses.field(default_factory=dict)
    donated: Sequence[bool] | None = None
    is_library_wrapper: bool = False
    donates_all: bool = False
    declared: dict[Keys, bool] = dataclasses.field(default_factory=dict)
    examples: Sequence[Any] = ()
    pmap: PmapCall | None = None

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.trace.body)

    def values(self, *ops: str) -> list[Value]:
        """The values that these operations gave, less those of dead code."""
        return [value for value in self.graph.values(*ops) if value.is_live or is_judged(value)]

    @functools.cached_property
    def ranges(self) -> Ranges:
        return Ranges()

    @functools.cached_property
    def subtrees(self) -> list[Subtree]:
        """The parts of the arguments that come back among the results."""
        finder = StateFinder(
            self.graph,
            self.ranges,
            self.input_keys,
            self.output_keys,
            self.donated_inputs,
            self.declared,
            self.differentiates,
        )
        return finder.subtrees()

    @functools.cached_property
    def state(self) -> list[Slot]:
        """The leaves of those parts."""
        return [slot for subtree in self.subtrees for slot in subtree.slots.values()]

    @functools.cached_property
    def carries(self) -> list[Slot]:
        """What the loops carry."""
        return [carry_slot(carry, self.ranges) for carry in self.values("carry")]

    @functools.cached_property
    def differentiates(self) -> bool:
        """Whether any part of it is under `grad`, `vjp` or `jvp`."""
        computed = (operation for operation in self.graph.operations if operation.eqn)
        return any(operation.phase is not Phase.PLAIN for operation in computed)

    @functools.cached_property
    def differentiated_sites(self) -> set[Hashable]:
        """The `call_site` of each expression whose derivative is needed. This reads tracebacks."""
        # A derivative has the traceback of the expression that it belongs to.
        products = [value for value in self.graph.values("mul", "div") if value.is_live]
        return {intent.call_site(value) for value in products if value.phase is Phase.BACKWARD}

    @functools.cached_property
    def labelled_sums(self) -> list[Value]:
        """The additions under any `jax.named_scope`. A guard's tags are among them."""
        return [value for value in self.graph.values("add") if value.labels]

    @functools.cached_property
    def trained(self) -> set[Value]:
        """The inputs that are the state of a training step, or whose gradients are returned."""
        if not self.differentiates:  # What a residual layer returns only looks like new state.
            return set()
        trained = {slot.old for slot in self.state}
        for index, result in enumerate(self.graph.outputs):
            if ops.original(result).is_backward:
                trained.update(self.namesakes(index, bare=True))
        return trained

    @functools.cached_property
    def orders(self) -> Orders:
        """What each axis is made of. It reads every forward pass, so ask only about a suspect."""
        return Orders(self.graph, self.trained)

    @functools.cached_property
    def input_keys(self) -> list[Keys]:
        arguments = self.trace.arguments
        return [arguments.keys[place] for place in arguments.traced]

    @functools.cached_property
    def output_keys(self) -> list[Keys]:
        results = self.trace.results
        return [results.keys[place] for place in results.traced]

    def keys(self, value: Value) -> Keys | None:
        """The key path of an input among the arguments."""
        return self.input_keys[self._places[value]] if value in self._places else None

    def is_declared_state(self, value: Value) -> bool | None:
        """What the user said of an input, if anything."""
        return is_declared_state(self.declared, self.input_keys[self._places[value]])

    @functools.cached_property
    def outermost_jits(self) -> list[Scope]:
        """The jits that Python calls. There are some only if no jit is around the jaxpr."""
        if self.donated is not None:
            return []
        calls = [scope for scope in self.graph.scopes if isinstance(scope.control, Call)]
        return [call for call in calls if len(call.chain) == 1 and call.primitive == "jit"]

    @functools.cached_property
    def donated_inputs(self) -> set[Value]:
        """What the outermost jit donates. That of any other counts for nothing."""
        if self.donated is None:
            return {value for jit in self.outermost_jits for value in donations(jit)}
        return {
            value for value, gives in zip(self.graph.inputs, self.donated, strict=True) if gives
        }

    def forget(self) -> None:
        """Free the analyses."""
        if "graph" in vars(self):
            self.graph.dissolve()
        for name in vars(self).keys() - self.__dataclass_fields__:
            delattr(self, name)

    def path(self, value: Value) -> str | None:
        """The leaf of the arguments that `value` is, or is a cast, a slice or a carry of."""
        while value.op in ops.COPIES or value.op in ops.PICKS or value.op == "carry":
            value = value.inputs[0]
        if value not in self._places:
            return None
        return self.trace.arguments.path(self.input_keys[self._places[value]])

    def namesakes(self, place: int, *, bare: bool = False) -> list[Value]:
        """The inputs that the result at `place` could be the gradient of, by type and path.

        With `bare`, that includes arguments that are single arrays, and so have no path.
        """
        keys, result = self.output_keys[place], self.graph.outputs[place]
        found = []
        for start in range(1, len(keys) + bare):
            for value in self._by_keys.get(keys[start:], ()):
                if (value.shape, value.dtype) == (result.shape, result.dtype):
                    found.append(value)
        return found

    @functools.cached_property
    def _by_keys(self) -> dict[Keys, list[Value]]:
        """The inputs by each end of their paths, and those that have no path by `()`."""
        inputs = collections.defaultdict(list)
        for value, keys in zip(self.graph.inputs, self.input_keys, strict=True):
            for start in range(1, max(len(keys), 2)):
                inputs[keys[start:]].append(value)
        return inputs

    @functools.cached_property
    def _places(self) -> dict[Value, int]:
        return {value: place for place, value in enumerate(self.graph.inputs)}


def is_judged(value: Value) -> bool:
    """Whether it is no dead code. `jax.grad` leaves the loss unused, so a forward pass never is."""
    return value.is_live or value.is_forward


def donations(call: Scope) -> list[Value]:
    """The operands that a jit donates."""
    flags = call.eqn.params.get("donated_invars", ()) if call.eqn else ()
    return [operand for operand, gives in zip(call.operands, flags, strict=False) if gives]
