"""`stale_state`: what a step has learned is not fed back to it, or starts again."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import LoopKind
from jaxguard.checks._registry import Suspicion
from jaxguard.cli._loops.anatomy import LeafUse
from jaxguard.cli._loops.calls import CallSite
from jaxguard.cli._loops.readings import digests
from jaxguard.cli._loops.runs import CallChain, StateSource, Track
from jaxguard.cli._loops.variables import Fate

_LEAST_CALLS = 8
_LEAST_RESTARTS = 2
_COSTS = {
    LeafUse.PARAMETERS: "what the step learns is lost",
    LeafUse.OPTIMIZER: "the optimizer loses its moments, and its schedule its place",
    LeafUse.AVERAGES: "the averages keep their first values",
}
_FEED_IT_BACK = "assign the step's result to the variable that the next call gets"
_KEEP_IT = "hand the state that an epoch ends with to the next epoch"
_MAKE_IT_ONCE = "make it once, before the outermost loop, and carry it through all epochs"


def findings(name: str, runs: Sequence[CallChain]) -> Iterator[Finding]:
    fed_back = collections.Counter[Hashable]()
    for run in runs:
        fed_back.update(
            {key: track.moves[StateSource.FED_BACK] for key, track in run.tracks.items()}
        )
    for run in runs:
        # A step that trains elsewhere is here used to evaluate, or with a part of it frozen.
        untrained = [track for key, track in run.tracks.items() if fed_back[key] < _LEAST_CALLS]
        yield from _never_fed_back(name, run, untrained)
        yield from _fed_back_once_an_epoch(name, run)
        yield from _restarted_parts(name, run)
    yield from _repeated_runs(name, runs[1:])


def _finding(
    tracks: Sequence[Track], message: str, site: CallSite, remedy: str, *, is_sure: bool = True
) -> Finding:
    paths = tuple(track.part.path for track in tracks)
    return Suspicion(
        kind=LoopKind.STALE_STATE,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        message=message,
        source=site.source,
        path=paths[0],
        paths=paths,
        notes=(_COSTS[tracks[0].part.role],),
        help=remedy,
    )


def _by_role(tracks: Sequence[Track]) -> list[Track]:
    return sorted(tracks, key=lambda track: list(LeafUse).index(track.part.role))


def _roles(tracks: Sequence[Track]) -> str:
    return " and ".join(dict.fromkeys(track.part.role for track in tracks))


def _site(track: Track) -> CallSite:
    return track.sites.most_common(1)[0][0]


def _has_new_data(run: CallChain) -> bool:
    run.keys.settle()
    return run.batches.vary or run.keys.vary


def _never_fed_back(name: str, run: CallChain, tracks: Sequence[Track]) -> Iterator[Finding]:
    stale = _by_role([track for track in tracks if _is_stale(track)])
    if not stale:
        return
    site, has_new_data = _site(stale[0]), _has_new_data(run)
    if site.is_timed and not has_new_data:
        return
    is_sure = True
    if not any(track.moves[StateSource.FED_BACK] for track in run.tracks.values()):
        if run.results_kept or run.results_used >= _LEAST_CALLS // 2:
            return  # One model is adapted to many tasks, or many clients each take a step.
        if stale[0].part.role is LeafUse.PARAMETERS:
            # A benchmark reads a clock, or else repeats one call and does not look at the loss.
            is_sure = (has_new_data or stale[0].is_watched) and not site.is_timed
    message = f"all {run.calls} calls of {name} start from the same {_roles(stale)}"
    yield _finding(stale, message, site, _FEED_IT_BACK, is_sure=is_sure)


def _is_stale(track: Track) -> bool:
    if track.moves[StateSource.FED_BACK] or track.given.occasions < _LEAST_CALLS - 1:
        return False
    return track.given.is_constant(3) and track.does_move


def _fed_back_once_an_epoch(name: str, run: CallChain) -> Iterator[Finding]:
    """The assignment stands after the inner loop, so only the last batch of each epoch counts."""
    tracks = [track for track in run.tracks.values() if track.part.role is LeafUse.PARAMETERS]
    for track in tracks:
        fed_back, same = track.moves[StateSource.FED_BACK], track.moves[StateSource.SAME]
        if fed_back < 2 or same < 3 * fed_back or track.moves[StateSource.OTHER]:
            return
        # A loop that rejects most steps does not do so in a fixed rhythm.
        if track.has_streak or len(track.sites) > 1 or run.calls % (fed_back + 1):
            return
    if tracks and run.batches.vary and not run.results_used and not run.results_kept:
        message = f"only {fed_back} of {run.calls} calls of {name} get the parameters it returned"
        yield _finding(tracks, message, _site(tracks[0]), _FEED_IT_BACK)


def _restarted_parts(name: str, run: CallChain) -> Iterator[Finding]:
    # A run in a few stages may give each stage an optimizer of its own.
    least = _LEAST_RESTARTS + (run.trace_changes >= _LEAST_RESTARTS)
    for track in run.tracks.values():
        part = track.part
        if part.role is LeafUse.AVERAGES or (part.role is LeafUse.OPTIMIZER and not part.forgets):
            continue
        if part.role is LeafUse.PARAMETERS and digests(track.given.first[:1]) != digests(
            track.first
        ):
            continue  # The loop goes back to the best ones so far.
        if track.restarts >= least and track.given.is_constant(2) and track.does_move:
            message = (
                f"{name} gets its first {part.role} again {track.restarts} times, "
                "while the rest of its state goes on"
            )
            yield _finding([track], message, _site(track), _MAKE_IT_ONCE)


def _repeated_runs(name: str, runs: Sequence[CallChain]) -> Iterator[Finding]:
    """Whole runs from one start. The first run of all is not read, and is taken for the second."""
    runs = [run for run in runs if run.site and run.calls > 1]
    by_start = itertools.groupby(runs, lambda run: (run.trace, digests(run.start)))
    for number, (_, group) in enumerate(by_start):
        first, *others = group
        restarts = len(others) + (number == 0)
        if restarts < _LEAST_RESTARTS or first.site is None or first.site.is_timed:
            continue
        is_repeat = all(_has_the_same_data(first, run) for run in others)
        # Zeros are the start of any seed.
        if not is_repeat and not any(reading.is_varied for reading in first.start):
            continue
        message = f"{name} starts from the same parameters again {restarts} times"
        message += ", on the same data" * is_repeat
        # Folds and tasks also share a start, but their results are put to use.
        is_sure = is_repeat or all(_is_wasted(first, run) for run in others)
        tracks = _by_role(list(first.tracks.values()))
        yield _finding(tracks, message, first.site, _KEEP_IT, is_sure=is_sure)
        return


def _is_wasted(first: CallChain, run: CallChain) -> bool:
    """A search over settings needs only the losses, so it may drop what it has trained."""
    if digests(first.settings) != digests(run.settings) or not run.batches.vary:
        return False
    if digests([*first.batches.kept.values()]) != digests([*run.batches.kept.values()]):
        return False
    if run.fate is Fate.RETURNED:
        return run.fate_of_earlier is Fate.DROPPED
    return run.fate is Fate.DROPPED


def _has_the_same_data(one: CallChain, other: CallChain) -> bool:
    if not one.data or one.calls != other.calls:
        return False
    # Large arrays are not read: they must be the same objects, or be told apart by small ones.
    if digests([*one.batches.kept.values()]) != digests([*other.batches.kept.values()]):
        return False
    ours, theirs = (list(map(digests, run.data)) for run in (one, other))
    if len(set(ours)) == 1:
        return ours == theirs and not one.batches.vary and not other.batches.vary
    return ours == theirs or (len(one.data) == one.calls and _sums(one) == _sums(other))


def _sums(run: CallChain) -> list[Hashable]:
    """The same for two passes over the same examples, in whatever order."""
    sums: list[Hashable] = []
    for leaf in zip(*run.data, strict=False):
        total = sum(reading.total for reading in leaf)
        sums.append(total or digests(leaf))
    return sums
