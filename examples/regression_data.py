"""The task of the framework examples: microbatches that keep unequal numbers of their rows."""

import jax.numpy as jnp
import numpy as np

FEATURES, ROWS, MICROBATCHES, POISONED = 4, 16, 80, 10


def microbatches():
    rng = np.random.default_rng(0)
    for number in range(MICROBATCHES):
        x = rng.standard_normal((ROWS, FEATURES), np.float32)
        y, mask = x[:, 0] - x[:, 1], np.arange(ROWS) < rng.integers(4, ROWS + 1)
        if number == POISONED:
            x[0, 0] = np.nan
        yield {"x": x, "y": y, "mask": mask}


def mean_squared_error(predicted, batch):
    return jnp.mean((predicted - batch["y"]) ** 2, where=batch["mask"])


def print_summary(losses, status):
    print(f"loss {np.mean(losses[:5]):.3f} -> {np.mean(losses[-5:]):.3f}", end=": ")
    print(f"{status.steps} windows applied, {status.skipped_nonfinite} skipped")
