"""Which entries of the batch a score takes as labels, and which of them count in the loss."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxguard._ir.links import Axis, is_array_axis
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.dependence import moves, regions
from jaxguard.checks._analyses.dependence.folding import Patterns
from jaxguard.checks._analyses.dependence.moves import MOVES, Grid, Moves
from jaxguard.checks._analyses.dependence.patterns import Nature
from jaxguard.checks._analyses.dependence.readers import Dependence, Readers
from jaxguard.checks._analyses.dependence.regions import Reach, Region

FIRST, MIDDLE, NEXT_TO_LAST, LAST = SAMPLES = range(4)
_WEIGHINGS = frozenset({"mul", "select_n", "dot_general"})
_PRODUCTS_OF_MASKS = ops.COPIES | ops.PICKS | {"mul", "and"}


@dataclasses.dataclass(frozen=True)
class SampledLabels:
    """A few of a score's labels, which stand for all: one for each of `SAMPLES`.

    Attributes:
        origin: The array that they are cut from.
        entries: Their positions in `origin`.
        places: Their positions among the labels.
        is_shifted: Whether the labels leave out the start of an axis.
        is_rolled: Whether they are then filled up to the full length again.
    """

    origin: Value
    entries: Sequence[dict[Axis, int]]
    places: Sequence[tuple[int, ...]]
    is_shifted: bool
    is_rolled: bool

    @property
    def seeds(self) -> Readers:
        sizes = moves.axis_sizes(self.origin)
        chosen = (regions.normalised(regions.entry(entry), sizes) for entry in self.entries)
        return tuple(map(Reach.exactly, chosen))


def sample(score: losses.Score, patterns: Patterns) -> SampledLabels | None:
    """Follow some labels back through cuts and reshapes, as far as constants say where they go."""
    chain = list(losses.label_chain(score.labels))
    cuts = [(place, *each) for place, value in enumerate(chain) for each in _lopsided(value)]
    shifts = [(place, axis) for place, axis, drops_start in cuts if drops_start]
    known = shifts or [(place, axis) for place, axis, _ in cuts]
    picks = [place for place, value in enumerate(chain) if value.op in ops.PICKS]
    start = known[0][0] if known else next(iter(picks), len(chain) - 1)
    cut = chain[start]
    if not all(isinstance(size, int) and size for size in cut.shape):
        return None

    # Without a cut nothing says which axis is time, so the samples lie on the diagonal.
    axes = [axis for place, axis in known if place == start] or range(len(cut.shape))
    places: Grid = {axis: _spaced(cut.shape[axis]) for axis in axes}
    origin, at = _followed(chain[start:], places, patterns)
    rejoined = [value for value in chain[:start] if value.op in ("concatenate", "pad")]
    return SampledLabels(
        origin,
        [{axis: int(at[axis][i]) for axis in at} for i in SAMPLES],
        [
            tuple(int(places[a][i]) if a in places else 0 for a in range(len(cut.shape)))
            for i in SAMPLES
        ],
        is_shifted=bool(shifts),
        is_rolled=bool(shifts) and any(value.shape == cut.inputs[0].shape for value in rejoined),
    )


def _spaced(size: int) -> moves.Numbers:
    # The middle one ends the first half, and so a block, where only a block's last label may leak.
    return np.maximum([0, (size - 1) // 2, size - 2, size - 1], 0)


def _lopsided(value: Value) -> Iterator[tuple[int, bool]]:
    """The axes of which a slice drops more at one end, and whether that is the start."""
    if value.op != "slice":
        return
    limits = zip(value.params["start_indices"], value.params["limit_indices"], strict=True)
    for axis, (start, limit) in enumerate(limits):
        dropped_end = value.inputs[0].shape[axis] - limit
        if isinstance(dropped_end, int) and start != dropped_end and value.shape[axis] != 1:
            yield axis, start > dropped_end


def _followed(chain: Sequence[Value], at: Grid, patterns: Patterns) -> tuple[Value, Grid]:
    for value, operand in itertools.pairwise(chain):
        if value.op not in MOVES:
            continue

        def lookup(place: int, positions: Grid, value: Value = value) -> moves.Numbers:
            return patterns[value.inputs[place]].numbers(positions, {})

        try:
            earlier, exists = Moves(value).back(list(value.inputs).index(operand), at, lookup)
        except moves.UnknownPositionsError:  # A shuffle. The model's input comes after it too.
            return value, _complete(value, at)
        if not exists.all():
            return value, _complete(value, at)
        at = earlier
    return chain[-1], _complete(chain[-1], at)


def _complete(value: Value, at: Grid) -> Grid:
    axes = [axis for axis in at if not is_array_axis(axis) and axis in moves.axis_sizes(value)]
    axes = [axis for axis in (*range(len(value.shape)), *axes) if axis is not None]
    return {axis: np.broadcast_to(at.get(axis, 0), len(SAMPLES)) for axis in axes}


class Tail:
    """The operations between a score and the loss."""

    def __init__(self, score: Value) -> None:
        self._score = score
        self._values = dict.fromkeys(search.reach([score], self._later))

    def _later(self, value: Value) -> list[Value]:
        # The loss of a derivative ends with its forward pass.
        return [user for user in value.users if user.phase is self._score.phase]

    @functools.cached_property
    def _weights(self) -> list[Value]:
        weighings = (value for value in self._values if value.op in _WEIGHINGS)
        return [x for value in weighings for x in value.inputs if x not in self._values]

    def masks(self) -> set[Value]:
        """The arguments that switch labels on and off."""
        weights = [weight for weight in self._weights if not ops.is_scalar(weight)]
        found = (each for weight in weights for each in search.upstream(weight, _PRODUCTS_OF_MASKS))
        return {each for each in found if each.op == "input" and each.shape}

    def is_random(self, patterns: Patterns) -> bool:
        """Whether a draw decides which labels count, as in a masked model."""
        for weight in self._weights:
            for each in search.upstream(weight, ops.ENTRYWISE | ops.PICKS):
                if patterns[each].nature in (Nature.CHANCE, Nature.NOISE):
                    return True
        return False

    def counts(self, entries: Sequence[Region], patterns: Patterns) -> list[Reach]:
        """For each region of the score, whether it may and whether it surely counts in the loss."""
        ends = [x for x in self._values if ops.is_float(x.dtype) and not self._later(x)]
        totals = [end for end in ends if not end.shape]
        if not ends:
            return [Reach() for _ in entries]
        seeds = {self._score: tuple(map(Reach.exactly, entries))}
        dependence = Dependence(seeds, max(ends, key=lambda end: end.order), patterns)

        counted = []
        for place in range(len(entries)):
            reaches = [dependence.reach(end, place) for end in totals or ends]
            # Losses that are returned one by one may yet be masked. Of several totals, any may be
            # the one that is trained on.
            least = min(reaches, key=lambda reach: (bool(reach.may), bool(reach.sure)))
            counted.append(least if totals else regions.union(reaches).doubted)
        return counted
