"""Keeping a call's arguments until its statistics are in, to replay it if they are not finite."""

import contextvars
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.body import Body
from jaxguard._core.rendering import listed
from jaxguard._ir.control import walk
from jaxguard.probes._nonfinite.finding import first_origin
from jaxguard.recording._capture.columns import assign_columns
from jaxguard.recording._capture.harvest import Legend
from jaxguard.recording._capture.updates import FedBack
from jaxguard.recording._store.records import Column, Explanation, Lineage, Role, Statistic

DEFAULT_BYTES = 2**28


@dataclasses.dataclass(frozen=True, eq=False)
class MarkedStep:
    """A trace of a step with its probes, and the path of each of its inputs."""

    body: Body
    paths: tuple[str, ...]


@dataclasses.dataclass
class Kept:
    """The inputs of one call. `None` stands for one that was lost.

    Attributes:
        stand_ins: The positions of those that did not fit, and were taken from its results.
    """

    step: MarkedStep
    inputs: list[Any]
    stand_ins: list[int]


@jax.jit
def _copied(arrays: list[jax.Array]) -> list[jax.Array]:
    return list(map(jnp.copy, arrays))


class Keeper:
    """Keeps up to `most_bytes` of the inputs of one function's latest call."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._fed_back = FedBack()

    def before(self, inputs: Sequence[Any], donated: Collection[int]) -> list[Any]:
        """Those that fit. State comes last, because the call's results can stand in for it."""
        sizes = [getattr(x, "nbytes", 0) for x in inputs]
        is_state = [self._fed_back.place(x) is not None for x in inputs]
        order = sorted(range(len(inputs)), key=lambda i: (is_state[i], sizes[i]))
        kept: list[Any] = [None] * len(inputs)
        room, to_copy = self._most_bytes, []
        for position in order:
            x = inputs[position]
            if sizes[position] > room:
                continue
            room -= sizes[position]
            # A loader may fill the same NumPy buffer with the next batch.
            kept[position] = x.copy() if isinstance(x, np.ndarray) else x
            if position in donated and isinstance(x, jax.Array):
                to_copy.append(position)
        if to_copy:
            # In a context of its own, its compilation is not taken for the step's.
            copies = contextvars.Context().run(_copied, [kept[i] for i in to_copy])
            for position, copy in zip(to_copy, copies, strict=True):
                kept[position] = copy
        return kept

    def after(
        self, step: MarkedStep, inputs: Sequence[Any], kept: list[Any], results: Sequence[Any]
    ) -> Kept:
        stand_ins = []
        for position, x in enumerate(inputs):
            place = self._fed_back.place(x)
            if kept[position] is None and place is not None and place < len(results):
                kept[position] = results[place]
                stand_ins.append(position)
        self._fed_back = FedBack(results)
        return Kept(step, kept, stand_ins)


class Explainer:
    """Replays the first call of each kind that goes wrong. A replay is slow, so no later one."""

    def __init__(self, most_bytes: int, folder: Path | None) -> None:
        self.most_bytes, self._folder = most_bytes, folder
        self._explained: set[tuple[str, str]] = set()

    def explain(
        self, track: str, first_step: int, table: Any, legend: Legend, kept: Kept
    ) -> Explanation | None:
        for turn in np.flatnonzero(table[..., Statistic.NONFINITE].any(axis=1)).tolist():
            kind, spoiled = _fault(table[turn], legend)
            if spoiled and (track, kind) not in self._explained:
                self._explained.add((track, kind))
                step = first_step + turn
                try:
                    return self._replayed(Explanation(step, track, ()), kept, spoiled)
                except Exception as error:  # Whatever it is, training matters more.
                    reason = str(error).partition("\n")[0]
                    return Explanation(step, track, (f"that step could not be replayed: {reason}",))
        return None

    def _replayed(self, where: Explanation, kept: Kept, spoiled: set[Column]) -> Explanation:
        body, paths = kept.step.body, kept.step.paths
        if any(eqn.primitive.name == "io_callback" for eqn, _ in walk(body.jaxpr)):
            raise ValueError("its io_callback would run again")
        if lost := [path for path, x in zip(paths, kept.inputs, strict=True) if x is None]:
            raise ValueError(f"{listed(lost)} did not fit in replay={self.most_bytes}")
        assigned, _ = assign_columns(body.jaxpr)
        probes = {id_: str(column) for id_, column in assigned.items() if column in spoiled}
        inputs = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in kept.inputs]
        origin = first_origin(body, paths, inputs, probes)
        late = [paths[position] for position in kept.stand_ins]
        if origin and origin.path in late:
            raise ValueError(
                f"it spoiled {origin.path}, which did not fit in replay={self.most_bytes}"
            )
        notes = [f"the replay took {listed(late)} as the step left them"] if late else []
        notes += self._saved(where, kept)
        if origin is None:
            return Explanation(
                where.step, where.track, ("it did not come back in a replay", *notes)
            )
        found = f"in a replay, {origin.message}", *origin.notes, *notes
        return Explanation(
            where.step, where.track, found, origin.operation, origin.source, origin.help
        )

    def _saved(self, where: Explanation, kept: Kept) -> list[str]:
        """Write the call's own inputs to the folder, if there is one, and say so."""
        if self._folder is None:
            return []
        arrays: dict[str, Any] = {}
        for position, (path, x) in enumerate(zip(kept.step.paths, kept.inputs, strict=True)):
            is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
            if position not in kept.stand_ins:
                arrays[path] = np.asarray(jax.random.key_data(x) if is_key else x)
        file = self._folder / f"step{where.step}.{len(self._explained)}.npz"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as opened:
                np.savez(opened, **arrays)
        except OSError as error:
            return [f"its arguments could not be written to {file}: {error.strerror}"]
        return [f"its arguments are in {file}"]


def _fault(rows: Any, legend: Legend) -> tuple[str, set[Column]]:
    """What kind of fault one step has, and in which tensors. An infinite value may be a mask."""
    values, gradients, scale = set(), set(), 1.0
    derived = {id_ for id_, lineage in legend.lineages if lineage == Lineage.BACKWARD}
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
