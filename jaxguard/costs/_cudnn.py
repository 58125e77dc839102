"""cuDNN's fused attention, where there is no cuDNN to compile it.

XLA builds that kernel with the library and a card. A stand-in reads the same operands and writes
the same results, and is sharded as the kernel is, by example and by head. So the buffers around it
are the real ones. Only the kernel's workspace is missing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._core.versions import CUDNN_ATTENTION_BACKWARD
from jaxguard._ir.nodes import Operation

_HEADS_FIRST = 1  # The `layout` in which heads come before positions.
_BIAS = 3  # Its place among the operands, after query, key and value.


def stand_in(result_types: Any, *operands: jax.Array, layout: int, **_: Any) -> list[jax.Array]:
    """Each result is a whole array, and depends on all operands of its example and head."""

    def head_axis(place: int, rank: int) -> int:
        has_positions_first = layout != _HEADS_FIRST and rank == 4 and place != _BIAS
        return 2 if has_positions_first else 1

    def by_head(x: jax.Array, axis: int) -> jax.Array:
        return x.sum([other for other in range(1, x.ndim) if other != axis], dtype=jnp.float32)

    operands = jax.lax.optimization_barrier(operands)
    sums = [by_head(x, head_axis(place, x.ndim)) for place, x in enumerate(operands) if x.ndim >= 3]
    results = []
    for place, aval in enumerate(result_types):
        axis = head_axis(place, aval.ndim)
        total = sum(_regrouped(each, aval.shape[0], aval.shape[axis]) for each in sums)
        spread = jax.lax.broadcast_in_dim(total, aval.shape, (0, axis))
        results.append(spread.astype(aval.dtype))
    return list(jax.lax.optimization_barrier(results))


def _regrouped(sums: jax.Array, examples: int, heads: int) -> jax.Array:
    """Keys may have fewer heads than queries, and a bias may have one example or one head."""
    for axis, size in enumerate((examples, heads)):
        if size >= sums.shape[axis]:
            copies = jnp.stack([sums] * (size // sums.shape[axis]), axis + 1)
            sums = jax.lax.collapse(copies, axis, axis + 2)
        else:
            sums = sums.reshape(*sums.shape[:axis], size, -1, *sums.shape[axis + 1 :]).sum(axis + 1)
    return sums


def attention_flops(attention: Operation) -> int:
    """Two products forward and five backward, of which a causal mask spares half."""
    query, key = attention.inputs[0].shape, attention.inputs[1].shape
    keys = key[2 if attention.params["layout"] == _HEADS_FIRST else 1]
    products = 5 if attention.name == CUDNN_ATTENTION_BACKWARD else 2
    is_causal = "CAUSAL" in attention.params["mask_type"].name
    flops = 2 * products * math.prod(query) * keys
    return int(flops // 2 if is_causal else flops)
