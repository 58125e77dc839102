"""Running a jaxpr again, to measure one execution of an operation."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._ir.control import ShardMap
from jaxguard.probes._nonfinite.stamps import has_stamps
from jaxguard.probes._nonfinite.timing import Moment, Timed, Timetable


class Contents(NamedTuple):
    """An array's finite range, and the counts of its other entries."""

    low: Any
    high: Any
    nans: Any
    infinities: Any


class Measurement(NamedTuple):
    """An operation at a time when it gave something that is not finite, if `happened`.

    Attributes:
        device: Its index on each manual axis of the mesh.
        inputs: `None` for one that holds no numbers.
    """

    happened: Any
    turns: tuple[Any, ...]
    device: Mapping[str, Any]
    inputs: list[Contents | None]
    results: list[Contents | None]


NOT_MEASURED = Measurement(False, (), {}, [], [])


def contents(array: Any) -> Contents | None:
    aval = jax.typeof(array)
    if not has_stamps(aval) and not jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer):
        return None
    numbers = jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array).astype(float)
    is_finite = jnp.isfinite(numbers)
    low = jnp.min(numbers, where=is_finite, initial=jnp.inf)
    high = jnp.max(numbers, where=is_finite, initial=-jnp.inf)
    return Contents(low, high, jnp.isnan(array).sum(), (~is_finite & ~jnp.isnan(array)).sum())


class Measuring(Timed[Any]):
    """Keeps a `Measurement` of one moment, under its time."""

    def __init__(self, timetable: Timetable, moment: Moment) -> None:
        super().__init__(timetable)
        self._moment = moment
        self._mesh_axes: tuple[Any, ...] = ()

    def merged(self, name: Hashable, earlier: Any, later: Any) -> Any:
        return jax.tree.map(lambda old, new: jnp.where(earlier.happened, old, new), earlier, later)

    def primitive(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        is_an_addition = versions.primitive_name(eqn) == "addupdate"
        if not eqn.outvars and not is_an_addition:
            return []
        results = super().primitive(eqn, operands)
        moment = self._moment
        if self.site(eqn) == (*map(id, moment.enclosing), id(moment.eqn)):
            made = [operands[0][...]] if is_an_addition else results
            self.keep(moment.time, self._measured(moment, operands, made))
        return results

    def _measured(self, moment: Moment, operands: list[Any], results: Sequence[Any]) -> Measurement:
        made = list(map(contents, results))
        spoiled = sum(each.nans + each.infinities for each in made if each)
        happened = (self.now() == moment.time) & (spoiled > 0)
        # JAX would sort the keys of a plain dict.
        device = OrderedDict((str(axis), lax.axis_index(axis)) for axis in self._mesh_axes)
        for index in device.values():
            happened &= index >= 0
        measured = Measurement(happened, self.turns, device, list(map(contents, operands)), made)
        # This makes all of it vary by device, as it will when it is merged with another turn's.
        return cast(Measurement, jax.tree.map(lambda x: jnp.where(happened, x, False), measured))

    def shard_map(self, call: ShardMap, operands: list[Any]) -> Sequence[Any]:
        outer = self._mesh_axes
        self._mesh_axes += call.axes
        results = super().shard_map(call, operands)
        self._mesh_axes = outer
        return results


def on_the_first_device(measured: Measurement) -> Measurement:
    """On the host, what the first device measured on which it happened."""
    first = np.argmax(measured.happened)
    return cast(Measurement, jax.tree.map(lambda x: np.ravel(x)[first], measured))
