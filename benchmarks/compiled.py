"""What XLA's GPU compiler makes of a step, with no GPU. The figures are counts, and not times."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import optax

from examples import transformer
from jaxguard import costs


def transformer_tree(width, layers, vocabulary=32000, dtype=jnp.float32):
    """The shapes of an embedding, and of blocks with their matrices and vectors."""
    block = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    block += [(width, 4 * width), (4 * width, width), (width,), (width,)]
    shapes = [(vocabulary, width), *block * layers]
    return {f"leaf{index}": jax.ShapeDtypeStruct(x, dtype) for index, x in enumerate(shapes)}


def scanned_transformer(width, layers, length):
    """The shapes of the parameters of `scanned_loss`."""

    def init():
        params = transformer.init(jax.random.key(0), width=width, layers=layers, length=length)
        return with_stacked_blocks(params)

    return jax.eval_shape(init)


def with_stacked_blocks(params):
    return params | {"blocks": jax.tree.map(lambda *layers: jnp.stack(layers), *params["blocks"])}


def scanned_loss(params, batch, remat=False):
    def layer(x, block):
        x += transformer.attention(transformer.rms_norm(x, block["attention_norm"]), block)
        return x + transformer.mlp(transformer.rms_norm(x, block["mlp_norm"]), block), None

    x = params["embedding"][batch["inputs"]] + params["position"]
    x, _ = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, params["blocks"])
    logits = transformer.rms_norm(x, params["final_norm"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


@dataclasses.dataclass
class Compiled:
    """A step `(params, state, inputs)` that is compiled for a mesh, with the first two donated.

    Every matrix of the parameters and the state is split along its first axis.
    """

    program: jax.stages.Compiled
    parameters_on_device: float
    seconds: float

    @classmethod
    def of(cls, mesh, init, step, params, inputs):
        def placed(x):
            is_split = x.ndim == 2 and x.size > 2**16
            spec = jax.P(mesh.axis_names) if is_split else jax.P()
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

        arguments = jax.tree.map(placed, (params, jax.eval_shape(init, params), inputs))
        start = processor_seconds()
        program = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
        return cls(program, size_of(params) / mesh.size, processor_seconds() - start)

    @property
    def work(self):
        """That of a call that closes a window."""
        return costs.count_work(self.program, "dearest")

    def window_bytes(self, every):
        """Those that a window of this many calls moves, for each parameter."""
        waiting = costs.count_work(self.program, "cheapest")
        return (self.work.bytes + (every - 1) * waiting.bytes) / self.parameters_on_device

    @property
    def temporary_bytes(self):
        return self.program.memory_analysis().temp_size_in_bytes


def size_of(shapes):
    return sum(x.size for x in jax.tree.leaves(shapes))


def processor_seconds():
    """Of this process and of the assemblers that it has started."""
    return sum(os.times()[:4])
