"""What an experiment is given: a traced step, its real inputs, and ways to run it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxguard._core.tracing import Trace
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Operation, Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._program import Program
from jaxguard.checks._rules.unchecked import only_asserts
from jaxguard.probes._changes import SEED
from jaxguard.probes._findings import NotApplicableError
from jaxguard.probes._lockstep import Lockstep
from jaxguard.probes._objectives import objectives
from jaxguard.probes._tapping import CALLBACKS

Inputs: TypeAlias = list[Any]
"""An array for each input of the jaxpr."""

# About what a CPU does while XLA compiles a small step. Runs that fit in it are nearly free.
_FREE_WORK = 5e9
_WAKING_NOISE = 0.1


class Subject:
    """A call that is probed.

    Attributes:
        trace_again: Traces the function anew, for an experiment that must watch it being traced.
    """

    def __init__(self, program: Program, given: Sequence[Any], again: Callable[[], Trace]) -> None:
        self.program = program
        self.graph = program.graph
        self.body = program.trace.body
        self.trace_again = again
        paths = program.trace.input_paths
        self.inputs: Inputs = list(map(real_array, given, paths))

    def path(self, place: int) -> str:
        return self.program.trace.input_paths[place]

    @functools.cached_property
    def places(self) -> dict[Value, int]:
        return {value: place for place, value in enumerate(self.graph.inputs)}

    @functools.cached_property
    def objectives(self) -> list[Value]:
        """The losses that it differentiates."""
        return objectives(self.graph)

    def loss(self) -> Value:
        """What it differentiates, or else the first number that it makes of a prediction."""
        if self.objectives:
            return self.objectives[-1]
        numbers = [x for x in self.graph.outputs if not x.shape and ops.is_float(x.dtype)]
        numbers = [x for x in numbers if x in self.activations]
        scored = descendants(score.value for score in losses.scores(self.graph))
        for number in numbers:
            if number in scored or len(self.graph.outputs) == 1:
                return number
        raise NotApplicableError("it computes no loss")

    @functools.cached_property
    def activations(self) -> set[Value]:
        """All that has been through a layer. The rest is parameters, data and masks."""
        layers = [*self.graph.values(*ops.MATMULS), *self.lookups]
        return descendants(layer for layer in layers if ops.is_float(layer.dtype))

    @functools.cached_property
    def lookups(self) -> list[Value]:
        """The gathers that take rows of a table which is an argument or a constant."""
        gathers = self.graph.values("gather")
        return [gather for gather in gathers if _takes_rows(gather) and not gather.is_backward]

    @functools.cached_property
    def after_backward(self) -> set[Value]:
        """The backward passes, and all that is computed from a gradient."""
        backward = (each.results for each in self.graph.operations if each.eqn)
        return descendants(value for values in backward for value in values if value.is_backward)

    @functools.cached_property
    def gradients(self) -> list[Value]:
        """What the backward passes hand to an optimizer, or return."""
        found = [value for value in self.graph.outputs if value.is_backward]
        for value in self.after_backward:
            if not value.is_backward:
                found += [operand for operand in value.inputs if operand.is_backward]
        floats = {value for value in found if ops.is_float(value.dtype) and value.eqn}
        return sorted(floats, key=lambda value: value.order)

    @functools.cached_property
    def trained(self) -> set[Value]:
        """The inputs that come back changed by a gradient: parameters, and an optimizer's state."""
        return {slot.old for slot in self.program.state if slot.new in self.after_backward}

    @functools.cached_property
    def awake(self) -> Inputs:
        """The inputs with noise in each weight that starts as zeros, and so hides what it reads."""
        random, inputs = np.random.default_rng(SEED), list(self.inputs)
        for place in map(self.places.__getitem__, self.weights):
            if not inputs[place].any():
                noise = _WAKING_NOISE * random.standard_normal(inputs[place].shape, np.float32)
                inputs[place] = like(inputs[place], noise)
        return inputs

    @functools.cached_property
    def weights(self) -> list[Value]:
        """The inputs that multiply an activation, or enter a matmul."""
        found = []
        for value, place in self.places.items():
            if not ops.is_float(value.dtype):
                continue
            for copy in reach([value], _copies):
                uses = [user for user in copy.users if user not in self.after_backward]
                # A gain has one axis, or stands among other parameters. A mask has more axes.
                is_gain = len(value.shape) == 1 or len(self.program.input_keys[place]) > 1
                is_gain = is_gain and sum(size > 1 for size in value.shape) <= 1
                if any(self._is_layer(user, is_gain) for user in uses):
                    found.append(value)
                    break
        return found

    def _is_layer(self, user: Value, is_gain: bool) -> bool:
        if user.op in ops.MATMULS:
            return not ops.is_row_product(user)
        if user in self.lookups:
            return True
        if not is_gain or user.op != "mul" or user not in self.activations:
            return False
        return user in self._before_a_matmul  # The weight of a loss's term is no gain.

    @functools.cached_property
    def _before_a_matmul(self) -> set[Value]:
        matmuls = self.graph.values(*ops.MATMULS)
        return ancestors(each for each in matmuls if each not in self.after_backward)

    def runs(self, least: int, most: int) -> int:
        """How many runs an experiment may take. It follows from the shapes, and never a clock."""
        return int(np.clip(_FREE_WORK // self._work, least, most))

    @functools.cached_property
    def _work(self) -> int:
        return 1 + sum(map(_work_of, self.graph.operations))

    def require_no_callback(self, values: Iterable[Value]) -> None:
        if any(value in self.after_callbacks for value in values):
            raise NotApplicableError("it needs the result of a callback, and those are not run")

    @functools.cached_property
    def after_callbacks(self) -> set[Value]:
        callbacks = self.graph.values(*CALLBACKS)
        return descendants(callback for callback in callbacks if not only_asserts(callback))

    def reader(self, values: Sequence[Value]) -> Callable[[Inputs], list[Any]]:
        """A compiled function from inputs to these values.

        It computes in float32, so that a small effect stands out from rounding.
        """

        def read(inputs: Inputs) -> list[Any]:
            lockstep = Lockstep(True)
            for value in dict.fromkeys(values):
                if value not in self.graph.outputs:
                    lockstep.tap(value)
            results = [result for (result,) in lockstep.start(self.body, inputs)]
            kept = lockstep.kept | dict(zip(self.graph.outputs, results, strict=True))
            return [kept[value] for value in values]

        return jax.jit(read)


def ancestors(values: Iterable[Value]) -> set[Value]:
    """These values, and all that they are computed from."""
    return set(reach(values, lambda value: (*value.inputs, *value.implicit)))


def descendants(values: Iterable[Value]) -> set[Value]:
    """These values, and all that is computed from them."""
    return set(reach(values, lambda value: value.users))


def like(old: jax.Array, new: Any) -> Any:
    """`new` with the dtype and on the devices of `old`, so that nothing compiles again."""
    return jax.device_put(
        np.asarray(new).astype(old.dtype), old.sharding if old.committed else None
    )


def replaced(inputs: Inputs, changes: dict[int, Any]) -> Inputs:
    """`inputs` with other contents at some places."""
    return [like(old, changes[i]) if i in changes else old for i, old in enumerate(inputs)]


def real_array(leaf: Any, path: str) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(
            f"probe runs the function, so it needs real arrays, but {path} is a "
            f"{type(leaf).__name__}; jg.check works from shapes alone"
        )
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _copies(value: Value) -> list[Value]:
    return [user for user in value.users if user.op in ops.COPIES | {"slice", "split", "carry"}]


def _takes_rows(gather: Value) -> bool:
    table = ops.original(gather.inputs[0])
    while table.op in ("mul", "div") and ops.is_literal(table.inputs[1]):
        table = ops.original(table.inputs[0])
    if table.op not in ("input", "constant") or not ops.is_float(table.dtype):
        return False
    return ops.size(gather.params["slice_sizes"]) > 1


def _work_of(operation: Operation) -> int:
    """Its multiplications, or for what is bound by memory a few for each entry."""
    work = 0
    for value in operation.results:
        each = 10
        if value.op == "dot_general":
            (contracted, _), _ = value.params["dimension_numbers"]
            each += math.prod(value.inputs[0].shape[axis] for axis in contracted)
        elif value.op == "conv_general_dilated":
            kernel = value.inputs[1].shape
            each += ops.size(kernel) // max(
                kernel[value.params["dimension_numbers"].rhs_spec[0]], 1
            )
        work += (1000 + each * ops.size(value.shape)) * ops.repeats(value)
    return work
