"""GPT-2 in plain JAX. Parameters are a flat dict, named as in Hugging Face's files."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Config(NamedTuple):
    """The part of `config.json` that the passes need."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float
    eos_token_id: int


def load(model):
    """`(config, params, tokenizer)`, from a folder or by a name on the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    def file(name):
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    settings = json.loads(file("config.json").read_bytes())
    if (kind := settings.get("model_type")) != "gpt2":
        raise ValueError(f"its model_type is {kind!r}, not 'gpt2'")
    config = Config(*(settings[name] for name in Config._fields))
    stored = load_file(file("model.safetensors"))
    params = {name.removeprefix("transformer."): x for name, x in stored.items()}
    tokenizer = Tokenizer.from_file(file("tokenizer.json")).compile()
    return config, {name: params[name] for name in shapes(config)}, tokenizer


def shapes(config):
    width = config.n_embd
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{i}.{name}": block[name] for i in range(config.n_layer) for name in block}
    layers["ln_f"] = (width,)
    return {
        "wte.weight": (config.vocab_size, width),
        "wpe.weight": (config.n_positions, width),
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[-1:] for name, shape in layers.items()},
    }


def random_params(config, seed=0):
    rng = np.random.default_rng(seed)

    def drawn(name, shape):
        is_gain = len(shape) == 1 and name.endswith("weight")
        return rng.standard_normal(shape, np.float32) * 0.02 + is_gain

    return {name: drawn(name, shape) for name, shape in shapes(config).items()}


def logits(params, tokens, config, dtype=jnp.bfloat16):
    """Matrices are multiplied in `dtype`. Sums, norms and the residual stream are float32."""

    def wide(name):
        return params[name].astype(jnp.float32)

    def product(x, matrix):
        return jnp.matmul(x.astype(dtype), matrix.astype(dtype)).astype(jnp.float32)

    def linear(x, name):
        return product(x, params[f"{name}.weight"]) + wide(f"{name}.bias")

    def norm(x, name):
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return x * wide(f"{name}.weight") + wide(f"{name}.bias")

    def attention(x, name):
        packed = linear(x, f"{name}.c_attn").reshape(rows, length, 3, config.n_head, -1)
        queries, keys, values = packed.transpose(2, 0, 3, 1, 4)
        scores = product(queries, keys.mT) * queries.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(length, dtype=bool))
        return linear(product(weights, values).swapaxes(1, 2).reshape(x.shape), f"{name}.c_proj")

    def mlp(x, name):
        return linear(jax.nn.gelu(linear(x, f"{name}.c_fc")), f"{name}.c_proj")

    (rows, length), epsilon = tokens.shape, config.layer_norm_epsilon
    x = wide("wte.weight")[tokens] + wide("wpe.weight")[:length]
    for layer in range(config.n_layer):
        x += attention(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
        x += mlp(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp")
    # GPT-2's logits lie around -100, where bfloat16 has steps of 0.5: keep them in float32.
    hidden, embedding = norm(x, "ln_f").astype(dtype), params["wte.weight"].astype(dtype)
    return jnp.einsum("btd,vd->btv", hidden, embedding, preferred_element_type=jnp.float32)


def mean_loss(params, batch, config):
    """The mean cross-entropy of the next token, over those that `batch['mask']` keeps."""
    predicted = logits(params, batch["inputs"], config)
    losses = optax.softmax_cross_entropy_with_integer_labels(predicted, batch["targets"])
    return jnp.mean(losses, where=batch["mask"])
