import jax
import jax.numpy as jnp
import optax
import pytest
from jax.nn import log_softmax, logsumexp, one_hot, softmax

from tests.checks.helpers import alarms, assert_clean, clean, f32, i32, pair, training

KIND = "wrong_axis"


def picked(scores, labels):
    return jnp.take_along_axis(scores, labels[..., None], -1)


SPELLINGS = {
    "picked": lambda z, y, axis: picked(log_softmax(z, axis), y),
    "logged later": lambda z, y, axis: jnp.log(picked(softmax(z, axis), y) + 1e-8),
    "by hand": lambda z, y, axis: picked(z - logsumexp(z, axis, keepdims=True), y),
    "one-hot": lambda z, y, axis: optax.smooth_labels(one_hot(y, 4), 0.1) * log_softmax(z, axis),
    "einsum": lambda z, y, axis: jnp.einsum("btc,btc->b", one_hot(y, 4), log_softmax(z, axis)),
    "flat": lambda z, y, axis: log_softmax(z, axis).reshape(16, 4)[jnp.arange(16), y.ravel()],
    "mapped": lambda z, y, axis: jax.vmap(jax.vmap(jnp.take))(log_softmax(z, axis), y),
    "divergence": lambda z, y, axis: optax.losses.kl_divergence(
        log_softmax(z, axis), y[..., None] * z
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_labels_in_any_spelling_at_equal_sizes(spelling):
    def loss(axis):
        return lambda w, x, y: SPELLINGS[spelling](x @ w, y, axis).mean()

    args = f32(5, 4), f32(4, 4, 5), i32(4, 4)
    assert_clean(loss(2), *args)
    (finding,) = alarms(loss(1), *args)
    assert finding.message.endswith("along axis 1 of f32[4,4,4], and is read along axis 2")


@pair(KIND, help="normalise along axis 1")
def test_soft_targets_with_a_softmax_over_the_batch(bug):
    def loss(w, x, targets):
        logp = log_softmax(x @ w, 0 if bug else 1)  # here
        return -(targets * logp).sum(1).mean()

    return jax.grad(loss), f32(5, 3), f32(6, 5), f32(6, 3)


@pair(KIND)
def test_attention_over_the_queries(bug):
    def attend(w, x):
        h = x @ w
        weights = softmax(h @ h.T, 0 if bug else 1)  # here
        return weights @ h

    return attend, f32(5, 3), f32(6, 5)


@pair(KIND)
def test_attention_over_the_heads(bug):
    def attend(w, x):
        h = (x @ w).reshape(5, 2, 3)
        weights = softmax(jnp.einsum("qhd,khd->hqk", h, h), 0 if bug else 2)  # here
        return jnp.einsum("hqk,khd->qhd", weights, h).reshape(5, 6) @ w

    return attend, f32(6, 6), f32(5, 6)


@pair(KIND)
def test_cross_attention_in_training(bug):
    def loss(w, x, memory):
        keys = memory @ w
        weights = softmax((x @ w) @ keys.T, 0 if bug else 1)  # here
        return jnp.mean((weights @ keys) ** 2)

    return training(loss, optax.sgd(0.1), f32(5, 3), f32(6, 5), f32(4, 5))


@pair(KIND)
def test_gates_over_the_batch(bug):
    def mix(router, x, outputs):
        gates = softmax(x @ router, 0 if bug else 1)  # here
        return jnp.sum(gates[..., None] * outputs, 1)

    return mix, f32(5, 3), f32(6, 5), f32(6, 3, 5)


@pair(KIND)
def test_pooling_over_one_score(bug):
    def pool(w, x):
        weights = softmax(x @ w, -1 if bug else 1)  # here
        return jnp.einsum("bt,btd->bd", weights[..., 0], x)

    return pool, f32(5, 1), f32(2, 6, 5)


@pair(KIND)
def test_cross_entropy_of_one_logit(bug):
    def loss(w, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()  # here

    return loss, f32(5, 1 if bug else 2), f32(6, 5), i32(6)


@pair(KIND)
def test_softmax_for_a_sigmoid(bug):
    def predict(w, x):
        return softmax(x @ w) if bug else jax.nn.sigmoid(x @ w)  # here

    return predict, f32(5, 1), f32(6, 5)


@pair(KIND)
def test_softmax_of_the_whole_array(bug):
    def loss(logits, labels):
        logp = log_softmax(logits, None if bug else 1)  # here
        return picked(logp, labels).mean()

    return loss, f32(6, 3), i32(6)


@pair(KIND)
def test_attention_by_hand_with_a_guarded_divisor(bug):
    def attend(w, x):
        scores = (x @ w) @ x.T
        powers = jnp.exp(scores - scores.max())
        weights = powers / (powers.sum(0 if bug else 1, keepdims=True) + 1e-9)  # here
        return weights @ x

    return attend, f32(4, 4), f32(5, 4)


@clean
def test_an_action_takes_its_whole_distribution():
    def loss(logits, actions, targets, advantages):
        actions = jnp.broadcast_to(actions[:, None, None], (6, 1, 5))
        taken = jnp.take_along_axis(log_softmax(logits), actions, 1)[:, 0]
        return (softmax(advantages, 0) * targets * taken).sum(1).mean()

    return jax.grad(loss), f32(6, 3, 5), i32(6), f32(6, 5), f32(6, 5)


@clean
def test_slot_attention_normalises_again():
    def update(w, x, slots):
        keys = x @ w
        before = softmax((slots @ w) @ keys.mT, 1) + 1e-8
        slots = (before / before.sum(2, keepdims=True)) @ keys
        after = softmax((slots @ w) @ keys.mT, 1)
        return after @ keys / (after.sum(2)[..., None] + 1e-8)

    return update, f32(4, 4), f32(2, 7, 4), f32(2, 3, 4)


@clean
def test_clusters_and_capsules():
    def pool(clusters, poses, x):
        votes = jnp.einsum("ijde,bie->bijd", poses, x)
        capsules = (softmax(votes.sum(-1), 2)[..., None] * votes).sum(1)
        return softmax(x @ clusters).mT @ x, capsules

    return pool, f32(4, 3), f32(7, 3, 2, 4), f32(2, 7, 4)


@clean
def test_markov_chain():
    def forward(transitions, belief, states):
        path = log_softmax(transitions, 1)[states[:-1], states[1:]]
        return belief @ softmax(transitions, 1), path

    return forward, f32(3, 3), f32(4, 3), i32(5)


@clean
def test_contrastive_loss_and_sinkhorn():
    def loss(w, x, others, labels):
        h = x @ w
        similarity = h @ (others @ w).T
        both = picked(log_softmax(similarity, 0) + log_softmax(similarity, 1), labels)
        plan = log_softmax(log_softmax(h @ h.T, 1), 0)
        return both, picked(log_softmax(similarity, 0), labels), jnp.exp(plan) @ h

    return loss, f32(4, 4), f32(5, 4), f32(5, 4), i32(5)


@clean
def test_positions_and_spans_are_no_classes():
    def loss(w, x, positions, labels, ends):
        masked = jnp.take_along_axis(log_softmax(x @ w), positions[..., None], 1)
        spans = jnp.take_along_axis(log_softmax(x @ w.T, 1), ends[:, None], 1)
        return picked(masked, labels).mean() + spans.mean()

    return loss, f32(3, 3), f32(2, 7, 3), i32(2, 5), i32(2, 5), i32(2, 3)


@clean
def test_one_key_one_component_and_one_expert():
    def model(w, router, x, context):
        attended = softmax((x @ w) @ (context @ w).T) @ context
        likelihood = logsumexp(log_softmax(x @ router) - (x @ router) ** 2, -1)
        return attended, likelihood, softmax(x @ router) * x

    return model, f32(4, 4), f32(4, 1), f32(7, 4), f32(1, 4)


@clean
def test_experts_choose_their_tokens():
    def route(router, x):
        gates = softmax(x @ router).T
        _, chosen = jax.lax.top_k(gates, 2)
        return jnp.take_along_axis(gates, chosen, 1)[..., None] * x[chosen], gates.mean(1)

    return route, f32(4, 3), f32(7, 4)


@pair(KIND, help="take the softmax over all the logits, and then pick the best")
def test_a_router_that_normalises_its_best_logit_alone(bug):
    def loss(router, experts, x):
        if bug:
            best, chosen = jax.lax.top_k(x @ router, 1)
            gate = softmax(best)  # here
        else:
            gate, chosen = jax.lax.top_k(softmax(x @ router), 1)
        return jnp.mean((gate * experts[chosen[:, 0]] * x) ** 2)

    return jax.grad(loss, (0, 1)), f32(5, 3), f32(3, 5), f32(4, 5)


@pair(KIND, help="normalise along axis 2")
def test_an_expectation_over_a_support(bug):
    def act(w, states):
        probabilities = softmax((states @ w).reshape(-1, 4, 51), 1 if bug else 2)  # here
        return (probabilities * jnp.linspace(-10, 10, 51)).sum(-1).argmax(-1)

    return act, f32(8, 204), f32(3, 8)


@clean
def test_heads_that_are_averaged_with_listed_weights():
    def predict(w, x):
        return softmax((x @ w).reshape(-1, 4, 3), 1) @ jnp.array([0.5, 0.3, 0.2])

    return predict, f32(8, 12), f32(5, 8)


@pair(KIND, help="normalise along axis 1")
def test_pooling_over_one_entry_before_a_classifier(bug):
    def loss(scorer, head, x, y):
        weights = softmax(x @ scorer, 2 if bug else 1)  # here
        logits = (weights * x).sum(1) @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return loss, f32(8, 1), f32(8, 4), f32(3, 5, 8), i32(3)


@pair(KIND, help="normalise along axis 1")
def test_dice_loss_with_channels_first(bug):
    def loss(kernel, images, y):
        p = softmax(jax.lax.conv(images, kernel, (1, 1), "SAME"), 3 if bug else 1)  # here
        wanted = one_hot(y, 5, axis=1)
        return -jnp.mean((p * wanted).sum((2, 3)) / (p.sum((2, 3)) + wanted.sum((2, 3)) + 1))

    return jax.grad(loss), f32(5, 3, 3, 3), f32(2, 3, 6, 7), i32(2, 6, 7)


@pair(KIND, help="normalise along axis 1")
def test_a_teachers_softmax_over_the_batch(bug):
    def step(w, x, teacher):
        def loss(w):
            targets = softmax(teacher, 0 if bug else 1)  # here
            return -(targets * log_softmax(x @ w)).sum(1).mean()

        return w - jax.grad(loss)(w)

    return step, f32(8, 5), f32(3, 8), f32(3, 5)


@pair(KIND, help="normalise along axis 1")
def test_the_log_weights_of_a_mixture(bug):
    def loss(w, x, y):
        log_weights = log_softmax(x @ w["gate"], 0 if bug else 1)  # here
        return -logsumexp(log_weights - (x @ w["mean"] - y[:, None]) ** 2, 1).mean()

    return jax.grad(loss), {"gate": f32(8, 4), "mean": f32(8, 4)}, f32(6, 8), f32(6)


@clean
def test_a_markov_chains_forward_step_sums_over_the_other_axis():
    def loss(transitions, belief, emissions):
        later = logsumexp(belief[:, None] + log_softmax(transitions, 1), 0)
        return -logsumexp(later + emissions)

    return jax.grad(loss), f32(4, 4), f32(4), f32(4)


@clean
def test_a_batch_of_markov_chains_whose_transitions_are_given():
    def forward(transitions, belief):
        return logsumexp(belief[:, :, None] + log_softmax(transitions, 2), 1)

    return forward, f32(3, 4, 4), f32(3, 4)


@pytest.mark.parametrize("axis", [None, 0])
def test_given_targets_and_a_mean_that_names_no_axis(axis):
    def loss(axis):
        def mean(w, x, targets):
            return -jnp.mean(targets * (x @ w - logsumexp(x @ w, axis, keepdims=True)))

        return mean

    def spelt_once(axis):
        return lambda w, x, targets: -jnp.mean(targets * log_softmax(x @ w, axis))

    args = f32(8, 4), f32(5, 8), f32(5, 4)
    for spelling in (loss, spelt_once):
        assert_clean(spelling(1), *args)
        assert [x.help for x in alarms(spelling(axis), *args)] == ["normalise along axis 1"]


CHOICES = {
    "argmax": lambda z, axis: softmax(z, axis).argmax(1),
    "top_k": lambda z, axis: jax.lax.top_k(softmax(z, axis), 2),
    "sample": lambda z, axis: jax.random.categorical(jax.random.key(0), log_softmax(z, axis)),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_class_is_chosen_after_a_softmax_over_the_batch(choice):
    def predict(axis):
        return lambda w, x: CHOICES[choice](x @ w, axis)

    assert_clean(predict(1), f32(8, 4), f32(5, 8))
    assert [x.kind for x in alarms(predict(0), f32(8, 4), f32(5, 8))] == [KIND]


@pair(KIND, help="sum with `keepdims=True`")
def test_a_square_softmax_without_keepdims(bug):
    def attend(w, x):
        scores = x @ w @ x.T
        powers = jnp.exp(scores - scores.max())
        weights = powers / powers.sum(-1, keepdims=not bug)  # here
        return weights @ x

    return attend, f32(8, 8), f32(5, 8)


@clean
def test_a_symmetric_kernel_has_equal_sums_both_ways():
    def walk(x, mass):
        kernel = jnp.exp(jnp.tanh(x @ x.T))
        return kernel / kernel.sum(1) @ mass

    return walk, f32(5, 8), f32(5)


@clean
def test_rows_that_are_normalised_as_columns_of_the_transpose():
    def attend(w, x):
        powers = jnp.exp(jnp.tanh(x @ w @ x.T))
        return (powers.T / powers.sum(1)).T @ x

    return attend, f32(8, 8), f32(5, 8)


@clean
def test_the_slot_of_each_token_after_a_softmax_over_tokens():
    return lambda w, x: softmax(x @ w, 1).argmax(2), f32(8, 4), f32(3, 25, 8)


@clean
def test_pooling_for_each_segment():
    def pooled(w, x, segments):
        return (softmax(x @ w, 0) * one_hot(segments, 4)).T @ x

    return pooled, f32(8, 4), f32(9, 8), i32(9)
