"""From a step to what XLA writes about it.

JAX lowers the step on whatever mesh it names, and the module then goes to the machine's compiler
directly. So a mesh of CPUs can stand for one of cards, and none of JAX's caches is involved: a hit
would give no buffer assignment, and an entry would keep a program that was never tuned.
"""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.sharding import GSPMDSharding
from jax.sharding import Mesh

from jaxguard._core import versions
from jaxguard._ir.control import ShardMap
from jaxguard.costs import _cudnn
from jaxguard.costs._arithmetic import CALLBACKS
from jaxguard.costs._devices import without_xla_logs
from jaxguard.costs._hlo import CompilerTextError, HloModule, Instruction
from jaxguard.costs._machines import Machine
from jaxguard.costs._steps import Leaf, TracedStep

_NEED_DEVICES = (*CALLBACKS, *versions.CUDNN_ATTENTION, "custom_partitioning")
_MESH_AXIS = re.compile(r'"([^"]*)"=(\d+)')


@dataclasses.dataclass(frozen=True)
class Compilation:
    """What the compiler made of a step.

    Attributes:
        hlo: The optimized program.
        inputs: The place among the step's inputs of each parameter that is one.
        assignment: The text of its buffer assignment.
        live_ranges: The text that says when each buffer is alive.
        stats: The compiler's own totals.
        meshes: The size of each axis, for each mesh that the step names.
    """

    hlo: HloModule
    inputs: Mapping[Instruction, int]
    assignment: str
    live_ranges: str
    stats: Any
    meshes: Sequence[Mapping[str, int]]


def compile_step(step: TracedStep, machine: Machine) -> Compilation:
    lowered = _lower(step, machine)
    module = lowered.compiler_ir("stablehlo")
    count = int(module.operation.attributes["mhlo.num_partitions"])
    devices = machine.devices(count)
    client = devices[0].client
    with tempfile.TemporaryDirectory(prefix="jaxguard-") as folder:
        overrides = {**step.compiler_options, **_shortcuts(machine), **_dump_options(folder)}
        options = get_compile_options(
            num_replicas=1,
            num_partitions=count,
            device_assignment=np.array([devices]),
            env_options_overrides=overrides,
            backend=client,
        )
        _let_open_shardings_propagate(module, options.executable_build_options)
        build = client.compile_and_load if machine.is_present else client.compile
        with contextlib.nullcontext() if machine.is_present else without_xla_logs():
            executable = build(module, versions.device_list(devices), options)
        hlo = HloModule(executable.hlo_modules()[0].to_string())
        return Compilation(
            hlo,
            _inputs(hlo, versions.parameter_places(lowered), len(step.inputs)),
            _dumped(folder, "-buffer-assignment.txt"),
            _dumped(folder, "-live-range.txt"),
            executable.get_compiled_memory_stats(),
            _meshes(module),
        )


def _inputs(hlo: HloModule, places: Sequence[int], count: int) -> dict[Instruction, int]:
    parameters = hlo.entry.parameters
    if len(parameters) < len(places):
        raise CompilerTextError(f"It has {len(parameters)} parameters for {len(places)} inputs")
    return {parameters[n]: place for n, place in enumerate(places) if place in range(count)}


def _lower(step: TracedStep, machine: Machine) -> Any:
    callbacks = {each.eqn.primitive for each in step.graph.named(*CALLBACKS) if each.eqn}
    fused = () if machine.is_present else step.graph.named(*versions.CUDNN_ATTENTION)
    stand_ins = {each.eqn.primitive: _cudnn.stand_in for each in fused if each.eqn}
    anchor = _anchor(step)

    def program(*inputs: Any) -> list[Any]:
        results = jax.core.eval_jaxpr(step.body.jaxpr, step.body.consts, *inputs)
        return [*results, np.int8(0)] if anchor else list(results)

    program.__name__ = step.name
    out_shardings = [leaf.sharding for leaf in step.results]
    jitted = jax.jit(
        program,
        out_shardings=[*out_shardings, anchor] if anchor else out_shardings,
        donate_argnums=[i for i, leaf in enumerate(step.inputs) if leaf.is_donated],
        keep_unused=step.keep_unused,
    )
    inputs = list(map(_abstract, step.inputs))
    # People turn these off for the sake of the compilation cache. Lines in loops need them.
    whole_tracebacks = versions.configured("jax_include_full_tracebacks_in_locations", True)
    with machine.libraries(), whole_tracebacks:
        return versions.lower_for(jitted.trace(*inputs), machine.platform, callbacks, stand_ins)


def _abstract(leaf: Leaf) -> jax.ShapeDtypeStruct:
    aval = versions.held_aval(leaf.aval)
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=leaf.sharding,
        weak_type=aval.weak_type,
        is_ref=aval is not leaf.aval,
    )


def _anchor(step: TracedStep) -> Any:
    """Devices for one more result, where an abstract mesh alone would not do.

    JAX counts no devices for a mesh that only the inside of a function names, and some primitives
    it lowers only for real ones.
    """
    graph = step.graph
    outside = [getattr(leaf.sharding, "mesh", None) for leaf in (*step.inputs, *step.results)]
    inside = [scope.control.mesh for scope in graph.scopes if isinstance(scope.control, ShardMap)]
    constraints = (each.params["sharding"] for each in graph.named("sharding_constraint"))
    inside += [getattr(sharding, "mesh", None) for sharding in constraints]
    meshes = [mesh for mesh in (*outside, *inside, jax.sharding.get_abstract_mesh()) if mesh]
    sizes = [mesh.size for mesh in meshes if not mesh.empty]
    is_real = any(isinstance(mesh, Mesh) for mesh in meshes) or _has_a_real_context()
    if is_real or not sizes or (any(outside) and not graph.named(*_NEED_DEVICES)):
        return None
    return GSPMDSharding.get_replicated(versions.cpu_devices(sizes[0]))


def _has_a_real_context() -> bool:
    """`jax.set_mesh` shows its devices' kind even inside a trace, where it hides the devices."""
    return jax.sharding.get_abstract_mesh().abstract_device is not None


def _let_open_shardings_propagate(module: Any, build_options: Any) -> None:
    """As under `jit`, the compiler chooses the sharding of what was given none."""

    def are_open(types: Sequence[Any], attribute: str) -> list[bool]:
        if attribute not in main.attributes:
            return [True] * len(types)
        return [".sharding = " not in str(each) for each in main.attributes[attribute]]

    main = next(op for op in module.body.operations if op.operation.name == "func.func")
    inputs, results = (
        are_open(main.type.inputs, "arg_attrs"),
        are_open(main.type.results, "res_attrs"),
    )
    build_options.allow_spmd_sharding_propagation_to_parameters = inputs
    build_options.allow_spmd_sharding_propagation_to_output = results


def _meshes(module: Any) -> list[dict[str, int]]:
    declared = (op for op in module.body.operations if op.operation.name == "sdy.mesh")
    axes = (_MESH_AXIS.findall(str(op.attributes["mesh"])) for op in declared)
    return [{name: int(size) for name, size in mesh} for mesh in axes if mesh]


def _shortcuts(machine: Machine) -> dict[str, Any]:
    """What a program can do without, if it will never run."""
    is_described_card = machine.platform == "cuda" and not machine.is_present
    if machine.platform != "cpu" and not is_described_card:  # An autotuner times the kernels.
        return {}
    return {
        # Machine code is made after the buffers are assigned, so it need not be fast.
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_gpu_disable_gpuasm_optimizations": True,
        # Callbacks, and the kernels of libraries that are not here, still get their buffers.
        "xla_gpu_mock_custom_calls": True,
    }


def _dump_options(folder: str) -> dict[str, Any]:
    """All are set, so that the user's own `XLA_FLAGS` for dumps change nothing."""
    return {
        "xla_dump_to": folder,
        "xla_dump_hlo_as_text": True,
        "xla_dump_hlo_module_re": ".*",
        "xla_dump_hlo_pass_re": "",
        "xla_dump_disable_metadata": False,
    }


def _dumped(folder: str, ending: str) -> str:
    # With a real GPU, the programs that the autotuner tries are dumped too, under later numbers.
    files = sorted(Path(folder).glob(f"*after_optimizations{ending}"))
    if not files:
        raise CompilerTextError(f"It dumped no file *after_optimizations{ending}")
    return files[0].read_text("utf-8", errors="replace")
