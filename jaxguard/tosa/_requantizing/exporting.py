"""`export_quantized`: trace, replace the floats, and export what is left."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxguard._core.body import Body
from jaxguard._core.errors import GuardError, raise_findings
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.report import Report
from jaxguard._core.source import equation_source
from jaxguard._ir.obstacles import Obstacle, Obstacles, without_dead_code
from jaxguard.tosa._findings import NoteKind
from jaxguard.tosa._lowering.builder import Tensor
from jaxguard.tosa._lowering.exporting import serialize, tensor_names, trace_for_export
from jaxguard.tosa._lowering.interpreter import trace_plainly, type_obstacle
from jaxguard.tosa._requantizing.fixed_point import Fixed
from jaxguard.tosa._requantizing.nodes import Node, Scaled, read
from jaxguard.tosa._requantizing.refusals import NoIntegerFormError
from jaxguard.tosa._requantizing.rewriting import Rewriter
from jaxguard.tosa._requantizing.simulating import Simulator
from jaxguard.tosa._target import Target, resolve_target


@dataclasses.dataclass(frozen=True, eq=False)
class Quantization:
    """An input or an output of a file, whose integers stand for `(codes - zero_point) * scale`.

    Attributes:
        name: The tensor's name in the file.
        scale: 1 where the function itself has integers. An input that the function normalizes by
            channel has an array here.
        zero_point: It has a fraction if the function shifts an input before it rounds it.
        error: For an output that the function does not round, how far off the file's can be.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    scale: Any = 1.0
    zero_point: Any = 0
    error: float = 0.0

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """The file's integers for the function's values."""
        if self.dtype == bool:
            return np.asarray(values, bool)
        exact, limits = np.asarray(values, np.float64) / self.scale, np.iinfo(self.dtype)
        if np.isnan(exact).any():
            raise ValueError(f"{self.name} holds a NaN, for which no integer stands")
        codes = np.round(exact + self.zero_point).clip(limits.min, limits.max)
        return np.asarray(codes, self.dtype)

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        """The function's values for the file's integers."""
        return np.asarray(
            (np.asarray(codes, np.float64) - self.zero_point) * self.scale, np.float32
        )


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedExport:
    """A TOSA file of integers, and what they mean.

    Attributes:
        data: The bytes of the file.
        inputs: One for each leaf of the arguments, in order.
        outputs: One for each leaf of the result.
        report: A note for each line where the file can differ from JAX, with the bound.
    """

    data: bytes = dataclasses.field(repr=False)
    inputs: tuple[Quantization, ...]
    outputs: tuple[Quantization, ...]
    report: Report = dataclasses.field(repr=False)
    _run: Callable[..., list[jax.Array]] = dataclasses.field(repr=False)

    def simulate(self, *codes: ArrayLike) -> list[jax.Array]:
        """The file's outputs for its inputs, bit for bit, computed by JAX on the CPU."""
        if len(codes) != len(self.inputs):
            raise TypeError(f"the file has {len(self.inputs)} inputs, but {len(codes)} were given")
        for given, wanted in zip(map(jax.typeof, codes), self.inputs, strict=True):
            if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
                expected = f"{wanted.dtype}{list(wanted.shape)}"
                raise TypeError(f"{wanted.name} must be {expected}, not {given.str_short()}")
        return self._run(*jax.device_put(codes, jax.devices("cpu")[0]))


def export_quantized(
    fn: Callable[..., Any],
    *args: Any,
    target: Target | str | None = "PRO-INT",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> QuantizedExport:
    """Export a statically quantized model with integers in the place of all its floats.

    Such a model goes from one `int8` tensor to the next through floats, and the file does so with
    RESCALE and TABLE. So this is not exact, as `export` is: given the same integers before it, each
    rounded tensor is within 1 of JAX's in every entry. Later layers carry that difference on.

    It takes the arguments of `export`. Float inputs and results become integers too, whose scales
    come back with the file.

    The application does the model's first rounding, so the model must round a float input in one
    way, before any other use. Integer inputs stay as they are, and a function that takes `uint8`
    pixels normalizes them in the file. A float result becomes `int8` if the model has rounded it,
    and otherwise `int32` with one scale.

    Ranges are those of the worst input, so nothing overflows, and the error of each step is carried
    along. For a function of more than 8 bits, that error is found by sampling it at tens of
    thousands of points. The bound leaves a quarter of a step for the model's own `float32`
    rounding.

    Raises:
        GuardError: With every obstacle, each at its line.

    >>> import jax.numpy as jnp
    >>> def halve(x):
    ...     return jnp.round(x * 10).astype("int8") * 0.05
    >>> exported = export_quantized(halve, jnp.ones(2))
    >>> exported.inputs[0].quantize([1.0, -0.3]).tolist(), round(exported.outputs[0].scale, 6)
    ([10, -3], 0.05)
    """
    target, traced = resolve_target(target), trace_for_export(fn, args, kwargs, static_argnums)
    types = tuple(_type_in_the_file(var.aval) for var in traced.body.jaxpr.invars)
    raise_findings(_misfits(types, traced.input_paths))
    inputs, nodes, results = _read(traced.body)
    names = tensor_names([*traced.input_paths, *traced.result_paths])
    rewriter = Rewriter()
    outputs: list[Quantization] = []

    def in_integers(*codes: jax.Array) -> list[jax.Array]:
        values = rewriter.run(dict(zip(inputs, codes, strict=True)), nodes, results)
        outputs.extend(map(_output, names[len(inputs) :], values))
        return [x.codes if isinstance(x, Fixed) else x for x in values]

    body = trace_plainly(in_integers, types)
    raise_findings(rewriter.obstacles.findings)
    described = (
        _input(name, *each, rewriter.input_forms.get(node))
        for name, each, node in zip(names, types, inputs, strict=False)
    )
    return QuantizedExport(
        serialize(body, target, traced.input_paths, traced.result_paths),
        tuple(described),
        tuple(outputs),
        Report(_notes(rewriter.requantized, outputs)),
        jax.jit(functools.partial(_run, body)),
    )


def _type_in_the_file(aval: Any) -> tuple[Any, Any]:
    is_float = jax.dtypes.issubdtype(aval.dtype, np.floating)
    return aval.shape, np.dtype(np.int8) if is_float else aval.dtype


def _read(body: Body) -> tuple[list[Node], list[Node], list[Node]]:
    try:
        return read(without_dead_code(body))
    except NoIntegerFormError as error:
        obstacles = Obstacles()
        obstacles.add(error.obstacle, *(error.node.chain if error.node else ()))
        raise GuardError(*obstacles.findings) from None


def _run(body: Body, *codes: jax.Array) -> list[jax.Array]:
    return Simulator().run(body, codes)


def _misfits(types: Sequence[Any], paths: Sequence[str]) -> list[Obstacle]:
    found = []
    for (shape, dtype), path in zip(types, paths, strict=True):
        if obstacle := type_obstacle(Tensor(dtype, shape), f" in {path}"):
            found.append(dataclasses.replace(obstacle, path=path))
    return found


def _input(name: str, shape: tuple[int, ...], dtype: Any, form: Scaled | None) -> Quantization:
    if form is None:
        return Quantization(name, dtype, shape)
    return Quantization(name, dtype, shape, _plain(1 / form.scale), _plain(form.offset))


def _output(name: str, x: jax.Array | Fixed) -> Quantization:
    if not isinstance(x, Fixed):
        return Quantization(name, x.dtype, x.shape)
    meaning = _plain(x.scale), x.zero_point or 0, float(np.max(x.error))
    return Quantization(name, x.codes.dtype, x.codes.shape, *meaning)


def _plain(numbers: Any) -> Any:
    return numbers if np.size(numbers) > 1 else np.asarray(numbers).item()


def _notes(requantized: Sequence[Node], outputs: Sequence[Quantization]) -> list[Finding]:
    note = functools.partial(Finding, kind=NoteKind.REQUANTIZED, severity=Severity.NOTE)
    lines = dict.fromkeys(equation_source(node.eqn, *node.chain[:-1]) for node in requantized)
    message = "this rounding is done in integers, and can differ from JAX's by 1"
    notes = [note(message=message, source=line) for line in lines]
    for output in outputs:
        if output.error:
            message = f"{output.name} is {output.dtype}, and can be off by {output.error:.2g}"
            notes.append(note(message=message, path=output.name))
    return notes
