"""Every obstacle between a traced function and a target."""

from enum import StrEnum

import jax

from jaxguard._core.body import Body
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import SemanticKind
from jaxguard._core.tracing import Trace
from jaxguard._core.versions import assuming_gpu_libraries
from jaxguard._ir.obstacles import ObstacleKind, Obstacles, without_dead_code
from jaxguard.checks.targets import _hardware, _limits, _memory, _probes
from jaxguard.checks.targets._sites import sites
from jaxguard.checks.targets._target import Target, resolve_target

KINDS: tuple[StrEnum, ...] = (*ObstacleKind, *SemanticKind)


def target_findings(body: Body, target: str | Target, call: Trace | None = None) -> list[Finding]:
    """`call`, the trace that `body` came from, adds the leaves' names, shardings and pytrees."""
    target, body, found = resolve_target(target), without_dead_code(body), Obstacles()
    invars, outvars = body.jaxpr.invars, body.jaxpr.outvars
    inputs = call.input_paths if call else [f"input {i}" for i in range(len(invars))]
    results = call.result_paths if call else [f"result {i}" for i in range(len(outvars))]
    default_platform = jax.export.default_export_platform() if target.exportable else None
    platform = target.platform or default_platform
    reached = list(sites(body.jaxpr, platform))
    _limits.check_inputs(body, inputs, target, found)
    _limits.check_equations(body, reached, target, found)
    ends = zip([*inputs, *results], [*invars, *outvars], strict=True)
    arrays = [(path, x.aval) for path, x in ends if isinstance(x.aval, jax.core.ShapedArray)]
    if call:
        found.findings += _memory.memory_obstacles(call, target)
    if platform:
        with assuming_gpu_libraries():
            _probes.check_lowering(reached, target, found)
        _hardware.check_hardware(reached, target, found)
    if target.exportable:
        structures = [call.arguments.structure, call.results.structure] if call else []
        _probes.check_serialization(arrays, structures, found)
    if target.tosa:
        from jaxguard.tosa._lowering.exporting import lower  # Most checks never need it.

        return found.findings + lower(body, target.tosa, inputs, results)[1]
    return found.findings
