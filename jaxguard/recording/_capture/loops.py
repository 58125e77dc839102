"""Finding the training loop of a function that was jitted whole."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from jaxguard._core import markers, versions
from jaxguard._ir.control import Enclosing, Scan, control_of, walk
from jaxguard._ir.nodes import Phase, phase_of
from jaxguard.recording._capture.flow import Fact, Flow

SHORTEST_LOOP = 9
"""A scan of fewer turns is taken as one step's microbatches or epochs."""


def training_loop(jaxpr: Any) -> Enclosing:
    """The scan whose turns are training steps, after the jits around it. Empty if not just one."""
    loops = [chain for chain in _outermost_scans(jaxpr, ()) if _trains(chain)]
    return loops[0] if len(loops) == 1 else ()


def _outermost_scans(jaxpr: Any, enclosing: Enclosing) -> Iterator[Enclosing]:
    for eqn in jaxpr.eqns:
        name = versions.primitive_name(eqn)
        if name == "scan":
            yield (*enclosing, eqn)
        # These jits are inlined, and only the outermost one's shardings are kept.
        elif name == "jit" and not (enclosing and _has_shardings(eqn)):
            yield from _outermost_scans(eqn.params["jaxpr"].jaxpr, (*enclosing, eqn))


def _has_shardings(jit: JaxprEqn) -> bool:
    shardings = (*jit.params["in_shardings"], *jit.params["out_shardings"])
    return any(isinstance(sharding, Sharding) for sharding in shardings)


def _trains(chain: Enclosing) -> bool:
    """Whether each turn hands gradients to a transform, or takes one at what the last turn left."""
    scan = control_of(chain[-1])
    assert isinstance(scan, Scan)
    if not isinstance(scan.length, int) or scan.length < SHORTEST_LOOP:
        return False
    if phase_of(*chain) is not Phase.PLAIN:
        return False
    body: Any = scan.body.jaxpr
    marked = (eqn for eqn, _ in walk(body) if eqn.primitive is markers.marker_p)
    if any(isinstance(eqn.params["tag"], markers.Gradient) for eqn in marked):
        return True
    # Sums over microbatches are carried too, but no gradient depends on them.
    _, carry, _ = scan.split(body.invars)
    floats = {var for var in carry if jnp.issubdtype(var.aval.dtype, jnp.inexact)}
    inputs = [Fact.SOURCE if var in floats else Fact.NOTHING for var in body.invars]
    return bool(Flow(body, inputs).differentiated & Fact.SOURCE)
