"""Rules for matrix products, convolutions and pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxguard.tosa._lowering.natives import NotLowerableError, Rewrite, is_float, operator


class _Window(NamedTuple):
    """How a window moves along one axis. `spacing` spreads the input, `dilation` the window."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    spacing: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        """How many entries the dilated window spans."""
        return (self.size - 1) * self.dilation + 1

    def travel(self, length: int) -> int:
        """How far the window can move along a spread and padded axis of this length."""
        return (length - 1) * self.spacing + 1 + sum(self.padding) - self.reach

    def steps(self, length: int) -> int:
        return self.travel(length) // self.stride + 1


def _common_type(x: Array, y: Array, preferred: Any) -> tuple[Array, Array, Any]:
    """Both operands in the type to multiply in, and the type of the result."""
    result = np.dtype(jnp.result_type(x, y) if preferred is None else preferred)
    if x.dtype == y.dtype == np.int8 and result.kind in "iu":
        return x, y, result
    common = jnp.result_type(x, y, result)
    return x.astype(common), y.astype(common), result


def _as_operands(zero_points: Sequence[int], dtype: Any) -> list[Any]:
    return [np.array([each], dtype) for each in zero_points]


def _dot(
    x: Array,
    y: Array,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    zero_points: Sequence[int] = (0, 0),
    are_constant: Sequence[bool] = (False, False),
    **_: Any,
) -> Array:
    """The last two arguments are known for operands of `int8`."""
    (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
    x, y, result = _common_type(x, y, preferred_element_type)
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_inner, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_inner, *y_batch)]
    shape = [x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free]
    x, y = group_axes(x, x_batch, x_free, x_inner), group_axes(y, y_batch, y_inner, y_free)
    if len(x) == 1 and are_constant[1]:
        product = _fully_connected(x[0], y[0].T, zero_points)
    elif len(x) == 1 and are_constant[0]:
        product = _fully_connected(y[0].T, x[0], zero_points[::-1]).T
    elif is_float(x) or x.dtype == np.int8:
        sizes = (*x.shape[:2], y.shape[2])
        wide = np.float32 if is_float(x) else np.int32
        zeros = _as_operands(zero_points, x.dtype)
        product = operator("MATMUL", x, y, *zeros, shape=sizes, dtype=wide)
    else:  # MATMUL takes no other integers.
        product = (x[..., None].astype(np.int32) * y[:, None].astype(np.int32)).sum(2, np.int32)
    return product.astype(result).reshape(shape)


def _fully_connected(rows: Array, weights: Array, zero_points: Sequence[int]) -> Array:
    """As a convolution, since MATMUL takes no bias, and an NPU cannot prepare its weights."""
    image, kernel = rows[:, None, None], weights[:, None, None]
    product = _convolve("CONV2D", image, kernel, [_Window()] * 2, len(weights), zero_points)
    return product.reshape(len(rows), len(weights))


def group_axes(x: Array, *groups: Sequence[int]) -> Array:
    """`x` with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _convolution(x: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    x, kernel, result = _common_type(x, kernel, params["preferred_element_type"])
    if x.ndim > 5 or params["batch_group_count"] > 1:
        raise NotLowerableError("convolution in groups of the batch, or over more than 3 axes")
    if not is_float(x) and x.dtype != np.int8:
        raise NotLowerableError(f"convolution of {x.dtype}")
    # JAX lists the features second, and TOSA has them last.
    x_order, kernel_order, result_order = (
        (first, *spatial, features) for first, features, *spatial in dimension_numbers
    )
    x, kernel = x.transpose(x_order), kernel.transpose(kernel_order)
    settings = (params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    windows = list(map(_Window, kernel.shape[1:-1], *settings))
    added = tuple(range(1, 5 - x.ndim))  # TOSA convolves over at least two axes.
    y = _grouped_convolution(
        jnp.expand_dims(x, added),
        jnp.expand_dims(kernel, added),
        [_Window()] * len(added) + windows,
        params["feature_group_count"],
        params.get("zero_points", (0, 0)),
    )
    return y.squeeze(added).transpose(np.argsort(result_order)).astype(result)


def _grouped_convolution(
    x: Array, kernel: Any, windows: list[_Window], groups: int, zero_points: Sequence[int]
) -> Array:
    """`x` and the result are NHWC, and `kernel` is OHWI."""
    x, windows = _fit(x, windows, zero_points[0], lambda window: True)
    if x.ndim == 4 and 1 < groups == x.shape[-1]:
        depthwise = group_axes(kernel, [1], [2], [0, 3]).reshape(*kernel.shape[1:3], groups, -1)
        return _convolve("DEPTHWISE_CONV2D", x, depthwise, windows, len(kernel), zero_points)
    pairs = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups), strict=True)
    name, features = f"CONV{len(windows)}D", len(kernel) // groups
    parts = [_convolve(name, *pair, windows, features, zero_points) for pair in pairs]
    return jnp.concatenate(parts, -1)


def _convolve(
    name: str,
    x: Array,
    kernel: Any,
    windows: Sequence[_Window],
    features: int,
    zero_points: Sequence[int],
) -> Array:
    dtype = x.dtype if is_float(x) else np.int32
    return operator(
        name,
        *(x, kernel, np.zeros(1, dtype), *_as_operands(zero_points, x.dtype)),
        dtype=dtype,
        dilation=tuple(int(window.dilation) for window in windows),
        acc_type="f32" if is_float(x) else "i32",
        **_sliding(x, windows, features),
    )


def _sliding(x: Array, windows: Sequence[_Window], features: int) -> dict[str, Any]:
    return {
        "shape": (len(x), *map(_Window.steps, windows, x.shape[1:-1]), features),
        "stride": tuple(int(window.stride) for window in windows),
        "pad": tuple(int(amount) for window in windows for amount in window.padding),
    }


def _fit(
    x: Array, windows: Sequence[_Window], fill: Any, can_pad: Callable[[_Window], bool]
) -> tuple[Array, list[_Window]]:
    """Make the windows over the inner axes of `x` acceptable to TOSA.

    They must end exactly at the padded edge, with no spacing and no negative padding. What an
    operator cannot do itself is done to `x` beforehand.
    """
    config, fitted = [(0, 0, 0)], []
    for window, length in zip(windows, x.shape[1:-1], strict=True):
        low, high = window.padding
        high -= window.travel(length) % window.stride  # No window reaches these entries.
        window = window._replace(padding=(low, high))
        if min(low, high) >= 0 and can_pad(window):
            beforehand, by_operator = (0, 0), (low, high)
        else:
            beforehand, by_operator = (low, high), (0, 0)
        config.append((*beforehand, window.spacing - 1))
        fitted.append(window._replace(padding=by_operator, spacing=1))
    return lax.pad(x, np.asarray(fill, x.dtype), [*config, (0, 0, 0)]), fitted


def _pooling(pool: Callable[[Array, list[_Window]], Array]) -> Rewrite:
    """A window is the product of its axes, so `pool` takes two neighbours at a time, as NHWC."""

    def rule(x: Array, **params: Any) -> Array:
        names = "window_dimensions window_strides padding base_dilation window_dilation"
        windows = list(map(_Window, *(params[name] for name in names.split())))
        while moving := [axis for axis, window in enumerate(windows) if window != _Window()]:
            axis = moving[0]
            before, image, after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
            x = x.reshape(math.prod(before), *(*image, 1)[:2], math.prod(after))
            x = pool(x, [*windows, _Window()][axis : axis + 2])
            x = x.reshape(*before, *x.shape[1 : 1 + len(image)], *after)
            windows[axis : axis + 2] = [_Window()] * len(image)
        return x

    return rule


def _max_pool(x: Array, windows: list[_Window]) -> Array:
    lowest = _lowest_value(x)
    has_operator = is_float(x) or x.dtype == np.int8
    if not has_operator or any(window.dilation > 1 for window in windows):
        return _pool_by_slices(x, windows, lax.max, lowest)
    x, windows = _fit(x, windows, lowest, lambda window: max(window.padding) < window.size)
    kernel = tuple(int(window.size) for window in windows)
    return operator("MAX_POOL2D", x, kernel=kernel, **_sliding(x, windows, x.shape[-1]))


def _lowest_value(x: Array) -> float:
    if is_float(x):
        return -np.inf
    return False if x.dtype == bool else int(jnp.iinfo(x.dtype).min)


def _min_pool(x: Array, windows: list[_Window]) -> Array:
    return -_max_pool(-x, windows) if is_float(x) else ~_max_pool(~x, windows)


def _sum_pool(x: Array, windows: list[_Window]) -> Array:
    if not is_float(x):
        return _pool_by_slices(x, windows, lax.add, 0)
    # AVG_POOL2D divides by a count that leaves the padding out.
    ones = jnp.ones((x.shape[-1], *(window.size for window in windows), 1), x.dtype)
    return _grouped_convolution(x, ones, windows, x.shape[-1], (0, 0))


def _sum_by_convolution(x: Array, windows: list[_Window], zero_point: int) -> Array:
    """AVG_POOL2D would round to 8 bits, and JAX's sum does not."""
    ones = np.ones((x.shape[-1], *(window.size for window in windows), 1), x.dtype)
    return _grouped_convolution(x, ones, windows, x.shape[-1], (zero_point, 0))


def sum_of_image(x: Array, zero_point: int) -> Array:
    return _sum_by_convolution(x, [_Window(size) for size in x.shape[1:3]], zero_point)


def sum_pool_of_int8(x: Array, *, zero_points: Sequence[int], **params: Any) -> Array:
    def pool(image: Array, windows: list[_Window]) -> Array:
        if image.dtype == np.int8:
            return _sum_by_convolution(image, windows, zero_points[0])
        return _sum_pool(image, windows)

    total = _pooling(pool)(x, **params)
    if total.dtype == np.int8:  # No window moves.
        total = total.astype(np.int32) - zero_points[0]
    return cast(Array, total.astype(params["preferred_element_type"]))


def _pool_by_slices(
    x: Array, windows: list[_Window], combine: Callable[[Array, Array], Array], fill: Any
) -> Array:
    x, windows = _fit(x, windows, fill, lambda window: False)
    for axis, window in enumerate(windows, start=1):
        if window.size == window.stride > 1 and window.dilation == 1:
            # Windows that tile the axis are the rows of a reshape, and need no strided slices.
            rows = x.reshape(
                math.prod(x.shape[:axis]), -1, window.size, math.prod(x.shape[axis + 1 :])
            )
            taps = [lax.index_in_dim(rows, at, 2) for at in range(window.size)]
            x = functools.reduce(combine, taps).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
            continue
        span = window.travel(x.shape[axis]) + 1
        starts = range(0, window.reach, window.dilation)
        taps = [lax.slice_in_dim(x, at, at + span, window.stride, axis) for at in starts]
        x = functools.reduce(combine, taps)
    return x


REWRITES: dict[str, Rewrite] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "reduce_window_max": _pooling(_max_pool),
    "reduce_window_min": _pooling(_min_pool),
    "reduce_window_sum": _pooling(_sum_pool),
}
