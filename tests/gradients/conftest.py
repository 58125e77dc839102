import time

import pytest

from jaxguard.gradients._guard import alarms


@pytest.fixture
def log(caplog):
    """Gives the messages so far, once the watcher has looked at every state that it was shown."""
    watcher = alarms._watcher

    def messages():
        deadline, idle_rounds = time.monotonic() + 20, 0
        while idle_rounds < 3 and time.monotonic() < deadline:
            time.sleep(0.02)
            idle_rounds = 0 if watcher._copies or watcher._passed_over else idle_rounds + 1
        return caplog.messages

    watcher._variables.clear()
    watcher._search.wanted.clear()
    messages()
    caplog.clear()
    return messages


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind JAX.
