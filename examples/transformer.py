"""A small byte-level language model in plain JAX, for the examples and benchmarks."""

import jax
import jax.numpy as jnp
import optax

VOCABULARY = 256
HEAD_SIZE = 32


def init(key, *, width, layers, length):
    """float32 parameters. The passes run in whichever dtype `mean_loss` is given."""
    keys = iter(jax.random.split(key, 3 + 4 * layers))

    def matrix(rows, columns, gain=1.0):
        return jax.random.normal(next(keys), (rows, columns)) * gain * rows**-0.5

    def block():
        return {
            "attention_norm": jnp.ones(width),
            "qkv": matrix(width, 3 * width),
            "attention_out": matrix(width, width, 0.5),
            "mlp_norm": jnp.ones(width),
            "mlp_in": matrix(width, 4 * width),
            "mlp_out": matrix(4 * width, width, 0.5),
        }

    return {
        "embedding": matrix(VOCABULARY, width, 4.0),
        "position": matrix(length, width),
        "blocks": [block() for _ in range(layers)],
        "final_norm": jnp.ones(width),
        "head": matrix(width, VOCABULARY, 0.5),
    }


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (normed * gain).astype(x.dtype)


def causal_mix(scores, values):
    """The average of the values that each position may read: its own and the earlier ones."""
    may_read = jnp.tri(scores.shape[-1], dtype=bool)
    return jax.nn.softmax(jnp.where(may_read, scores, -1e9)).astype(values.dtype) @ values


def attention(x, block, mix=causal_mix):
    batch, length, _ = x.shape
    qkv = (x @ block["qkv"].astype(x.dtype)).reshape(batch, length, 3, -1, HEAD_SIZE)
    queries, keys, values = qkv.transpose(2, 0, 3, 1, 4)
    scores = (queries @ keys.mT).astype(jnp.float32) * HEAD_SIZE**-0.5
    mixed = mix(scores, values).transpose(0, 2, 1, 3).reshape(x.shape)
    return mixed @ block["attention_out"].astype(x.dtype)


def mlp(x, block):
    return jax.nn.relu(x @ block["mlp_in"].astype(x.dtype)) @ block["mlp_out"].astype(x.dtype)


def logits(params, tokens, dtype, mix=causal_mix):
    # Looked up before the cast, so that the embedding's gradient is summed in float32.
    x = (params["embedding"][tokens] + params["position"][: tokens.shape[1]]).astype(dtype)
    for block in params["blocks"]:
        x += attention(rms_norm(x, block["attention_norm"]), block, mix)
        x += mlp(rms_norm(x, block["mlp_norm"]), block)
    return (rms_norm(x, params["final_norm"]) @ params["head"].astype(dtype)).astype(jnp.float32)


def mean_loss(params, batch, dtype=jnp.float16, mix=causal_mix):
    """The mean cross-entropy of the next byte, over the tokens that `batch['mask']` keeps."""
    predicted = logits(params, batch["inputs"], dtype, mix)
    losses = optax.softmax_cross_entropy_with_integer_labels(predicted, batch["targets"])
    return jnp.sum(losses * batch["mask"]) / jnp.maximum(batch["mask"].sum(), 1)
