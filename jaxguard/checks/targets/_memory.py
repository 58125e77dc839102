"""Whether a function's peak of memory fits on a target's device."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from jaxguard._core.findings import Severity
from jaxguard._core.tracing import Trace
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Subgraph
from jaxguard._ir.obstacles import Obstacle, ObstacleKind
from jaxguard.checks.targets._limits import array_bytes
from jaxguard.checks.targets._target import Target

if TYPE_CHECKING:
    from jaxguard.costs import Card, Cost

# Another compiler may need this many times less: a CPU's holds half precision in float32.
_OTHER_COMPILER = 2
# A compiler may copy an array, and widen it.
_MOST_COPIES = 4


def memory_obstacles(call: Trace, target: Target) -> Iterator[Obstacle]:
    """Most functions would fit even if they kept every array, and need no compile."""
    limit = target.device_memory
    if limit is None or _MOST_COPIES * _all_bytes(Graph(call.body)) <= limit:
        return
    if any(map(_hides_its_sharding, call.inputs)):
        return
    from jaxguard import costs  # Most checks never need it.

    on, platform = _compiler_for(target)
    try:
        cost = costs.cost_of_trace(call, on=on, memory=max(limit, 1))
    except Exception as error:  # Symbolic sizes, or something that this compiler lacks.
        yield from _by_arguments(call, target, limit, error)
        return
    if cost.peak_bytes <= limit:
        return
    largest = cost.memory[0]
    is_own_compiler = target.platform in (None, platform)
    is_certain = is_own_compiler or _is_beyond_doubt(cost, limit)
    whose = () if is_own_compiler else (f"this is the compiler's figure for {cost.on}",)
    yield Obstacle(
        kind=ObstacleKind.SIZE_LIMIT,
        severity=Severity.ERROR if is_certain else Severity.WARNING,
        message=f"the peak is {cost.peak_bytes:,} bytes on each device, "
        f"and {target.name} allows {limit:,}",
        path=largest.path,
        source=largest.source,
        notes=(*cost.report.errors[0].notes, *whose),
        help="jaxguard.cost gives the peak by line, and what would lower it",
        actual=cost.peak_bytes,
        limit=limit,
    )


def _compiler_for(target: Target) -> tuple["str | Card | None", str]:
    """What to compile for, and its platform: the target's own if it can be had."""
    from jaxguard import costs

    present = jax.export.default_export_platform()
    if target.platform == "cpu":
        return "cpu", "cpu"
    if target.platform == "cuda" != present and costs.has_cuda_plugin():
        return dataclasses.replace(costs.CARDS["h100"], memory=target.device_memory or 1), "cuda"
    return None, present


def _is_beyond_doubt(cost: "Cost", limit: int) -> bool:
    """Arguments and results are the same for every compiler."""
    scratch = sum(cost.groups.get(group, 0) for group in ("temporaries", "reserved"))
    return cost.peak_bytes - scratch + scratch / _OTHER_COMPILER > limit


def _by_arguments(call: Trace, target: Target, limit: int, error: Exception) -> Iterator[Obstacle]:
    """With no peak to go by, the arguments at least must be there together."""
    sizes = {}
    for path, var, given in zip(call.input_paths, call.body.jaxpr.invars, call.inputs, strict=True):
        devices = getattr(getattr(given, "sharding", None), "num_devices", 1)
        sizes[path] = array_bytes(var.aval) // devices
    total, reason = sum(sizes.values()), str(error).partition("\n")[0][:300]
    if total > limit:
        yield Obstacle(
            kind=ObstacleKind.SIZE_LIMIT,
            message=f"the arguments take {total:,} bytes on each device, "
            f"and {target.name} allows {limit:,}",
            path=max(sizes, key=sizes.__getitem__),
            help="shard them across more devices",
            actual=total,
            limit=limit,
        )
    else:
        yield Obstacle(
            kind=ObstacleKind.SIZE_LIMIT,
            severity=Severity.NOTE,
            message=f"the peak was not held against {target.name}'s memory: {reason}",
            limit=limit,
        )


def _all_bytes(graph: Graph) -> int:
    total = 0
    for operation in graph.operations:
        total += sum(array_bytes(value.aval) for value in operation.results)
        if isinstance(operation, Subgraph):
            total += _all_bytes(operation.graph)
    return total


def _hides_its_sharding(given: Any) -> bool:
    """Along an Auto axis a tracer looks whole, though each device may have only a part."""
    return isinstance(given, jax.core.Tracer) and bool(jax.typeof(given).sharding.mesh.auto_axes)
