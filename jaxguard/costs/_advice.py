"""Findings about a compiled step. The tests apply each remedy, and see the bytes go."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding

from jaxguard._core import versions
from jaxguard._core.findings import Finding, Severity, Source
from jaxguard._core.kinds import CostKind
from jaxguard._ir import primitives
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Phase, Value
from jaxguard.costs._attention import KeptScores, find_kept_scores
from jaxguard.costs._collectives import Exchange
from jaxguard.costs._hlo import Instruction, arrays_in
from jaxguard.costs._machines import Machine
from jaxguard.costs._memory import Held, MemoryUse
from jaxguard.costs._origins import phase_of
from jaxguard.costs._roles import Group, InputRoles
from jaxguard.costs._steps import Leaf, TracedStep
from jaxguard.costs._units import place, size

# Less than this, or than this share of the peak, is not worth a note.
_LEAST_BYTES, _LEAST_SHARE = 2**18, 0.01
_MOST_LINES = 6
_PREALLOCATED_SHARE = 0.75
# A fully sharded model gathers each weight in turn. One that is this much of the peak stands out.
_GATHERED_WEIGHT_SHARE = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class CostFinding(Finding):
    """A finding with the `bytes` that are at stake on each device."""

    bytes: int
    severity: Severity = Severity.NOTE


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """All that the advice rests on."""

    step: TracedStep
    machine: Machine
    device_count: int
    roles: InputRoles
    held: Sequence[Held]
    memory: Sequence[MemoryUse]
    exchanges: Sequence[Exchange]

    @functools.cached_property
    def peak(self) -> int:
        return sum(use.bytes for use in self.memory)

    @functools.cached_property
    def arguments(self) -> Mapping[int, Held]:
        """By their place among the step's inputs."""
        return {each.input: each for each in self.held if each.input is not None}

    @functools.cached_property
    def parameters(self) -> list[int]:
        return [i for i in self.arguments if self.roles.groups[i] is Group.PARAMETERS]

    @functools.cached_property
    def weight_sizes(self) -> set[int]:
        """The number of entries of each parameter, and of one layer of it if layers are stacked."""
        shapes = (self.step.inputs[index].aval.shape for index in self.parameters)
        return {math.prod(shape[start:]) for shape in shapes for start in (0, 1)}

    def copies(self, index: int) -> int:
        """How many devices hold each entry of an argument."""
        whole = math.prod(self.step.inputs[index].aval.shape)
        part = _entries(self.arguments[index])
        # A key has one more axis in the compiled program.
        return min(self.device_count * part // max(whole, 1), self.device_count)


def advise(evidence: CompiledStep) -> tuple[Finding, ...]:
    """Whether it fits, and then the notes, those with the most at stake first."""
    rules = (
        _undonated,
        _replicated,
        _replicated_results,
        _gathered,
        _microbatch_reductions,
        _kept_attention,
    )
    least = max(_LEAST_BYTES, _LEAST_SHARE * evidence.peak)
    notes = [note for rule in rules for note in rule(evidence) if note.bytes >= least]
    return (*_fit(evidence), *sorted(notes, key=lambda note: -note.bytes))


def largest_parts(memory: Sequence[MemoryUse]) -> tuple[str, ...]:
    return tuple(
        f"{size(use.bytes)}: {use.group}, {use.path or place(use.source)}" for use in memory[:3]
    )


def _fit(evidence: CompiledStep) -> Iterator[CostFinding]:
    machine, step, peak = evidence.machine, evidence.step, evidence.peak
    needs = f"{step.name} needs {size(peak)} on each device"
    preallocated = int(_PREALLOCATED_SHARE * machine.memory)
    is_whole_card = machine.card is not None and machine.memory == machine.card.memory
    if peak > machine.memory:
        largest = evidence.memory[0]
        yield CostFinding(
            kind=CostKind.DOES_NOT_FIT,
            severity=Severity.ERROR,
            message=f"{needs}, and {machine.name} has {size(machine.memory)}",
            source=largest.source or step.source,
            notes=largest_parts(evidence.memory),
            bytes=peak - machine.memory,
        )
    elif is_whole_card and peak > preallocated:
        yield CostFinding(
            kind=CostKind.TIGHT_FIT,
            message=f"{needs}, and by default JAX takes only {size(preallocated)} of the card",
            source=step.source,
            help="set XLA_PYTHON_CLIENT_MEM_FRACTION above "
            f"{math.ceil(100 * peak / machine.memory) / 100}, and leave some for CUDA and NCCL",
            bytes=peak - preallocated,
        )


def _undonated(evidence: CompiledStep) -> Iterator[CostFinding]:
    step, state = evidence.step, evidence.roles.successors
    doubled = [
        i for i, each in evidence.arguments.items() if i in state and not each.buffer.is_reused
    ]
    for is_donated in (False, True):
        places = [i for i in doubled if step.inputs[i].is_donated == is_donated]
        if not places:
            continue
        total = sum(evidence.arguments[i].buffer.bytes for i in places)
        names = ", ".join(dict.fromkeys(step.inputs[i].argument for i in sorted(places)))
        if is_donated:
            cause = "is donated, but comes back with another sharding"
            remedy = "give jax.jit the arguments' shardings as out_shardings"
        else:
            cause = "is not donated"
            remedy = "if the old values are not used again, pass donate_argnums to jax.jit"
        yield CostFinding(
            kind=CostKind.UNDONATED_STATE,
            message=f"{size(total)} of state is held twice, because it {cause}: {names}",
            source=step.source,
            help=remedy,
            bytes=total,
        )


def _replicated(evidence: CompiledStep) -> Iterator[CostFinding]:
    """Arguments that every device holds whole, and optimizer state of which there are any copies.

    Fewer copies of the others are normal: a batch is copied along the model's axis of a mesh, and a
    parameter along the data's.
    """
    by_subject = collections.defaultdict(list)
    for index, each in evidence.arguments.items():
        is_optimizer = each.group is Group.OPTIMIZER_STATE
        copies = evidence.copies(index)
        is_on_every_device = copies == evidence.device_count
        if copies <= 1 or not (is_optimizer or is_on_every_device):
            continue
        subject = evidence.step.inputs[index].argument
        if is_optimizer or each.group is Group.PARAMETERS:
            subject = f"the {each.group} in {subject}"
        by_subject[subject].append(index)
    for subject, places in by_subject.items():
        sizes = {index: evidence.arguments[index].buffer.bytes for index in places}
        spare = sum(count - count // evidence.copies(index) for index, count in sizes.items())
        largest = max(places, key=sizes.__getitem__)
        yield CostFinding(
            kind=CostKind.REPLICATED_ARRAY,
            message=f"{size(sum(sizes.values()))} of {subject} is replicated on "
            f"{evidence.copies(largest)} devices",
            path=evidence.step.inputs[largest].path,
            source=evidence.step.source,
            help=f"shard it over all axes of the mesh, to hold {size(spare)} less of it on each",
            bytes=spare,
        )


def _replicated_results(evidence: CompiledStep) -> Iterator[CostFinding]:
    """Results that every device holds whole.

    State and gradients are left out, since they follow their arguments. So is the result of an
    all-gather, which has a note of its own.
    """
    step, devices = evidence.step, evidence.device_count
    state = set(evidence.roles.successors.values())
    entries = {
        leaf.path: math.prod(leaf.aval.shape)
        for index, leaf in enumerate(step.results)
        if index not in state and not step.graph.outputs[index].is_backward
    }
    collectives = (exchange.collective for exchange in evidence.exchanges)
    gathered_bytes = {each.bytes for each in collectives if each.kind == "all-gather"}
    whole = []
    for held in evidence.held:
        if held.group is not Group.RESULTS or not held.path:
            continue
        if _entries(held) == entries.get(held.path) and held.buffer.bytes not in gathered_bytes:
            whole.append(held)
    if whole and devices > 1:
        largest = max(whole, key=lambda each: each.buffer.bytes)
        total = sum(each.buffer.bytes for each in whole)
        yield CostFinding(
            kind=CostKind.REPLICATED_ARRAY,
            message=f"{size(total)} of the results is replicated on {devices} devices",
            path=largest.path,
            source=largest.origin.source,
            help="shard it with the out_shardings of jax.jit",
            bytes=total - total // devices,
        )


def _gathered(evidence: CompiledStep) -> Iterator[CostFinding]:
    """Each argument gets a note of its own. Computed arrays share one, as they share a cause."""
    by_leaf = collections.defaultdict(list)
    for exchange in sorted(evidence.exchanges, key=lambda each: -each.collective.bytes):
        if _gathers_whole(exchange, evidence) and not _is_meant(exchange, evidence):
            by_leaf[exchange.collective.path].append(exchange)
    has_sharded_weights = any(
        evidence.copies(i) < evidence.device_count for i in evidence.parameters
    )
    for path, (largest, *others) in by_leaf.items():
        gather = largest.collective
        remedy = "shard an axis along which this line does not mix entries, and keep it sharded"
        if path is None and has_sharded_weights:
            # Left to itself, the compiler may shard activations as the weights are.
            remedy = "shard the activations by example, with jax.lax.with_sharding_constraint"
        lines = dict.fromkeys(place(each.collective.source) for each in others)
        lines.pop(place(gather.source), None)
        yield CostFinding(
            kind=CostKind.GATHERED_ARRAY,
            message=f"{path or 'a sharded array'} is gathered whole, and takes "
            f"{size(gather.bytes)} on each device",
            path=path,
            source=gather.source,
            notes=(f"more is gathered at {', '.join(list(lines)[:_MOST_LINES])}",) if lines else (),
            help=f"if that is not meant, {remedy}",
            bytes=gather.bytes - gather.bytes // largest.group_size,
        )


def _gathers_whole(exchange: Exchange, evidence: CompiledStep) -> bool:
    """Whether it is an all-gather after which every device has the whole array."""
    if exchange.collective.kind != "all-gather":
        return False
    sent = exchange.input
    copies = evidence.copies(sent) if sent is not None and sent in evidence.arguments else 1
    return exchange.group_size * copies == evidence.device_count


def _is_meant(gather: Exchange, evidence: CompiledStep) -> bool:
    """Whether it is how sharded weights, or a sharded optimizer, are supposed to work."""
    is_small = gather.collective.bytes < _GATHERED_WEIGHT_SHARE * evidence.peak
    if gather.input is not None:
        return is_small and evidence.roles.groups[gather.input] is not Group.BATCH
    # What has the size of a parameter, or of one layer of it, may be one after a cast or a mask.
    instruction = gather.at.instruction
    is_weight = any(math.prod(each.shape) in evidence.weight_sizes for each in instruction.arrays)
    is_update = phase_of(instruction) is Phase.PLAIN
    return is_weight and (is_small or is_update)


def _microbatch_reductions(evidence: CompiledStep) -> Iterator[CostFinding]:
    """Sharded gradients are reduced each time to save memory. Replicated ones need not be."""
    parameters = [evidence.step.inputs[index] for index in evidence.parameters]
    if not parameters or _updates_in_a_loop(evidence):
        return
    sharded_axes = {axis for leaf in parameters for axis in _sharded_axes(leaf)}
    by_loop = collections.defaultdict(list)
    for exchange in evidence.exchanges:
        reduction = exchange.collective
        if reduction.kind != "all-reduce" or not sharded_axes.isdisjoint(reduction.axes):
            continue
        loops = exchange.at.loops
        if loops and _is_over_microbatches(loops[0]):
            by_loop[loops[0]].append(reduction)
    for loop, reductions in by_loop.items():
        trips = loop.trip_count or 1
        total = sum(each.bytes * each.count for each in reductions)
        largest = max(reductions, key=lambda each: each.bytes * each.count)
        if total // trips >= _LEAST_BYTES:  # Less is a loss, or a batch's statistics.
            yield CostFinding(
                kind=CostKind.MICROBATCH_REDUCTION,
                message=f"gradients are reduced on each of {trips} microbatches: {size(total)} in "
                f"a step, where {size(total // trips)} would do",
                source=largest.source,
                help="accumulate inside jax.shard_map, and call jax.lax.pmean once, after the loop",
                bytes=total - total // trips,
            )


def _is_over_microbatches(loop: Instruction) -> bool:
    """Whether the loop has a derivative inside it. A loop over layers lies inside one instead."""
    return phase_of(loop) is Phase.PLAIN and f"{versions.BACKWARD_PASS}(" in loop.bodies[0].text


def _updates_in_a_loop(evidence: CompiledStep) -> bool:
    """Whether a loop takes whole steps, each of which needs its own reduction."""

    def placed(value: Value) -> list[Value]:
        passing = primitives.IDENTITIES | {"shard", "carry"}
        return [user for user in value.users if user.op in passing]

    parameters = (evidence.step.graph.inputs[index] for index in evidence.parameters)
    carries = (value for value in reach(parameters, placed) if value.op == "carry")
    return any(carry.phase is Phase.PLAIN and carry.inputs[1] is not carry for carry in carries)


def _sharded_axes(leaf: Leaf) -> list[Any]:
    if not isinstance(leaf.sharding, NamedSharding):
        return []
    entries = (each if isinstance(each, tuple) else (each,) for each in leaf.sharding.spec)
    return [axis for axes in entries for axis in axes]


def _kept_attention(evidence: CompiledStep) -> Iterator[CostFinding]:
    found = list(find_kept_scores(evidence.step.graph))
    is_one_layer = sum(scores.layers for scores in found) == 1
    remedy = "wrap the attention, or the whole layer, in jax.checkpoint"
    if is_one_layer:  # The backward pass would only compute all of the scores again.
        remedy = "take the queries in blocks, with jax.lax.map of a function in jax.checkpoint"
    elif evidence.machine.platform == "cpu" and all(scores.layers == 1 for scores in found):
        # Outside a loop, the CPU's compiler shares what remat repeats with the forward pass.
        remedy = "run the layers in jax.lax.scan, with jax.checkpoint around its body"
    by_line: collections.Counter[Source | None] = collections.Counter()
    sites = dict.fromkeys(found)
    for held in evidence.held:
        if held.group is not Group.TEMPORARIES:
            continue
        # In a single layer the backward pass writes its own arrays over the kept ones.
        if held.origin.phase is not Phase.FORWARD and not is_one_layer:
            continue
        for scores in sites:
            if _holds(held, scores, evidence.device_count):
                by_line[scores.source] += held.buffer.bytes
                break
    for source, total in by_line.items():
        yield CostFinding(
            kind=CostKind.KEPT_ATTENTION,
            message=f"{size(total)} of attention scores are kept for the backward pass",
            source=source,
            help=remedy,
            bytes=total,
        )


def _holds(held: Held, scores: KeptScores, device_count: int) -> bool:
    """Whether a buffer is one device's share of a stage of these scores."""
    if held.origin.source not in scores.lines:
        return False
    shards, rest = divmod(scores.entries * scores.layers, max(_entries(held), 1))
    return not rest and shards > 0 and device_count % shards == 0


def _entries(held: Held) -> int:
    return sum(math.prod(array.shape) for array in arrays_in(held.buffer.type))
