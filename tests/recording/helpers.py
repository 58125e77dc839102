import linecache
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxguard as jg

FIXTURE = Path(__file__).with_name("version1.jsonl")

both_modes = pytest.mark.parametrize("values", [False, True], ids=["metadata", "values"])
both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def cpu_mesh(axis_type=AxisType.Auto, shape=(4,), names=("data",)):
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=(axis_type,) * len(names))


def on(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, jax.P(*spec)))


def conflicts_of(recorder):
    return {(c.path, c.kind): c.values for c in recorder.conflicts()}


def of_kind(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def audit_of(fn, *args, **options):
    """The audit of one call, whose result must be the unwatched one."""
    recorder = jg.Recorder(**{"values": True} | options)
    step = jax.jit(fn)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5),
        recorder.watch(step)(*args),
        step(*args),
    )
    return recorder.report().audit


def assert_describes(summary, x):
    x = np.asarray(x).astype(np.float64)
    finite = x[np.isfinite(x)]
    counts = x.size, x.size - finite.size, np.isnan(x).sum(), (x == 0).sum()
    assert (summary.size, summary.nonfinite, summary.nan, summary.zero) == counts
    expected = [finite.min(), finite.max()] if finite.size else [None, None]
    assert [summary.min, summary.max] == pytest.approx(expected, rel=1e-5, abs=0)
    assert summary.peak_norm == pytest.approx(np.linalg.norm(finite), rel=1e-4, abs=0)


def line_of(source):
    return linecache.getline(source.file, source.line).strip()
