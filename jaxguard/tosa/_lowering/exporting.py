"""`export`: trace, lower, validate, write."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxguard._core.body import Body
from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.tracing import Trace, trace
from jaxguard._ir.obstacles import first_use, without_dead_code
from jaxguard.tosa._format.graph import TosaGraph
from jaxguard.tosa._format.writer import write_graph
from jaxguard.tosa._lowering.builder import Tensor
from jaxguard.tosa._lowering.constants import stand_in
from jaxguard.tosa._lowering.interpreter import Lowering, type_obstacle
from jaxguard.tosa._lowering.layout import expand
from jaxguard.tosa._target import Target, resolve_target
from jaxguard.tosa._validator.validation import graph_findings


def export(
    fn: Callable[..., Any],
    *args: Any,
    target: Target | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> bytes:
    """Lower `fn(*args, **kwargs)` to the bytes of a valid TOSA 1.0 file.

    The leaves of the arguments become the graph's inputs, and those of the result its outputs, in
    order. Arrays that `fn` closes over, such as a model's weights, become constants.

    Tensors get names such as `batch.image` and `result.0`, and each operator carries its line of
    Python as an MLIR location. TOSA's integers have no sign, so a `uint8` input or output is an
    `i8` tensor with the same bits.

    Args:
        fn: A function that JAX can trace.
        *args: Arrays, `ShapeDtypeStruct`s or specs. Only their shapes and dtypes matter.
        target: What the file must be valid for, as in `validate`.
        kwargs: Keyword arguments for `fn`.
        static_argnums: The positions of arguments that are passed as they are.

    Raises:
        GuardError: With every obstacle, each at its line.

    >>> from jaxguard.tosa import validate
    >>> validate(export(jax.nn.softmax, jax.numpy.ones((2, 3))))
    no findings
    """
    target, traced = resolve_target(target), trace_for_export(fn, args, kwargs, static_argnums)
    return serialize(traced.body, target, traced.input_paths, traced.result_paths)


def trace_for_export(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    static_argnums: int | Sequence[int],
) -> Trace:
    traced = trace(fn, args, kwargs, static_argnums)
    if any(isinstance(value, jax.core.Tracer) for value in traced.body.consts):
        raise TypeError("the function closes over a traced value: call export outside jit and grad")
    return traced


def serialize(
    body: Body, target: Target, input_paths: Sequence[str], result_paths: Sequence[str]
) -> bytes:
    graph, findings = lower(body, target, input_paths, result_paths)
    raise_findings(findings)
    return write_graph(graph)


def lower(
    body: Body, target: Target, input_paths: Sequence[str], result_paths: Sequence[str]
) -> tuple[TosaGraph, list[Finding]]:
    """The graph of `body`, which is of use only if there are no findings."""
    body, lowering = without_dead_code(body), Lowering(target)
    inputs = [stand_in(var.aval) for var in body.jaxpr.invars]
    misfits = [type_obstacle(x, f" in {path}") for x, path in zip(inputs, input_paths, strict=True)]
    for index, obstacle in enumerate(misfits):
        if obstacle:
            located = dataclasses.replace(obstacle, path=input_paths[index])
            lowering.obstacles.add(located, *first_use(body, index))

    def main(formals: list[Tensor]) -> list[Tensor]:
        remaining = iter(formals)
        operands = [x if bad else next(remaining) for x, bad in zip(inputs, misfits, strict=True)]
        return list(_outputs(lowering, lowering.run(body, operands), body, result_paths))

    fitting = [index for index, obstacle in enumerate(misfits) if not obstacle]
    names = tensor_names([*(input_paths[index] for index in fitting), *result_paths])
    formals = [inputs[index] for index in fitting]
    lowering.builder.region("main", formals, main, names[: len(fitting)], names[len(fitting) :])
    graph = lowering.builder.graph()
    faults = _one_for_each_line(graph_findings(graph, target))
    if "PRO-FP" not in target.profiles:
        faults = list(map(_with_way_to_integers, faults))
    return graph, lowering.obstacles.findings + faults


def _with_way_to_integers(finding: Finding) -> Finding:
    if "PRO-FP" not in finding.message:
        return finding
    remedy = (
        "if the model is quantized statically, jaxguard.tosa.export_quantized replaces its floats,"
        " and each rounded value then differs from JAX's by at most 1"
    )
    return dataclasses.replace(finding, help=remedy)


def _outputs(
    lowering: Lowering, results: Sequence[Tensor], body: Body, paths: Sequence[str]
) -> Iterator[Tensor]:
    for result, atom, path in zip(results, body.jaxpr.outvars, paths, strict=True):
        declared = stand_in(atom.aval)
        obstacle = type_obstacle(declared, f" in {path}")
        if not obstacle:
            yield expand(lowering.builder, result, declared.shape)
        elif result.is_constant or not lowering.obstacles.findings:
            lowering.obstacles.add(dataclasses.replace(obstacle, path=path))


def tensor_names(paths: Sequence[str]) -> list[str]:
    """Distinct names that also serve as file names, as Arm's tools need.

    >>> tensor_names(["batch['a/b'][0]", "result", "result"])
    ['batch.a.b.0', 'result', 'result_']
    """
    names: dict[str, None] = {}
    for path in paths:
        name = ".".join(re.findall(r"\w+", path))
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def _one_for_each_line(findings: Sequence[Finding]) -> list[Finding]:
    """One line of the user's becomes many operators, which tend to fail together.

    The operators that have no line only hand on results.
    """
    firsts: dict[Any, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.source is None):
        if finding.source or all(kind != finding.kind for kind, _ in firsts):
            firsts.setdefault((finding.kind, finding.source), finding)
    return [dataclasses.replace(finding, path=None, notes=()) for finding in firsts.values()]
