"""The built-in targets, held against JAX's own export and lowering."""

import collections
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jaxguard as jg
from jaxguard._core import markers
from jaxguard._core.tracing import trace
from jaxguard._core.versions import assuming_gpu_libraries
from jaxguard.checks.targets import KINDS, TARGETS, target_findings

X = jax.ShapeDtypeStruct((4, 4), np.float32)
Pair = collections.namedtuple("Pair", "first second")


def obstacles(fn, *args, target):
    return [f for f in jg.check(fn, *args, target=target).findings if f.kind in KINDS]


def on_host(x):
    return jax.pure_callback(np.sin, x, x)


def on_mesh(fn):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], "data")
    return jax.shard_map(
        lambda x: fn(lax.psum(x, "data")), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()
    )


def schur(x):
    return lax.linalg.schur(x)[0]


FUNCTIONS = {
    "plain": lambda x: jax.nn.softmax(x @ x),
    "random": lambda x: jax.random.normal(jax.random.key(x.argmax())),
    "solve": lambda x: jnp.linalg.solve(x, jnp.fft.fft(x).real),
    "pure_callback": on_host,
    "unused callback": lambda x: (on_host(x), x)[1],
    "io_callback": lambda x: io_callback(np.sin, x, x),
    "print": lambda x: (jax.debug.print("{}", x), x)[1],
    "callback in a loop": lambda x: lax.fori_loop(0, 2, lambda _, y: jax.checkpoint(on_host)(y), x),
    "checkify": lambda x: (checkify.check(x[0, 0] > 0, "positive"), x)[1],
    "foreign call": lambda x: jax.ffi.ffi_call("unknown_kernel", x)(x),
    "eig": lambda x: jnp.linalg.eigvals(x),
    "schur": schur,
    "pivoted qr": lambda x: jax.scipy.linalg.qr(x, pivoting=True)[0],
    "schur only on a CPU": lambda x: lax.platform_dependent(x, cpu=schur, default=jnp.sin),
    "collective": on_mesh(jnp.sin),
    "schur on a mesh": on_mesh(schur),
    "int2 result": lambda x: x.astype(jnp.int2),
}
CALLBACKS = {"pure_callback", "io_callback", "print", "callback in a loop"}


def succeeds(action):
    try:
        action()
    except (KeyError, NotImplementedError, ValueError):
        return False
    return True


@pytest.mark.parametrize("name", FUNCTIONS)
def test_export_agrees_with_jax_export(name):
    fn = FUNCTIONS[name]
    exports = succeeds(lambda: jax.export.export(jax.jit(fn))(X).serialize())
    assert len(obstacles(fn, X, target="export")) == (0 if exports else 1)
    assert not exports or name not in CALLBACKS


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_platforms_agree_with_jax_lowering(name, platform):
    fn = FUNCTIONS[name]
    # Callbacks run everywhere, but JAX lowers them only for a backend that is present.
    with assuming_gpu_libraries():
        lowers = name in CALLBACKS or succeeds(
            lambda: jax.jit(fn).trace(X).lower(lowering_platforms=(platform,))
        )
    assert len(obstacles(fn, X, target=platform)) == (0 if lowers else 1)


def test_every_obstacle_is_at_its_line():
    def fn(x):
        x = jnp.linalg.eigvals(x).real * x
        x = lax.scan(lambda c, _: (lax.linalg.hessenberg(c)[0], None), x, length=2)[0]
        return jnp.linalg.eigvals(x)

    first = inspect.getsourcelines(fn)[1]
    found = obstacles(fn, X, target="tpu")
    assert [(f.primitive, f.source.line - first, f.severity) for f in found] == [
        ("eig", 1, "error"),
        ("hessenberg", 2, "error"),
        ("eig", 3, "error"),
    ]
    assert [f.primitive for f in obstacles(fn, X, target="cuda")] == ["hessenberg"]
    assert jg.check(fn, X, target="tpu", ignore=["unsupported_primitive"]).ok


def test_symbolic_sizes():
    assert obstacles(jax.nn.softmax, jg.spec("batch 4"), target="export") == []
    assert len(obstacles(FUNCTIONS["eig"], jg.spec("n n"), target="tpu")) == 1


def test_a_tpu_emulates_float64_but_has_neither_its_bits_nor_complex128():
    def fn(x):
        y = x.astype(np.float64)
        return jnp.sin(y) * 2, x + 1.0

    def kinds(then):
        found = obstacles(lambda x: then(x.astype(np.float64)), X, target="tpu")
        return [(f.kind, f.dtype) for f in found if f.severity == "error"]

    with jax.enable_x64():
        (finding,) = obstacles(fn, X, target="tpu")
        assert obstacles(fn, X, target="cuda") == []
        assert kinds(jnp.fft.fft) == [("unsupported_dtype", "complex128")]
        assert kinds(lambda y: y.view(np.uint64)) == [("unsupported_primitive", "float64")]
    assert (finding.kind, finding.severity, finding.dtype) == ("emulated_dtype", "note", "float64")
    assert finding.source.line == inspect.getsourcelines(fn)[1] + 1


def test_cudnn_attention_runs_on_a_gpu_only():
    def loss(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()

    q = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.float16)
    assert obstacles(jax.grad(loss), q, target="cuda") == []
    found = obstacles(loss, q, target="tpu")
    assert [(f.kind, f.source.function) for f in found] == [("unsupported_primitive", "loss")]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_foreign_call_needs_a_handler_for_the_platform(platform):
    lapack = jax.ffi.ffi_call("lapack_sgetrf_ffi", X)
    (finding,) = obstacles(lapack, X, target=platform)
    assert (finding.severity, finding.primitive) == ("error", "ffi_call")
    assert obstacles(lapack, X, target=jg.Target("here", platform="cpu")) == []
    only_here = functools.partial(lax.platform_dependent, cpu=lapack, default=jnp.sin)
    assert obstacles(only_here, X, target=platform) == []


def test_an_unregistered_pytree_is_a_note():
    def fn(x):
        return Pair(x, x)

    (finding,) = obstacles(fn, X, target="export")
    assert (finding.kind, finding.severity) == ("unregistered_pytree", "note")
    assert "Pair" in finding.help
    assert not succeeds(jax.export.export(jax.jit(fn))(X).serialize)


def test_a_guarded_step_can_be_exported():
    tx = jg.guard(optax.sgd(0.1))

    def step(params, grads):
        updates, state = tx.update(grads, tx.init(params), params)
        return updates, jax.tree.leaves(state)

    assert not obstacles(step, X, X, target="export")
    assert succeeds(lambda: jax.export.export(jax.jit(step))(X, X))


@pytest.mark.parametrize("target", [*TARGETS, jg.checks.targets.Target("sine", primitives=["sin"])])
def test_every_target_accepts_markers(target):
    with markers.listening(markers.Named):
        traced = trace(lambda x: jnp.sin(markers.mark(x, markers.Named("x"))), [X])
    assert markers.marker_p in {eqn.primitive for eqn in traced.body.jaxpr.eqns}
    assert target_findings(traced.body, target) == []


def test_a_tosa_target_can_be_narrowed():
    assert obstacles(jnp.tanh, X, target="tosa") == []
    (finding,) = obstacles(lambda x: jnp.tanh(x), X, target=jg.tosa.Target("PRO-INT"))
    assert (finding.kind, finding.operator) == ("unsupported_type_profile", "TANH")
    assert finding.source.file == __file__
