"""`key_reuse`: the loop hands a training step a key that it has drawn from before.

Keys that repeat each epoch begin again with the first ones. So it is enough to remember those, and
to look at a few of the later calls.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxguard._core.findings import Finding
from jaxguard._core.kinds import LoopKind
from jaxguard.checks._registry import Suspicion
from jaxguard.cli._loops.anatomy import Draw
from jaxguard.cli._loops.calls import CallSite, RunningCall
from jaxguard.cli._loops.readings import Portrait, digests, identity, is_complete

_REMEMBERED = 64
_LEAST_REPEATS = 4
STRIDE = _REMEMBERED // _LEAST_REPEATS
_LEAST_CALLS = 8
_MOST_BYTES = 2**16


class _KeySighting(NamedTuple):
    number: int
    site: CallSite
    keys: list[tuple[Draw, Portrait]]
    has_new_batch: bool


@dataclasses.dataclass
class _Tally:
    """The calls of one line that were looked at, for one draw."""

    calls: int = 0
    new_batches: int = 0
    repeats: int = 0
    sure_repeats: int = 0
    example: tuple[int, int] = (0, 0)


class Keys:
    """The keys of one run.

    Attributes:
        vary: Whether two calls had different keys.
    """

    def __init__(self) -> None:
        self.vary = False
        self._open: _KeySighting | None = None
        self._batch: Portrait = ()
        self._unsettled: collections.deque[tuple[_KeySighting, bool, bool]] = collections.deque()
        self._first: dict[Draw, Portrait] = {}
        self._known: dict[Hashable, tuple[int, Portrait]] = {}
        self._remembered = 0
        self._tallies: dict[tuple[Draw, CallSite], _Tally] = collections.defaultdict(_Tally)

    @property
    def is_open(self) -> bool:
        """Whether it waits to hear what became of a call."""
        return self._open is not None

    def see(self, call: RunningCall, number: int, *, has_trained: bool, is_same_run: bool) -> None:
        """Look at a call's keys. The flags tell what became of the call before it."""
        if self._open:
            self._unsettled.append((self._open, has_trained, is_same_run))
            self._open = None
            self.settle()
        anatomy = call.step.anatomy
        if not anatomy.draws or (number > _REMEMBERED and number % STRIDE):
            return
        if len(self._unsettled) >= _REMEMBERED:
            return
        keys = [(draw, _read(draw, call)) for draw in anatomy.draws]
        ends = [*anatomy.batch[:2], *anatomy.batch[-2:]]  # Frozen weights may lie between.
        before, self._batch = self._batch, list(map(identity, call.inputs(ends)))
        self._open = _KeySighting(number, call.site, keys, digests(before) != digests(self._batch))

    def settle(self) -> None:
        while self._unsettled:
            sighting, has_trained, is_same_run = self._unsettled[0]
            if not all(is_complete(key) for _, key in sighting.keys):
                return
            self._unsettled.popleft()
            for draw, key in sighting.keys:
                self.vary |= digests(self._first.setdefault(draw, key)) != digests(key)
                if has_trained:  # A call whose update is dropped is an evaluation.
                    self._count(sighting, draw, key, is_same_run)
            self._remembered += has_trained

    def _count(self, sighting: _KeySighting, draw: Draw, key: Portrait, is_same_run: bool) -> None:
        tally = self._tallies[draw, sighting.site]
        tally.calls += 1
        tally.new_batches += sighting.has_new_batch
        if earlier := self._known.get((draw, digests(key))):
            if not tally.repeats:
                tally.example = earlier[0], sighting.number
            tally.repeats += 1
            tally.sure_repeats += is_same_run
        elif self._remembered < _REMEMBERED:
            self._known[draw, digests(key)] = sighting.number, key

    def findings(self, name: str, *, batches_vary: bool) -> Iterator[Finding]:
        self.settle()
        for (draw, site), tally in self._tallies.items():
            has_new_batches = batches_vary and 2 * tally.new_batches > tally.calls
            is_short = tally.calls < _LEAST_CALLS - 1
            if (is_short or site.is_timed) and not has_new_batches:
                continue  # A warm-up, or a benchmark.
            if is_short and 2 * tally.calls < self._remembered:
                continue
            # Where the parameters cannot be followed, a key that comes back may begin a new run.
            # And on one batch, a fixed key makes the smooth objective that a line search needs.
            never_changes = tally.repeats >= tally.calls - 1 and has_new_batches
            if tally.sure_repeats >= _LEAST_REPEATS or (never_changes and not is_short):
                yield _finding(name, draw, site, tally)


def _read(draw: Draw, call: RunningCall) -> Portrait:
    read = call.reader.read if draw.is_donated else call.reader.read_key
    return read(call.inputs(draw.roots), _MOST_BYTES)


def _finding(name: str, draw: Draw, site: CallSite, tally: _Tally) -> Finding:
    first, again = tally.example
    if tally.repeats >= tally.calls - 1:
        message = f"every call of {name} draws from the same key"
    else:
        message = (
            f"call {again} of {name} draws from the key of call {first}, and others repeat too"
        )
    notes = ["the same key always gives the same bits, so training sees the same noise again"]
    if draw.source:
        notes.insert(0, f"it draws at {draw.source}")
    return Suspicion(
        kind=LoopKind.KEY_REUSE,
        message=message,
        source=site.source,
        path=draw.path,
        paths=(draw.path,),
        notes=tuple(notes),
        help="split off a new key for each call, or fold in a step number that never starts again",
    )
