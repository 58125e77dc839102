"""What a rule is given."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard._core.tracing import Keys, Trace
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Graph, Value
from jaxguard.checks.analyses.ranges import Ranges
from jaxguard.checks.analyses.rounding import Signals
from jaxguard.checks.analyses.state import Slot, Subtree, carry_slots, find_state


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
    """

    trace: Trace
    source: Source | None = None
    signals: Signals = dataclasses.field(default_factory=dict)
    donated: Sequence[bool] | None = None
    is_library_wrapper: bool = False
    donates_all: bool = False

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.trace.body)

    @functools.cached_property
    def ranges(self) -> Ranges:
        return Ranges()

    @functools.cached_property
    def subtrees(self) -> list[Subtree]:
        """The parts of the arguments that come back among the results."""
        return find_state(self.trace, self.graph, self.ranges, self.differentiates)

    @functools.cached_property
    def state(self) -> list[Slot]:
        """The leaves of those parts."""
        return [slot for subtree in self.subtrees for slot in subtree.slots.values()]

    @functools.cached_property
    def carries(self) -> list[Slot]:
        """What the loops carry."""
        return list(carry_slots(self.graph, self.ranges))

    @functools.cached_property
    def differentiates(self) -> bool:
        """Whether any part of it is under `grad`, `vjp` or `jvp`."""
        usual = self.graph.values("reduce_sum", "mul", "broadcast_in_dim", *ops.PRODUCTS)
        return any(value.is_under(versions.FORWARD_PASS) for value in usual)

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
        arguments = self.trace.arguments
        return arguments.path(arguments.keys[arguments.traced[self._places[value]]])

    def namesakes(self, place: int, *, bare: bool = False) -> list[Value]:
        """The inputs that the result at `place` could be the gradient of, by type and path.

        With `bare`, that includes arguments that are single arrays, and so have no path.
        """
        results, result = self.trace.results, self.graph.outputs[place]
        keys = results.keys[results.traced[place]]
        ends = (keys[start:] for start in range(1, len(keys) + bare))
        alike = (x for end in ends for x in self._by_keys.get(end, ()))
        return [x for x in alike if (x.shape, x.dtype) == (result.shape, result.dtype)]

    @functools.cached_property
    def _by_keys(self) -> dict[Keys, list[Value]]:
        """The inputs by each end of their paths, and those that have no path by `()`."""
        arguments, inputs = self.trace.arguments, collections.defaultdict(list)
        for value, place in zip(self.graph.inputs, arguments.traced, strict=True):
            keys = arguments.keys[place]
            for start in range(1, max(len(keys), 2)):
                inputs[keys[start:]].append(value)
        return inputs

    @functools.cached_property
    def _places(self) -> dict[Value, int]:
        return {value: place for place, value in enumerate(self.graph.inputs)}
