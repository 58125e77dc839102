"""Running a program of integers in JAX, at the speed of floats."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxguard._ir.evaluator import Evaluator

_EXACT_IN_FLOAT32 = 2**24
_OPERAND_BITS = 8
"""An operand of a convolution that can be exported is `int8` less a zero point: under 2**8."""


class Simulator(Evaluator[Array]):
    """For a CPU, where XLA convolves integers in a plain loop, ten times slower than floats."""

    def primitive(self, eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if eqn.primitive.name != "conv_general_dilated":
            return super().primitive(eqn, operands)
        image, kernel = operands
        terms = kernel.size // kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        # The image goes in digits so short that no sum is rounded.
        bits = math.floor(math.log2(_EXACT_IN_FLOAT32 / terms)) - _OPERAND_BITS
        if bits < 1:
            return super().primitive(eqn, operands)
        params = eqn.params | {"preferred_element_type": None}
        rest, total = image.astype(np.int32), np.int32(0)
        for shift in range(0, _OPERAND_BITS, bits):
            is_last = shift + bits >= _OPERAND_BITS
            digit, rest = rest if is_last else rest & (2**bits - 1), rest >> bits
            part = eqn.primitive.bind(digit.astype(np.float32), kernel.astype(np.float32), **params)
            total = total + (part.astype(np.int32) << shift)
        return [total.astype(eqn.outvars[0].aval.dtype)]  # type: ignore[attr-defined,list-item]
