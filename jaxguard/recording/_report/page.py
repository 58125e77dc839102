"""A run as one HTML page that needs no network and runs no script."""

from importlib import resources
from pathlib import PurePath

from jaxguard._core.extras import import_extra
from jaxguard._core.rendering import printable
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report import plots
from jaxguard.recording._report.onsets import Onset
from jaxguard.recording._report.recompiles import Recompiled
from jaxguard.recording._report.run import Run
from jaxguard.recording._report.wording import abridged

_MARKED = (RunKind.NONFINITE, RunKind.SPIKE, RunKind.DIVERGENCE, RunKind.STALLED)


def render_page(run: Run, title: str) -> str:
    """The findings, conflicts, recompiles and charts of `run`. It needs the `report` extra."""
    jinja2 = import_extra("jinja2", "report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_as_text
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    report, track = run.report(), run.tracks()[0]
    timeline, steps = run.timelines[track], run.step_range(track)
    onsets = [f for f in report.findings if isinstance(f, Onset) and f.kind in _MARKED]
    curves, more_curves = plots.curves(timeline, steps, onsets)
    findings, hidden = abridged(
        f for f in report.findings if not isinstance(f, Recompiled) or f.conflicts
    )
    page: str = environment.from_string(template).render(
        title=title,
        file_name=lambda path: PurePath(path).name,
        report=report,
        findings=findings,
        hidden=hidden,
        conflicts=run.conflicts(),
        recompiles=sorted(
            (f for f in report.findings if isinstance(f, Recompiled)), key=lambda f: f.step
        ),
        steps_per_cell=timeline.history.width,
        curves=curves,
        more_curves=more_curves,
        timeline=plots.recompile_timeline(run.recompiles, steps),
        heat_map=plots.gradient_heat_map(timeline, steps),
        loss_scale=plots.loss_scale_chart(timeline, steps),
    )
    return page


def _as_text(value: object) -> str:
    return printable(str(value))
