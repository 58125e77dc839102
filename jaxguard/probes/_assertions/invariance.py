"""Changing some entries of an input, and seeing whether results move that must not."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxguard._core.findings import Severity
from jaxguard._core.kinds import AssertionKind
from jaxguard._core.source import caller_source, function_source
from jaxguard._core.tracing import trace
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._program import Program
from jaxguard.probes._assertions.calls import (
    GuardAssertionError,
    entry,
    exceeds,
    on_host,
    real_inputs,
    typical_size,
    widened_run,
)
from jaxguard.probes._changes import changed
from jaxguard.probes._findings import Measured, percent
from jaxguard.probes._locating import Trial, first_crossing
from jaxguard.probes._subject import Subject, replaced

# A maximum moves only if its holder changes, so every other change is a large one.
_GAINS = 1, 10
_LEAST_CUTS, _MOST_CUTS = 32, 512

Masks = Sequence[Any]
"""A boolean array for each leaf of the input, or for each result."""


class Leak(NamedTuple):
    """The entries `moved` of a result, that changed with the entries `changed` of the input."""

    changed: Masks
    gain: float
    result: int
    moved: Any
    size: float

    @property
    def first(self) -> tuple[int, ...]:
        return tuple(map(int, np.argwhere(self.moved)[0]))


class Trials:
    """A function of one argument, compiled once for all changes to that."""

    def __init__(self, fn: Callable[[Any], Any], x: Any, rtol: float) -> None:
        first = trace(fn, (x,))
        self.paths, self.result_paths = first.input_paths, first.result_paths
        self._rtol, self._source = rtol, function_source(fn) or caller_source()
        leaves, consts = real_inputs(first), list(first.body.consts)
        if not leaves or not self.result_paths:
            raise ValueError("the function must take an array and return one")

        # As inputs, the weights that it closes over compile faster, and zeros can be replaced.
        def whole(leaves: list[Any], consts: list[Any]) -> Any:
            return jax.core.eval_jaxpr(first.body.jaxpr, consts, *leaves)

        traced = trace(whole, (leaves, consts))
        self._subject = Subject(Program(traced), traced.inputs, lambda: traced)
        weights, awake = self._subject.inputs[len(leaves) :], self._subject.awake[len(leaves) :]
        self._given = [*leaves, *awake]
        self._is_woken = any(map(operator.is_not, weights, awake))
        self._run = jax.jit(lambda inputs: widened_run().start(traced.body, inputs))
        self.leaves = leaves
        self.results = self._results(self._given)
        self._typical = list(map(typical_size, self.results))

    def affordable(self) -> int:
        return self._subject.runs(_LEAST_CUTS, _MOST_CUTS)

    def _results(self, inputs: Sequence[Any]) -> list[Any]:
        return [on_host(result) for (result,) in self._run(inputs)]

    def _with_changes(self, masks: Masks, gain: float) -> list[Any]:
        # Test data often come from a small seed, and the same noise again would only scale them.
        seed = 10**6 + round(100 * gain)
        changes = {
            place: changed(leaf, mask, gain, seed=seed)
            for place, (leaf, mask) in enumerate(zip(self.leaves, masks, strict=True))
            if mask.any() and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        }
        return replaced(self._given, changes)

    def leak(self, masks: Masks, watched: Masks, gain: float) -> Leak | None:
        after = self._results(self._with_changes(masks, gain))
        for place, (old, new) in enumerate(zip(self.results, after, strict=True)):
            typical = self._typical[place]
            # What is cancelled exactly in theory, as in an FFT, leaves rounding of the new size.
            allowed = self._rtol * (np.abs(old) + max(typical, typical_size(new)))
            moved = exceeds(new, old, allowed) & watched[place]
            if moved.any():
                gap = np.abs(new[moved] * 1.0 - old[moved]).max()
                return Leak(masks, gain, place, moved, float(gap / (typical or 1)))
        return None

    def require_an_effect(self) -> None:
        """A function that gives the same for any input would pass every test."""
        everything = [np.ones(leaf.shape, bool) for leaf in self.leaves]
        watched = [True] * len(self.results)
        if not any(self.leak(everything, watched, gain) for gain in _GAINS):
            raise ValueError(
                f"no result moves when all of {self.paths[0]} changes, so the assertion would show "
                "nothing; check that the results are finite and that the function reads it"
            )

    def failure(
        self, kind: AssertionKind, leak: Leak, cause: str, remedy: str
    ) -> GuardAssertionError:
        moved = entry(self.result_paths[leak.result], leak.first)
        size = (
            f"by {percent(leak.size)}" if np.isfinite(leak.size) else "to or from NaN or infinity"
        )
        crossing = self._crossing(leak)
        notes = [f"the {crossing.op} on this line is the first to mix them"] if crossing else []
        if self._is_woken:
            notes.append("weights that are all zeros hide what they read, so they were given noise")
        finding = Measured(
            kind=kind,
            severity=Severity.ERROR,
            message=f"{moved} moves {size} when only {cause} changes",
            path=self.result_paths[leak.result],
            source=(crossing and crossing.source) or self._source,
            notes=tuple(notes),
            help=remedy,
            size=leak.size,
            operation=crossing.op if crossing else None,
        )
        return GuardAssertionError(finding)

    def _crossing(self, leak: Leak) -> Value | None:
        graph = self._subject.graph
        target = graph.outputs[leak.result]
        if not ops.is_float(target.dtype):
            return None
        forbidden = self._with_changes(leak.changed, leak.gain)
        allowed = self._with_changes([~mask for mask in leak.changed], leak.gain)
        trial = Trial(self._given, forbidden, allowed)
        with contextlib.suppress(Exception):  # The assertion has failed, with a line or without.
            return first_crossing(self._subject.body, graph, trial, target, leak.moved)
        return None


@dataclasses.dataclass
class Axis:
    """An axis that all leaves of the input and all results have."""

    trials: Trials
    of_leaves: list[int]
    of_results: list[int]
    length: int

    @classmethod
    def of(cls, trials: Trials, axis: int, out_axis: int | None) -> "Axis":
        of_leaves = list(map(_axis_in, trials.paths, trials.leaves, [axis] * len(trials.paths)))
        # A negative axis counts from the input's end, since a result may have more axes.
        out_axis = of_leaves[0] if out_axis is None else out_axis
        paths = trials.result_paths
        of_results = list(map(_axis_in, paths, trials.results, [out_axis] * len(paths)))
        length = trials.leaves[0].shape[of_leaves[0]]
        arrays = zip(
            [*trials.paths, *paths],
            [*trials.leaves, *trials.results],
            [*of_leaves, *of_results],
            strict=True,
        )
        for path, array, own in arrays:
            if array.shape[own] != length:
                raise ValueError(
                    f"{path} has {array.shape[own]} entries along axis {own}, but "
                    f"{trials.paths[0]} has {length}; name the results' axis with out_axis="
                )
        if length < 2:
            raise ValueError(f"{trials.paths[0]} needs at least 2 entries along axis {axis}")
        return cls(trials, of_leaves, of_results, length)

    def leak(self, changing: Any, watched: Any, gain: float) -> Leak | None:
        """Both are flags for the positions along the axis."""
        masks = [
            _spread(changing, *each)
            for each in zip(self.trials.leaves, self.of_leaves, strict=True)
        ]
        seen = [
            _spread(watched, *each)
            for each in zip(self.trials.results, self.of_results, strict=True)
        ]
        return self.trials.leak(masks, seen, gain)

    def first_leak(self, changes: Iterator[Any]) -> tuple[Leak, str] | None:
        """The first of these sets of positions that moves any other, narrowed down."""
        self.trials.require_an_effect()
        for number, changing in enumerate(changes):
            # With few positions there are too few trials for the gains to take turns.
            for gain in _GAINS if number < 4 else [_GAINS[number % 2]]:
                if leak := self.leak(changing, ~changing, gain):
                    return self._narrowed(leak, np.flatnonzero(changing))
        return None

    def _narrowed(self, leak: Leak, suspects: Any) -> tuple[Leak, str]:
        positions = np.arange(self.length)
        victim = positions == leak.first[self.of_results[leak.result]]
        while len(suspects) > 1:
            for half in np.array_split(suspects, 2):
                if smaller := self.leak(np.isin(positions, half), victim, leak.gain):
                    leak, suspects = smaller, half
                    break
            else:
                break  # It takes both halves.
        index = ", ".join([":"] * self.of_leaves[0] + [str(suspects[0])])
        cause = f"{self.trials.paths[0]}[{index}]"
        if len(self.trials.paths) > 1:
            cause = f"position {suspects[0]} of the input"
        return leak, cause + f", with {len(suspects) - 1} more," * (len(suspects) > 1)


def _axis_in(path: str, array: Any, axis: int) -> int:
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"{path} has the shape {array.shape}, and so no axis {axis}")
    return int(axis % array.ndim)


def _spread(flags: Any, array: Any, axis: int) -> Any:
    return np.broadcast_to(flags.reshape(-1, *[1] * (array.ndim - axis - 1)), array.shape)


def suffixes(length: int, most: int) -> Iterator[Any]:
    """All that follows each cut. If there are too many: the ends, blocks' borders, and others."""
    borders = [2**power + step for power in range(length.bit_length()) for step in (0, 1)]
    others = np.random.default_rng(0).permutation(np.arange(1, length)).tolist()
    cuts = [cut for cut in dict.fromkeys([length - 1, *borders, *others]) if cut < length]
    return (np.arange(length) >= cut for cut in sorted(cuts[:most]))


def halves(length: int) -> Iterator[Any]:
    """Sets of positions such that, of any two, each is once inside while the other is outside."""
    for bit in range((length - 1).bit_length()):
        has_bit = np.arange(length) >> bit & 1 == 1
        yield from (has_bit, ~has_bit)


def ignored_entries(trials: Trials, x: Any, where: Any) -> Masks:
    """`where` for each leaf: it is one mask for all, or a tree of masks like `x`."""
    structure: Any = jax.tree.structure(x)
    if structure == jax.tree.structure(where):
        given = jax.tree.leaves(where)
    else:
        given = [where] * len(trials.leaves)
    masks = list(map(_mask_for, trials.paths, trials.leaves, given))
    if not any(mask.any() for mask in masks):
        raise ValueError("`where` is false everywhere, so there is nothing to change")
    return masks


def _mask_for(path: str, leaf: Any, where: Any) -> Any:
    mask = np.asarray(where)
    if mask.dtype != bool:
        raise TypeError(
            f"`where` must be boolean, and true where {path} is ignored: it is {mask.dtype}"
        )
    fits = []
    # A mask of tokens lacks the features' axis, and one of positions the batch's.
    for aligned in (mask.reshape(mask.shape + (1,) * (leaf.ndim - mask.ndim)), mask):
        with contextlib.suppress(ValueError):
            fits.append(np.broadcast_to(aligned, leaf.shape))
    if not fits:
        raise ValueError(f"`where` has the shape {mask.shape}, but {path} has {leaf.shape}")
    if not np.array_equal(fits[0], fits[-1]):
        raise ValueError(
            f"`where` of the shape {mask.shape} fits the first axes of {path} and also its last; "
            "give it as many axes, with None"
        )
    return fits[0]


def leak_from(trials: Trials, masks: Masks) -> Leak | None:
    """One ignored entry may be read only for some of its values, so it is given several."""
    if not all(mask.all() for mask in masks):
        trials.require_an_effect()
    watched = [True] * len(trials.results)
    leaks = (trials.leak(masks, watched, gain) for gain in (*_GAINS, 0.3, 3))
    return next(filter(None, leaks), None)
