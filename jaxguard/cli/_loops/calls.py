"""One call of a step: its leaves, and the line that makes it."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxguard._core.files import is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.tracing import dynamic_places
from jaxguard.checks._hooking import Statics
from jaxguard.cli._loops.anatomy import Anatomy
from jaxguard.cli._loops.readings import LeafReader

Route: TypeAlias = tuple[tuple[type | None, Any, int], ...]
"""For each level of a pytree: the class if it can be subscripted, a child's key, and its place."""

_CLOCKS = frozenset(
    {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time"}
    | {"timeit", "default_timer", "Timer", "block_until_ready"}
)
_one_level = jax.tree_util.default_registry.flatten_one_level


def split_arguments(
    args: Sequence[Any], kwargs: dict[str, Any], statics: Statics
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arguments that are traced, in the jaxpr's order, and the static ones."""
    values = (*args, *(kwargs[name] for name in sorted(kwargs))) if kwargs else args
    if not any(statics):
        return values, ()
    places = dynamic_places(len(args), kwargs, *statics)
    return tuple([values[i] for i in places]), [x for i, x in enumerate(values) if i not in places]


def routes(structure: Any) -> list[Route]:
    """The route to each leaf. Following a few takes less time than flattening a large tree."""
    if structure.node_data() is None:
        return [()]
    kind, keys = structure.node_data()
    found: list[Route] = []
    turn: tuple[type | None, Any, int]
    for index, child in enumerate(structure.children()):
        if kind is dict:
            turn = kind, keys[index], index
        elif kind in (tuple, list):
            turn = kind, index, index
        else:
            turn = None, None, index
        found += [(turn, *rest) for rest in routes(child)]
    return found


def follow(tree: Any, route: Route) -> Any:
    for kind, key, index in route:
        is_plain = type(tree) is kind
        tree = tree[key] if is_plain else _child(tree, index)
    return tree


def _child(node: Any, index: int) -> Any:
    children, _ = _one_level(node) or ((), None)
    return list(children)[index]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingStep:
    """A training step, as it was traced for one structure of its arguments."""

    name: str
    anatomy: Anatomy
    to_inputs: Sequence[Route]
    to_outputs: Sequence[Route]
    number: int = dataclasses.field(default_factory=itertools.count(1).__next__)


class CallSite(NamedTuple):
    """A calling line. If the code around it reads a clock, the loop may be a benchmark."""

    source: Source | None
    is_timed: bool


@dataclasses.dataclass(slots=True)
class RunningCall:
    """A call in progress. Keep none."""

    step: TrainingStep
    arguments: Sequence[Any]
    reader: LeafReader
    result: Any = None
    _site: CallSite | None = None

    def input(self, place: int) -> Any:
        return follow(self.arguments, self.step.to_inputs[place])

    def output(self, place: int) -> Any:
        return follow(self.result, self.step.to_outputs[place])

    def inputs(self, places: Iterable[int]) -> list[Any]:
        return list(map(self.input, places))

    @property
    def site(self) -> CallSite:
        if self._site is None:
            self._site = current_site()
        return self._site


def current_site() -> CallSite:
    stack = user_frames()
    if not stack:
        return CallSite(None, is_timed=False)
    code = stack[0].f_code
    is_timed = any(_reads_a_clock(frame.f_code) for frame in stack)
    return CallSite(Source(code.co_filename, stack[0].f_lineno, code.co_name), is_timed)


def _reads_a_clock(code: CodeType) -> bool:
    return code.co_filename == "<timeit-src>" or not _CLOCKS.isdisjoint(code.co_names)


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    return [frame for frame in frames() if is_user_file(frame.f_code.co_filename)]
