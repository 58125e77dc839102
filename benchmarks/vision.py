"""Vision models of the usual kinds, in Linen."""

import functools

import flax.linen as nn
import jax.numpy as jnp


class UNet(nn.Module):
    depth: int = 4

    @nn.compact
    def __call__(self, x):
        def block(x, width):
            for _ in range(2):
                x = nn.relu(nn.GroupNorm(4)(nn.Conv(width, (3, 3))(x)))
            return x

        skips = []
        for level in range(self.depth):
            skips.append(block(x, 16 << level))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, 16 << self.depth)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1))(x)


class PoolAndDense(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(256)(x.reshape(x.shape[0], -1)))
        return nn.Dense(10)(x)


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(192, (16, 16), (16, 16), "VALID")(x).reshape(x.shape[0], -1, 192)
        x += self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        for _ in range(12):
            x += nn.MultiHeadDotProductAttention(3)(nn.LayerNorm()(x))
            x += nn.Dense(192)(nn.gelu(nn.Dense(768)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(1))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = functools.partial(nn.BatchNorm, use_running_average=True)
        x = nn.relu(norm()(nn.Conv(64, (7, 7), 2, 3)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for index in range(blocks):
                width, stride = 64 << stage, 2 if stage and not index else 1
                y = nn.relu(norm()(nn.Conv(width, (1, 1))(x)))
                y = nn.relu(norm()(nn.Conv(width, (3, 3), stride)(y)))
                y = norm()(nn.Conv(4 * width, (1, 1))(y))
                if x.shape != y.shape:
                    x = norm()(nn.Conv(4 * width, (1, 1), stride)(x))
                x = nn.relu(x + y)
        return nn.Dense(10)(x.mean((1, 2)))
