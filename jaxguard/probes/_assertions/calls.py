"""A traced call that can be run again, and the error of a failed assertion."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxguard._core.body import Body
from jaxguard._core.errors import GuardError
from jaxguard._core.tracing import Trace
from jaxguard._ir.graph import Graph
from jaxguard.probes._lockstep import Lockstep
from jaxguard.probes._tapping import CALLBACKS


class GuardAssertionError(GuardError, AssertionError):
    """An assertion of `jaxguard.testing` that does not hold.

    It is an `AssertionError` and a `GuardError`. Its `source` and `operation` say where the fault
    begins, `path` names the result, and `size` is the error as a fraction of that result's typical
    size.
    """


@contextlib.contextmanager
def experimenting() -> Iterator[None]:
    """An accelerator would otherwise multiply in fewer bits, and so drown a small effect."""
    with (
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
    ):
        yield


def real_inputs(traced: Trace) -> list[Any]:
    for path, leaf in zip(traced.input_paths, traced.inputs, strict=True):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer | jax.Ref):
            raise TypeError(
                f"this assertion runs the function on arrays, but {path} is a {type(leaf).__name__}"
            )
    return [x if isinstance(x, jax.Array) else jax.device_put(x) for x in traced.inputs]


def widened_run() -> Lockstep:
    """One run in float32. A callback may be what is tested, so those that give results run."""
    lockstep = Lockstep(True)
    lockstep.unheard -= CALLBACKS
    return lockstep


@dataclasses.dataclass
class TracedCall:
    """A jaxpr and its inputs."""

    body: Body
    inputs: Sequence[Any]

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Self:
        return cls(Body.of(jax.make_jaxpr(fn)(*inputs)), inputs)

    def apply(self, *inputs: Any) -> list[Any]:
        """It keeps its derivative rules, and each equation its line."""
        return list(jax.core.eval_jaxpr(self.body.jaxpr, self.body.consts, *inputs))

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.body)

    def results(self, changes: Mapping[int, Any] | None = None) -> list[Any]:
        """On the host, with other inputs at some places. Inside our jit, nothing is donated."""
        inputs = [(changes or {}).get(place, old) for place, old in enumerate(self.inputs)]
        return list(map(on_host, self._compiled(*inputs)))

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[Any]]:
        return jax.jit(lambda *inputs: self.apply(*inputs))


def on_host(array: Any) -> Any:
    """In a dtype that NumPy computes with, and in which no difference is rounded."""
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    host = np.asarray(array)
    if jax.dtypes.issubdtype(host.dtype, np.floating):
        return host.astype(np.float64)
    return host.astype(np.complex128) if np.iscomplexobj(host) else host


def typical_size(array: Any) -> float:
    """The root mean square, without what a mask has made infinite or huge."""
    sizes = np.abs(array[np.isfinite(array)]).astype(np.float64)
    if not sizes.any():
        return 0.0
    sizes = sizes[sizes <= 1e6 * np.quantile(sizes[sizes > 0], 0.25)]
    return float(np.sqrt(np.mean(sizes**2)))


def exceeds(actual: Any, expected: Any, allowed: Any) -> Any:
    """Where two arrays are further apart than that. A NaN equals a NaN."""
    is_same = (actual == expected) | ((actual != actual) & (expected != expected))
    if not np.issubdtype(np.result_type(actual, expected), np.inexact):
        return ~is_same
    is_near = np.isfinite(expected) & (np.abs(actual - expected) <= allowed)
    return ~(is_same | is_near)


def entry(path: str, index: Sequence[Any]) -> str:
    return f"{path}[{', '.join(str(int(i)) for i in index)}]" if len(index) else path
