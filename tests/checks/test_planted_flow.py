"""Unused inputs, discarded results and unsafe values, planted in the step of whole models."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from tests.checks.helpers import KEY, alarms, flags, i32
from tests.integration.helpers import example

TX = optax.adamw(1e-3)
TOKENS = i32(4, 6)
FAULTS = {
    "none": [],
    "mask": ["unused_input"],
    "moments": ["discarded_result"],
    "clipping": ["discarded_result"],
    "log": ["unsafe_value"],
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        h += nn.SelfAttention(2)(nn.LayerNorm()(h), mask=nn.make_causal_mask(h[..., 0]))
        return h + nn.Dense(8)(nn.BatchNorm(False)(nn.Dense(9)(h))), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        layers = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True},
            length=3,
        )
        return nn.Dense(11)(layers()(nn.Embed(11, 8)(tokens), None)[0])


def stack():
    def apply(params, stats, tokens):
        variables = {"params": params, "batch_stats": stats}
        logits, new = Stack().apply(variables, tokens, mutable="batch_stats")
        return logits, new["batch_stats"]

    variables = jax.eval_shape(Stack().init, KEY, TOKENS)
    return apply, variables["params"], variables["batch_stats"]


def transformer():
    gpt2 = example("gpt2")
    config = gpt2.Config(11, 6, 8, 2, 1, 1e-5, 0)
    params = gpt2.random_params(config)
    return (lambda params, stats, tokens: (gpt2.logits(params, tokens, config), stats)), params, {}


def kinds(model, fault):
    apply, params, stats = model()

    def loss(params, stats, batch):
        logits, stats = apply(params, stats, batch["inputs"])
        logs = jnp.log(nn.softmax(logits)) if fault == "log" else nn.log_softmax(logits)
        losses = -jnp.take_along_axis(logs, batch["targets"][..., None], -1)[..., 0]
        return losses.mean(where=None if fault == "mask" else batch["mask"]), stats

    def step(params, stats, moments, batch):
        grads, new_stats = jax.grad(loss, has_aux=True)(params, stats, batch)
        clipped, _ = optax.clip_by_global_norm(1).update(grads, optax.EmptyState())
        updates, new_moments = TX.update(grads if fault == "clipping" else clipped, moments, params)
        return (
            optax.apply_updates(params, updates),
            stats if fault == "statistics" else new_stats,
            moments if fault == "moments" else new_moments,
        )

    batch = {"inputs": TOKENS, "targets": TOKENS, "mask": flags(4, 6), "id": i32(4)}
    found = alarms(step, params, stats, jax.eval_shape(TX.init, params), batch)
    return [finding.kind for finding in found]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("model", [transformer, stack])
def test_each_fault_is_one_finding(model, fault):
    assert kinds(model, fault) == FAULTS[fault]


def test_statistics_of_a_scanned_stack():
    assert kinds(stack, "statistics") == ["discarded_result"]
