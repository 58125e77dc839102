"""Settings for all tests, the examples in docstrings included."""

import functools
import os

import hypothesis
import jax
import pytest

from jaxguard import costs

jax.config.update("jax_num_cpu_devices", 4)
# Test processes share one GPU, where there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def cuda_plugin():
    """Skips a test that compiles for a card, where the `cost` extra is not installed."""
    if not costs.has_cuda_plugin():
        pytest.skip("JAX's CUDA plugin is not installed")


@pytest.fixture
def h100s(cuda_plugin):
    """`h100s(8)` or `h100s((4, 2), ("data", "model"))` is a mesh to compile for."""
    return functools.partial(costs.described_mesh, "h100")
