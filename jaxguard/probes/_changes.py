"""Other contents for some entries of an input, which a step can still take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxguard.checks._analyses import ops

SEED = 718_281_828
"""One that no test data has. Noise that equals the data only scales it, which a norm undoes."""


def changed(array: Any, where: NDArray[Any], gain: float = 1, seed: int = 0) -> NDArray[Any]:
    """`array`, with another value in each entry that `where` selects along its leading axes.

    An integer becomes another one of the array's own, so that it stays a valid token. A float moves
    by about `gain` times the array's spread, and stays positive if all are.
    """
    host, random = np.asarray(array), np.random.default_rng(SEED + seed)
    where = np.broadcast_to(
        where.reshape(where.shape + (1,) * (host.ndim - where.ndim)), host.shape
    )
    result = host.copy()
    if ops.is_float(host.dtype):
        wide = host.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        spread = (finite.std() or abs(finite).max() or 1) if finite.size else 1
        steps = random.standard_normal(np.count_nonzero(where)) * spread * gain
        steps = abs(steps) if (finite >= 0).all() else steps
        result[where] = np.nan_to_num(wide[where], posinf=0, neginf=0) + steps
    elif host.dtype == bool:
        result[where] = ~host[where]
    else:
        result[where] = _other_tokens(host, host[where], random)
    return result


def _other_tokens(
    tokens: NDArray[Any], old: NDArray[Any], random: np.random.Generator
) -> NDArray[Any]:
    known = np.unique(tokens[tokens >= 0])
    if len(known) < 2:
        return np.asarray(np.where(old > 0, old - 1, old + (old == 0)))
    places = np.searchsorted(known, old) + random.integers(1, len(known), old.shape)
    # A negative one is a sentinel, and what wraps it round or clips it would be held as it was.
    return np.where(old < 0, old, known[places % len(known)])
