"""Replaying the calls that went wrong, to name the operation that was first not finite."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.body import Body
from jaxguard._core.rendering import listed
from jaxguard._ir.control import walk
from jaxguard.probes._nonfinite.finding import NonfiniteOrigin, first_origin
from jaxguard.recording._capture.columns import assign_columns
from jaxguard.recording._capture.harvest import Legend
from jaxguard.recording._capture.keeping import KeptCall, KeptCalls
from jaxguard.recording._store.records import Column, Explanation, Makeup, Role, Statistic


@dataclasses.dataclass
class _Trail:
    """What the replays found in the earliest of the last `calls` calls, and what to add to that."""

    origin: NonfiniteOrigin | None
    calls: int
    notes: list[str]


class Explainer:
    """Replays the first call of each kind that goes wrong. A replay is slow, so no later one."""

    def __init__(self, most_bytes: int, folder: Path | None) -> None:
        self.most_bytes, self._folder = most_bytes, folder
        self._explained: set[tuple[str, str]] = set()
        self._latest: dict[str, tuple[Any, Legend]] = {}

    def explain(
        self, track: str, first_step: int, table: Any, legend: Legend, kept: KeptCalls
    ) -> Explanation | None:
        """Look at the latest of the `kept` calls, whose statistics by step are in `table`."""
        kept.calls[-1].step = first_step
        before, self._latest[track] = self._latest.get(track), (table, legend)
        for turn in np.flatnonzero(table[..., Statistic.NONFINITE].any(axis=1)).tolist():
            kind, spoiled = _fault(table[turn], legend)
            if spoiled and (track, kind) not in self._explained:
                self._explained.add((track, kind))
                window = 1 + _pending(*before) if before else 1
                return self._explanation(first_step + turn, track, kept, spoiled, window)
        return None

    def _explanation(
        self, step: int, track: str, kept: KeptCalls, spoiled: set[Column], window: int
    ) -> Explanation:
        try:
            trail = self._followed(kept, spoiled)
        except Exception as error:  # Whatever it is, training matters more.
            failure = f"that step could not be replayed: {_first_line(error)}"
            return Explanation(step, track, (failure, *self._saved(kept, window)))
        notes = trail.notes + self._saved(kept, max(window, trail.calls))
        origin = trail.origin
        if origin is None:
            return Explanation(step, track, ("it did not come back in a replay", *notes))
        replay = f"a replay of step {kept.calls[-trail.calls].step}"
        found = f"in {replay if trail.calls > 1 else 'a replay'}, {origin.message}"
        all_notes = found, *origin.notes, *notes
        return Explanation(step, track, all_notes, origin.operation, origin.source, origin.help)

    def _followed(self, kept: KeptCalls, spoiled: set[Column]) -> _Trail:
        """Replay the latest call. While its state was spoiled already, go to the call before."""
        call = kept.calls[-1]
        assigned, _ = assign_columns(call.marked.body.jaxpr)
        probes = {id_: str(column) for id_, column in assigned.items() if column in spoiled}
        origin, notes = self._replayed(call, kept, call.marked.body, probes)
        trail = _Trail(origin, 1, notes)
        for earlier in reversed(kept.calls[:-1]):
            if origin is None or origin.path is None:
                break
            place = call.inputs.places[call.marked.paths.index(origin.path)]
            if place is None:  # It came from outside, as a batch does.
                break
            body = _with_one_result(earlier.marked.body, place)
            try:
                origin, notes = self._replayed(earlier, kept, body, [origin.path])
            except Exception as error:  # What the later call showed still holds.
                reason = _first_line(error)
                trail.notes.append(f"step {earlier.step} could not be replayed: {reason}")
                break
            if origin:
                call, trail = earlier, _Trail(origin, trail.calls + 1, notes)
        return trail

    def _replayed(
        self,
        call: KeptCall,
        kept: KeptCalls,
        body: Body,
        targets: Sequence[str] | Mapping[int, str],
    ) -> tuple[NonfiniteOrigin | None, list[str]]:
        """The origin within one call, and a note if later state had to stand in for its own."""
        if any(eqn.primitive.name == "io_callback" for eqn, _ in walk(body.jaxpr)):
            raise ValueError("its io_callback would run again")
        paths = call.marked.paths
        own = kept.inputs_of(call)
        late = [path for path, x in zip(paths, own, strict=True) if x is None]
        if lost := [path for path in late if path not in kept.left]:
            raise ValueError(f"{listed(lost)} did not fit in replay={self.most_bytes}")
        inputs = [kept.left[path] if x is None else x for path, x in zip(paths, own, strict=True)]
        arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in inputs]
        origin = first_origin(body, paths, arrays, targets)
        if origin and origin.path in late:
            raise ValueError(
                f"it spoiled {origin.path}, which did not fit in replay={self.most_bytes}"
            )
        if not late:
            return origin, []
        return origin, [f"the replay took {listed(late)} as step {kept.calls[-1].step} left them"]

    def _saved(self, kept: KeptCalls, count: int) -> list[str]:
        """Write the inputs of the last calls to the folder, if there is one, and say so."""
        if self._folder is None:
            return []
        calls = kept.calls[-count:]
        files = [self._folder / f"step{call.step}.{len(self._explained)}.npz" for call in calls]
        for call, file in zip(calls, files, strict=True):
            try:
                arrays = _by_path(call.marked.paths, kept.inputs_of(call))
                self._folder.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as opened:
                    np.savez(opened, **arrays)
            except Exception as error:  # A full disk or a full device must not end the run.
                return [f"the arguments could not be written to {file}: {_first_line(error)}"]
        return [f"the arguments are in {listed(list(map(str, files)))}"]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _with_one_result(body: Body, place: int) -> Body:
    jaxpr: Any = body.jaxpr
    unnamed = jaxpr.debug_info._replace(result_paths=("",))
    return Body(jaxpr.replace(outvars=[jaxpr.outvars[place]], debug_info=unnamed), body.consts)


def _by_path(paths: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    arrays = {}
    for path, x in zip(paths, inputs, strict=True):
        if x is not None:
            is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
            arrays[path] = np.asarray(jax.random.key_data(x) if is_key else x)
    return arrays


def _pending(table: Any, legend: Legend) -> int:
    """How many microbatches a guard's open window held after the last of these steps."""
    positions = [i for i, column in enumerate(legend.columns) if column.role == Role.PENDING]
    return int(table[-1:, positions, Statistic.MAX].max(initial=0)) if len(table) else 0


def _fault(rows: Any, legend: Legend) -> tuple[str, set[Column]]:
    """What kind of fault one step has, and in which tensors. An infinite value may be a mask."""
    values, gradients, scale = set(), set(), 1.0
    derived = {id_ for id_, lineage in legend.lineages if lineage == Makeup.BACKWARD}
    for column, row in zip(legend.columns, rows.tolist(), strict=True):
        whole = column._replace(part=())
        if column.role == Role.LOSS_SCALE:
            scale = max(scale, row[Statistic.MAX])
        elif column.role == Role.GRADIENT and row[Statistic.NONFINITE]:
            gradients.add(whole)
        elif column.role == Role.VALUE and row[Statistic.NAN] and column.id not in derived:
            values.add(whole)
    if values:
        return "value", values
    # A scaled gradient overflows now and then, which must not use up the replay of a real fault.
    return "overflow" if scale > 1 else "gradient", gradients
