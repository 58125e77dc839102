"""From a statically quantized model, which has floats between its integers, to integers alone.

`nodes` reads the jaxpr, and `rewriting` traces a program of integers in its place, with the
arithmetic of `fixed_point`, `products`, `curves` and `rounding`. That is lowered like any other.
"""
