"""Inferring guards, answering for new sizes, and what contracts and bounds add to a trace."""

import itertools
import re
import time

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from benchmarks import vision
from benchmarks.timing import interleaved, print_ratios
from examples import transformer
from jaxguard._core.tracing import trace
from jaxguard.shapes import checking

TX = optax.adamw(1e-3)
LONGEST = 256


def step(params, state, batch):
    loss, grads = jax.value_and_grad(transformer.mean_loss)(params, batch, jnp.float32)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def model(layers):
    key = jax.random.key(0)
    params = jax.eval_shape(lambda: transformer.init(key, width=64, layers=layers, length=LONGEST))
    return params, jax.eval_shape(TX.init, params)


def batch_of(describe, shape, mask_shape):
    tokens = describe(shape, "int32")
    return {"inputs": tokens, "targets": tokens, "mask": describe(mask_shape, "float32")}


def timed(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def bench_guards(layers):
    trained, symbolic = model(layers), []

    def counted(params, state, batch):
        symbolic.append(not isinstance(batch["inputs"].shape[0], int))
        return step(params, state, batch)

    specs = batch_of(jg.spec, "batch time", "rows columns")
    table, seconds = timed(lambda: jg.infer_shapes(counted, *trained, specs))
    print(f"\n{layers} layers: the guards are {', '.join(map(str, table.guards))}")
    print(
        f"  {seconds:.2f} s, {sum(symbolic)} symbolic traces,"
        f" {symbolic.count(False)} concrete audits"
    )
    for shapes in [[(3, 9)] * 2, [(3, 9), (4, 9)], [(2, LONGEST + 1)] * 2]:
        args = (*trained, batch_of(jax.ShapeDtypeStruct, *shapes))
        assert table.accepts(*args) == traces(*args)

    sizes = itertools.count(10)

    def on_new_sizes(ask):
        shape = (next(sizes), next(sizes))
        assert ask(*trained, batch_of(jax.ShapeDtypeStruct, shape, shape))

    stored = jg.shapes.Domain.from_json(table.domain.to_json())
    rivals = {
        "jax.eval_shape": lambda: on_new_sizes(traces),
        "table.accepts": lambda: on_new_sizes(table.accepts),
        "accepts, from JSON": lambda: on_new_sizes(stored.accepts),
    }
    print_ratios(f"{layers} layers: do new sizes fit?", interleaved(rivals, 3), "jax.eval_shape")


def traces(*args):
    try:
        jax.eval_shape(step, *args)
    except (TypeError, ValueError):
        return False
    return True


def bench_vision(title, model, axes):
    """Each call has a new batch size or new names, so that no cache has seen its shapes."""
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 224, 224, 3)))
    rounds = itertools.count(2)

    def trace_plainly():
        images = jax.ShapeDtypeStruct((next(rounds), 224, 224, 3), "float32")
        jax.make_jaxpr(model.apply)(params, images)

    def infer():
        named = re.sub("[a-z]", rf"\g<0>{next(rounds)}", axes)
        jg.infer_shapes(model.apply, params, jg.spec(named))

    seconds = interleaved({"plain": trace_plainly, "infer": infer}, 5)
    guards = ", ".join(map(str, jg.infer_shapes(model.apply, params, jg.spec(axes)).guards))
    ratio = seconds["infer"] / seconds["plain"]
    print(f"  {title:32}{seconds['infer']:6.2f} s {ratio:5.1f}x  {guards or 'no guard'}")


def bench_checking(layers):
    def declared(params, state, batch):
        jg.expect(batch, "batch time")
        inputs = jg.bounded(batch["inputs"], batch["mask"].sum(1), axis=1)
        return step(params, state, batch | {"inputs": inputs})

    args = (*model(layers), batch_of(jax.ShapeDtypeStruct, (4, 100), (4, 100)))
    print(f"\n{layers} layers: looking for broken contracts and misused padding")
    for title, fn in {"none declared": step, "a contract and a bound": declared}.items():
        with checking() as session:
            traced, tracing = timed(lambda fn=fn: trace(fn, args))
        findings, seconds = timed(lambda s=session, t=traced: s.findings(t))
        assert findings == []
        print(f"  {title:24}{seconds * 1e3:9.1f} ms, {seconds / tracing:.1%} of the trace")


def main():
    print("infer_shapes, and its time in plain traces of the model")
    bench_vision("U-Net, 4 levels", vision.UNet(), "b h w 3")
    bench_vision("pooling, then dense", vision.PoolAndDense(), "b h w 3")
    bench_vision("the same with named channels", vision.PoolAndDense(), "b h w c")
    bench_vision("ViT, 12 layers", vision.ViT(), "b h w 3")
    bench_vision("ResNet-50", vision.ResNet50(), "b h w 3")
    for layers in (1, 24):
        bench_guards(layers)
    bench_checking(24)


if __name__ == "__main__":
    main()
