"""What JAX lowers without complaint, but a platform's compiler or runtime then refuses."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxguard._core import versions
from jaxguard._core.findings import Severity
from jaxguard._ir.control import Enclosing
from jaxguard._ir.obstacles import Obstacle, ObstacleKind as Kind, Obstacles
from jaxguard.checks.targets._target import Target

# A TPU holds a float64 as two float32s, so it cannot give that number's bits.
_NEED_THE_BITS = ("bitcast_convert_type", "nextafter")


def check_hardware(sites: Sequence[Enclosing], target: Target, found: Obstacles) -> None:
    for site in sites:
        for obstacle in (*_cpu_kernel(site, target), *_bits_of_a_double(site, target)):
            found.add(obstacle, *site)


def _cpu_kernel(site: Enclosing, target: Target) -> Iterator[Obstacle]:
    """A foreign call lowers for any platform, and fails only where no handler is found."""
    eqn = site[-1]
    if eqn.primitive.name != "ffi_call" or target.platform in (None, "cpu"):
        return
    name = eqn.params["target_name"]
    if any(map(versions.runs_on_host, site)) or not versions.has_only_a_cpu_handler(name):
        return
    # A library may register its GPU kernel under the same name, but only where it finds a GPU.
    is_certain = target.platform == "tpu" or versions.is_lapack_handler(name)
    yield Obstacle(
        kind=Kind.UNSUPPORTED_PRIMITIVE,
        severity=Severity.ERROR if is_certain else Severity.NOTE,
        message=f"the foreign call {name} has a handler for the CPU, but not {target.platform}",
        help="choose a kernel for each platform with jax.lax.platform_dependent",
    )


def _bits_of_a_double(site: Enclosing, target: Target) -> Iterator[Obstacle]:
    eqn: Any = site[-1]
    is_tried = target.platform == "tpu" and eqn.primitive.name in _NEED_THE_BITS
    if is_tried and eqn.invars[0].aval.dtype == np.float64:
        yield Obstacle(
            kind=Kind.UNSUPPORTED_PRIMITIVE,
            message=f"a TPU emulates float64, and has no {eqn.primitive.name} for it",
            help="cast to float32 first",
            dtype="float64",
        )
