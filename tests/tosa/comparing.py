"""Holding an exported function against JAX."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import arm
from jaxguard import tosa
from jaxguard.tosa._format.reader import read_graph
from tests.tosa.numpy_tosa import run_in_numpy


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def operators(data):
    """The names of those that compute something, in order."""
    names = (operator.name for operator in read_graph(data).regions[0].blocks[0].operators)
    return [name for name in names if name not in ("CONST", "CONST_SHAPE", "IDENTITY", "RESHAPE")]


def assert_matches_jax(fn, *args, rtol=1e-5, atol=1e-5, target=None):
    """The file is valid, and gives JAX's results in NumPy and in Arm's reference model."""
    data = tosa.export(fn, *args, target=target)
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU multiplies matrices less precisely.
        expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(fn)(*args))]
    assert_runs_to(data, jax.tree.leaves(args), expected, rtol, atol)
    return data


def assert_runs_to(data, inputs, expected, rtol=0, atol=0):
    assert tosa.validate(data).findings == ()
    runs = {"NumPy": run_in_numpy(data, inputs)}
    if arm.HOME:
        with tempfile.TemporaryDirectory() as folder:
            runs["the reference model"] = arm.run_reference_model(data, inputs, Path(folder))
    for runner, results in runs.items():
        for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            # A .npy file does not know bfloat16.
            result = result.view(jnp.bfloat16) if result.dtype == "V2" else result
            result = result.view(np.uint8) if wanted.dtype == np.uint8 else result
            where = f"result {index} in {runner}"
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(result, wanted, err_msg=where)
            else:
                result, wanted = result.astype(float), wanted.astype(float)
                np.testing.assert_allclose(result, wanted, rtol, atol, err_msg=where)
