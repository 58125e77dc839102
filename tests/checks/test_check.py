import dataclasses
import json
import pickle
import runpy
from enum import StrEnum, auto
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxguard as jg
from jaxguard.checks import SettingsError, Suspicion, _registry, rule
from tests.checks.helpers import alarms, assert_clean, f32

ROOT = Path(__file__).parents[2]
ARGS = f32(8, 1), f32(8)


def broadcasts(pred, y):
    return jnp.mean((pred - y) ** 2)


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_finding_reads_like_a_compilers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    line = broadcasts.__code__.co_firstlineno + 1
    report = jg.check(broadcasts, *ARGS)
    assert str(report.findings[0]).splitlines() == [
        "warning[outer_broadcast]: subtracting f32[8] from f32[8,1] gives f32[8,8]",
        f"  --> {__file__}:{line} in broadcasts",
        f"{line:5} |     return jnp.mean((pred - y) ** 2)",
        "  leaf: pred",
        "  note: each of 8 entries meets all 8, and the result is summed",
        "  help: give both the same shape, with `x[..., 0]` or `y[..., None]`",
    ]
    assert not report.ok and json.loads(report.to_json())["findings"][0]["shape"] == [8, 8]
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jg.jit, eqx.filter_jit])
@pytest.mark.parametrize(
    "args", [ARGS, (jnp.ones((8, 1)), jnp.ones(8)), (jg.spec("n 1"), jg.spec("n"))]
)
def test_every_kind_of_function_and_argument(wrap, args):
    (finding,) = alarms(wrap(broadcasts), *args)
    assert (finding.kind, finding.source.function) == ("outer_broadcast", "broadcasts")


def test_nothing_runs_and_nothing_is_donated():
    calls, x = [], jnp.ones(4)

    def fn(x):
        jax.debug.callback(calls.append, x)
        return x + 1

    jg.check(jax.jit(fn, donate_argnums=0), x)
    jax.effects_barrier()
    assert not calls and not x.is_deleted()


def test_static_and_keyword_arguments():
    def pick(x, column, *, scale):
        return x[:, int(column)] * scale

    for fn, static in [(pick, 1), (jax.jit(pick, static_argnames="column"), ())]:
        report = jg.check(fn, f32(2, 3), 3, kwargs={"scale": 2.0}, static_argnums=static)
        assert kinds(report) == ["index_out_of_bounds"]


@pytest.mark.parametrize(
    "option", [{"static_argnums": 4}, {"static_argnums": "x"}, {"kwargs": [1]}, {"ignore": 3}]
)
def test_an_option_that_cannot_be_used_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        jg.check(jnp.sum, jnp.ones(2), **option)


def test_a_composite_is_seen_through():
    (finding,) = jg.check(jax.lax.composite(lambda x: x[7], "my.pick"), jnp.ones(3)).findings
    assert finding.kind == "index_out_of_bounds"


def test_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match="first argument must be the function"):
        jg.check(jnp.ones(3), broadcasts)


def test_a_model_that_is_updated_in_place():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.List([nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(i)) for i in range(2)])
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model[0](x).sum())(model))

    (finding,) = alarms(nnx.jit(step), model, optimizer, f32(2))
    assert finding.kind == "no_gradient" and "[1].kernel" in finding.path
    assert optimizer.step[...] == 0


def test_one_line_is_one_finding_however_many_layers_repeat_it():
    def loss(pred, y):
        return sum(jax.checkpoint(broadcasts)(pred * depth, y) for depth in range(12))

    assert kinds(jg.check(jax.grad(loss), *ARGS)) == ["outer_broadcast"]


def test_a_broken_contract_and_a_targets_obstacle_are_errors():
    assert not jg.check(lambda x: jg.expect(x, "3 d"), f32(4, 2)).ok
    assert not jg.check(jnp.sort, f32(4), target="tosa").ok


def test_shared_calls_that_nest_exponentially_are_checked_once():
    fn = jax.jit(lambda x: x[9] + x)
    for _ in range(40):
        fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
    assert kinds(jg.check(fn, f32(4))) == ["index_out_of_bounds", "unchecked"]


def test_a_chain_longer_than_pythons_stack():
    def far(x):
        index = jnp.arange(2)
        for _ in range(3000):
            index = jax.lax.add(index, 1)
        return x[index]

    found = alarms(far, f32(3001), ignore="unrolled_loop")
    assert [finding.index for finding in found] == [3001]


def test_tokens_references_and_empty_arrays():
    def fn(x, empty):
        total = jax.new_ref(x)
        total[...] += empty.sum()
        return total[...], jax.lax.create_token(), empty[jnp.arange(0)]

    assert_clean(lambda *args: fn(*args)[::2], f32(4), f32(0))


def test_the_example():
    flawed, mended = runpy.run_path(str(ROOT / "examples/find_mistakes.py"))["reports"]()
    expected = "key_reuse no_gradient outer_broadcast silent_upcast state_drift"
    assert kinds(flawed) == expected.split() and kinds(mended) == []


class TestSilencing:
    def test_by_kind(self):
        assert kinds(jg.check(broadcasts, *ARGS, ignore=["outer_broadcast"])) == []
        assert kinds(jg.check(broadcasts, *ARGS, ignore="key_reuse")) == ["outer_broadcast"]

    def test_by_comment(self):
        def fn(pred, y):
            a = jnp.mean(pred - y)  # jaxguard: ignore[key_reuse, outer_broadcast]
            # jaxguard: ignore[outer_broadcast]
            b = jnp.mean(pred - y)
            c = jnp.mean(pred - y)  # jaxguard: ignore[key_reuse]
            return a + b + c

        (finding,) = alarms(fn, *ARGS)
        assert finding.source.line == fn.__code__.co_firstlineno + 4

    @pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
    def test_in_the_nearest_pyproject_with_a_table(self, start, tmp_path, monkeypatch):
        settings = b'[tool.jaxguard]\r\nignore = ["outer_broadcast"]\r\n'
        (tmp_path / "pyproject.toml").write_bytes(start + settings)
        (inner := tmp_path / "inner").mkdir()
        (inner / "pyproject.toml").write_text('[project]\ndependencies = ["jaxguard"]')
        monkeypatch.chdir(inner)
        assert kinds(jg.check(broadcasts, *ARGS)) == []

    def test_a_misspelt_kind_is_an_error(self):
        with pytest.raises(SettingsError, match="did you mean 'outer_broadcast'"):
            jg.check(broadcasts, *ARGS, ignore=["outer_brodcast"])
        with pytest.raises(SettingsError, match="did you mean 'key_reuse'"):
            jg.jit(ignore="keyreuse")
        with pytest.raises(SettingsError, match=r"test_check.py:\d+: no finding has the kind 'x'"):
            jg.check(lambda a, b: jnp.mean(a - b), *ARGS)  # jaxguard: ignore[x]
        with pytest.raises(SettingsError, match="name the kind"):
            jg.check(lambda a, b: jnp.mean(a - b), *ARGS)  # jaxguard: ignore

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            (b'[tool.jaxguard]\nignore = ["lost_updates"]', "did you mean 'lost_update'"),
            (b'[tool.jaxguard]\nignore = "lost_update"', "takes only"),
            (b'[tool.jaxguard]\nignored = ["lost_update"]', "takes only"),
            (b"[tool.jaxguard", "is not TOML"),
            ("[tool.jaxguard]".encode("utf-16"), "in UTF-8"),
        ],
    )
    def test_a_table_that_cannot_be_used(self, text, cause, tmp_path, monkeypatch):
        (tmp_path / "pyproject.toml").write_bytes(text)
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SettingsError, match=f"pyproject.toml.*{cause}"):
            jg.check(jnp.sin, 1.0)


class Kind(StrEnum):
    NO_SORTING = auto()


class TestOwnRules:
    @pytest.fixture(autouse=True)
    def _restore(self):
        yield
        _registry.RULES.pop(Kind.NO_SORTING, None)

    def test_a_rule_reports_and_can_be_silenced(self):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Sorting(Suspicion):
            length: int

        @rule(Kind.NO_SORTING)
        def find(program):
            for value in program.graph.values("sort"):
                yield Sorting(
                    kind=Kind.NO_SORTING,
                    message="sorts",
                    source=value.source,
                    length=value.shape[0],
                )

        (finding,) = alarms(lambda x: jax.lax.map(jnp.sort, x), f32(2, 5))
        assert (finding.kind, finding.length, finding.source.file) == ("no_sorting", 5, __file__)
        assert kinds(jg.check(jnp.sort, f32(5), ignore="no_sorting")) == []

    def test_a_rule_that_crashes_is_a_note(self):
        rule(Kind.NO_SORTING)(lambda program: 1 / 0)
        report = jg.check(broadcasts, *ARGS)
        assert kinds(report) == ["outer_broadcast", "unchecked"]
        assert "no_sorting could not finish: ZeroDivisionError" in report.findings[1].message

    def test_a_kind_is_no_plain_string(self):
        with pytest.raises(TypeError, match="StrEnum"):
            rule("no_sorting")


def test_a_fault_in_a_package_has_its_line_there_and_the_users_call(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    text = "def errors(a, b):\n    first = (a - b).mean()\n    return first + (a * b - b).mean()\n"
    (file := folder / "losses.py").write_text(text)
    errors = runpy.run_path(str(file))["errors"]

    def loss(pred, y):
        return errors(pred, y)

    for fn in (loss, errors):
        found = jg.check(fn, *ARGS).warnings
        assert [(f.library.file, f.library.line) for f in found] == [(str(file), 2), (str(file), 3)]
        assert {f.source.file for f in found} == {__file__}
        assert f"inside the library, at {file}:2 in errors" in str(found[0])
