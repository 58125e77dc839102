"""Calling `cost`, reading what it gives, and what happens when something is amiss."""

import dataclasses
import json
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxguard as jg
from examples import fit_7b
from jaxguard.costs import _compiling, _devices, _hlo, _search
from tests.costs.helpers import MIB, array, code, mesh, notes, train_arguments, train_step


@pytest.fixture(scope="module")
def result():
    return jg.cost(train_step, *train_arguments(mesh(data=4)), on="cpu", memory=20 * MIB)


def test_the_table_has_the_verdict_the_leaves_the_lines_and_the_findings(result):
    text = repr(result)
    assert text.startswith("train_step on 4 x cpu needs ")
    assert "on each device, and does not fit in 20.0 MiB" in text
    for part in ("params['first']", "all-reduce  data  helpers.py:", "FLOP", "error[does_not_fit]"):
        assert part in text


def test_json_has_every_figure(result):
    data = json.loads(result.to_json())
    assert (data["peak_bytes"], data["fits"]) == (result.peak_bytes, False)
    assert sum(use["bytes"] for use in data["memory"]) == sum(data["groups"].values())
    assert data["collectives"][0]["source"]["line"] == result.collectives[0].source.line


def test_a_name_stays_text_in_the_page_the_picture_and_the_terminal():
    name = "<script>[red]\x1b&"
    result = jg.cost(lambda tree: tree[name] * 2, {name: array(64)})
    texts = [each.text for each in ElementTree.fromstring(result.to_svg()).iter() if each.text]
    assert f"tree[{name!r}]" in texts
    assert "<script>" not in result._repr_html_()
    assert f"tree[{name!r}]" in repr(result)


def test_the_picture_has_a_bar_in_proportion_for_each_part(result):
    boxes = [each for each in ElementTree.fromstring(result.to_svg()) if each.get("height") == "14"]
    widths = np.array([float(box.get("width")) for box in boxes])
    sizes = np.array([use.bytes for use in result.memory[:15]])
    assert widths == pytest.approx(np.maximum(sizes / sizes[0] * widths[0], 1), abs=0.1)


def test_a_file_may_have_any_name(tmp_path):
    file, scope = str(tmp_path / 'mod"èle (1), 模型.py'), {"jnp": jnp}
    exec(compile("def étape(x):\n    return jnp.outer(x, x)", file, "exec"), scope)
    assert jg.cost(scope["étape"], array(64)).memory[0].source == jg.Source(file, 2, "étape")


def test_static_and_keyword_arguments_numbers_and_keys():
    def step(x, copies, *, scale, key):
        return jnp.tile(x, copies) * scale + jax.random.normal(key)

    kwargs = {"scale": 2.0, "key": jax.random.key(0)}
    result = jg.cost(step, np.ones(1024), 3, kwargs=kwargs, static_argnums=1)
    sizes = {use.path: use.bytes for use in result.memory}
    assert [sizes[path] for path in ("x", "scale", "key", "result")] == [4096, 4, 8, 3 * 4096]


def test_a_mesh_of_described_cards_says_what_to_compile_for(h100s):
    assert jg.cost(jnp.sin, array(64, on=h100s(2), spec=["data"])).on == "h100"


@pytest.mark.parametrize("card", ["a100", "h200", "b200"])
def test_each_card_compiles(card, cuda_plugin):
    x = array(1024, 1024, dtype="bfloat16")
    result = jg.cost(lambda x: jnp.tanh(x @ x), x, on=card)
    assert (result.on, result.groups["results"]) == (card, 2 * MIB)
    assert result.device_bytes == jg.costs.CARDS[card].memory


def test_it_is_silent_and_leaves_the_caches_alone_whatever_was_imported(cuda_plugin, tmp_path):
    script = f"""
import jaxguard.costs, jax, jaxguard as jg
jax.numpy.ones(3).sum()
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = jax.ShapeDtypeStruct((2**18,), "float32")
for on in ("h100", "h100", None, None):
    print(jg.cost(lambda x: jax.numpy.outer(x, x), x, on=on).peak_bytes // 2**30)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr, list(tmp_path.iterdir())) == (["256"] * 4, "", [])


def test_without_the_plugin_the_error_names_the_extra(monkeypatch):
    def no_plugin(**_):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr(_devices.topologies, "get_topology_desc", no_plugin)
    for name in _devices._PLUGINS:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="jaxguard's 'cost' extra"):
        jg.cost(jnp.sin, array(8), on=dataclasses.replace(jg.costs.CARDS["h100"], name="other"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jg.cost(jnp.sin, jg.spec("batch 3")), "x has the shape .* each size as a number"),
        (lambda: jg.cost(jnp.sin, array(3), memory="8GB"), "memory is a positive number"),
        (lambda: jg.cost(jnp.sin, array(3), on="gpu"), "unknown card 'gpu'"),
        (lambda: jg.cost(jnp.sin, array(3), on="v9:2x2"), "unknown TPU 'v9'"),
        (lambda: jg.Card("a", memory=0, compute_capability=(9, 0)), "memory is a positive"),
        (lambda: jg.Card("a", memory=1, compute_capability=9.0), "compute_capability is 9.0"),
        (lambda: jg.largest_batch(jnp.add, array(2), array(3), batch_argnums=(0, 1)), "one size"),
        (lambda: jg.largest_batch(jnp.sin, array(2), batch_argnums=1), "takes positions"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size=", "bytes="),
        ("allocation 0: size ", "allocation 0: size 1"),
        ("{}:", "{}: from "),
        ("%", ""),
        ("f32[", "real["),
        ("(%", "(f32[] %"),
        ("replica_groups=", "replica_groups=new"),
        ("replica_groups=", "groups="),
        ("file_location_id", "location"),
        (" parameter(", " argument("),
        ("body=", "loop="),
    ],
)
def test_text_in_another_form_is_refused(old, new, monkeypatch):
    dumped = _compiling._dumped
    monkeypatch.setattr(_compiling, "_dumped", lambda *args: dumped(*args).replace(old, new))
    monkeypatch.setattr(
        _compiling, "HloModule", lambda text: _hlo.HloModule(text.replace(old, new))
    )

    def step(x):
        return jax.lax.scan(lambda x, _: (x / x.sum(), None), x, length=3)[0]

    with pytest.raises(jg.costs.CompilerTextError, match="gives no figures rather than wrong"):
        jg.cost(step, array(4096, on=mesh(data=2), spec=["data"]), on="cpu")


def test_the_largest_batch_fits_and_the_next_does_not():
    devices, limit = mesh(data=4), 64 * MIB

    def fits(batch):
        return jg.cost(train_step, *train_arguments(devices, batch=batch), memory=limit).fits

    size = jg.largest_batch(train_step, *train_arguments(devices), multiple_of=6, memory=limit)
    assert (size % 12, fits(size), fits(size + 12)) == (0, True, False)
    assert jg.largest_batch(train_step, *train_arguments(devices), memory=MIB) == 0


@given(st.integers(0, 10**4), st.integers(0, 50), st.sampled_from([1, 2]), st.integers(1, 5000))
def test_the_search_ends_at_the_edge_in_few_compiles(fixed, each, power, first):
    tried = []

    @dataclasses.dataclass
    class Figures:
        peak_bytes: int
        device_bytes = 10**5
        fits = property(lambda self: self.peak_bytes <= self.device_bytes)

    def cost_at(size):
        tried.append(size)
        return Figures(max(fixed + each * size**power, 2 * fixed))

    found = _search._last_that_fits(cost_at, first, 5000)
    assert len(tried) <= (24 if power == 2 else 10)
    assert found == max(size for size in range(5001) if cost_at(size).fits)


def test_the_7b_example_does_not_fit_until_its_layer_is_checkpointed(cuda_plugin, capsys):
    before, after = fit_7b.main()
    assert (before.fits, after.fits, after.findings) == (False, True, ())
    assert code(before.memory[0]) == code(notes(before)["kept_attention"])
    assert "softmax" in code(before.memory[0])
    for result in (before, after):
        alive = [
            use for use in result.memory if use.group != "reserved" and (use.source or use.path)
        ]
        assert sum(use.bytes for use in alive) >= 0.9 * result.peak_bytes
        assert all(each.source and each.axes == ("data",) for each in result.collectives)
    assert "6.74B parameters" in capsys.readouterr().out
