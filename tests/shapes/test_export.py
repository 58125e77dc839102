import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxguard as jg
from examples import shape_guards
from jaxguard.shapes import Domain, GuardedExport

STORED = Path(__file__).with_name("domain_v1.json")


def best_heads(x, y, k):
    heads = (x + y).reshape(x.shape[0], 4, -1)
    return lax.top_k(heads.sum(1).T, k)[0]


LINE = best_heads.__code__.co_firstlineno


def ramp(*shape):
    return jnp.arange(np.prod(shape), dtype="float32").reshape(shape)


@pytest.fixture(scope="module")
def table():
    specs = jg.spec("m d", m=(1, 99)), jg.spec("n d")
    return jg.infer_shapes(best_heads, *specs, 3, static_argnums=2)


def test_one_stored_trace_serves_every_admitted_size_and_refuses_the_rest(table):
    served = table.export()
    exported, text = served.exported.serialize(), served.domain.to_json()
    loaded = GuardedExport(export.deserialize(exported), Domain.from_json(text))
    for shape in [(3, 4), (7, 12)]:
        args = ramp(*shape), ramp(*shape), 3
        np.testing.assert_array_equal(loaded.call(*args), best_heads(*args))
    with pytest.raises(jg.ShapeGuardError) as caught:
        loaded.call(ramp(2, 6), ramp(2, 6), 3)
    assert caught.value.kind == "constraint_violation"
    assert [(f.message, f.source.line) for f in caught.value.findings] == [
        ("this line needs d % 4 == 0, but d is 6", LINE + 1),
        ("this line needs m >= 3, but m is 2", LINE + 2),
    ]


def test_jax_export_takes_the_guards_as_constraints(table):
    exported = export.export(jax.jit(best_heads, static_argnums=2))(*table.symbolic_args())
    assert exported.call(ramp(5, 8), ramp(5, 8)).shape == (2, 3)
    for shapes in [[(5, 8), (4, 8)], [(5, 6)] * 2, [(2, 8)] * 2, [(100, 8)] * 2]:
        with pytest.raises(ValueError, match="do not match"):
            exported.call(*(ramp(*shape) for shape in shapes))


def test_keyword_arguments_are_exported_too():
    def scale(x, *, by):
        return x * by

    table = jg.infer_shapes(scale, jg.spec("m"), kwargs={"by": jg.spec("n")})
    own = export.export(jax.jit(scale))(*table.symbolic_args(), **table.symbolic_kwargs())
    for served in (own, table.export()):
        assert served.call(ramp(3), by=ramp(3)).tolist() == [0, 1, 4]


def test_the_branch_that_was_not_traced_is_never_served():
    table = jg.infer_shapes(lambda x: x if x.shape[0] == x.shape[1] else -x, jg.spec("m n"))
    served = table.export()
    np.testing.assert_array_equal(served.call(ramp(2, 3)), -ramp(2, 3))
    with pytest.raises(jg.ShapeGuardError, match="only sufficient"):
        served.call(ramp(2, 2))
    with pytest.raises(ValueError, match="do not match"):
        served.exported.call(ramp(2, 2))


def test_the_first_stored_format_opens(table):
    domain = Domain.from_json(STORED.read_bytes())
    assert list(map(str, domain.guards)) == ["m == n", "d % 4 == 0", "m >= 3"]
    assert [domain.accepts(ramp(m, 4), ramp(m, 4), 3) for m in (2, 3, 100)] == [False, True, False]
    assert not domain.accepts(ramp(3, 4), ramp(3, 4), 2)
    assert Domain.from_json(table.domain.to_json()) == table.domain


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_opens_as_windows_saves_it(encoding):
    saved = STORED.read_text("utf-8").replace("\n", "\r\n").encode(encoding)
    assert Domain.from_json(saved) == Domain.from_json(STORED.read_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2; upgrade"),
        ({"format": "other"}, "its format is 'other'"),
        ({"guards": [{}]}, r"field `condition` - at `\$.guards\[0\]`"),
        ({"ranges": [["m", "n/a", 9]]}, r"got `str` - at `\$.ranges\[0\]\[1\]`"),
        ({"arrays": {}}, "no argument has the size"),
        ({"arrays": {"x": ["float32", ["exit(1)"]]}}, "made of integers.*in the axes of 'x'"),
    ],
)
def test_a_damaged_file_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Domain.from_json(json.dumps(json.loads(STORED.read_bytes()) | change))


@pytest.mark.parametrize(("text", "cause"), [("\n", "empty"), ("```json\n{}", "not JSON.*line 1")])
def test_what_is_no_json_is_named_as_that(text, cause):
    with pytest.raises(ValueError, match=cause):
        Domain.from_json(text)


def test_values_that_another_tool_wrote_as_text_keep_their_meaning():
    text = STORED.read_text("utf-8").replace("false", '"false"').replace("99", "99.0")
    assert Domain.from_json(text) == Domain.from_json(STORED.read_bytes())


def test_the_example_finds_both_faults_and_mends_them(capsys):
    shape_guards.main()
    draft, mended = capsys.readouterr().out.split("Mended:")
    assert "time == 16" in draft and "warning[non_exact_shape]" in draft
    assert "time == 16" not in mended and "warning" not in mended
    assert "8 x 64 gives (8, 3)" in mended and "needs time <= 64, but time is 65" in mended
