"""Comparing a function with a reference: its values first, and then its derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core.findings import Severity
from jaxguard._core.kinds import AssertionKind
from jaxguard._core.rendering import listed
from jaxguard._core.source import caller_source, function_source
from jaxguard._core.tracing import trace
from jaxguard.checks._analyses import ops
from jaxguard.probes._assertions import blame
from jaxguard.probes._assertions.calls import (
    GuardAssertionError,
    TracedCall,
    entry,
    exceeds,
    on_host,
    real_inputs,
    typical_size,
)
from jaxguard.probes._assertions.untraced import Untraced
from jaxguard.probes._findings import Measured, percent
from jaxguard.probes._subject import like

_FLOAT32_RTOL, _FLOAT64_RTOL = 5e-5, 1e-9
_NOISE_TRIALS, _NOISE_FACTOR = 2, 4
# What code that is not JAX's raises when it is given tracers.
_NOT_TRACEABLE = jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError


class Difference(NamedTuple):
    """How one result differs, in words and as a fraction of its typical size."""

    place: int
    words: str
    size: float


@dataclasses.dataclass
class Tolerance:
    """How far apart results may be. What is `None` follows from the programs."""

    rtol: float | None
    atol: float | None
    epsilon: float

    @property
    def relative(self) -> float:
        if self.rtol is not None:
            return self.rtol
        if self.epsilon < 1e-10:
            return _FLOAT64_RTOL
        return max(_FLOAT32_RTOL, 2 * self.epsilon)

    def differences(
        self,
        paths: Sequence[str],
        call: TracedCall,
        expected: Sequence[Any],
        reference: TracedCall | None,
    ) -> list[Difference]:
        actual = call.results()
        found = self._beyond(paths, actual, expected, [0.0] * len(paths))
        if not found or self.atol is not None:
            return found
        # The function's own rounding counts only if it has fewer bits. Else it may be the fault.
        if reference is None or _epsilon(call) > _epsilon(reference):
            reference = call
        noise = self._noise(reference)
        return self._beyond(paths, actual, expected, noise)

    def _beyond(
        self, paths: Sequence[str], actual: Sequence[Any], expected: Sequence[Any], noise: Any
    ) -> list[Difference]:
        found = []
        for place, (path, ours, theirs) in enumerate(zip(paths, actual, expected, strict=True)):
            typical = typical_size(theirs)
            floor = self.relative * typical + _NOISE_FACTOR * noise[place]
            allowed = self.relative * np.abs(theirs) + (floor if self.atol is None else self.atol)
            if (wrong := exceeds(ours, theirs, allowed)).any():
                found.append(_difference(place, path, ours, theirs, wrong))
        return found

    def _noise(self, call: TracedCall) -> list[float]:
        """How far each result moves when the inputs' last bits do.

        A result that is zero in theory, as the gradient of a key's bias is, is nothing but that.
        """
        random, before = np.random.default_rng(0), call.results()
        noise = [0.0] * len(before)
        for _ in range(_NOISE_TRIALS):
            changes = {}
            for place, leaf in enumerate(call.inputs):
                if ops.is_float(leaf.dtype):
                    host = on_host(leaf)
                    nudged = host * (1 + self.epsilon * random.choice([-1, 1], host.shape))
                    # Whole numbers may be masks, labels or positions.
                    changes[place] = like(leaf, np.where(host == host.round(), host, nudged))
            for place, (old, new) in enumerate(zip(before, call.results(changes), strict=True)):
                if np.issubdtype(old.dtype, np.inexact):
                    gaps = np.nan_to_num(np.abs(new - old), posinf=0)
                    noise[place] = max(noise[place], float(gaps.max(initial=0)))
        return noise


def _difference(place: int, path: str, ours: Any, theirs: Any, wrong: Any) -> Difference:
    gaps = np.where(
        wrong, np.nan_to_num(np.abs(ours * 1.0 - theirs), nan=np.inf, posinf=np.inf), -1
    )
    worst = np.unravel_index(np.argmax(gaps), gaps.shape)
    size = float(gaps[worst] / (typical_size(theirs) or typical_size(ours) or 1))
    words = f"{entry(path, worst)} is {ours[worst]:.6g}, and the reference has {theirs[worst]:.6g}"
    if wrong.size > 1:
        words += f"; {wrong.sum()} of {wrong.size} entries differ"
        words += f", by up to {percent(size)}" * bool(np.isfinite(size))
    if factor := _common_factor(ours, theirs):
        words += f"; all of it is {factor:.4g} times the reference's"
    return Difference(place, words, size)


def _common_factor(ours: Any, theirs: Any) -> float | None:
    """A sum for a mean, or a forgotten scale, shows so."""
    if ours.size < 2 or ours.dtype.kind != "f" or not ours.any() or not theirs.any():
        return None
    factor = float(np.sum(ours * theirs) / np.sum(theirs * theirs))
    residue = np.abs(ours - factor * theirs).max()
    return factor if residue < 1e-3 * np.abs(ours - theirs).max() else None


def _epsilon(call: TracedCall) -> float:
    """That of the narrowest float in which anything is computed."""
    values = (x for each in call.graph.operations for x in each.results)
    dtypes = {value.dtype for value in values if value.is_live and value.dtype is not None}
    floats = [dtype for dtype in dtypes if jax.dtypes.issubdtype(dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)


class Comparison:
    """A function and its reference, on the same arguments."""

    def __init__(
        self,
        fn: Callable[..., Any],
        reference: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        static_argnums: int | Sequence[int],
    ) -> None:
        if not callable(reference):
            raise TypeError(f"the reference must be a function, not a {type(reference).__name__}")
        self._source = function_source(fn) or caller_source()
        self._traced = trace(fn, args, kwargs, static_argnums)
        self._ours = TracedCall(self._traced.body, real_inputs(self._traced))
        self._theirs: TracedCall | Untraced
        try:
            traced = trace(reference, args, kwargs, static_argnums)
        except _NOT_TRACEABLE:
            self._theirs = Untraced(reference, args, kwargs, self._traced)
            self._their_paths, self._their_leaves = self._theirs.result_paths, self._traced.declared
        else:
            self._theirs = TracedCall(traced.body, real_inputs(traced))
            self._their_paths, self._their_leaves = traced.result_paths, traced.declared

    def check(self, rtol: float | None, atol: float | None, *, gradients: bool) -> None:
        __tracebackhide__ = True
        ours, theirs, paths = self._ours, self._theirs, self._traced.result_paths
        expected = theirs.results()
        self._check_shapes(expected)
        reference = theirs if isinstance(theirs, TracedCall) else None
        tolerance = Tolerance(rtol, atol, max(_epsilon(ours), _epsilon(reference or ours)))
        if found := tolerance.differences(paths, ours, expected, reference):
            raise self._failure(found, paths, blame.for_values(ours, theirs, found[0].place))
        if gradients:
            self._check_derivatives(tolerance, expected)

    def _check_shapes(self, expected: Sequence[Any]) -> None:
        __tracebackhide__ = True
        paths, outputs = self._traced.result_paths, self._ours.graph.outputs
        if not paths and not expected:
            raise ValueError("neither function returns an array, so there is nothing to compare")
        if len(paths) != len(expected) or _are_renamed(paths, self._their_paths):
            words = f"it returns {listed(paths)}, and the reference {listed(self._their_paths)}"
            raise self._failure([Difference(0, words, np.inf)], ["result"], blame.Blame())
        for place, (value, theirs) in enumerate(zip(outputs, expected, strict=True)):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            if value.shape != theirs.shape[: -1 if is_key else None]:
                words = f"{paths[place]} has the shape {value.shape}, not {theirs.shape}"
                raise self._failure(
                    [Difference(place, words, np.inf)], paths, blame.Blame(value.source)
                )

    def _check_derivatives(self, tolerance: Tolerance, results: Sequence[Any]) -> None:
        __tracebackhide__ = True
        ours, theirs = self._ours, self._theirs
        names = self._shared_floats()
        outputs = [i for i, x in enumerate(ours.graph.outputs) if _is_inexact(x.dtype)]
        if not names or not outputs:
            return
        random = np.random.default_rng(0)
        weights = {i: random.standard_normal(results[i].shape, np.float32) for i in outputs}
        paths = [f"the gradient of {self._traced.input_paths[place]}" for place in names]
        if isinstance(theirs, Untraced):
            gradients = _gradients(ours, list(names), weights).results()
            if slopes := list(
                theirs.wrong_slopes(list(names), weights, gradients, tolerance.relative)
            ):
                found = [Difference(i, f"{paths[i]} {words}", size) for i, words, size in slopes]
                raise self._failure(found, paths, blame.for_slopes(ours))
            return
        try:
            pair = (
                _gradients(ours, list(names), weights),
                _gradients(theirs, list(names.values()), weights),
            )
        except ValueError:  # A while loop cannot be differentiated backwards.
            pair = (
                _tangents(ours, list(names), outputs),
                _tangents(theirs, list(names.values()), outputs),
            )
            paths = [f"the derivative of {self._traced.result_paths[place]}" for place in outputs]
        # Where the reference has no derivative, a safer form may have any.
        both = zip(pair[0].results(), pair[1].results(), strict=True)
        expected = [np.where(np.isnan(wanted), got, wanted) for got, wanted in both]
        if found := tolerance.differences(paths, pair[0], expected, pair[1]):
            raise self._failure(found, paths, blame.for_gradients(*pair, found[0].place))

    def _shared_floats(self) -> dict[int, int]:
        """For each float that both trace, its place among our inputs and among the reference's."""
        floats = [place for place, x in enumerate(self._ours.inputs) if _is_inexact(x.dtype)]
        given = self._traced.declared
        if len(given) == len(self._their_leaves):
            return {place: place for place in floats}
        # A jitted function may hold static what the other traces.
        theirs = {id(leaf): place for place, leaf in enumerate(self._their_leaves)}
        return {place: theirs[id(given[place])] for place in floats if id(given[place]) in theirs}

    def _failure(
        self, found: Sequence[Difference], paths: Sequence[str], blamed: blame.Blame
    ) -> GuardAssertionError:
        notes = list(blamed.notes)
        if others := [paths[difference.place] for difference in found[1:]]:
            notes.append(f"{listed(others)} differ{'s' * (len(others) == 1)} too")
        finding = Measured(
            kind=AssertionKind.MISMATCH,
            severity=Severity.ERROR,
            message=found[0].words,
            path=paths[found[0].place].split(" of ", 1)[-1],
            source=blamed.source or self._source,
            notes=tuple(notes),
            size=found[0].size,
            operation=blamed.operation,
        )
        return GuardAssertionError(finding)


def _are_renamed(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Two dicts with other keys. A tuple may stand for a named one, since both have an order."""
    have_keys = all(any("['" in path for path in paths) for paths in (ours, theirs))
    return have_keys and [x.partition("['")[2] for x in ours] != [
        x.partition("['")[2] for x in theirs
    ]


def _is_inexact(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.inexact)


def _of_some(
    call: TracedCall, places: Sequence[int], inputs: Sequence[Any], some: Sequence[Any]
) -> Any:
    chosen = dict(zip(places, some, strict=True))
    return call.apply(*(chosen.get(place, x) for place, x in enumerate(inputs)))


def _gradients(call: TracedCall, places: Sequence[int], weights: Mapping[int, Any]) -> TracedCall:
    """The gradients of a random sum of all results, in which no wrong entry cancels another."""

    def gradients(*inputs: Any) -> Any:
        def total(some: Sequence[Any]) -> Any:
            results = _of_some(call, places, inputs, some)
            terms = ((results[i].real + results[i].imag) * weight for i, weight in weights.items())
            return sum(map(jnp.sum, terms))

        return jax.grad(total)([inputs[place] for place in places])

    return TracedCall.of(gradients, call.inputs)


def _tangents(call: TracedCall, places: Sequence[int], outputs: Sequence[int]) -> TracedCall:
    """The derivatives of the results along one random direction."""
    random = np.random.default_rng(0)
    direction = [like(call.inputs[i], random.standard_normal(call.inputs[i].shape)) for i in places]

    def tangents(*inputs: Any) -> Any:
        of_some = functools.partial(_of_some, call, places, inputs)
        _, moved = jax.jvp(of_some, ([inputs[place] for place in places],), (direction,))
        return [moved[place] for place in outputs]

    return TracedCall.of(tangents, call.inputs)
