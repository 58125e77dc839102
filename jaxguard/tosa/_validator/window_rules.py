"""Attributes and result shapes of the operators that slide over an image."""

from collections.abc import Sequence

from jaxguard._core.kinds import SemanticKind as Kind
from jaxguard.tosa._findings import GraphFinding
from jaxguard.tosa._validator.calls import Faults, OperatorCall
from jaxguard.tosa._validator.values import dims

_MAX_RESIZED = 16383
_MAX_NUMERATOR = 2048


def pool(call: OperatorCall) -> Faults:
    if faults := _vector_faults(call, kernel=1, stride=1, pad=0):
        yield from faults
        return
    kernel, pad = call.attributes["kernel"], call.attributes["pad"]
    if any(amount >= kernel[side // 2] for side, amount in enumerate(pad)):
        yield call.attribute_fault("pad", f"must be less than the kernel, {dims(kernel)}")
    else:
        yield from _slide(call, kernel, call.inputs[0].shape[-1])


def convolution(call: OperatorCall) -> Faults:
    features, *kernel, _ = call.inputs[1].shape
    yield from call.expect("input", 1, (features, *kernel, call.inputs[0].shape[-1]))
    yield from _convolve(call, kernel, features)


def depthwise(call: OperatorCall) -> Faults:
    channels, (*kernel, _, multiplier) = call.inputs[0].shape[-1], call.inputs[1].shape
    yield from call.expect("input", 1, (*kernel, channels, multiplier))
    yield from _convolve(call, kernel, channels * multiplier)


def transposed(call: OperatorCall) -> Faults:
    (batch, *image, channels), (features, *kernel, _) = call.inputs[0].shape, call.inputs[1].shape
    yield from call.expect("input", 1, (features, *kernel, channels))
    yield from _bias_faults(call, features)
    yield from call.within_level("the kernel's size", max(kernel), call.target.level.max_kernel)
    if faults := _vector_faults(call, stride=1, out_pad=None):
        yield from faults
        return
    stride, pad = call.attributes["stride"], call.attributes["out_pad"]
    if any(amount <= -kernel[side // 2] for side, amount in enumerate(pad)):
        yield call.attribute_fault("out_pad", f"must crop less than the kernel, {dims(kernel)}")
        return
    axes = zip(image, stride, kernel, pad[::2], pad[1::2], strict=True)
    sizes = [(size - 1) * step + width + low + high for size, step, width, low, high in axes]
    yield from call.expect_result((batch, *sizes, features))


def fft(call: OperatorCall) -> Faults:
    batch, height, width = shape = call.inputs[0].shape
    is_complex = len(call.inputs) == 2
    if is_complex:
        yield from call.expect("input", 1, shape)
    yield from call.within_level("the image's size", max(shape[1:]), call.target.level.max_kernel)
    if height.bit_count() != 1 or width.bit_count() != 1:
        problem = f"has shape {dims(shape)}, but its height and width must be powers of two"
        yield call.input_fault(0, problem, shape)
    else:
        yield from call.expect_result((batch, height, width if is_complex else width // 2 + 1))


def resize(call: OperatorCall) -> Faults:
    source, result, mode = call.inputs[0], call.outputs[0], call.attributes["mode"]
    needed = "NEAREST" if source.dtype == result.dtype else "BILINEAR"
    if source.dtype.startswith("i") and mode in {"NEAREST", "BILINEAR"} - {needed}:
        yield call.attribute_fault("mode", f"{source.dtype} to {result.dtype} needs {needed}")
    if (largest := max(*source.shape[1:3], *result.shape[1:3])) > _MAX_RESIZED:
        problem = f"is resized from or to a size of {largest}, and the most is {_MAX_RESIZED}"
        yield call.input_fault(0, problem, largest)
    lengths = enumerate((4, 2, 2), start=1)
    if faults := [fault for i, n in lengths for fault in call.expect("input", i, (n,))]:
        yield from faults
        return
    sizes: Sequence[int] = result.shape[1:3]
    scale, offset, border = map(call.entries, (1, 2, 3))
    if scale and offset and border:
        if faults := list(_sampling_faults(call, scale, offset, border)):
            yield from faults
            return
        axes = zip(source.shape[1:3], scale[::2], offset, border, strict=True)
        spans = [(size - 1) * up - before + after for size, up, before, after in axes]
        if any(span % down for span, down in zip(spans, scale[1::2], strict=True)):
            problem = f"is {dims(scale)}, whose denominators do not divide the spans {dims(spans)}"
            yield call.input_fault(1, problem, tuple(scale))
            return
        sizes = [span // down + 1 for span, down in zip(spans, scale[1::2], strict=True)]
    yield from call.expect_result((source.shape[0], *sizes, source.shape[3]))


def _sampling_faults(
    call: OperatorCall, scale: list[int], offset: list[int], border: list[int]
) -> Faults:
    def fault(index: int, entries: list[int], problem: str) -> GraphFinding:
        text = f"is {dims(entries)}, but {problem}"
        return call.input_fault(index, text, tuple(entries), Kind.INVALID_CONSTANT_DATA)

    ups, ratios = scale[::2], list(zip(scale[::2], scale[1::2], strict=True))
    if min(scale) < 1 or max(ups) > _MAX_NUMERATOR:
        yield fault(1, scale, f"must be positive, with numerators of at most {_MAX_NUMERATOR}")
        return
    if any(down >= 16 * up for up, down in ratios):
        yield fault(1, scale, "must shrink by less than 16 times")
    largest = max(up // down for up, down in ratios)
    yield from call.within_level("the scale", largest, call.target.level.max_scale)
    if not all(-up <= amount < 16 * up for up, amount in zip(ups, offset, strict=True)):
        yield fault(2, offset, "must lie from -1 to under 16 times the scale's numerator")
    if not all(-16 * up <= amount < up for up, amount in zip(ups, border, strict=True)):
        yield fault(3, border, "must lie from -16 to under 1 times the scale's numerator")


def _convolve(call: OperatorCall, kernel: Sequence[int], features: int) -> Faults:
    yield from _bias_faults(call, features)
    if faults := _vector_faults(call, pad=0, stride=1, dilation=1):
        yield from faults
        return
    axes = list(zip(kernel, call.attributes["dilation"], strict=True))
    reach, limit = max(size * step for size, step in axes), call.target.level.max_kernel
    yield from call.within_level("the kernel's size times its dilation", reach, limit, "dilation")
    yield from _slide(call, [(size - 1) * step + 1 for size, step in axes], features)


def _slide(call: OperatorCall, window: Sequence[int], features: int) -> Faults:
    batch, *image, _ = call.inputs[0].shape
    stride, pad = call.attributes["stride"], call.attributes["pad"]
    axes = zip(image, window, pad[::2], pad[1::2], strict=True)
    travel = [size + low + high - width for size, width, low, high in axes]
    if min(travel) < 0:
        problem = f"is {dims(image)} across, which with its padding is less than {dims(window)}"
        yield call.input_fault(0, problem, call.inputs[0].shape)
    elif any(distance % step for distance, step in zip(travel, stride, strict=True)):
        problem = f"lets the window travel {dims(travel)}, which is no multiple of the stride"
        yield call.input_fault(0, f"{problem} {dims(stride)}", call.inputs[0].shape)
    else:
        sizes = [distance // step + 1 for distance, step in zip(travel, stride, strict=True)]
        yield from call.expect_result((batch, *sizes, features))


def _bias_faults(call: OperatorCall, features: int) -> Faults:
    if call.inputs[2].shape != (1,):
        yield from call.expect("input", 2, (features,))


def _vector_faults(call: OperatorCall, **lowest: int | None) -> list[GraphFinding]:
    """Check the length, the lowest entry and the level's limit of each of these attributes."""
    faults: list[GraphFinding] = []
    level, image_axes = call.target.level, len(call.inputs[0].shape) - 2
    for name, low in lowest.items():
        entries, length = call.attributes[name], image_axes * (2 if "pad" in name else 1)
        if len(entries) != length:
            faults.append(call.attribute_fault(name, f"must have {length} entries"))
        elif low is not None and min(entries) < low:
            faults.append(call.attribute_fault(name, f"must be at least {low}"))
        elif name != "dilation":
            limit = level.max_stride if name == "stride" else level.max_kernel
            faults += call.within_level(name, max(entries), limit, name)
    return faults
