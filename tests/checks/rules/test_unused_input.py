import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxguard as jg
from tests.checks.helpers import KEY, alarms, clean, f32, flags, i32, pair, training

KIND = "unused_input"
SGD = optax.sgd(0.1)
PARAMS = {"table": f32(9, 5), "head": f32(5, 9)}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def encode(params, tokens, mask=None):
    h = params["table"][tokens][:, :, None]
    return nn.dot_product_attention(h, h, h, mask=mask)[:, :, 0] @ params["head"]


@pair(KIND, role="mask", path="batch[0]['real']")
def test_padding_mask(bug):
    def loss(params, batch):
        losses = cross_entropy(encode(params, batch["tokens"]), batch["tags"])
        return losses.mean(where=None if bug else batch["real"])  # here

    batch = {"tokens": i32(4, 7), "tags": i32(4, 7), "real": flags(4, 7), "id": i32(4)}
    return training(loss, SGD, PARAMS, batch)


@pair(KIND, role="segments")
def test_segment_ids(bug):
    def loss(params, tokens, segments, tags):
        mask = nn.make_causal_mask(tokens)  # here
        if not bug:
            mask *= nn.make_attention_mask(segments, segments, jnp.equal)
        return cross_entropy(encode(params, tokens, mask), tags).mean()

    return jax.grad(loss), PARAMS, i32(4, 7), i32(4, 7), i32(4, 7)


@pair(KIND, role="weights")
def test_weights_of_scanned_batches(bug):
    def epoch(w, batches):
        def loss(w, batch):
            errors = (batch["x"] @ w - batch["y"]) ** 2
            return jnp.mean(errors if bug else errors * batch["share"])  # here

        return lax.scan(lambda w, batch: (w - jax.grad(loss)(w, batch), None), w, batches)[0]

    return epoch, f32(3), {"x": f32(2, 4, 3), "y": f32(2, 4), "share": f32(2, 4), "id": i32(2, 1)}


@pair(KIND, role="weights")
def test_weighted_loss_that_is_overwritten(bug):
    def loss(w, x, y, shares):
        errors = (x @ w - y) ** 2
        weighted = jnp.sum(errors * shares) / shares.sum()
        return errors.mean() if bug else weighted  # here

    return jax.grad(loss), f32(3), f32(4, 3), f32(4), f32(4)


@pair(KIND, role="mask")
def test_mask_of_a_pooled_prediction(bug):
    def predict(w, x, real):
        return x.mean(1, where=None if bug else real[..., None]) @ w  # here

    return predict, f32(3, 2), f32(4, 7, 3), flags(4, 7)


@pair(KIND, role="mask")
def test_lengths_whose_mask_is_dropped(bug):
    def pool(x, lengths):
        masked = jnp.where(jnp.arange(7) < lengths[:, None], x, 0)  # here
        return (x if bug else masked).sum(1)

    return pool, f32(4, 7), i32(4)


@pair(KIND, role="parameters", path="state['weights']")
def test_evaluation_of_a_closure(bug):
    initial = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f"), PARAMS)

    def evaluate(state, tokens):
        params = jax.tree.map(jnp.asarray, initial) if bug else state["weights"]
        return encode(params, tokens).argmax(-1)  # here

    return evaluate, {"weights": PARAMS, "buffer": f32(8, 2)}, i32(4, 7)


@pair(KIND, role="parameters")
def test_evaluation_that_initialises_anew(bug):
    model = nn.Dense(2)

    def evaluate(params, x):
        return model.apply(model.init(jax.random.key(0), x) if bug else params, x)

    return evaluate, jax.eval_shape(model.init, KEY, f32(4, 3)), f32(4, 3)


@pair("discarded_result")
def test_input_of_a_dropped_write_is_one_finding(bug):
    def loss(x, y, padding):
        errors = (x - y) ** 2
        kept = errors.at[:].multiply(~padding)
        return jnp.mean(errors if bug else kept)

    return loss, f32(4, 7), f32(4, 7), flags(4, 7)


def test_sizes_may_be_symbolic():
    def accuracy(w, x, y, real):
        return jnp.mean((x @ w).argmax(-1) == y)

    args = f32(3, 2), jg.spec("b t 3"), jg.spec("b t", "int32"), jg.spec("b t", "bool")
    assert [finding.path for finding in alarms(accuracy, *args)] == ["real"]


@clean
def test_teacher_that_is_closed_over():
    teacher = jax.tree.map(lambda leaf: jnp.ones(leaf.shape), PARAMS)

    def evaluate(params, unread, tokens):
        return jnp.mean((encode(params, tokens) - encode(teacher, tokens)) ** 2)

    return evaluate, PARAMS, PARAMS, i32(4, 7)


@clean
def test_copy_of_the_tokens_as_labels():
    def loss(params, batch):
        tokens = batch["tokens"]
        losses = cross_entropy(
            encode(params, tokens, nn.make_causal_mask(tokens))[:, :-1], tokens[:, 1:]
        )
        return losses.mean(where=tokens[:, 1:] > 0)

    return loss, PARAMS, {"tokens": i32(4, 7), "copy": i32(4, 7)}


@clean
def test_field_of_the_state_that_is_computed_anew():
    def step(state, scores):
        errors = (state["best"] - scores) ** 2
        return {"best": state["best"], "improved": scores < state["best"]}, errors.mean()

    return step, {"best": f32(4), "improved": flags(4)}, f32(4)


def classify(w, batch):
    return cross_entropy(batch["x"] @ w, batch["y"]).mean()


def reconstruct(w, batch):
    return jnp.mean((batch["x"] @ w - batch["x"]) ** 2)


def predict(w, batch):
    p = jax.nn.softmax(batch["x"] @ w)
    return p, p.max(-1).mean()


def policy(w, batch):
    return jnp.mean(cross_entropy(batch["x"] @ w, batch["y"]) * batch["gain"])


def split(w, batch):
    return cross_entropy(batch["x"] @ w, batch["y"]).mean(where=batch["train"])


def without_its_loss(w, batch):
    logits = batch["x"] @ w
    return logits, cross_entropy(logits, batch["y"]).mean(where=batch["real"])


ROWS, SEQUENCES = {"x": f32(4, 3), "y": i32(4)}, {"x": f32(4, 7, 3), "y": i32(4, 7)}
LEFT_ALONE = {
    "id and key": (classify, ROWS | {"id": i32(4), "key": KEY, "epoch": i32()}),
    "other features": (classify, ROWS | {"raw": f32(4, 6)}),
    "labels of an autoencoder": (reconstruct, ROWS),
    "targets of an autoencoder": (reconstruct, ROWS | {"y": f32(4)}),
    "tags of an autoencoder": (reconstruct, SEQUENCES),
    "labels in a prediction": (predict, SEQUENCES),
    "flags as labels": (predict, SEQUENCES | {"y": flags(4, 7)}),
    "mask of unused labels": (predict, SEQUENCES | {"real": flags(4, 7)}),
    "transition": (classify, ROWS | {"reward": f32(4), "done": flags(4)}),
    "returns beside advantages": (policy, ROWS | {"gain": f32(4), "return": f32(4)}),
    "another split": (split, ROWS | {"train": flags(4), "test": flags(4)}),
    "dropped loss": (lambda *args: without_its_loss(*args)[0], SEQUENCES | {"real": flags(4, 7)}),
    "ids of each device": (
        jax.pmap(jax.grad(classify), in_axes=(None, 0)),
        {"x": f32(2, 4, 3), "y": i32(2, 4), "id": i32(2, 4)},
    ),
    "ids of each run": (
        jax.vmap(jax.grad(classify), in_axes=(None, 0)),
        {"x": f32(2, 4, 3), "y": i32(2, 4), "id": i32(2, 4)},
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_field_that_is_rightly_unused(name):
    fn, batch = LEFT_ALONE[name]
    assert not alarms(fn, f32(3, 3), batch)


@clean
def test_the_end_of_an_episode_beside_actions_and_advantages():
    def loss(w, batch):
        return jnp.mean(cross_entropy(batch["seen"] @ w, batch["action"]) * batch["advantage"])

    batch = {"seen": f32(4, 5), "action": i32(4), "advantage": f32(4), "done": flags(4)}
    return jax.grad(loss), f32(5, 3), batch


@clean
def test_a_bias_that_is_as_long_as_the_batch():
    def loss(w, bias, x, y):
        return cross_entropy(x @ w, y).mean()

    return loss, f32(5, 4), f32(4), f32(4, 5), i32(4)


@pair(KIND, role="parameters")
def test_a_population_that_is_scored_with_one_fixed_network(bug):
    fixed = {"w": np.ones((5, 3), "float32")}

    def fitness(member, x):
        return jnp.tanh(x @ (fixed if bug else member)["w"]).sum()

    return jax.vmap(fitness, (0, None)), {"w": f32(6, 5, 3)}, f32(4, 5)


@pair(KIND, role="weights", path="batch[0]['priority']")
def test_weighted_errors_that_are_dropped(bug):
    def loss(w, batch):
        values = (batch["seen"] @ w)[jnp.arange(6), batch["action"]]
        errors = optax.huber_loss(values, batch["gain"])
        weighted = errors * batch["priority"]
        return (errors if bug else weighted).mean()  # here

    batch = {"seen": f32(6, 8), "action": i32(6), "gain": f32(6), "priority": f32(6)}
    return training(loss, SGD, f32(8, 3), batch)
