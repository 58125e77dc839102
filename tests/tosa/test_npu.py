"""Models that qwix has quantized, and what Arm's Vela makes of the files."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxguard as jg
from benchmarks import arm, bench_npu
from tests.tosa.comparing import assert_runs_to, integers, normal, operators

needs_vela = pytest.mark.skipif(not arm.HAS_VELA, reason="ethos-u-vela is not installed")
X = normal(1, 4, 4, 2)
pytestmark = pytest.mark.filterwarnings("ignore:'VariableState' was removed")  # In qwix.


@pytest.fixture
def qwix():
    return pytest.importorskip("qwix", exc_type=ImportError)  # It needs NNX, which lags JAX.


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(2, (3, 3))(x))
        return jnp.mean(nn.relu(x + nn.Conv(2, (3, 3))(x)), (1, 2))


def random_parameters(model, x):
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x)["params"])
    values = [normal(*leaf.shape, seed=seed) for seed, leaf in enumerate(leaves)]
    scaled = [each / np.float32(np.sqrt(each.size / each.shape[-1] + 9)) for each in values]
    return structure.unflatten(jax.device_put(scaled))


def quantized_by(qwix, mode, **settings):
    model, x = Residual(), jnp.asarray(X)
    params = {"params": random_parameters(model, x)}
    rules = [qwix.QtRule(weight_qtype="int8", act_qtype="int8", **settings)]
    training = qwix.quantize_model(model, qwix.QtProvider(rules))
    stats = training.apply(params, x, mutable="quant_stats")[1]
    if mode == "training":
        return lambda x: training.apply(params | stats, x)
    serving = qwix.quantize_model(model, qwix.PtqProvider(rules))
    abstract = jax.eval_shape(serving.init, jax.random.key(0), x)["params"]
    weights = qwix.quantize_params(params["params"], abstract, stats.get("quant_stats", {}))
    return lambda x: serving.apply({"params": weights}, x)


@pytest.mark.parametrize("mode", ["ptq", "training"])
def test_a_statically_quantized_model_needs_only_the_integer_profile(qwix, mode):
    fn = quantized_by(qwix, mode, act_static_scale=True, act_calibration_method="minmax")
    exported = jg.tosa.export_quantized(fn, X)
    assert jg.tosa.validate(exported.data, "PRO-INT").ok
    assert operators(exported.data).count("CONV2D") == 2
    codes = exported.inputs[0].quantize(X)
    [result] = map(np.asarray, exported.simulate(codes))
    assert_runs_to(exported.data, [codes], [result])
    expected = jax.jit(fn)(X)
    tolerance = 0.02 * np.abs(expected).max()
    np.testing.assert_allclose(exported.outputs[0].dequantize(result), expected, atol=tolerance)


def test_scales_that_follow_the_input_are_refused(qwix):
    with pytest.raises(jg.GuardError, match="act_static_scale=True"):
        jg.tosa.export_quantized(quantized_by(qwix, "ptq"), X)


@needs_vela
def test_vela_counts_as_few_cycles_as_for_a_graph_written_by_hand():
    by_hand = bench_npu.compiled(bench_npu.by_hand())
    for data in (bench_npu.with_rescale(), bench_npu.with_floats()):
        compiled = bench_npu.compiled(data)
        assert compiled.cpu_operators == 0
        assert compiled.cycles <= 1.1 * by_hand.cycles


@needs_vela
def test_the_examples_resnet_goes_to_the_npu_whole(qwix):
    from examples import resnet18_to_npu as example

    model, pixels = example.ResNet18((4,), 4), integers(0, 256, 1, 16, 16, 3, dtype=np.uint8)
    fn = example.quantized(model, random_parameters(model, example.normalized(pixels)), [pixels])
    exported = jg.tosa.export_quantized(fn, pixels)
    assert_runs_to(exported.data, [pixels], list(map(np.asarray, exported.simulate(pixels))))
    assert bench_npu.compiled(exported.data).cpu_operators == 0
    # Only the two residual connections add in 32 bits, and Vela fuses those.
    assert operators(exported.data).count("ADD") == 2
