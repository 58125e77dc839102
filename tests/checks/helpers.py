"""Writing a rule's tests as pairs of programs: one with a mistake, and its mended twin."""

import ast
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType

import jaxguard as jg


def _spec(dtype):
    return lambda *shape: jax.ShapeDtypeStruct(shape, dtype)


f32, f16, bf16 = _spec(jnp.float32), _spec(jnp.float16), _spec(jnp.bfloat16)
i32, i16, i8, u8, u32, flags = map(_spec, ("int32", "int16", "int8", "uint8", "uint32", bool))
KEY = jax.eval_shape(jax.random.key, 0)


def findings(fn, *args, **declared):
    """Those of a check in which every rule ran to its end."""
    try:
        report = jg.check(fn, *args, **declared)
    except NotImplementedError as error:
        if "Scan3" not in str(error):
            raise
        pytest.skip("JAX cannot trace this under jax_scan3")
    assert "could not finish" not in str(report), report
    return list(report.findings)


def alarms(fn, *args, **declared):
    return [finding for finding in findings(fn, *args, **declared) if finding.severity != "note"]


def assert_clean(fn, *args, **declared):
    found = alarms(fn, *args, **declared)
    assert not found, jg.Report(found)


def _marked_lines(build):
    """The lines of the statement that ends in `# here`."""
    lines, first = inspect.getsourcelines(build)
    return [
        first - 1 + line
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Assign | ast.Return) and "# here" in lines[node.end_lineno - 1]
        for line in range(node.lineno, node.end_lineno + 1)
    ]


def pair(kind, *, also=(), declared=None, **fields):
    """Make a test of `build(bug)`, which returns a function and its arguments.

    The mistake must give one finding of `kind` with these `fields`, in the statement marked
    `# here` if one is, and none of other kinds than `also`. The twin must give none. Notes count
    only if the finding's `severity` is one. `declared` holds the `state` and `data` of the check.
    """
    declared, check = declared or {}, findings if fields.get("severity") == "note" else alarms

    def decorate(build):
        def test():
            found = check(*build(True), **declared)
            assert [f.kind for f in found if f.kind not in also] == [kind], jg.Report(found)
            (finding,) = (f for f in found if f.kind == kind)
            assert {name: getattr(finding, name) for name in fields} == fields
            marked = _marked_lines(build)
            assert finding.help
            if marked:
                assert finding.source.file == build.__code__.co_filename, finding
                assert finding.source.line in marked, finding
            assert check(*build(False), **declared) == []

        test.programs, test.declared = [lambda: build(True), lambda: build(False)], declared
        return test

    return decorate


def clean(build):
    """Make a test that the function which `build()` returns, with its arguments, is left alone."""

    def test():
        assert_clean(*build())

    test.programs, test.declared = [build], {}
    return test


def on_shards(fn, in_specs, out_specs, **options):
    """`fn` under a `shard_map` over two devices, along the axis "data"."""
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def training(loss, tx, params, *batch):
    """An Optax step over `loss(params, *batch)`, and its arguments."""

    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, params, jax.eval_shape(tx.init, params), *batch
