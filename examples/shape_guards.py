"""A sequence classifier with two quiet faults: found, mended, and exported once for all sizes.

Its only test had sequences as long as the model is wide, and no padding.
"""

import jax
import jax.numpy as jnp

import jaxguard as jg

VOCABULARY, WIDTH, CLASSES, LONGEST = 100, 16, 3, 64


def init(key):
    shapes = {"embedding": (VOCABULARY, WIDTH), "position": (LONGEST, WIDTH)}
    shapes["head"] = (WIDTH, CLASSES)
    keys = jax.random.split(key, len(shapes))
    return {name: jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys, strict=True)}


def encode(params, tokens, lengths):
    jg.expect((tokens, lengths), ("batch time", "batch"))
    tokens = jg.bounded(tokens, lengths, axis=1)
    return jnp.tanh(params["embedding"][tokens] + params["position"][: tokens.shape[1]])


def first_draft(params, tokens, lengths):
    states = encode(params, tokens, lengths)
    recency = 0.9 ** jnp.arange(tokens.shape[1])
    weighted = states * recency  # Weighs the features, and not the positions.
    return weighted.mean(axis=1) @ params["head"]  # Averages the padding in.


def mended(params, tokens, lengths):
    states = encode(params, tokens, lengths)
    positions = jnp.arange(tokens.shape[1])
    weighted = states * 0.9 ** positions[:, None]
    is_real = positions[:, None] < lengths[:, None, None]
    return (jnp.where(is_real, weighted, 0).sum(axis=1) / lengths[:, None]) @ params["head"]


def main():
    params = init(jax.random.key(0))
    specs = jg.spec("batch time", "int32"), jg.spec("batch", "int32")
    draft = jg.infer_shapes(first_draft, params, *specs)
    print("The first draft:", draft.format(local_values=False), sep="\n\n")

    table = jg.infer_shapes(mended, params, *specs)
    print("\nMended:", table.format(local_values=False), sep="\n\n")

    served = table.export()
    for batch, time in [(1, 5), (8, 64), (8, 65)]:
        tokens, lengths = jnp.ones((batch, time), "int32"), jnp.full(batch, 4)
        try:
            print(f"\n{batch} x {time} gives", served.call(params, tokens, lengths).shape)
        except jg.ShapeGuardError as error:
            print(f"\n{batch} x {time} is refused:\n{error}")


if __name__ == "__main__":
    main()
