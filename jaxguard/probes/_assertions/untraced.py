"""A reference that JAX cannot trace, such as one in NumPy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxguard._core.paths import named_leaves
from jaxguard._core.tracing import Trace
from jaxguard.probes._assertions.calls import on_host

_STEPS = 1e-6, 4e-6


class Untraced:
    """It gets copies of the arguments as NumPy arrays, whose floats have 64 bits.

    Args:
        traced: The trace of the other function, by whose places the inputs go.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], traced: Trace
    ) -> None:
        self._fn, self._given = fn, traced.declared
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten((tuple(args), dict(kwargs)))
        named = named_leaves(self.run(), "result")
        self.result_paths = [path for path, _ in named]
        self._results = [on_host(leaf) for _, leaf in named]

    def run(self, changes: Mapping[int, Any] | None = None) -> Any:
        leaves = [on_host(x).copy() if _is_numbers(x) else x for x in self._leaves]
        for place, new in (changes or {}).items():
            leaves[self._position(place)] = new
        args, kwargs = self._structure.unflatten(leaves)
        return self._fn(*args, **kwargs)

    def _position(self, place: int) -> int:
        """One array may be passed twice."""
        given = self._given[place]
        earlier = sum(each is given for each in self._given[:place])
        return [i for i, leaf in enumerate(self._leaves) if leaf is given][earlier]

    def results(self) -> list[Any]:
        return self._results

    def wrong_slopes(
        self,
        places: Sequence[int],
        weights: Mapping[int, Any],
        gradients: Sequence[Any],
        rtol: float,
    ) -> Iterator[tuple[int, str, float]]:
        """The gradients that disagree with a difference quotient along a random direction."""
        random = np.random.default_rng(0)
        largest = max(float(np.linalg.norm(gradient)) for gradient in gradients)
        for number, (place, gradient) in enumerate(zip(places, gradients, strict=True)):
            if np.iscomplexobj(gradient):
                continue
            direction = random.standard_normal(gradient.shape)
            near, far = (self._slope(place, direction, step, weights) for step in _STEPS)
            ours = float(np.sum(gradient * direction))
            scale = max(abs(near), float(np.linalg.norm(gradient)), 1e-3 * largest)
            # At a kink, or if it computes in float32, the quotients disagree with each other too.
            if abs(ours - near) > 20 * rtol * scale + 100 * abs(near - far) or np.isnan(ours):
                words = f"gives a slope of {ours:.6g} along a random direction, not {near:.6g}"
                yield number, words, abs(ours - near) / scale

    def _slope(self, place: int, direction: Any, step: float, weights: Mapping[int, Any]) -> float:
        point, totals = on_host(self._given[place]), []
        step *= float(np.abs(point).mean()) or 1
        for side in (1, -1):
            results = jax.tree.leaves(self.run({place: point + side * step * direction}))
            terms = [on_host(results[i]) * weight for i, weight in weights.items()]
            totals.append(sum(np.sum(x.real + x.imag, where=np.isfinite(x)) for x in terms))
        return float(totals[0] - totals[1]) / (2 * step)


def _is_numbers(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
