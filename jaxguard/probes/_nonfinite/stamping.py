"""Running a jaxpr with a stamp beside each entry that is not finite."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.markers import marker_p
from jaxguard._ir import primitives
from jaxguard._ir.evaluator import bind
from jaxguard._ir.primitives import Kind
from jaxguard.probes._nonfinite import stamps
from jaxguard.probes._nonfinite.stamps import NONE, YIELDS, Stamped, filled, has_stamps
from jaxguard.probes._nonfinite.timing import END_OF_TIME, Timed, Timetable

FOREIGN_REFERENCE = "find_nonfinite cannot replay a jax.Ref that the function did not make"


class Stamping(Timed[Stamped]):
    """Keeps, for each of `markers`, how long before the end of time its earliest stamp is.

    Args:
        only_nans: A traced flag, with which infinities get no stamps. The same program then tells
            where an infinity became NaN.

    Attributes:
        constants: Those that are not finite, by the `id` of the equation that reads them.
    """

    def __init__(self, timetable: Timetable, markers: Container[int], only_nans: Any) -> None:
        super().__init__(timetable)
        self._markers, self._only_nans = markers, only_nans
        self.constants: dict[int, Any] = {}

    def earliest_in_results(self, inputs: Sequence[Any]) -> list[Any]:
        given = [self._begin(x, time) for time, x in enumerate(inputs)]
        results = self.run(self.timetable.body, given)
        return [END_OF_TIME if x.stamps is None else stamps.earliest(x.stamps) for x in results]

    def _begin(self, value: Any, time: Any, inherited: Any = NONE) -> Stamped:
        if not has_stamps(jax.typeof(value)):
            return Stamped(value)
        return Stamped(value, stamps.stamped(value, inherited, time, self._only_nans))

    def constant(self, data: Any, aval: Any, reader: JaxprEqn | None) -> Stamped:
        if isinstance(data, jax.Ref):  # Each run would write to it again.
            raise TypeError(FOREIGN_REFERENCE)
        # A reduction, such as softmax's, starts its maximum from minus infinity.
        if not has_stamps(aval) or (reader and reader.primitive.name in ("max", "min")):
            return Stamped(data)
        host = np.asarray(data, aval.dtype)
        if np.isfinite(host).all():
            return Stamped(data)
        # One that a jaxpr returns is read at no equation's time, so it takes the one just past.
        now = self.now(is_constant=True) - (reader is None)
        self.constants[id(reader)] = host
        return self._begin(data, now + YIELDS)

    def shared(self, value: Stamped) -> Any:
        return value.value

    def carried(self, value: Stamped) -> Stamped:
        return filled(value)

    def merged(self, name: Hashable, earlier: Any, later: Any) -> Any:
        return jnp.maximum(earlier, later)

    def primitive(self, eqn: JaxprEqn, operands: list[Stamped]) -> Sequence[Stamped]:
        if eqn.primitive is marker_p:
            if id(eqn) in self._markers and operands[0].stamps is not None:
                self.keep(self.site(eqn), END_OF_TIME - stamps.earliest(operands[0].stamps))
            return operands[:1]
        if not eqn.outvars and eqn.primitive.name != "addupdate":
            return []
        if primitives.entry(eqn.primitive.name).kind is Kind.REFERENCE:
            return self._reference(eqn, operands)
        values: Sequence[Any] = super().primitive(eqn, [operand.value for operand in operands])
        if not any(has_stamps(var.aval) for var in eqn.outvars):
            return list(map(Stamped, values))
        if (moved := stamps.moved(eqn, operands)) is not None:
            kept = [
                x if has_stamps(v.aval) else None for x, v in zip(moved, eqn.outvars, strict=True)
            ]
            return list(map(Stamped, values, kept))
        return [
            self._begin(value, self.now(), stamps.inherited(eqn, operands, place))
            if has_stamps(var.aval)
            else Stamped(value)
            for place, (value, var) in enumerate(zip(values, eqn.outvars, strict=True))
        ]

    def _reference(self, eqn: JaxprEqn, operands: list[Stamped]) -> Sequence[Stamped]:
        """A reference's stamps are in a reference too."""
        name = versions.primitive_name(eqn)
        if name == "accum_grad_in_ref":
            return operands[:1]
        values = bind(eqn, [operand.value for operand in operands])
        if not has_stamps(versions.held_aval([*eqn.invars, *eqn.outvars][0].aval)):
            return list(map(Stamped, values))
        if name == "empty_ref":
            return [Stamped(values[0], jax.new_ref(filled(Stamped(values[0][...])).stamps))]
        arrays = [x.value if x.stamps is None else x.stamps for x in map(filled, operands)]
        if name != "addupdate":
            return list(map(Stamped, values, bind(eqn, arrays)))
        held, added, *indices = arrays
        spread = jax.new_ref(jnp.zeros_like(held[...]))
        bind(eqn, [spread, NONE - added, *indices])
        inherited = jnp.minimum(held[...], NONE - spread[...])
        held[...] = self._begin(operands[0].value[...], self.now(), inherited).stamps
        return []
