"""Following a run's state through functions that return it unchanged.

A jit returns new arrays even then. NNX does so with a model that is only evaluated, and a GAN's one
step with the network of the other.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

from jaxguard._core.body import Body
from jaxguard.checks._calls import JittedCall
from jaxguard.cli._loops.calls import Route, follow, routes
from jaxguard.cli._loops.runs import StateSource, Track

_SEARCHES = 4


@dataclasses.dataclass
class Passage:
    """The route to each input that a function returns as it is, and to that output.

    Attributes:
        used: Those of them at which the first calls had a leaf that stands for some state.
    """

    ways: Sequence[tuple[Route, Route]]
    used: list[tuple[Route, Route]] = dataclasses.field(default_factory=list)
    searches: int = 0

    @classmethod
    def of(cls, call: JittedCall, structure: Any) -> Self | None:
        jaxpr = Body.of(call.traced.jaxpr).jaxpr
        places = {id(var): place for place, var in enumerate(jaxpr.invars)}
        pairs = [(places[id(x)], new) for new, x in enumerate(jaxpr.outvars) if id(x) in places]
        if not pairs:
            return None
        inputs, outputs = routes(structure), routes(call.traced.out_tree)
        return cls([(inputs[old], outputs[new]) for old, new in pairs])

    @property
    def is_open(self) -> bool:
        return bool(self.used) or self.searches < _SEARCHES

    def crossings(
        self, arguments: Sequence[Any], tracks: Sequence[Track]
    ) -> Iterator[tuple[Track, Route]]:
        """The tracks whose latest result goes through, each with where it will come out."""
        is_searching = self.searches < _SEARCHES
        self.searches += 1
        for way in self.ways if is_searching else self.used:
            leaf = follow(arguments, way[0])
            for track in tracks:
                if track.move_of(leaf) is StateSource.FED_BACK:
                    if way not in self.used:
                        self.used.append(way)
                    yield track, way[1]
