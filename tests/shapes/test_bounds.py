import functools
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxguard as jg

T = 8
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(T, T)).astype("float32")  # Time is as long as the width, on purpose.
W = RANDOM.normal(size=(T, T)).astype("float32")
LENGTH = 5


def real(n):
    return (jnp.arange(T) < n)[:, None]


def masked(x, n):
    return jnp.where(real(n), x, 0)


def attend(x, n, keys_masked):
    scores = (x @ W) @ x.T / jnp.sqrt(T)
    return jax.nn.softmax(keys_masked(scores, real(n).T), axis=-1) @ x


def recur(x):
    return lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, jnp.zeros(T), x)[1]


def cross_entropy(x):
    return optax.softmax_cross_entropy_with_integer_labels(x, jnp.arange(T))


def renormalised(p):
    return p / jnp.where(p.sum(0) > 0, p.sum(0) + 1e-9, 1)


WRONG = {
    "mean": lambda x, n: x.mean(0),
    "mean of all": lambda x, n: jnp.mean(jnp.tanh(x) ** 2),
    "var": lambda x, n: x.var(0),
    "std": lambda x, n: x.std(0, ddof=1),
    "standardize": lambda x, n: jax.nn.standardize(x, axis=0)[0],
    "unmasked sum by length": lambda x, n: x.sum(0) / n,
    "masked mean": lambda x, n: masked(x, n).mean(0),
    "masked sum by bound": lambda x, n: (x * real(n)).sum(0) / x.shape[0],
    "sum by reciprocal": lambda x, n: x.sum(0) * (1 / T),
    "sum of all by reciprocal": lambda x, n: x[:, :3].sum() * (1 / len(x)),
    "masked sum by reciprocal": lambda x, n: 1 / len(x) * masked(x, n).sum(0),
    "by rounded reciprocal": lambda x, n: masked(x, n)[1:].astype("bfloat16").sum(0) * (1 / 7),
    "sum by one less": lambda x, n: x.sum(0) / (len(x) - 1),
    "masked sum by one less": lambda x, n: masked(x, n).sum(0) / (len(x) - 1),
    "by guarded bound": lambda x, n: masked(x, n).sum(0) / jnp.maximum(len(x), 1),
    "by bound and epsilon": lambda x, n: masked(x, n).sum(0) / (len(x) + 1e-4),
    "by batch and bound": lambda x, n: masked(x, n)[:, :6].reshape(T, 2, 3).sum() / (2 * T),
    "by jnp.reciprocal": lambda x, n: masked(x, n).sum(0) * jnp.reciprocal(float(T)),
    "by a count of ones": lambda x, n: masked(x, n).sum(0) / jnp.ones_like(x).sum(0),
    "unmasked by reciprocal length": lambda x, n: x.sum(0) * (1 / n),
    "softmax by reciprocal": lambda x, n: jnp.exp(x) * jnp.reciprocal(jnp.exp(x).sum(0)),
    "median": lambda x, n: jnp.median(x, 0),
    "percentile of zeroed": lambda x, n: jnp.percentile(masked(x, n), 90),
    "nanmedian": lambda x, n: jnp.nanmedian(x, 0, keepdims=True),
    "nanmean": lambda x, n: jnp.nanmean(x, 0),
    "nanstd": lambda x, n: jnp.nanstd(x),
    "softmax, then masked": lambda x, n: masked(jax.nn.softmax(x, 0), n),
    "softmax, then normalised": lambda x, n: renormalised(jax.nn.softmax(x, 0)),
    "normalised over width": lambda x, n: renormalised(masked(jax.nn.softmax(x, 0), n).T),
    "mask undone by a bias": lambda x, n: (masked(x, n) @ W + x).sum(0) / n,
    "threshold is no mask": lambda x, n: jnp.where(x > 0, x, 0).sum(0) / n,
    "softmax": lambda x, n: jax.nn.softmax(x, axis=0)[0],
    "softmax of zeroed": lambda x, n: jax.nn.softmax(x * real(n), axis=0)[0],
    "log_softmax": lambda x, n: jax.nn.log_softmax(x, axis=0)[0],
    "logsumexp": lambda x, n: jax.nn.logsumexp(x, axis=0),
    "norm": lambda x, n: jnp.linalg.norm(x),
    "l1 norm": lambda x, n: jnp.linalg.norm(x[:, 0], 1),
    "vector norm": lambda x, n: jnp.linalg.vector_norm(x, axis=0),
    "norm by hand": lambda x, n: jnp.sqrt(jnp.vdot(x, x) + 1e-6),
    "transposed": lambda x, n: x.T.mean(1),
    "matmul": lambda x, n: jax.nn.gelu(x @ W).mean(0),
    "einsum": lambda x, n: jnp.einsum("td,de->et", x, W).mean(1),
    "covariance": lambda x, n: x.T @ x / T,
    "heads": lambda x, n: x.reshape(T, 2, 4).swapaxes(0, 1).mean(1),
    "flattened": lambda x, n: x.ravel().mean(),
    "shifted": lambda x, n: x[1:].mean(0),
    "concatenated": lambda x, n: jnp.concatenate([x, x], 1).mean(0),
    "stacked": lambda x, n: jnp.stack([x, x]).mean(1),
    "convolved": lambda x, n: lax.conv(x.T[None], W[:, :, None], (1,), "SAME").mean(2),
    "embedded": lambda x, n: jnp.asarray(W)[x.argmax(1)].mean(0),
    "loss": lambda x, n: cross_entropy(x).mean(),
    "attention": lambda x, n: masked(attend(x, n, lambda s, m: s), n).sum(0) / n,
    "cond": lambda x, n: lax.cond(n > 2, jnp.sin, jnp.cos, x).mean(0),
    "while": lambda x, n: lax.fori_loop(0, n, lambda i, h: h + x, jnp.zeros_like(W)).mean(0),
    "scan over layers": lambda x, n: lax.scan(lambda h, w: (h * w, None), x, W[0])[0].mean(0),
    "scan over time": lambda x, n: recur(x).sum(0) / n,
    "remat": lambda x, n: jax.checkpoint(jax.jit(lambda h: h.mean(0)))(x),
    "vmap": lambda x, n: jax.vmap(jnp.mean, 1)(x),
}
RIGHT = {
    "masked sum by length": lambda x, n: masked(x, n).sum(0) / n,
    "product with mask": lambda x, n: (x * real(n)).sum(0) / real(n).sum(),
    "guarded length": lambda x, n: masked(x, n).sum() / jnp.maximum(n * T, 1),
    "where=": lambda x, n: x.mean(0, where=real(n)) + x.var(0, where=real(n)),
    "average": lambda x, n: jnp.average(x, 0, weights=real(n)[:, 0]),
    "nanmean": lambda x, n: jnp.nanmean(jnp.where(real(n), x, jnp.nan), 0),
    "nanmean where=": lambda x, n: jnp.nanmean(x, 0, where=real(n)),
    "nanmedian": lambda x, n: jnp.nanmedian(jnp.where(real(n), x, jnp.nan), 0),
    "median over width": lambda x, n: (jnp.median(x, 1) + jnp.nanmean(x, 1))[0],
    "by one less than the length": lambda x, n: masked(x, n).sum(0) / (n - 1),
    "by reciprocal length": lambda x, n: masked(x, n).mean(0) * (1 / n),
    "by a week": lambda x, n: masked(x, n).sum(0) / 7,
    "reciprocal rescaled": lambda x, n: masked(x, n).sum(0) * (1 / len(x)) * (len(x) / n),
    "renormalised": lambda x, n: renormalised(jax.nn.softmax(x, 0) * real(n)),
    "renormalised after where": lambda x, n: renormalised(masked(jax.nn.softmax(x, 0), n)),
    "renormalised pool": lambda x, n: jnp.average(x, 0, jax.nn.softmax(x, 0) * real(n)),
    "renormalised logs": lambda x, n: jax.nn.log_softmax(
        jax.nn.log_softmax(x, 0), 0, where=real(n)
    )[0],
    "renormalised by hand": lambda x, n: renormalised(
        jnp.exp(x - jax.nn.logsumexp(x, 0)) * real(n)
    ),
    "ratio of means": lambda x, n: masked(x, n).mean(0) / real(n).mean(),
    "mean rescaled": lambda x, n: masked(x, n).mean(0) * T / n,
    "matmul with mask": lambda x, n: real(n).T @ x / n,
    "mean over width": lambda x, n: x.mean(1)[0],
    "sum then mean over width": lambda x, n: masked(x, n).sum(0).mean(),
    "sum by width": lambda x, n: masked(x, n).sum() / x.shape[1],
    "weighted loss": lambda x, n: masked(x, n).sum(0) * 0.125,
    "layer norm": lambda x, n: masked(jax.nn.standardize(x), n).sum(0) / n,
    "masked before a matmul": lambda x, n: jnp.tanh(masked(x, n) @ W).sum(0) / n,
    "masked difference": lambda x, n: ((masked(x, n) - W * real(n)) ** 2).sum() / n,
    "overwritten": lambda x, n: x.at[LENGTH:].set(0).sum(0) / n,
    "softmax where=": lambda x, n: jax.nn.softmax(x, 0, where=real(n))[0],
    "log_softmax where=": lambda x, n: jax.nn.log_softmax(x, 0, where=real(n))[0],
    "logsumexp where=": lambda x, n: jax.nn.logsumexp(x, 0, where=real(n)),
    "softmax of -inf": lambda x, n: jax.nn.softmax(jnp.where(real(n), x, -jnp.inf) / 2, 0)[0],
    "softmax with bias": lambda x, n: jax.nn.softmax(x + (1 - real(n)) * -1e9, 0)[0],
    "softmax by hand": lambda x, n: jnp.exp(x[0]) / (jnp.exp(x) * real(n)).sum(0),
    "softmax over width": lambda x, n: jax.nn.softmax(x)[0],
    "masked norm": lambda x, n: jnp.linalg.norm(masked(x, n)),
    "loss": lambda x, n: (cross_entropy(x) * real(n)[:, 0]).sum() / n,
    "attention": lambda x, n: attend(x, n, lambda s, m: jnp.where(m, s, -1e30))[0],
    "jax's attention": lambda x, n: jax.nn.dot_product_attention(*[x[:, None]] * 3, mask=real(n).T)[
        0
    ],
    "last state": lambda x, n: recur(x)[n - 1].mean(),
    "masked states": lambda x, n: masked(recur(x), n).sum(0) / n,
    "masked in both branches": lambda x, n: lax.cond(n > 2, masked, masked, x, n).sum(0) / n,
}


def padded(fn):
    return lambda x, n: fn(jg.bounded(x, n), n)


def sees_padding(fn):
    """The reference: whether the result changes with what the padding holds."""
    other = np.concatenate([X[:LENGTH], 3 + X[LENGTH:]])
    run = jax.jit(fn)
    return not np.allclose(run(X, LENGTH), run(other, LENGTH), atol=1e-5)


def padding_findings(fn, *args):
    return [f for f in jg.check(fn, *args).findings if f.kind == "non_exact_shape"]


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_gets_one_warning_also_under_grad(name):
    fn = padded(WRONG[name])
    gradient = jax.grad(lambda x, n: fn(x, n).sum())
    for checked in [fn] if name == "while" else [fn, gradient]:
        (finding,) = padding_findings(checked, X, LENGTH)
        assert (finding.severity, finding.source.file) == ("warning", __file__)
        assert finding.bound_at[0].line == padded.__code__.co_firstlineno + 1


@pytest.mark.parametrize("name", RIGHT)
def test_right_code_gets_none_also_under_grad(name):
    fn = padded(RIGHT[name])
    assert not sees_padding(fn)
    assert padding_findings(fn, X, LENGTH) == []
    assert padding_findings(jax.grad(lambda x, n: fn(x, n).sum()), X, LENGTH) == []


@pytest.mark.parametrize("name", ["mean", "var", "shifted", "softmax", "median", "nanmean"])
def test_a_symbolic_bound_is_followed_too(name):
    assert len(padding_findings(padded(WRONG[name]), jg.spec("time 8"), LENGTH)) == 1


@pytest.mark.parametrize(
    "scale",
    [
        lambda total, size: total / size,
        lambda total, size: total * (1 / size),
        lambda total, size: total / (size - 1),
        lambda total, size: total / (size + 1e-6),
        lambda total, size: total / jnp.maximum(size, 1),
    ],
)
def test_a_symbolic_bound_is_known_in_a_divisor(scale):
    def fn(x, n, axis):
        total = (jg.bounded(x, n) * (jnp.arange(x.shape[0]) < n)[:, None]).sum(0)
        return scale(total, x.shape[axis])

    for axis, count in enumerate([1, 0]):
        found = padding_findings(functools.partial(fn, axis=axis), jg.spec("time d"), LENGTH)
        assert len(found) == count


def test_the_message_names_the_fault_both_lines_and_the_remedy():
    def pool(x, n):
        x = jg.bounded(x, n)
        return x.mean(0)

    first = inspect.getsourcelines(pool)[1]
    (finding,) = padding_findings(pool, X, LENGTH)
    assert finding.message == "a mean over an axis of <=8 takes in padding that was not masked"
    assert finding.source.line == first + 2
    assert finding.notes == (f"the axis is bounded at {__file__}:{first + 1} in pool",)
    assert "where=mask" in finding.help


def test_each_example_may_have_its_length_and_a_mask_may_be_an_argument():
    def loss(x, mask, pooled):
        x = jg.bounded(x, mask.sum(1), axis=1)
        return pooled(x * mask, mask).mean()

    def right(x, mask):
        return loss(x, mask, lambda x, mask: x.sum(1) / mask.sum(1))

    assert padding_findings(right, X, W) == []
    assert len(padding_findings(lambda x, m: loss(x, m, lambda x, _: x), X, W)) == 1


@pytest.mark.parametrize("is_real", [lambda t: t != 0, lambda t: t > 0, lambda t: t.astype(bool)])
def test_a_mask_may_come_from_the_padding_token(is_real):
    def loss(tokens, n):
        tokens = jg.bounded(tokens, n)
        mask = is_real(tokens)
        total = (jnp.asarray(W)[tokens, 0] * mask).mean()
        return total / mask.mean()

    assert padding_findings(loss, jnp.arange(T), LENGTH) == []


def weighted_mean(values, weights):
    return (values * weights).sum() / weights.sum()


SHARES = {
    "of tokens": lambda tokens, m: (tokens != 0).mean(),
    "of positive tokens": lambda tokens, m: (tokens > 0).astype("float32").mean(),
    "of booleans": lambda tokens, m: m.astype(bool).mean(),
    "of a divisor": lambda tokens, m: (weighted_mean(tokens, m), m.mean()),
    "of padding": lambda tokens, m: (weighted_mean(tokens, m), (1 - m[:, None]).mean()),
    "of a weight": lambda tokens, m: ((jnp.sin(tokens) * m).sum() / LENGTH, m.mean()),
    "of a predicate": lambda tokens, m: (jnp.where(m > 0.5, tokens, 0), m.mean()),
    "of a bias": lambda tokens, m: (jax.nn.softmax(tokens + (1 - m) * -1e9), m.mean()),
    "weighted mean": weighted_mean,
    "guarded count": lambda tokens, m: (tokens * m).sum() / jnp.maximum(m.sum(), 1),
    "pooled by a matmul": lambda tokens, m: m @ (tokens[:, None] * W[0]) / LENGTH,
    "product of two": lambda tokens, m: (tokens * m).sum() / LENGTH,
}
METRICS = {
    "accuracy": lambda tokens, m: (tokens == jnp.arange(T)).mean(),
    "masked accuracy": lambda tokens, m: ((tokens == jnp.arange(T)) * m).mean(),
    "top five": lambda tokens, m: (tokens < 5).mean(),
    "unmasked sum": lambda tokens, m: tokens.sum() / m.sum(),
    "mean of a product": lambda tokens, m: (tokens * m).mean(),
    "gated by itself": lambda tokens, m: (tokens * jnp.sin(tokens)).mean(),
    "data beside a mask": lambda tokens, m: (weighted_mean(tokens, m), tokens.mean()),
}


@pytest.mark.parametrize("dtype", ["bool", "float32"])
@pytest.mark.parametrize("name", SHARES | METRICS)
def test_a_mask_is_known_by_its_use_and_its_mean_is_no_fault(name, dtype):
    fn, count = (SHARES | METRICS)[name], name in METRICS
    batch = np.arange(T), np.ones(T, dtype)
    assert len(padding_findings(jax.jit(lambda b: fn(*jg.bounded(b, LENGTH))), batch)) == count
    table = jg.infer_shapes(fn, jg.spec("<=8", "int32"), jg.spec("<=8", dtype))
    assert len(table.report.findings) == count


def test_a_name_makes_no_mask():
    assert padding_findings(lambda b: jg.bounded(b, LENGTH)["mask"].mean(), {"mask": X})
    assert jg.infer_shapes(lambda mask: mask.mean(), jg.spec("<=8")).report.findings


WRITES = {
    "slice": lambda cache, key, i: lax.dynamic_update_slice(cache, key[None], (i, 0)),
    "index": lambda cache, key, i: cache.at[i].set(key),
    "sum": lambda cache, key, i: cache.at[i].add(key),
    "two": lambda cache, key, i: cache.at[i + jnp.arange(2)].set(jnp.stack([key, -key])),
    "mapped": lambda cache, key, i: jax.vmap(lambda c, k, i: c.at[i].set(k), (1, 0, 0), 1)(
        cache, key, jnp.full(T, i)
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_bound_survives_a_write_into_a_cache(name):
    def step(cache, key, i, *, is_masked):
        cache = WRITES[name](jg.bounded(cache, i), key, i)
        return jax.nn.softmax(cache @ key, where=jnp.arange(T) <= i if is_masked else None) @ cache

    assert len(padding_findings(lambda *args: step(*args, is_masked=False), X, W[0], 3)) == 1
    assert not padding_findings(lambda *args: step(*args, is_masked=True), X, W[0], 3)


def test_a_write_may_mask_the_padding_or_fill_it_up():
    def filled_by_a_loop(x, rows):
        full = lax.fori_loop(0, T, lambda i, x: x.at[i].set(rows[i]), jg.bounded(x, 0))
        return full.mean(0)

    for fn in (
        lambda x, rows: jax.nn.softmax(jg.bounded(x, 5).at[5:].set(-jnp.inf), 0),
        lambda x, rows: jnp.nanmean(jg.bounded(x, 5).at[5:].set(jnp.nan), 0),
        lambda x, rows: jg.bounded(x, 5).at[5:].set(rows[5:]).mean(0),
        filled_by_a_loop,
    ):
        assert not padding_findings(fn, X, X)


def test_vmap_moves_the_bounded_axis():
    pooled = jax.vmap(lambda x, n: jg.bounded(x, n) * 2, (0, 0), 1)
    table = jg.infer_shapes(pooled, jg.spec("batch 9 4"), jg.spec("batch", "int32"))
    assert str(table.metadata("result")) == "f32[<=9,batch,4]"


def test_a_training_step_with_a_factored_optimizer_is_clean():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adafactor(1e-3))

    def step(positions, x, n):
        grads = jax.grad(lambda p: masked(jnp.tanh(jg.bounded(x, n) + p), n).sum() / n)(positions)
        return tx.update(grads, tx.init(positions), positions)

    assert padding_findings(step, W, X, LENGTH) == []


def test_what_the_caller_knows_is_believed():
    assert padding_findings(lambda x: jg.bounded(x, 5)[:5].mean(), X) == []
    assert padding_findings(lambda x: jg.bounded(jg.bounded(x, 5), T).mean(), X) == []
    assert padding_findings(lambda x: jg.bounded(x, 5, zero_padded=True).sum(0) / 5, X) == []
    assert len(padding_findings(lambda x: jg.bounded(x, 5).sum(0) / 5, X)) == 1


def test_a_spec_can_bound_an_axis():
    assert len(padding_findings(lambda x: x.mean(0), jg.spec("<=9 4"))) == 1
    assert padding_findings(lambda x: x.mean(1), jg.spec("<=9 4")) == []


KIN = {
    "nonzero": lambda x: x[jnp.nonzero(x > 0, size=6)],
    "where": lambda x: x[jnp.where(x > 0, size=6, fill_value=-1)],
    "flatnonzero": lambda x: jnp.flatnonzero(x, size=6),
    "argwhere": lambda x: jnp.argwhere(x, size=6)[:, 0],
    "unique": lambda x: jnp.unique(x, size=6),
    "unique counts": lambda x: jnp.unique_counts(x, size=6, fill_value=0).counts,
    "compress": lambda x: jnp.compress(x > 0, x, size=6),
    "extract": lambda x: jnp.extract(x > 0, x, size=6),
    "union1d": lambda x: jnp.union1d(x, -x, size=6),
    "setdiff1d": lambda x: jnp.setdiff1d(x, -x, size=6),
    "intersect1d": lambda x: jnp.intersect1d(x, -x, size=6),
    "setxor1d": lambda x: jnp.setxor1d(x, -x, size=6),
}


@pytest.mark.parametrize("name", KIN)
def test_nonzero_and_its_kin_are_bounded_without_being_told(name):
    assert str(jg.infer_shapes(KIN[name], X[0]).metadata("result").shape) == "(<=6,)"
    assert str(jg.infer_shapes(jax.vmap(KIN[name]), X).metadata("result").shape) == "(8, <=6)"
    assert len(padding_findings(lambda x: KIN[name](x).mean(), X[0])) == 1


def test_right_uses_of_nonzero_and_unique_are_clean():
    def fn(x):
        (index,) = jnp.nonzero(x > 0, size=6, fill_value=-1)
        _, inverse, counts = jnp.unique(x, return_inverse=True, return_counts=True, size=T)
        picked = jnp.where(index >= 0, x[index], 0).sum() / (x > 0).sum()
        return picked, inverse.mean(), counts / counts.sum()

    assert padding_findings(fn, X[0]) == []


def test_an_axis_that_is_lost_track_of_is_unknown():
    table = jg.infer_shapes(lambda x, n: jnp.sort(jg.bounded(x, n), 0), X[:, :3], LENGTH)
    assert table.metadata("result").shape == (None, 3)


def test_require_exact_fails_on_a_bound_even_as_a_statement_under_grad():
    @jax.jit
    def loss(x, n):
        jg.require_exact(jnp.sin(jg.bounded(x, n)))
        return x.sum()

    (finding,) = padding_findings(jax.grad(loss), X, LENGTH)
    assert (finding.severity, finding.message) == ("error", "x must be exact, but it is f32[<=8,8]")
    for run in (jg.jit(loss), lambda *args: jg.infer_shapes(loss, *args)):
        with pytest.raises(jg.ShapeGuardError) as caught:
            run(X, LENGTH)
        assert caught.value.kind == "non_exact_shape"


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad])
def test_require_exact_tells_what_bounded_returned_without_a_check(transform):
    with pytest.raises(jg.ShapeGuardError, match=r"x is f32\[8,<=8\], which is not exact"):
        transform(lambda x: jg.require_exact(jg.bounded(x, LENGTH, axis=1)).sum())(X)
    whole = transform(lambda x: jg.require_exact(jg.bounded(jg.bounded(x, LENGTH), T)).sum())
    assert np.isfinite(whole(X)).all()


def test_a_bound_lasts_for_a_plain_trace_but_does_not_stick_to_an_array():
    def fn(x):
        x = jg.bounded(x, LENGTH)
        return jg.require_exact(x)

    with pytest.raises(jg.ShapeGuardError, match="not exact"):
        jax.jit(fn)(X)
    array = weakref.ref(jg.bounded(jnp.ones(T), LENGTH))
    assert array() is None
    assert jg.bounded(X, LENGTH) is X
    assert jg.require_exact(X) is X


def test_require_exact_passes_exact_values():
    pooled = jg.jit(lambda x, n: jg.require_exact(masked(jg.bounded(x, n), n).sum(0)))
    np.testing.assert_allclose(pooled(X, LENGTH), X[:LENGTH].sum(0), atol=1e-5)
    with pytest.raises(jg.ShapeGuardError, match="not exact"):
        jg.require_exact(jg.spec("?"))


@jax.custom_jvp
def square_by_jvp(x):
    return x * x


@square_by_jvp.defjvp
def square_jvp(primals, tangents):
    return square_by_jvp(*primals), 2 * jg.require_exact(primals[0]) * tangents[0]


@jax.custom_vjp
def square_by_vjp(x):
    return x * x


def square_bwd(x, g):
    jg.require_exact(x)
    return (2 * x * g,)


square_by_vjp.defvjp(lambda x: (x * x, x), square_bwd)


@pytest.mark.parametrize(
    ("square", "rule"), [(square_by_jvp, "square_jvp"), (square_by_vjp, "square_bwd")]
)
def test_a_failure_in_a_derivative_rule_is_an_ad_rule_error(square, rule):
    gradient = jax.grad(lambda x, n: square(jg.bounded(x, n)).sum())
    for run in (jg.jit(gradient), lambda *args: jg.infer_shapes(gradient, *args)):
        with pytest.raises(jg.ADRuleError) as caught:
            run(X, LENGTH)
        cause = caught.value.__cause__
        assert (type(cause), cause.kind) == (jg.ShapeGuardError, "non_exact_shape")
        assert cause.derivative_rule == cause.source.function == rule
    np.testing.assert_allclose(jg.jit(jax.grad(lambda x: square(x).sum()))(X), 2 * X)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X, 9), jg.ShapeGuardError, "a length of 9 does not fit axis 0 of x, which is 8"),
        ((X, np.array([2, -1])), jg.ShapeGuardError, "a length of -1"),
        ((X, X > 0), TypeError, r"mask.sum\(-1\), but it is bool\[8,8\]"),
        ((X[:2], np.array([1, 2])), ValueError, "pass the padded axis as `axis=`"),
        ((X, 2.5), TypeError, "it is float"),
        ((np.arange(8), X), ValueError, "takes the array first"),
        ((X, 2, "time"), TypeError, "the number of one axis, not 'time'"),
        ((X, 2, 2), ValueError, "no axis 2"),
        ((3, np.arange(4)), ValueError, "no axis 0"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        jg.bounded(*args)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: jnp.fft.fft(x, axis=1), "c64[<=8,8]"),
        (lambda x: jnp.fft.fft(x[:, :3], axis=0), "c64[?,3]"),
        (lambda x: jnp.linalg.cholesky(x.reshape(8, 2, 4)[..., :2]), "f32[<=8,2,2]"),
        (lambda x: x[:3], "f32[3,8]"),
        (lambda x: x[::-1][:3], "f32[<=3,8]"),
    ],
)
def test_a_bound_follows_the_table_of_primitives(fn, shape):
    table = jg.infer_shapes(lambda x: fn(jg.bounded(x, 5)), X)
    assert str(table.metadata("result")) == shape
