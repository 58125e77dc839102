"""`cost`: compile a step, and gather what the compiler says of it."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaxguard._core.findings import Source
from jaxguard._core.source import function_source
from jaxguard._core.tracing import Trace, trace
from jaxguard._core.versions import jit_name, split_compiler_options
from jaxguard.costs import _arithmetic, _collectives, _memory
from jaxguard.costs._advice import CompiledStep, advise
from jaxguard.costs._buffers import buffers_at_peak
from jaxguard.costs._cards import Card
from jaxguard.costs._compiling import compile_step
from jaxguard.costs._cost import Cost
from jaxguard.costs._machines import resolve_machine
from jaxguard.costs._origins import Origins
from jaxguard.costs._roles import InputRoles
from jaxguard.costs._steps import TracedStep
from jaxguard.costs._work import memory_traffic


def cost(
    fn: Callable[..., Any],
    *args: Any,
    on: str | Card | None = None,
    memory: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Cost:
    """Compile `fn(*args, **kwargs)`, and say what it holds, sends and computes. Nothing runs.

    `fn` may come from `jax.jit`, `jax.pmap`, `jit`, `nnx.jit` or `eqx.filter_jit`, whose compiler
    options count too. An argument with no sharding is placed as `jax.jit` would place it.

    Args:
        fn: A plain or a jitted function. A jit's donations and shardings count.
        args: Arrays or `ShapeDtypeStruct`s, in any pytrees. Their mesh may be abstract.
        on: A card such as `"h100"`, a `Card`, or `"cpu"`. By default, the present back end.
        memory: The bytes that the step may use on each device, if not all of them.
        kwargs: Keyword arguments for `fn`.
        static_argnums: Arguments that are not traced, besides those that a jitted `fn` names.

    >>> x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    >>> result = cost(lambda x: x @ x, x)
    >>> result.peak_bytes // 2**20, result.fits, result.total_flops
    (8, True, 2147483648)
    """
    is_size = isinstance(memory, numbers.Real) and 0 < memory < float("inf")
    if memory is not None and not is_size:
        raise ValueError(f"memory is a positive number of bytes, not {memory!r}")
    libraries = resolve_machine(on).libraries()  # So a misspelt card need not wait for a trace.
    with jax.sharding.use_abstract_mesh(_surrounding_mesh((args, kwargs))), libraries:
        call = trace(fn, args, kwargs, static_argnums, with_mutations=True)
        step = TracedStep.of(call, jit_name(fn), function_source(fn))
        step = dataclasses.replace(step, compiler_options=split_compiler_options(fn)[1])
        return _cost_of(step, on, memory)


def cost_of_trace(
    call: Trace,
    name: str | None = None,
    source: Source | None = None,
    *,
    on: str | Card | None = None,
    memory: float | None = None,
) -> Cost:
    """`cost`, for the checker and the command, which have traced the function already."""
    return _cost_of(TracedStep.of(call, name, source), on, memory)


def _cost_of(step: TracedStep, on: str | Card | None, memory: float | None) -> Cost:
    machine = resolve_machine(on, step.device)
    if memory is not None:
        machine = dataclasses.replace(machine, memory=int(memory))
    if leaf := step.symbolic_input:
        raise ValueError(
            f"{leaf.path} has the shape {leaf.aval.shape}, but a compiler needs each size as a "
            "number: jaxguard.largest_batch searches over the size of a batch"
        )
    compilation = compile_step(step, machine)
    hlo, roles = compilation.hlo, InputRoles.of(step)
    origins = Origins(hlo, compilation.inputs)
    held = _memory.explain(buffers_at_peak(compilation), step, roles, origins)
    uses = _memory.by_leaf_and_line(held)
    paths = [leaf.path for leaf in step.inputs]
    exchanges = list(_collectives.find_exchanges(hlo, origins, compilation.meshes, paths))
    evidence = CompiledStep(step, machine, hlo.device_count, roles, held, uses, exchanges)
    tally = _arithmetic.tally_flops(step.graph)
    card, arithmetic_seconds, bandwidth_seconds = machine.card, None, None
    if card and card.flops:
        arithmetic_seconds = _arithmetic.half_precision_flops(tally) / hlo.device_count / card.flops
    if card and card.bandwidth:
        bandwidth_seconds = memory_traffic(hlo) / card.bandwidth
    return Cost(
        name=step.name,
        on=machine.name,
        device_count=hlo.device_count,
        peak_bytes=evidence.peak,
        device_bytes=machine.memory,
        memory=uses,
        collectives=_collectives.merged(exchanges),
        callbacks=tuple(_arithmetic.find_callbacks(step.graph)),
        flops=_arithmetic.flops_by_line(tally),
        arithmetic_seconds=arithmetic_seconds,
        bandwidth_seconds=bandwidth_seconds,
        findings=advise(evidence),
    )


def _surrounding_mesh(arguments: Any) -> AbstractMesh:
    """An abstract mesh cannot be given to `jax.set_mesh`, which a bare `PartitionSpec` needs."""
    current = jax.sharding.get_abstract_mesh()
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    meshes = {sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)}
    if current.empty and len(meshes) == 1 and isinstance(mesh := meshes.pop(), AbstractMesh):
        return mesh
    return current
