import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from tests.checks.helpers import clean, f32, pair, training

KIND = "update_after_guard"


def _loss(params, x):
    return jnp.sum((x @ params["w"].astype(x.dtype)) ** 2)


@pair(KIND, path="params['w']")
def test_weight_decay(bug):
    links = [optax.scale_by_adam(), optax.add_decayed_weights(0.1), optax.scale(-1e-3)]
    tx = optax.chain(jg.guard(links[0]), *links[1:]) if bug else jg.guard(optax.chain(*links))
    return training(_loss, tx, {"w": f32(4, 4)}, f32(2, 4))


@pair(KIND)
def test_whole_optimizer_after_an_accumulating_guard(bug):
    adam = optax.adam(1e-3)
    tx = optax.chain(jg.guard(optax.identity(), every=4), adam) if bug else jg.guard(adam, every=4)
    return training(_loss, tx, {"w": f32(4, 4)}, f32(2, 4))


@clean
def test_scaling_and_statistics():
    tx = optax.chain(jg.guard(optax.adam(1e-3), every=2, clip=1.0), optax.scale(0.5))

    def step(params, state, x):
        updates, state = tx.update(jax.grad(_loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(updates) + 0.1 * x.sum()

    params = {"w": f32(4, 4)}
    return step, params, jax.eval_shape(tx.init, params), f32(2, 4)
