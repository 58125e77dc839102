"""Logging a run that stalls, with no callback in its step and no wait for the device.

The step keeps its latest alarm in the state. The host copies that vector now and then, as jit hands
the state back, and a thread reads the copies once the device has made them. If the loop only
passes leaves and builds no state, the thread finds the vector among JAX's live arrays by its stamp.
"""

import atexit
import collections
import contextlib
import itertools
import logging
import threading
import time
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core import versions
from jaxguard._core.meta import is_concrete_array
from jaxguard._core.paths import leaf_path
from jaxguard._core.rendering import printable
from jaxguard.gradients._leaves import Keys
from jaxguard.gradients.state import (
    GuardState,
    HistoryState,
    LeafFault,
    Outcome,
    decoded_names,
    watchers,
)

_logger = logging.getLogger("jaxguard")

_PATIENCE = 2
_PATIENCE_WHILE_SCALING = 8  # A dynamic scale starts high, and finds its level by skipping.
# A run of skips adds this much debt, and an applied window repays 1. So the debt grows while more
# than one window in 33 is lost, however long the run was healthy before.
_DEBT_OF_A_SKIP, _ALARMING_DEBT = 32, 256
_FEWEST_SCATTERED_SKIPS = 16
_DEBT_BITS = 10  # The bits above them hold the stamp.

_LARGEST_ALARM = 2**20  # With a row for each device or member. A larger array is data.
_MOST_NAMES = 8
_OTHER_REASONS = "no weight, too low a loss scale, or no finite loss or clip="
_COMPLAINTS = {
    LeafFault.NOT_FINITE: "the gradient was not finite at",
    LeafFault.TOO_LARGE: "the gradient's square would overflow (set clip=) at",
    LeafFault.ABSENT_AT_CLOSE: "the closing call had no gradient (use tx.apply, or zeros) at",
    LeafFault.UPDATE_NOT_FINITE: (
        "the optimizer made finite gradients into an update that was not finite (look at its "
        "schedule and epsilon), and those entries were left as they were at"
    ),
    LeafFault.FOREIGN_SUM: (
        "the restored window came from other devices or settings (save it with its device axis, "
        "and use tx.restore), and its sum was dropped at"
    ),
}


class Alarm(NamedTuple):
    """The numbers that `history.alarm` begins with. The leaves' faults follow them.

    The first two are always current. The others are those of the latest window to raise an alarm.
    """

    debt: Any
    invalid_weights: Any
    in_a_row: Any
    nonfinite: Any
    empty: Any
    spikes: Any
    applied: Any


_CURRENT, _NUMBERS = 2, len(Alarm._fields)


def no_alarm(paths: Sequence[Keys]) -> jax.Array:
    vector = np.zeros(_length(paths), np.int32)
    vector[0] = _stamp(paths) << _DEBT_BITS
    return jnp.asarray(vector)


def _length(paths: Sequence[Keys]) -> int:
    return _NUMBERS + max(len(paths), 1)


def _names(paths: Sequence[Keys]) -> list[str]:
    return [leaf_path("params", keys) for keys in paths]


def _stamp(paths: Sequence[Keys]) -> int:
    """What tells the alarm of a guard with these leaves from other arrays of its shape."""
    return 1 << 20 | zlib.crc32(repr(_names(paths)).encode()) % (1 << 20)


def next_alarm(
    history: HistoryState, spikes: Any, is_spike: Any, adapts_scale: bool, paths: Sequence[Keys]
) -> jax.Array:
    """The alarm after a call that left this `history`. It recurs as counts double."""
    last = Alarm(*history.alarm[:_NUMBERS])
    in_a_row = history.consecutive_skips
    skipped = history.last_outcome == Outcome.SKIPPED.value
    repaid = (history.last_outcome == Outcome.UPDATED.value).astype(jnp.int32)
    debt = last.debt & ((1 << _DEBT_BITS) - 1)
    debt += jnp.where(skipped & (in_a_row == 1), _DEBT_OF_A_SKIP, -repaid)
    debt = jnp.clip(debt, 0, 2 * _ALARMING_DEBT)

    # No loss scale mends these two, so they are told at once.
    is_urgent = (history.leaf_faults >= LeafFault.UPDATE_NOT_FINITE.value).any()
    patience = jnp.where(is_urgent, 1, _PATIENCE_WHILE_SCALING if adapts_scale else _PATIENCE)
    has_stalled = (in_a_row >= patience) & (in_a_row & (in_a_row - 1) == 0) & ~is_spike
    skips = history.skipped_nonfinite + history.skipped_empty + spikes
    due_at = jnp.maximum(2 * (last.nonfinite + last.empty + last.spikes), _FEWEST_SCATTERED_SKIPS)
    keeps_losing = (debt >= _ALARMING_DEBT) & (skips >= due_at)

    counts = history.skipped_nonfinite, history.skipped_empty, spikes, history.applied_steps
    stamped = debt | _stamp(paths) << _DEBT_BITS
    numbers = jnp.stack(Alarm(stamped, history.invalid_weights, in_a_row, *counts))
    raised = jnp.concatenate([numbers, history.leaf_faults.astype(jnp.int32)])
    is_current = np.arange(len(raised)) < _CURRENT
    return jnp.where(is_current | (skipped & (has_stalled | keeps_losing)), raised, history.alarm)


def _messages(vector: Any, names: Sequence[str]) -> Iterator[tuple[Hashable, str]]:
    """What one guard's alarm has to say, each under a key that stays until there is news."""
    alarm, faults = Alarm(*vector[:_NUMBERS].tolist()), vector[_NUMBERS:]
    if alarm.invalid_weights:
        yield (
            alarm.invalid_weights.bit_length(),
            "jaxguard: invalid_weight: left out a microbatch whose weight was negative or not "
            f"finite ({alarm.invalid_weights} so far)",
        )
    if not alarm.in_a_row:
        return
    reasons = []
    for fault, complaint in _COMPLAINTS.items():
        if leaves := list(itertools.compress(names, faults == fault)):
            more = f" and {len(leaves) - _MOST_NAMES} more" * (len(leaves) > _MOST_NAMES)
            reasons.append(f"{complaint} {printable(', '.join(leaves[:_MOST_NAMES]))}{more}")
    spiked, or_spike = (f", {alarm.spikes} spikes", "a spike, ") if alarm.spikes else ("", "")
    reason = "; ".join(reasons) or f"there was {or_spike}{_OTHER_REASONS}"
    yield (
        vector[_CURRENT:].tobytes(),
        f"jaxguard: skipped {alarm.in_a_row} window(s) in a row ({alarm.nonfinite} not finite"
        f"{spiked} and {alarm.empty} without weight so far, against {alarm.applied} applied). "
        f"In the last, {reason}",
    )


class _SeenAlarm(NamedTuple):
    """A state's alarm and names, and the keys of what has been logged in its run.

    An array that only has an alarm's type has no `leaf_names`.
    """

    alarm: Any
    leaf_names: Any
    logged: set[Hashable]


class _Search:
    """Finds the alarms of steps that were traced, and whose states jit does not build on the host.

    Attributes:
        wanted: By stamp, the length of such an alarm and the names of its leaves.
    """

    def __init__(self) -> None:
        self.wanted: dict[int, tuple[int, list[str]]] = {}
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call_off(self, alarm: Any) -> None:
        """A state with this alarm is being built. If jit does that, it will at every call."""
        stamps = [x for x, (n, _) in list(self.wanted.items()) if alarm.shape[-1:] == (n,)]
        for stamp in stamps if stamps and versions.is_inside_a_jitted_call() else ():
            self.wanted.pop(stamp, None)

    def forget_arrays(self) -> None:
        """Leave alone all that exist by now."""
        self._met.update((id(x), x) for x in _live_integers())

    def candidates(self) -> Iterator[jax.Array]:
        """The arrays with the type of a wanted alarm, each of them once."""
        lengths = {(length,) for length, _ in list(self.wanted.values())}
        for x in _live_integers():
            if x.shape[-1:] in lengths and x.size <= _LARGEST_ALARM and id(x) not in self._met:
                self._met[id(x)] = x
                yield x


def _live_integers() -> Iterator[jax.Array]:
    # Holding on to the arrays would keep their memory from the next step.
    for reference in list(map(weakref.ref, jax.live_arrays())):
        x = reference()
        if x is not None and x.dtype == np.int32:
            yield x


class _AlarmWatcher:
    """Is shown every state that is built, and logs their alarms from a thread of its own.

    The next step may donate a state, and reading an array would stop that. So only copies are read.
    """

    # A few states in a row are copied each period, so that all guards of a step are seen.
    _COPIES, _PERIOD = 8, 0.5
    _POLL = 0.05
    _LARGEST_SHARE_OF_SEARCHES, _LONGEST_PAUSE = 0.005, 4.0
    _LONGEST_WAIT_AT_EXIT = 2.0

    def __init__(self) -> None:
        self._copies: collections.deque[_SeenAlarm] = collections.deque()
        self._passed_over: collections.deque[_SeenAlarm] = collections.deque(maxlen=self._COPIES)
        # `nnx.jit` builds no state: it writes into the variables that hold one.
        self._variables: collections.deque[_SeenAlarm] = collections.deque(maxlen=16)
        self._search = _Search()
        self._logged: set[Hashable] = set()
        self._allowance, self._period_end, self._last_seen = 0, 0.0, 0.0
        self._wake, self._thread_lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._deadline = np.inf

    def start_run(self) -> None:
        """A new run may repeat an old one's alarms word for word, and they are news again."""
        if self._logged:
            self._search.forget_arrays()
        self._logged, self._period_end = set(), 0.0

    def look_for(self, paths: Sequence[Keys]) -> None:
        """A step with these leaves is being traced. It may hand back leaves, and no state."""
        self._search.wanted[_stamp(paths)] = _length(paths), _names(paths)
        self._rouse()

    def see(self, state: GuardState) -> None:
        """Anything may stand for a state's parts here: tracers, shapes, specs or `None`."""
        alarm = getattr(state.history, "alarm", None)
        sighting = _SeenAlarm(alarm, state.leaf_names, self._logged)
        if not is_concrete_array(alarm):
            if _holds_array(alarm) and not any(alarm is x.alarm for x in list(self._variables)):
                self._variables.append(sighting)
                self._rouse()
            return
        if self._search.wanted:
            self._search.call_off(alarm)
        self._last_seen = now = time.monotonic()
        if now > self._period_end:
            self._allowance, self._period_end = self._COPIES, now + self._PERIOD
        if self._allowance and versions.outermost_trace() is None:
            self._allowance -= 1
            self._copy(sighting)
            self._rouse()
            return
        self._passed_over.append(sighting)
        if len(self._passed_over) == 1:
            self._rouse()

    def _rouse(self) -> None:
        self._wake.set()
        with self._thread_lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="jaxguard", daemon=True)
                self._thread.start()
                atexit.register(self._finish, self._thread)

    def _finish(self, thread: threading.Thread) -> None:
        self._deadline = time.monotonic() + self._LONGEST_WAIT_AT_EXIT
        self._wake.set()
        thread.join(2 * self._LONGEST_WAIT_AT_EXIT)

    def _run(self) -> None:
        variables_due = search_due = 0.0
        while time.monotonic() < self._deadline:
            is_ending, now = self._deadline < np.inf, time.monotonic()
            # The last states of a loop are followed by none that would show their alarms.
            if is_ending or now - self._last_seen > self._POLL:
                while self._passed_over:
                    self._copy(self._passed_over.popleft())
            if is_ending or now > variables_due:
                copied = [self._copy(sighting) for sighting in list(self._variables)]
                # A variable's array may be donated right now. Then it is tried again soon.
                variables_due = now + self._PERIOD * all(copied)
            if self._search.wanted and (is_ending or now > search_due):
                search_due = now + self._copy_what_is_found()
            self._log_what_is_ready()
            if is_ending and not self._copies:
                return
            is_busy = self._copies or self._passed_over or self._variables or self._search.wanted
            self._wake.wait(self._POLL if is_busy else None)
            self._wake.clear()

    def _copy_what_is_found(self) -> float:
        """Search once, and give the seconds until the next search."""
        start = time.thread_time()
        copied = [self._copy(_SeenAlarm(x, None, self._logged)) for x in self._search.candidates()]
        spent = time.thread_time() - start
        # While a donating step runs, its old alarm is gone and its new one is not there yet.
        has_succeeded = bool(copied) and all(copied)
        # A search can set off Python's collector, whose time must not silence the log for minutes.
        pause = min(spent / self._LARGEST_SHARE_OF_SEARCHES, self._LONGEST_PAUSE)
        return max(self._PERIOD * has_succeeded, pause)

    def _copy(self, sighting: _SeenAlarm) -> bool:
        """Start copying this process's part of the alarm. `False` if it has been donated."""
        arrays = jax.tree.leaves(sighting[:2])
        expected = 1 if sighting.leaf_names is None else 2
        if len(arrays) != expected or not all(map(is_concrete_array, arrays)):
            return True
        alarm, *names = arrays
        try:
            shards = [shard.data for shard in alarm.addressable_shards if shard.replica_id == 0]
            own_names = names[0].addressable_data(0) if names else None
            with jax.transfer_guard("allow"):
                parts, own_names = jax.device_put((shards, own_names), may_alias=False)
        except (RuntimeError, ValueError):
            return False
        self._copies.extend(_SeenAlarm(part, own_names, sighting.logged) for part in parts)
        return True

    def _log_what_is_ready(self) -> None:
        while self._copies and self._copies[0].alarm.is_ready():
            # A step that failed tells its own caller, and `tree.map` can make nonsense of a state.
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):
                self._log(self._copies[0])
            self._copies.popleft()

    def _log(self, copy: _SeenAlarm) -> None:
        with jax.transfer_guard("allow"):
            alarm, leaf_names = jax.device_get((copy.alarm, copy.leaf_names))
        # Under vmap and pmap there is a row for each member.
        for vector in alarm.reshape(-1, alarm.shape[-1]):
            stamp = int(vector[0]) >> _DEBT_BITS
            if leaf_names is not None:
                names = decoded_names(leaf_names)
            elif wanted := self._search.wanted.get(stamp):
                names = wanted[1]
            else:
                return
            for news, message in _messages(vector, names):
                if (stamp, news) not in copy.logged:
                    copy.logged.add((stamp, news))
                    _logger.warning(message)


def _holds_array(box: Any) -> bool:
    """Whether this is one of NNX's variables, with a concrete array in it."""
    return hasattr(type(box), "get_value") and is_concrete_array(box.get_value())


_watcher = _AlarmWatcher()
start_run, watch_leaves = _watcher.start_run, _watcher.look_for


def watch_states() -> None:
    """From now on, look at the states that are built. Until then nothing is, and no thread runs."""
    watchers.add(_watcher.see)
