"""A run as one HTML page that needs no network and runs no script."""

from importlib import resources

from jaxguard._core.extras import import_extra
from jaxguard._core.rendering import printable
from jaxguard.recording import plots
from jaxguard.recording.conflicts import Conflict
from jaxguard.recording.recompiles import Recompiled
from jaxguard.recording.run import Run
from jaxguard.recording.wording import abridged


def render_page(run: Run, title: str) -> str:
    """The findings, conflicts, recompiles and charts of `run`. It needs the `report` extra."""
    jinja2 = import_extra("jinja2", "report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_as_text
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    report, history, steps = run.report(), run.values.history(), run.step_range
    findings, hidden = abridged(
        f for f in report.findings if not isinstance(f, Conflict | Recompiled)
    )
    page: str = environment.from_string(template).render(
        title=title,
        report=report,
        findings=findings,
        hidden=hidden,
        conflicts=[f for f in report.findings if isinstance(f, Conflict)],
        recompiles=sorted(
            (f for f in report.findings if isinstance(f, Recompiled)), key=lambda f: f.step
        ),
        steps_per_cell=history.width,
        timeline=plots.recompile_timeline(run.recompiles, steps),
        heat_map=plots.gradient_heat_map(history, steps),
        loss_scale=plots.loss_scale_chart(history, steps),
    )
    return page


def _as_text(value: object) -> str:
    return printable(str(value))
