"""`jg.probe`: each experiment on faults of its kind, and on right programs that look like them."""

import json
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxguard as jg

B, T, V, D = 3, 6, 7, 4
RANDOM = np.random.default_rng(0)
SHAPES = {"embed": (V, D), "mix": (D, D), "head": (D, V)}
PARAMS = {name: RANDOM.normal(0, 0.5, shape).astype("float32") for name, shape in SHAPES.items()}
TOKENS = RANDOM.integers(1, V, (B, T + 1), "int32")
REAL = np.arange(T) < np.array([[6], [2], [4]])
PADDED = TOKENS[:, 1:] * REAL
X, Y = RANDOM.normal(size=(8, D)).astype("float32"), np.arange(8, dtype="int32") % V
SEQUENCES = RANDOM.normal(size=(B, T, D)).astype("float32")


@pytest.fixture(autouse=True, scope="module")
def _quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def only(kind, fn, *args):
    """The findings of one experiment, and how it ended."""
    others = [other for other in jg.ProbeKind if other != kind]
    report = jg.probe(fn, *args, ignore=others, progress=False)
    (experiment,) = (each for each in report.experiments if each.kind == kind)
    return report.findings, experiment


def found(kind, text, fn, *args):
    """The one finding, which must lie on a line that holds `text`."""
    (finding,), experiment = only(kind, fn, *args)
    assert (finding.kind, finding.severity, experiment.outcome) == (kind, "warning", "found")
    assert text in linecache.getline(finding.source.file, finding.source.line)
    return finding


def quiet(kind, fn, *args):
    findings, experiment = only(kind, fn, *args)
    assert not findings
    return experiment.outcome


def entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def attend(params, hidden, allowed):
    scores = hidden @ params["mix"] @ hidden.mT
    return hidden + jax.nn.softmax(jnp.where(allowed, scores, -1e9)) @ hidden


def masked_loss(params, inputs, labels, allowed, weights):
    logits = attend(params, params["embed"][inputs], allowed) @ params["head"]
    return jnp.sum(entropy(logits, labels) * weights) / weights.sum()


class TestLabelLeak:
    INPUTS, LABELS, ALL = TOKENS[:, :-1], TOKENS[:, 1:], np.ones((B, T), "float32")

    def test_a_mask_that_is_data_behind_a_head_of_zeros(self):
        params = PARAMS | {"head": np.zeros((D, V), "float32")}
        args = params, self.INPUTS, self.LABELS, np.tri(T, k=1, dtype=bool), self.ALL
        assert found("label_leak", "where(allowed", masked_loss, *args).path == "inputs"

    def test_the_leak_is_placed_after_attention_that_is_right(self):
        def loss(params, tokens):
            hidden = attend(params, params["embed"][tokens[:, :-1]], jnp.tri(T, dtype=bool))
            hidden = hidden - hidden.mean(1, keepdims=True)
            return entropy(hidden @ params["head"], tokens[:, 1:]).mean()

        found("label_leak", "hidden.mean(1", loss, PARAMS, TOKENS)

    def test_labels_that_are_not_shifted(self):
        args = PARAMS, self.INPUTS, self.INPUTS.copy(), np.tri(T, dtype=bool), self.ALL
        assert "shift" in found("label_leak", "take_along_axis", masked_loss, *args).help

    def test_labels_that_are_shifted_the_wrong_way(self):
        args = PARAMS, self.LABELS, self.INPUTS, np.tri(T, dtype=bool), self.ALL
        assert "other way" in found("label_leak", "take_along_axis", masked_loss, *args).help

    def test_a_model_that_runs_backwards_predicts_earlier_tokens(self):
        args = PARAMS, self.LABELS, self.INPUTS, np.tri(T, dtype=bool).T, self.ALL
        assert quiet("label_leak", masked_loss, *args) == "passed"

    def test_labels_that_arrive_as_one_hot_rows(self):
        def loss(params, inputs, labels, allowed):
            logits = attend(params, params["embed"][inputs], allowed) @ params["head"]
            return optax.softmax_cross_entropy(logits, labels).mean()

        args = loss, PARAMS, self.INPUTS, np.eye(V, dtype="float32")[self.LABELS]
        found("label_leak", "where(allowed", *args, np.tri(T, k=1, dtype=bool))
        assert quiet("label_leak", *args, np.tri(T, dtype=bool)) == "passed"

    def test_bits_that_are_given_as_floats(self):
        def loss(w, bits):
            return optax.sigmoid_binary_cross_entropy(bits @ w, bits).mean()

        bits, w = (X > 0).astype("float32"), PARAMS["mix"]
        found("label_leak", "sigmoid_binary", loss, np.triu(w), bits)
        assert quiet("label_leak", loss, w, bits) == "passed"

    def test_a_forecast_from_a_window_that_is_centred(self):
        def loss(w, x, y):
            padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
            window = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
            return jnp.mean((window @ w - y) ** 2)

        found("label_leak", "window =", loss, PARAMS["mix"], SEQUENCES[:, :-1], SEQUENCES[:, 1:])

    def test_a_prefix_that_is_not_scored_may_read_its_labels(self):
        allowed = np.tri(T, dtype=bool) | (np.arange(T) < 3)
        args = PARAMS, self.INPUTS, self.LABELS, allowed, self.ALL * (np.arange(T) >= 2)
        assert quiet("label_leak", masked_loss, *args) == "passed"

    def test_an_autoencoder_may_read_its_labels(self):
        args = PARAMS, self.INPUTS, self.INPUTS.copy(), np.ones((T, T), bool), self.ALL
        assert quiet("label_leak", masked_loss, *args) == "passed"


class TestPaddingLeak:
    @staticmethod
    def classify(params, tokens, pools_all):
        real = tokens != 0
        hidden = attend(params, params["embed"][tokens], real[:, None])
        pooled = hidden.sum(1) if pools_all else jnp.sum(hidden * real[..., None], 1)
        return entropy(pooled @ params["head"], Y[:B]).mean()

    def test_attention_that_is_given_no_mask(self):
        args = PARAMS, PADDED, PADDED[::-1], np.True_, REAL
        assert found("padding_leak", "scores =", masked_loss, *args).path == "inputs"

    def test_a_sum_is_blamed_and_not_the_attention_before_it(self):
        found("padding_leak", "pooled =", lambda p, x: self.classify(p, x, True), PARAMS, PADDED)

    def test_a_mask_that_comes_from_the_tokens_is_held(self):
        gradient = jax.grad(lambda p, x: self.classify(p, x, False))
        assert quiet("padding_leak", gradient, PARAMS, PADDED) == "passed"

    def test_padding_on_the_left_whose_mask_comes_from_the_inputs(self):
        def loss(params, tokens):
            inputs, labels = tokens[:, :-1], tokens[:, 1:]
            return masked_loss(params, inputs, labels, np.tri(T - 1, dtype=bool), inputs != 0)

        found("padding_leak", "scores =", loss, PARAMS, PADDED[:, ::-1])

    def test_a_black_and_white_image_is_no_mask_of_itself(self):
        def loss(w, boards):
            return jnp.mean((boards.reshape(B, -1) @ w) ** 2)

        boards = np.zeros((B, T, D), "float32")
        boards[range(B), [0, 2, 3], [1, 0, 2]] = 1
        assert quiet("padding_leak", loss, SEQUENCES[0].reshape(-1, 1), boards) == "not_applicable"

    def test_a_prompt_is_no_padding(self):
        args = PARAMS, TOKENS[:, :-1], TOKENS[:, 1:], np.tri(T, dtype=bool), REAL[:, ::-1]
        assert quiet("padding_leak", masked_loss, *args) == "not_applicable"


class TestExampleMixing:
    def test_a_maximum_over_the_batch(self):
        def predict(params, x):
            scale = abs(x).max()
            return x / scale @ params["head"]

        found("example_mixing", "scale =", predict, PARAMS, X)

    def test_a_reshape_for_a_transpose(self):
        def predict(params, x):
            by_time = (x @ params["mix"]).swapaxes(0, 1)
            by_example = by_time.reshape(B, T, D)
            return by_example.mean(1)

        found("example_mixing", "reshape", predict, PARAMS, SEQUENCES)

    def test_a_scan_over_the_batch_in_a_bare_loss(self):
        def loss(params, x, y):
            _, states = lax.scan(
                lambda h, row: (h @ params["mix"] + row,) * 2, jnp.zeros((T, D)), x
            )
            return entropy(states[:, -1] @ params["head"], y).mean()

        found("example_mixing", "+ row", loss, PARAMS, SEQUENCES, Y[:B])

    def test_a_roll_that_is_given_no_axis(self):
        def predict(params, x):
            return (x + jnp.roll(x, D)) @ params["head"]

        found("example_mixing", "jnp.roll", predict, PARAMS, SEQUENCES)

    @pytest.mark.parametrize(
        ("predict", "outcome"),
        [
            (lambda p, x: jax.nn.softmax(x @ p["head"] - x.max()), "passed"),
            (lambda p, x: attend(p, x - x.mean(0), True), "not_applicable"),
            (lambda p, x: jax.nn.softmax(x @ p["mix"] @ p["mix"][0]), "not_applicable"),
            (lambda p, x: ((x - x.mean(0)) @ p["head"], x.mean(0)), "not_applicable"),
        ],
        ids=["a shift that cancels", "one sequence", "candidates", "returned statistics"],
    )
    def test_what_may_mix(self, predict, outcome):
        assert quiet("example_mixing", predict, PARAMS, X) == outcome


def with_rule(fn, backward):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (fn(x), x), lambda x, g: (backward(x, g),))
    return custom


class TestWrongGradient:
    def test_a_wrong_rule_beside_a_deliberate_one_in_a_cached_trace(self):
        cube = jax.custom_jvp(lambda x: x**3)

        @cube.defjvp
        def rule(primals, tangents):
            (x,), (dx,) = primals, tangents
            return x**3, 2 * x**2 * dx

        reverse = with_rule(lambda x: x, lambda _, g: -g)
        step = jax.jit(jax.grad(lambda x: reverse(lax.map(jax.vmap(cube), x)).sum()))
        step.trace(X)
        finding = found("wrong_gradient", "2 * x**2", step, X)
        assert finding.size == pytest.approx(1 / 3, 1e-3)

    def test_a_rule_that_forgets_its_cotangent(self):
        sine = with_rule(lambda x: jnp.sin(x), lambda x, _: jnp.cos(x))
        (finding,), _ = only("wrong_gradient", jax.grad(lambda x: sine(x).mean()), X)
        assert finding.size > 1

    @pytest.mark.parametrize(
        ("fn", "backward"),
        [
            (jnp.sin, lambda x, g: g * jnp.cos(x)),
            (jnp.round, lambda _, g: g),
            (jnp.sin, lambda x, g: jnp.clip(g * jnp.cos(x), -1, 1)),
            (jnp.exp, lambda x, g: g * jnp.exp(jnp.clip(x, -1, 1))),
            (lambda x: jnp.maximum(x * (X > 0), 0), lambda x, g: g * (X > 0)),
        ],
        ids=["right", "straight through", "clipped", "bounded", "on a kink"],
    )
    def test_rules_that_are_meant(self, fn, backward):
        assert quiet("wrong_gradient", lambda x: with_rule(lambda x: fn(x), backward)(x), X) != (
            "failed"
        )


class TestPrecisionLoss:
    def test_the_rounding_is_blamed_and_the_size_is_what_numpy_gives(self):
        def rotate(places):
            angles = places.astype(jnp.bfloat16)
            return jnp.cos(angles)

        places = np.arange(600, 700, dtype="float32")
        got, true = np.cos(places.astype(jnp.bfloat16).astype(float)), np.cos(places)
        finding = found("precision_loss", "angles =", rotate, places)
        assert finding.size == pytest.approx(
            np.linalg.norm(got - true) / np.linalg.norm(true), 0.01
        )

    @staticmethod
    def scaled(scale):
        def loss(w):
            return scale * jnp.sum((X.astype("float16") @ w.astype("float16")).astype("float32"))

        return jax.grad(loss)

    def test_gradients_that_underflow(self):
        finding = found("precision_loss", "scale *", self.scaled(1e-8), PARAMS["mix"])
        assert "underflows" in finding.message

    def test_plain_rounding_passes(self):
        assert quiet("precision_loss", self.scaled(1), PARAMS["mix"]) == "passed"

    def test_an_update_that_is_rounded_away(self):
        large = (1 + abs(PARAMS["mix"])).astype(jnp.bfloat16)
        args = training(optax.chain(optax.scale_by_sign(), optax.scale(-1e-4)), w=large)
        assert found("precision_loss", "w + updates", *args).size == 1

    def test_a_small_rate_moves_small_weights(self):
        small = (PARAMS["mix"] / 1000).astype(jnp.bfloat16)
        args = training(optax.chain(optax.scale_by_sign(), optax.scale(-1e-4)), w=small)
        assert quiet("precision_loss", *args) == "passed"

    def test_a_compensated_sum_keeps_its_rounding_error_on_purpose(self):
        def add(total, term):
            new = total + term
            return new, (new - total) - term

        total, term = ((100 + X).astype(jnp.bfloat16), X.astype(jnp.bfloat16))
        assert quiet("precision_loss", add, total, term) == "passed"


def squared_error(w, x=X, y=X[:, ::-1]):
    return jnp.mean((x @ w - y) ** 2)


def training(tx, loss=squared_error, w=PARAMS["mix"]):
    def step(w, state):
        updates, state = tx.update(jax.grad(loss)(w), state, w)
        return w + updates, state

    return step, w, tx.init(w)


class TestNotLearning:
    def test_a_wrong_sign(self):
        finding = found("not_learning", "w + updates", *training(optax.scale(0.01)))
        assert "uphill" in finding.notes[0]

    def test_a_gradient_that_is_cut_off_though_decay_lowers_the_loss(self):
        def loss(w):
            rounded = jnp.round(8 * w) / 8
            return squared_error(rounded)

        found("not_learning", "rounded =", *training(optax.adamw(0.1, weight_decay=0.5), loss))

    def test_a_loss_that_reads_the_outer_parameters(self):
        def step(w):
            return w - 0.1 * jax.grad(lambda _: squared_error(w))(w)

        assert "outer variable" in found("not_learning", "x @ w", step, PARAMS["mix"]).help

    def test_an_optimizer_that_freezes_everything(self):
        found("not_learning", "w + updates", *training(optax.set_to_zero()))

    def test_a_teacher_may_move_while_the_gradients_are_returned(self):
        def step(w, teacher):
            gradient = jax.grad(squared_error)(w, X, X @ teacher)
            return gradient, teacher + 0.01 * (w - teacher)

        assert quiet("not_learning", step, PARAMS["mix"], PARAMS["mix"].T) == "not_applicable"

    def test_a_count_that_does_not_advance(self):
        def step(state):
            rate = jnp.minimum(state["count"] / 100, 0.1)
            return state | {"w": state["w"] - rate * jax.grad(squared_error)(state["w"])}

        finding = found("not_learning", "rate =", step, {"w": PARAMS["mix"], "count": 0})
        assert (finding.path, finding.size) == ("state['count']", 0)

    @pytest.mark.parametrize(
        "tx",
        [optax.sgd(lambda n: 0.1 * (n >= 5000)), optax.MultiSteps(optax.sgd(0.1), 500)],
        ids=["a late start", "a long window"],
    )
    def test_counters_are_put_forward(self, tx):
        assert quiet("not_learning", *training(tx)) == "passed"

    def test_the_loss_is_found_behind_a_mapped_loop_and_before_a_metric(self):
        def score(w, row):
            (_, total), _ = lax.scan(
                lambda c, _: ((c[0] @ w, c[1] - c[0].var()), 0), (row, 0.0), length=2
            )
            return total

        def loss(w):
            mean = jax.vmap(score, (None, 0))(w, X).mean()
            return -mean, 3 * mean

        def step(w):
            return w - 0.01 * jax.grad(loss, has_aux=True)(w)[0]

        assert quiet("not_learning", step, PARAMS["mix"]) == "passed"

    def test_a_step_at_its_optimum(self):
        best = np.linalg.lstsq(X, X**2)[0]
        args = training(optax.sgd(0.0), lambda w: squared_error(w, y=X**2), best)
        assert quiet("not_learning", *args) == "not_applicable"

    def test_a_dummy_batch_of_zeros_teaches_nothing(self):
        def step(w, x):
            return w - jax.grad(squared_error)(w, x)

        assert quiet("not_learning", step, PARAMS["mix"], 0 * X) == "not_applicable"

    def test_a_likelihood_is_meant_to_rise(self):
        args = training(optax.scale(0.01), lambda w: -squared_error(w))
        assert quiet("not_learning", *args) == "not_applicable"


def test_a_probe_repeats_itself_and_leaves_no_trace(capsys):
    calls, seen = [], jax.new_ref(jnp.zeros(()))

    def step(w, x):
        jax.debug.callback(calls.append, w)
        io_callback(calls.append, None, w)
        seen[...] += 1
        return w + 0.01 * jax.grad(squared_error)(w, x)

    step, w = jax.jit(step, donate_argnums=0), jnp.asarray(PARAMS["mix"])
    first = jg.probe(step, w, X)
    assert "6/6, not_learning" in capsys.readouterr().err
    assert first == jg.probe(step, w, X, progress=False)
    assert (calls, seen[...], capsys.readouterr().err) == ([], 0, "")
    np.testing.assert_array_equal(w, PARAMS["mix"])

    data = json.loads(first.to_json())
    assert [each["outcome"] for each in data["experiments"]] == ["not_applicable"] * 5 + ["found"]
    assert data["findings"][0]["size"] > 1
    assert "precision_loss: did not apply (it computes nothing in fewer than 32 bits)" in str(first)


def test_a_loss_that_needs_a_callback_is_not_judged_by_zeros():
    def loss(w):
        return squared_error(w, jax.pure_callback(np.copy, jax.typeof(X), X))

    _, experiment = only("not_learning", *training(optax.sgd(0.1), loss))
    assert "callback" in experiment.detail


def test_a_comment_silences_a_finding():
    def step(w):
        return w + jax.grad(squared_error)(w) / 100  # jaxguard: ignore[not_learning]

    assert quiet("not_learning", step, PARAMS["mix"]) == "found"


def test_shapes_are_refused():
    with pytest.raises(TypeError, match="real arrays, but x is a ShapeDtypeStruct"):
        jg.probe(lambda x: x, jax.ShapeDtypeStruct((2,), "float32"))
