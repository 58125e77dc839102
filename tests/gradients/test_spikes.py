import jax
import numpy as np
import optax
import pytest

import jaxguard as jg

TX = jg.guard(optax.sgd(1.0), clip=1.0, loss_scale="dynamic", skip_spikes=True, warn=False)
RNG = np.random.default_rng(0)


@jax.jit
def history(norms, losses):
    def turn(state, window):
        _, state = TX.update(window[0], state, value=window[1])
        return state, jg.status(state)

    return jax.lax.scan(turn, TX.init(0.0), (norms.astype("f4"), losses.astype("f4")))[1]


def noise(count=200):
    return np.exp(0.1 * np.random.default_rng(count).normal(size=count))


@pytest.mark.parametrize("series", ["norm", "loss", "negative loss"])
def test_spikes_are_skipped_and_a_huge_one_hides_no_other(series):
    gains = np.ones(200)
    gains[[50, 52, 53, 120]] = 1e15, 10, 10, 5
    norms, losses = noise() * (gains if series == "norm" else 1), 2 * noise()[::-1]
    losses = {"norm": losses, "loss": losses * gains, "negative loss": losses * gains - 5}[series]
    status = history(norms, losses)
    assert np.flatnonzero(status.skipped).tolist() == [50, 52, 53, 120]
    assert (status.skipped_spikes[-1], status.skipped_nonfinite[-1], status.steps[-1]) == (
        4,
        0,
        196,
    )
    assert (status.loss_scale == 2**15).all()
    np.testing.assert_allclose(status.loss, losses, rtol=1e-6)


def test_a_lasting_change_of_level_gets_through():
    status = history(noise() * np.where(np.arange(200) < 100, 1, 50), np.ones(200))
    assert np.flatnonzero(status.skipped).tolist() == [100, 101, 102, 103]


def test_a_window_that_is_not_finite_spoils_no_statistic():
    norms = noise()
    norms[[30, 31, 40]] = np.nan, np.inf, 10
    status = history(norms, np.ones(200))
    assert (status.skipped_nonfinite[-1], status.skipped_spikes[-1]) == (2, 1)


def wandering(count):
    steps = RNG.normal(size=count + 200)
    return np.convolve(steps, 0.95 ** np.arange(200), "valid")[:count] * 0.15


HEALTHY = {
    "constant": lambda n: (np.ones(n), np.ones(n)),
    "normal": lambda n: (1 + 0.2 * RNG.normal(size=n), 3 + 0.1 * RNG.normal(size=n)),
    "log-normal": lambda n: (RNG.lognormal(0, 1, n), RNG.lognormal(-3, 1, n)),
    "heavy tails": lambda n: (1 + abs(RNG.standard_t(3, n)), RNG.chisquare(1, n)),
    "decaying": lambda n: (noise(n) / np.arange(1, n + 1) ** 0.5, noise(n) / np.arange(1, n + 1)),
    "wandering": lambda n: (np.exp(wandering(n)), wandering(n)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_lose_under_a_thousandth(name):
    assert history(*HEALTHY[name](100_000)).skipped_spikes[-1] < 100


def test_it_judges_a_windows_mean_and_is_off_by_default():
    settings = jg.SpikeSkipping(patience=1, warmup=2)
    for skip_spikes, expected in [(settings, -4), (False, -54.5)]:
        tx = jg.guard(optax.sgd(1.0), every=2, skip_spikes=skip_spikes)
        params, state = 0.0, tx.init(0.0)
        for gradient in [1.0] * 6 + [100.0, 1.0] + [-1.0, 3.0]:
            params, state = tx.apply(gradient, state, params)
        assert params == expected and (state.spikes is None) == (not skip_spikes)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="positive threshold"):
        jg.SpikeSkipping(threshold=0)
    with pytest.raises(TypeError, match="skip_spikes"):
        jg.guard(optax.sgd(1.0), skip_spikes=6.0)
