"""Layers on images of one channel, from which tests put vision models together."""

import jax
import jax.numpy as jnp
from jax import lax

NHWC = ("NHWC", "HWIO", "NHWC")


def conv(x, size=3, stride=1, padding="SAME", **options):
    kernel = jnp.ones((size, size, 1, 1))
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=NHWC, **options
    )


def pool(x, size=2, stride=2, padding="VALID"):
    window, strides = (1, size, size, 1), (1, stride, stride, 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)


def repeat(x):
    return x.repeat(2, 1).repeat(2, 2)


def transposed(x):
    return lax.conv_transpose(x, jnp.ones((2, 2, 1, 1)), (2, 2), "SAME")


def resize(x):
    return jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], 1), "nearest")


def concatenate(x, skip):
    return jnp.concatenate([x, skip], -1).sum(-1, keepdims=True)


def crop(x, skip):
    return x + skip[:, : x.shape[1], : x.shape[2]]


def unet(x, depth, down=pool, up=repeat, join=concatenate):
    if depth == 0:
        return x
    return join(up(unet(down(x), depth - 1, down, up, join)), x)


def residual(x):
    return conv(conv(x, 3, 2)) + conv(x, 1, 2)


def dense(x, inputs):
    return x.reshape(x.shape[0], -1) @ jnp.ones((inputs, 2))


def patches(x, size):
    batch, height, width, _ = x.shape
    grid = x.reshape(batch, height // size, size, width // size, size)
    return grid.sum((2, 4))[..., None]


def tokens(x):
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], 1)


BODIES = {
    "valid": lambda x: conv(x, 3, 1, "VALID"),
    "strided": lambda x: conv(x, 3, 2),
    "sparse": lambda x: conv(x, 2, 3),
    "padded": lambda x: conv(x, 4, 2, [(1, 1)] * 2),
    "dilated": lambda x: conv(x, 3, 1, "VALID", rhs_dilation=(2, 2)),
    "pool": pool,
    "overlapping pool": lambda x: pool(x, 3, 2, "SAME"),
    "every third": lambda x: x[:, ::3, 1::2],
    "border": lambda x: x[:, 1:-1, 1:-1],
    "up": transposed,
    "residual": residual,
    "pooled shortcut": lambda x: conv(x, 3, 2) + pool(x),
    "unet": lambda x: unet(x, 2),
    "strided unet": lambda x: unet(x, 1, lambda x: conv(x, 3, 2), transposed),
    "pyramid": lambda x: unet(x, 1, up=resize, join=jnp.add),
    "cropping unet": lambda x: unet(x, 2, join=crop),
    "patches": lambda x: patches(x, 2),
    "symmetric": lambda x: concatenate(x, x.swapaxes(1, 2)),
}
HEADS = {
    "none": lambda x: x,
    "mean": lambda x: x.mean((1, 2)),
    "max": lambda x: x.max((1, 2)),
    "dense": lambda x: dense(x, 12),
    "positions": lambda x: jnp.concatenate([tokens(x), jnp.ones((x.shape[0], 6, 1))], -1),
    "some positions": lambda x: tokens(x) + jnp.ones((10, 1))[: tokens(x).shape[1]],
    "groups": lambda x: x.reshape(x.shape[0], x.shape[1], -1),
}


def network(bodies, head):
    def apply(x):
        for name in bodies:
            x = BODIES[name](x)
        return HEADS[head](x)

    return apply
