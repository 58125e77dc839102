"""A language model that predicts random tokens suspiciously well. It knows nothing of jaxguard.

    jaxguard run examples/leaky_model.py

says why. With `k=0` in the mask, the loss stays at chance, which is 2.77.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY, LENGTH, WIDTH = 16, 8, 32
TX = optax.adam(1e-2)


def attention(h, weights):
    q, k, v = jnp.split(h @ weights, 3, axis=-1)
    return jax.nn.softmax(q @ k.mT / WIDTH**0.5, where=jnp.tri(LENGTH, k=1, dtype=bool)) @ v


def loss(params, tokens):
    h = params["embedding"][tokens[:, :-1]] + params["position"]
    logits = (h + attention(h, params["attention"])) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def step(params, state, tokens):
    value, grads = jax.value_and_grad(loss)(params, tokens)
    updates, state = TX.update(grads, state)
    return optax.apply_updates(params, updates), state, value


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shapes = {
        "embedding": (VOCABULARY, WIDTH),
        "position": (LENGTH, WIDTH),
        "attention": (WIDTH, 3 * WIDTH),
        "head": (WIDTH, VOCABULARY),
    }
    params = {name: rng.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}
    state = TX.init(params)
    for _ in range(300):
        tokens = rng.integers(VOCABULARY, size=(64, LENGTH + 1), dtype="int32")
        params, state, value = step(params, state, tokens)
    print(f"loss {value:.2f}")
