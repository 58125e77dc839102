"""Sorting the calls of a step into training runs.

A run is a chain of calls, each of which gets arrays that the one before returned. That is a matter
of identity, so a healthy loop is followed without reading its state. One leaf stands for each part.
"""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxguard.cli._loops.anatomy import LeafUse, Part
from jaxguard.cli._loops.batches import Batches
from jaxguard.cli._loops.calls import CallSite, Route, RunningCall, TrainingStep, follow
from jaxguard.cli._loops.keys import STRIDE, Keys
from jaxguard.cli._loops.readings import Portrait, Sameness, digests, is_complete
from jaxguard.cli._loops.variables import Fate, fate_of, is_a_result_watched

_MOST_RUNS = 8
_FIRST_CALLS = 4
_MOST_STATE_BYTES = 2**24
_MOST_DATA_BYTES = 2**16
_MOST_DATA_LEAVES = 16
_DATA_CALLS = 64


class StateSource(Enum):
    """Where a call's part of the state comes from."""

    FED_BACK = auto()
    SAME = auto()
    """It is the very array that the call before got."""
    OTHER = auto()


@dataclasses.dataclass
class Track:
    """What became of one part of the state in one run.

    Attributes:
        given: What it held at the calls where it was not fed back.
        updates: At the first of those, what it held before the step and after it.
        restarts: How often it was replaced, while the rest of the state went on.
        has_streak: Whether it was ever fed back twice in a row.
        sites: The lines of the calls in `given`.
        first: For parameters, their first leaf at the first call.
        is_watched: Whether the loop that does not feed it back reads other results.
        handed_on: The last output, as another function has returned it unchanged.
    """

    part: Part
    moves: collections.Counter[StateSource] = dataclasses.field(default_factory=collections.Counter)
    given: Sameness = dataclasses.field(default_factory=Sameness)
    updates: list[tuple[Portrait, Portrait]] = dataclasses.field(default_factory=list)
    restarts: int = 0
    has_streak: bool = False
    sites: collections.Counter[CallSite] = dataclasses.field(default_factory=collections.Counter)
    last_move: StateSource | None = None
    last_input: weakref.ref[Any] | None = None
    last_output: weakref.ref[Any] | None = None
    first: Portrait = ()
    is_watched: bool = False
    handed_on: weakref.ref[Any] | None = None

    @property
    def does_move(self) -> bool:
        """Whether the step changes it. A mask or a rate of zero may freeze it."""
        return any(digests(old) != digests(new) for old, new in self.updates)

    def move_of(self, leaf: Any) -> StateSource:
        if any(output and output() is leaf for output in (self.last_output, self.handed_on)):
            return StateSource.FED_BACK
        return (
            StateSource.SAME if self.last_input and self.last_input() is leaf else StateSource.OTHER
        )


@dataclasses.dataclass(eq=False)
class CallChain:
    """One chain of calls.

    Attributes:
        is_beside: Whether its first calls were taken for another run's, which goes on too.
        start: In any run but the first, the state at its first call.
        data: In those, the small arguments of its first calls, and of a few later ones.
        trainings: How many calls got other parameters than the one before.
        settings: In those, the rates and other floats that its second call got.
        fate: If it starts as the run before it did, what its loop does with its parameters.
        fate_of_earlier: And what has become of those that the run before ended with.
        trace_changes: How often the step was another trace than at the call before.
        results_used: How many results that were not fed back went to another jitted function.
        results_kept: Whether the script collects such results.
        witnesses, steady_trace, steady_until, skimmed: What `Runs.skim` needs, and has counted.
    """

    is_beside: bool = False
    tracks: dict[tuple[str, LeafUse], Track] = dataclasses.field(default_factory=dict)
    keys: Keys = dataclasses.field(default_factory=Keys)
    batches: Batches = dataclasses.field(default_factory=Batches)
    calls: int = 0
    trainings: int = 0
    is_chained: bool = False
    site: CallSite | None = None
    start: Portrait = ()
    data: list[Portrait] = dataclasses.field(default_factory=list)
    settings: Portrait = ()
    fate: Fate = Fate.USED
    fate_of_earlier: Fate = Fate.USED
    trace: int = 0
    trace_changes: int = 0
    results_used: int = 0
    results_kept: bool = False
    witnesses: list[tuple[Track, Route, Route]] = dataclasses.field(default_factory=list)
    steady_trace: int = 0
    steady_until: int = 0
    skimmed: int = 0

    @property
    def trains(self) -> bool:
        """Whether its parameters change from call to call."""
        tracks = [track for track in self.tracks.values() if track.part.role is LeafUse.PARAMETERS]
        stands_still = any(track.given.is_constant(3) and not track.has_streak for track in tracks)
        return 2 * self.trainings > self.calls and not stands_still

    def allow_skimming(self, step: TrainingStep) -> None:
        """Until the next call at which something is to be read."""
        reads_first_calls = step.anatomy.draws or self.site or not self.batches.series.differs
        if self.keys.is_open or (reads_first_calls and self.calls <= _DATA_CALLS):
            return
        # A power of two, at which data are read, is such a multiple too.
        self.steady_trace, self.steady_until = step.number, self.calls | (STRIDE - 1)
        self.witnesses = []
        for part in step.anatomy.parts:
            old, new = part.places[0]
            self.witnesses.append((self.track(part), step.to_inputs[old], step.to_outputs[new]))

    def count_skimmed(self) -> None:
        """Bring the counts up to date, and end the skimming."""
        for track, *_ in self.witnesses if self.skimmed else ():
            track.moves[StateSource.FED_BACK] += self.skimmed
        self.trainings += self.skimmed
        self.batches.series.occasions += self.skimmed
        self.skimmed = self.steady_until = 0

    def leave_skimmed(self, result: Any) -> None:
        for track, _, to_output in self.witnesses:
            track.last_input = track.last_output
            track.last_output = weakref.ref(follow(result, to_output))

    def track(self, part: Part) -> Track:
        key = part.path, part.role
        if key not in self.tracks:
            self.tracks[key] = Track(part)
        return self.tracks[key]


class EnteredCall(NamedTuple):
    """A call that has been entered in its run, and awaits its results."""

    call: RunningCall
    run: CallChain
    unfed: list[tuple[Track, Sequence[int], Portrait]]


class Runs:
    """The first runs of one function, however often it is jitted or its closure is made.

    Attributes:
        applied_by: If the function returns gradients, the runs of the one that applies them.
    """

    def __init__(self) -> None:
        self.runs: list[CallChain] = []
        self.is_full = False
        self.applied_by: Runs | None = None
        self.current: CallChain | None = None
        self._applying: CallChain | None = None
        # The latest results, by which a second model shows that trains beside the first.
        self._results: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=_MOST_RUNS)

    def skim(self, step: TrainingStep, arguments: Sequence[Any]) -> CallChain | None:
        """`enter`, for the usual call: all is fed back as before, and nothing is due to be read.

        After a step of milliseconds the processor's caches are cold, so each line here counts.
        """
        run = self.current
        if run is None or run.steady_trace != step.number or run.calls >= run.steady_until:
            return None
        for track, to_input, _ in run.witnesses:
            if track.last_output() is not follow(arguments, to_input):  # type: ignore[misc]
                return None
        run.calls += 1
        run.skimmed += 1
        return run

    def enter(self, call: RunningCall) -> EnteredCall | None:
        """Take note of a call before it runs, since it may donate its arguments."""
        anatomy = call.step.anatomy
        leaves = [call.input(part.places[0][0]) for part in anatomy.parts]
        self.current = run = self._run_of(call, leaves)
        if run is None:
            return None
        run.count_skimmed()
        run.calls += 1
        run.trace_changes += run.calls > 1 and run.trace != call.step.number
        run.trace = call.step.number

        tracks = [run.track(part) for part in anatomy.parts]
        moves = [track.move_of(leaf) for track, leaf in zip(tracks, leaves, strict=True)]
        of_parameters = [
            move
            for part, move in zip(anatomy.parts, moves, strict=True)
            if part.role is LeafUse.PARAMETERS
        ]
        run.is_chained = StateSource.FED_BACK in moves or self._is_applied()
        entry = EnteredCall(call, run, [])
        for part, track, leaf, move in zip(anatomy.parts, tracks, leaves, moves, strict=True):
            if track.last_output and anatomy.updates:
                _note_move(entry, part, track, move, of_parameters)
            elif run.calls == 1 and part.role is LeafUse.PARAMETERS:
                track.first = call.reader.read([leaf], _MOST_STATE_BYTES)
            track.handed_on = None
            track.last_input = weakref.ref(leaf) if isinstance(leaf, jax.Array) else None

        has_trained = any(move is not StateSource.SAME for move in of_parameters)
        run.trainings += has_trained
        run.keys.see(call, run.calls, has_trained=has_trained, is_same_run=run.is_chained)
        is_first_run = run is self.runs[0]
        run.batches.see(call, may_wait=is_first_run and run.calls <= _FIRST_CALLS)
        if anatomy.updates and not (is_first_run or run.is_beside):
            _note_repetition(call, run)
            if run.calls <= 2:
                _note_fate(call, run, self.runs[self.runs.index(run) - 1])
        if set(moves) == {StateSource.FED_BACK}:
            run.allow_skimming(call.step)
        return entry

    def leave(self, entry: EnteredCall) -> None:
        """Take note of its results."""
        call, run = entry.call, entry.run
        for part in call.step.anatomy.parts:
            result = weakref.ref(call.output(part.places[0][1]))
            run.track(part).last_output = result
        if not run.is_chained:
            alive = sum(earlier() is not None for earlier in self._results)
            run.results_kept |= alive == _MOST_RUNS
            self._results.append(result)
        for track, outputs, before in entry.unfed:
            after = call.reader.read(map(call.output, outputs), _MOST_STATE_BYTES)
            track.updates.append((before, after))

    def _is_applied(self) -> bool:
        return self._applying is not None and self._applying.is_chained

    def _run_of(self, call: RunningCall, leaves: Sequence[Any]) -> CallChain | None:
        if self.applied_by and self.current:
            # Its parameters come from the function that applies the gradients, and so do its runs.
            before, self._applying = self._applying, self.applied_by.current
            return self.current if before in (None, self._applying) else self._new_run()
        parts = call.step.anatomy.parts
        for run in reversed(self.runs):
            for part, leaf in zip(parts, leaves, strict=True):
                track = run.tracks.get((part.path, part.role))
                if track and track.move_of(leaf) is StateSource.FED_BACK:
                    return run
        if self.current is None:
            return self._new_run()
        if self.current.track(parts[0]).move_of(leaves[0]) is StateSource.SAME:
            return self.current
        if any(result() is leaves[-1] for result in self._results):
            return self._new_run(is_beside=True)
        # A loop that never feeds the very results back may be changing them in between.
        return self._new_run() if self.current.is_chained else self.current

    def _new_run(self, *, is_beside: bool = False) -> CallChain | None:
        self.is_full = len(self.runs) == _MOST_RUNS
        if self.is_full:
            return None
        self.runs.append(CallChain(is_beside))
        return self.runs[-1]


def _note_move(
    entry: EnteredCall,
    part: Part,
    track: Track,
    move: StateSource,
    of_parameters: Sequence[StateSource],
) -> None:
    before, track.last_move = track.last_move, move
    track.moves[move] += 1
    if move is StateSource.FED_BACK:
        track.has_streak |= before is StateSource.FED_BACK
        return
    is_parameters = part.role is LeafUse.PARAMETERS
    if move is StateSource.OTHER and before is StateSource.FED_BACK:
        # A new head may get a new optimizer, while the backbone goes on.
        track.restarts += set(of_parameters) == {
            StateSource.OTHER if is_parameters else StateSource.FED_BACK
        }
    if not track.given.is_due(is_special=move is not before):
        return

    # Parameters may be frozen in part, or have zeros in common, so all of their leaves count.
    call, places = entry.call, part.places if is_parameters else part.places[:4]
    given = call.reader.read(call.inputs(old for old, _ in places), _MOST_STATE_BYTES)
    track.given.add(given)
    track.sites[call.site] += 1
    if track.given.occasions == 6 and not entry.run.is_chained:
        track.is_watched = is_a_result_watched()
    if track.given.occasions in (2, 6):  # A warm-up begins with a rate of zero.
        read = [i for i, reading in enumerate(given) if reading.anchor is None][:4] or [0]
        entry.unfed.append((track, [places[i][1] for i in read], [given[i] for i in read]))


def _note_repetition(call: RunningCall, run: CallChain) -> None:
    """Read what it takes to tell whether a run does all that another did."""
    anatomy = call.step.anatomy
    if run.calls == 1:
        run.site = call.site
        run.start = call.reader.read(call.inputs(anatomy.state), _MOST_STATE_BYTES)
    if run.calls == 2:  # A warm-up begins with a rate of zero.
        numbers = [x for x in call.inputs(anatomy.settings) if _is_a_float(x)]
        run.settings = call.reader.read(numbers, _MOST_DATA_BYTES)
    places = [*anatomy.settings, *anatomy.batch]
    is_due = run.calls <= _DATA_CALLS or run.calls.bit_count() == 1
    if is_due and len(places) <= _MOST_DATA_LEAVES:
        small = [x for x in call.inputs(places) if getattr(x, "nbytes", 0) <= _MOST_DATA_BYTES]
        run.data.append(call.reader.read(small, _MOST_DATA_LEAVES * _MOST_DATA_BYTES))


def _is_a_float(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, np.floating)


def _note_fate(call: RunningCall, run: CallChain, earlier: CallChain) -> None:
    is_known = is_complete(run.start) and is_complete(earlier.start)
    if is_known and digests(run.start) != digests(earlier.start):
        return
    part = next(part for part in call.step.anatomy.parts if part.role is LeafUse.PARAMETERS)
    if run.calls > 1:
        run.fate = fate_of(call.input(part.places[0][0]))
        return
    result = earlier.track(part).last_output
    if result and (array := result()) is not None:
        run.fate_of_earlier = fate_of(array)
