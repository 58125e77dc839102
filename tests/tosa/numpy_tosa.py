"""Runs the operators that the exporter writes, in NumPy, and refuses what TOSA leaves undefined."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from jaxguard.tosa._format.reader import read_graph

DTYPES = {
    "bool": bool,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "f16": np.float16,
    "bf16": jnp.bfloat16,
    "f32": np.float32,
    "shape": np.int64,
}


def run_in_numpy(data, inputs):
    blocks = {region.name: region.blocks[0] for region in read_graph(data).regions}
    with np.errstate(all="ignore"):
        return _run(blocks, "main", [_signed(np.asarray(x)) for x in inputs])


def _signed(x):
    return x.view(np.int8) if x.dtype == np.uint8 else x


def _run(blocks, region, inputs):
    block = blocks[region]
    declared = {value.name: value for value in block.values}
    known = dict(zip(block.inputs, inputs, strict=True))
    for operator in block.operators:
        xs, fields = [known[name] for name in operator.inputs], dict(operator.attributes.fields)
        outputs = [declared[name] for name in operator.outputs]
        if operator.name.startswith("CONST"):
            results = [np.frombuffer(outputs[0].data, DTYPES[outputs[0].dtype])]
            results[0] = results[0].reshape(outputs[0].shape)
        elif operator.name == "COND_IF":
            results = _run(blocks, fields["then_graph" if xs[0] else "else_graph"], xs[1:])
        elif operator.name == "WHILE_LOOP":
            results = xs
            while _run(blocks, fields["cond_graph"], results)[0]:
                results = _run(blocks, fields["body_graph"], results)
        elif operator.name == "CAST":
            results = [_cast(_wide(xs[0]), np.dtype(DTYPES[outputs[0].dtype]))]
        elif operator.name == "RESCALE":
            results = [_rescale(*xs, **fields)]
        elif "SHIFT" in operator.name:
            results = [_shift(operator.name, *xs)]
        else:
            results = [_apply(operator.name, list(map(_wide, xs)), fields)]
        for output, result in zip(outputs, results, strict=True):
            assert result.shape == output.shape, operator
            known[output.name] = np.asarray(result).astype(DTYPES[output.dtype])
    return [known[name] for name in block.outputs]


def _wide(x):
    return x if x.dtype == bool else x.astype(np.int64 if x.dtype.kind in "iu" else np.float64)


def _apply(name, xs, fields):
    if name in _PLAIN:
        return np.asarray(_PLAIN[name](*xs))
    if name in _REDUCTIONS:
        return _REDUCTIONS[name](xs[0], fields["axis"], keepdims=name != "ARGMAX")
    return _WITH_FIELDS[name](*xs, **fields)


def _cast(x, dtype):
    if x.dtype.kind == "f" and dtype.kind == "i":
        assert not np.isnan(x).any()
        return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x


def _shift(name, x, amount):
    assert ((amount >= 0) & (amount < 8 * x.dtype.itemsize)).all()
    if name == "LOGICAL_RIGHT_SHIFT":
        x = x.view(f"u{x.dtype.itemsize}")
    return (np.left_shift if "LEFT" in name else np.right_shift)(x.astype(np.int64), amount)


def _rescale(x, multiplier, shift, input_zp, output_zp, *, rounding_mode, **fields):
    if fields.get("input_unsigned"):
        x, input_zp = x.view(np.uint8), input_zp.view(np.uint8)
    if fields.get("output_unsigned"):
        output_zp = output_zp.view(np.uint8)
    multiplier, shift = (
        _wide(a if fields.get("per_channel") else a[0]) for a in (multiplier, shift)
    )
    value, half = _wide(x) - int(input_zp[0]), 1 << (shift - 1)
    assert ((value >= -half) & (value < half)).all()
    if rounding_mode == "DOUBLE_ROUND":
        half = half + (shift > 31) * np.where(value < 0, -(2**30), 2**30)
    limits = np.iinfo(output_zp.dtype)
    return np.clip(((value * multiplier + half) >> shift) + output_zp[0], limits.min, limits.max)


def _clamp(x, *, min_val, max_val, **_):
    return np.clip(x, np.frombuffer(min_val, np.int8)[0], np.frombuffer(max_val, np.int8)[0])


def _divide(x, y):
    assert y.all()
    assert not ((x == -(2**31)) & (y == -1)).any()
    return np.trunc(x / y)


def _power(x, y):
    assert (np.isfinite(x) & np.isfinite(y) & (x >= 0) & ((x > 0) | (y > 0))).all()
    return x**y


def _rows(table, rows):
    assert ((rows >= 0) & (rows < table.shape[1])).all()
    return np.arange(len(table))[:, None], rows


def _scatter(table, rows, updates):
    assert all(len(set(own)) == len(own) for own in rows.tolist())
    table[_rows(table, rows)] = updates
    return table


def _taps(x, kernel, stride, pad, dilation, fill):
    """For each position in the kernel, the elements that it meets."""
    x = np.pad(x, [(0, 0), *np.reshape(pad, (-1, 2)), (0, 0)], constant_values=fill)
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, kernel, dilation, stride, x.shape[1:], strict=False)
        window = (slice(i * d, n - (k - 1 - i) * d, s) for i, k, d, s, n in axes)
        yield tap, x[:, *window]


def _convolve(x, weights, bias, input_zp, weight_zp, *, pad, stride, dilation, **_):
    x, weights = x - input_zp, weights - weight_zp
    taps = _taps(x, weights.shape[1:-1], stride, pad, dilation, 0)
    return bias + sum(part @ weights[:, *tap].T for tap, part in taps)


def _depthwise(x, weights, bias, input_zp, weight_zp, *, pad, stride, dilation, **_):
    x, weights = x - input_zp, weights - weight_zp
    taps = _taps(x, weights.shape[:2], stride, pad, dilation, 0)
    y = sum(part[..., None] * weights[tap] for tap, part in taps)
    return bias + y.reshape(*y.shape[:3], -1)


def _max_pool(x, *, kernel, stride, pad, **_):
    taps = _taps(x.astype(float), kernel, stride, pad, (1, 1), -np.inf)
    return np.max([part for _, part in taps], axis=0)


_SAME_NAME = """ABS ADD BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CEIL COS EQUAL EXP FLOOR
    GREATER GREATER_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM
    RECIPROCAL RESHAPE SIN TANH TILE"""
_PLAIN = {name: getattr(np, name.lower()) for name in _SAME_NAME.split()} | {
    "ERF": np.vectorize(math.erf),
    "GATHER": lambda table, rows: table[_rows(table, rows)],
    "IDENTITY": lambda x: x,
    "INTDIV": _divide,
    "MATMUL": lambda x, y, x_zp, y_zp: (x - x_zp) @ (y - y_zp),
    "MUL": lambda x, y, _: x * y,
    "PAD": lambda x, amounts, fill: np.pad(x, amounts.reshape(-1, 2), constant_values=fill[0]),
    "POW": _power,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SCATTER": _scatter,
    "SELECT": np.where,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "SLICE": lambda x, start, size: x[tuple(map(slice, start, start + size))],
    "SUB": np.subtract,
    "TABLE": lambda x, table: table[x + 128],
}
_REDUCTIONS = {
    "ARGMAX": np.argmax,
    "REDUCE_ALL": np.all,
    "REDUCE_ANY": np.any,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_PRODUCT": np.prod,
    "REDUCE_SUM": np.sum,
}
_WITH_FIELDS = {
    "CLAMP": _clamp,
    "CONCAT": lambda *xs, axis: np.concatenate(xs, axis),
    "CONV2D": _convolve,
    "CONV3D": _convolve,
    "DEPTHWISE_CONV2D": _depthwise,
    "MAX_POOL2D": _max_pool,
    "REVERSE": np.flip,
    "TRANSPOSE": lambda x, perms: x.transpose(perms),
}
