"""Small steps on a matrix `x` and a second one `y`, each of which holds for only some sizes."""

import jax
import jax.numpy as jnp
from jax import lax


def checked_width(x, y):
    if x.shape[1] % 2:
        raise ValueError("odd")
    return x


def checked_height(x, y):
    if x.shape[0] > 6:
        raise ValueError("tall")
    return x


STEPS = {
    "add": lambda x, y: x + y,
    "add row": lambda x, y: x + y[0],
    "matmul": lambda x, y: x @ y,
    "einsum": lambda x, y: jnp.einsum("ij,kj->ik", x, y),
    "transpose": lambda x, y: x.T,
    "concatenate": lambda x, y: jnp.concatenate([x, y]),
    "stack": lambda x, y: jnp.stack([x[:, 0], y[:, 0]]),
    "heads": lambda x, y: x.reshape(x.shape[0], 2, -1).sum(1),
    "trusting reshape": lambda x, y: x.reshape(x.shape[0] * 3, x.shape[1] // 3),
    "rows of four": lambda x, y: x.reshape(-1, 4),
    "like y": lambda x, y: x.reshape(y.shape),
    "split": lambda x, y: jnp.split(x, 2)[0],
    "top": lambda x, y: lax.top_k(x, 3)[0],
    "drop": lambda x, y: x[2:],
    "crop": lambda x, y: x[: y.shape[0]],
    "stride": lambda x, y: x[::2],
    "difference": lambda x, y: x[1:] - x[:-1],
    "max": lambda x, y: x.max(0, keepdims=True),
    "inverse": lambda x, y: jnp.linalg.inv(x),
    "update": lambda x, y: lax.dynamic_update_slice(x, y, (0, 0)),
    "positions": lambda x, y: x + jnp.ones((5, 1))[: x.shape[0]],
    "convolve": lambda x, y: lax.conv(x[:, None], jnp.ones((1, 1, 3)), (2,), "VALID")[:, 0],
    "scan": lambda x, y: lax.scan(lambda c, rows: (c, rows[0]), 0, (x, y))[1],
    "vmap": lambda x, y: jax.vmap(lambda a, b: a * b.sum())(x, y),
    "branch": lambda x, y: x.T if x.shape[0] == y.shape[0] else x,
    "checked width": checked_width,
    "checked height": checked_height,
}


def chain(names):
    def program(x, y):
        for name in names:
            x = STEPS[name](x, y)
        return x

    return program


def traces(fn, *args):
    try:
        return jax.eval_shape(fn, *args)
    except Exception:
        return None
