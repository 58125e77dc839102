"""Which trace of a jitted function a call runs, and whether that is a training step."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxguard.checks._calls import JittedCall
from jaxguard.checks._hooking import Statics
from jaxguard.cli._loops.anatomy import anatomy_of
from jaxguard.cli._loops.calls import TrainingStep, routes, split_arguments
from jaxguard.cli._loops.passages import Passage

_MOST_VARIANTS = 8
_next_serial = itertools.count(1).__next__


@dataclasses.dataclass(eq=False)
class Variant:
    """All traces for one structure of the arguments and one set of static values.

    A flag or an NNX model's mode can make the same function train or evaluate.
    """

    layout: Any
    step: TrainingStep | None
    applies_gradients: bool
    passage: Passage | None


class Traces:
    """The variants of one function object.

    They hold static arguments, so each lives only as long as JAX keeps a trace that does too.
    """

    def __init__(self) -> None:
        self.serial = _next_serial()
        self.is_followed = False
        self._variants: collections.deque[weakref.ref[Variant]] = collections.deque(
            maxlen=_MOST_VARIANTS
        )
        self._by_trace: weakref.WeakKeyDictionary[Any, Variant] = weakref.WeakKeyDictionary()
        self._kept: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._of_pmap: collections.deque[Any] = collections.deque(maxlen=2 * _MOST_VARIANTS)

    def known(self, arguments: Sequence[Any], static: Sequence[Any]) -> Variant | None:
        """The variant of a call. It may be wrong if JAX is about to trace a new one."""
        if len(self._variants) == 1:  # Then there is no need to go through all the leaves.
            return self._variants[0]()
        return self._find(_layout(arguments, static))

    def of_trace(
        self, call: JittedCall, statics: Statics, find_gradients: Callable[[], Sequence[int]]
    ) -> Variant:
        """`find_gradients` gives the inputs that another function returned as gradients."""
        jaxpr = call.traced.jaxpr
        if jaxpr not in self._by_trace:
            arguments, static = split_arguments(call.args, call.kwargs, statics)
            layout = _layout(arguments, static)
            variant = self._find(layout)
            if variant is None:
                gradients = find_gradients()
                step = _step(call, layout[0], gradients)
                variant = Variant(layout, step, bool(gradients), Passage.of(call, layout[0]))
                self._variants.append(weakref.ref(variant))
                self.is_followed |= bool(variant.step or variant.passage)
            self._by_trace[jaxpr] = variant
        return self._by_trace[jaxpr]

    def keep(self, value: object, jaxpr: Any) -> None:
        """Hold `value` in place of the one before, for as long as JAX holds the trace."""
        self._kept.clear()
        self._kept[jaxpr] = value

    def keep_for_pmap(self, value: object) -> None:
        """`pmap` keeps no trace of the function itself, but keeps its static arguments as we do."""
        if not any(value is kept for kept in self._of_pmap):
            self._of_pmap.append(value)

    def _find(self, layout: Any) -> Variant | None:
        for reference in reversed(self._variants):
            if (variant := reference()) and variant.layout == layout:
                return variant
        return None


def _layout(arguments: Sequence[Any], static: Sequence[Any]) -> tuple[Any, list[Any]]:
    return jax.tree.structure(tuple(arguments)), list(static)


def _step(call: JittedCall, structure: Any, gradients: Sequence[int]) -> TrainingStep | None:
    program = call.program()
    try:
        if gradients:  # One leaf is known for a gradient, and with it the whole argument.
            argument = program.input_keys[gradients[0]][0]
            gradients = [i for i, keys in enumerate(program.input_keys) if keys[0] == argument]
        anatomy = anatomy_of(program, gradients)
    finally:
        program.forget()
    if anatomy is None:
        return None
    return TrainingStep(
        call.traced.fun_name, anatomy, routes(structure), routes(call.traced.out_tree)
    )
