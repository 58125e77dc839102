"""The charts of the report page, each as an SVG image."""

import base64
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxguard._core.extras import import_extra
from jaxguard._core.findings import Severity
from jaxguard._core.rendering import printable
from jaxguard.recording._report.onsets import Onset, finest
from jaxguard.recording._report.spikes import parameter_gradients, total_norm
from jaxguard.recording._report.timeline import Timeline
from jaxguard.recording._store.records import Makeup, Recompile, Role, Statistic

_MOST_ROWS, _LONGEST_LABEL = 48, 44
_MOST_CURVES, _MOST_LABELS = 8, 6
_WIDTH, _ROW_HEIGHT, _MARGIN = 11.0, 0.17, 0.6  # Inches.
_LEFT, _RIGHT = 0.27, 0.91  # The same in all charts, so that their steps line up.
_BLUE, _AMBER, _RED, _GREY = "#2563eb", "#d97706", "#dc2626", "#d4d4d8"
_STYLE = {
    "text.parse_math": False,  # A name with dollar signs is no formula.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def recompile_timeline(recompiles: Sequence[Recompile], steps: tuple[int, int]) -> str | None:
    def draw(axes: Any) -> None:
        at, seconds = [r.step for r in recompiles], [r.seconds for r in recompiles]
        axes.vlines(at, 0, seconds, color=_AMBER)
        axes.scatter(at, seconds, color=_AMBER, clip_on=False)
        axes.set(ylabel="seconds", ylim=(0, None))

    return _chart(draw, 0.9, steps) if recompiles else None


class Curve(NamedTuple):
    """A line between `low` and `high`, which differ where a bucket has several steps."""

    label: str
    low: Any
    high: Any
    parts: Sequence[Any] = ()


def curves(
    timeline: Timeline, steps: tuple[int, int], onsets: Sequence[Onset]
) -> tuple[list[tuple[str, str]], int]:
    """A chart of each scalar, the gradient's norm and each tensor, and how many are left out."""
    starts, table = timeline.history.coarse()
    if not len(starts):
        return [], 0
    columns = timeline.columns
    low, high = table[..., Statistic.MIN], table[..., Statistic.MAX]
    low, high = np.where(low <= high, [low, high], np.nan)
    magnitudes, is_scalar = np.maximum(-low, high), table[..., Statistic.SIZE].max(0) == 1
    values = [i for i, c in enumerate(columns[: table.shape[1]]) if c.role == Role.VALUE]
    blamed = {onset.path for onset in onsets}
    blamed |= {columns[i].id for i in values if columns[i].name in blamed}

    def curve(position: int) -> Curve:
        name = columns[position].id
        if is_scalar[position]:
            return Curve(name, low[:, position], high[:, position])
        parts = [magnitudes[:, i] for i in values if columns[i].id == name and columns[i].part]
        return Curve(f"max |{name}|", magnitudes[:, position], magnitudes[:, position], parts)

    def importance(position: int) -> tuple[bool, bool]:
        name = columns[position].id
        is_loss = is_scalar[position] and timeline.lineages.get(name) != Makeup.NEITHER
        return not is_loss, name not in blamed

    wholes = sorted((i for i in values if not columns[i].part), key=importance)
    shown = [curve(position) for position in wholes[:_MOST_CURVES]]
    if gradients := [i for i in parameter_gradients(columns) if i < table.shape[1]]:
        shown.append(Curve("gradient norm", *[total_norm(table, gradients)] * 2))
    if updates := [i for i, c in enumerate(columns[: table.shape[1]]) if c.role == Role.UPDATE]:
        moves = high[:, updates]
        shown.append(
            Curve("update / size, by leaf", np.fmin.reduce(moves, 1), np.fmax.reduce(moves, 1))
        )
    charts = [
        (each.label, _curve_chart(starts, each, steps, onsets, is_first=not place))
        for place, each in enumerate(shown)
    ]
    return charts, len(wholes[_MOST_CURVES:])


def _curve_chart(
    starts: Any, curve: Curve, steps: tuple[int, int], onsets: Sequence[Onset], *, is_first: bool
) -> str:
    known = ~np.isnan(curve.high)

    def draw(axes: Any) -> None:
        for part in curve.parts:
            axes.plot(starts[known], part[known], color=_BLUE, alpha=0.3, linewidth=0.6)
        axes.fill_between(
            starts[known], curve.low[known], curve.high[known], color=_BLUE, alpha=0.3
        )
        marker = "o" if known.sum() == 1 else ""
        axes.plot(starts[known], curve.high[known], color=_BLUE, linewidth=1, marker=marker)
        if known.any() and 0 < curve.low[known].min() < curve.high[known].max() / 30:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are formulas.
            axes.minorticks_off()
        axes.text(-0.08, 0.5, _label([curve.label]), transform=axes.transAxes, ha="right", size=9)
        for place, onset in enumerate(onsets):
            colour = _RED if onset.severity == Severity.ERROR else _AMBER
            axes.axvline(onset.step, color=colour, linewidth=1, linestyle=":")
            if is_first and place < _MOST_LABELS:
                at = onset.step, 0.85 - 0.14 * (place % 3), f"\N{EN SPACE}{onset.kind}"
                axes.text(*at, transform=axes.get_xaxis_transform(), color=colour)

    return _chart(draw, 0.9, steps, names_its_axis=False)


def gradient_heat_map(timeline: Timeline, steps: tuple[int, int]) -> str | None:
    starts, table = timeline.history.coarse()
    columns = timeline.columns[: table.shape[1]]
    # Those of observed values carry the loss scale, and would take up most of the colours.
    ids = {columns[position].id for position in parameter_gradients(columns)}
    gradients = finest(c for c in columns if c.role == Role.GRADIENT and c.id in ids)
    rows = _rows({column.name: timeline.positions[column] for column in gradients})
    if not rows or not len(starts):
        return None
    squares = np.square(table[..., Statistic.NORM], dtype=np.float64)
    norms = np.array([np.sqrt(squares[:, group].sum(1)) for _, group in rows])
    ran = np.array([table[:, group, Statistic.SIZE].any(1) for _, group in rows])
    spoiled = np.array([table[:, group, Statistic.NONFINITE].any(1) for _, group in rows])
    edges = np.append(starts, starts[-1] + timeline.history.width) - 0.5

    def draw(axes: Any) -> None:
        def paint(cells: Any, shown: Any, **style: Any) -> Any:
            masked = np.where(shown, cells, np.nan)
            return axes.pcolormesh(
                edges, np.arange(len(rows) + 1), masked, rasterized=True, **style
            )

        colours = import_extra("matplotlib.colors", "report")
        mesh = paint(np.log10(np.where(norms > 0, norms, 1)), norms > 0, cmap="viridis")
        paint(ran, ran & (norms == 0), cmap=colours.ListedColormap([_GREY]))
        paint(spoiled, spoiled, cmap=colours.ListedColormap([_RED]))
        axes.set_yticks(np.arange(len(rows)) + 0.5, [label for label, _ in rows])
        axes.invert_yaxis()
        axes.figure.colorbar(mesh, axes.inset_axes((1.015, 0, 0.02, 1)), label="log10 of the norm")

    return _chart(draw, max(1.2, _ROW_HEIGHT * len(rows)), steps)


def loss_scale_chart(timeline: Timeline, steps: tuple[int, int]) -> str | None:
    starts, table = timeline.history.coarse()
    columns = timeline.columns[: table.shape[1]]

    def series(role: Role) -> list[Any]:
        return [table[:, i, Statistic.NORM] for i, c in enumerate(columns) if c.role == role]

    def draw(axes: Any) -> None:
        for scale in series(Role.LOSS_SCALE):
            known = scale > 0
            axes.step(starts[known], np.log2(scale[known]), where="post", color=_BLUE)
        for skipped in series(Role.SKIPPED):
            at = starts[skipped > 0]
            axes.vlines(at, 0, 1, transform=axes.get_xaxis_transform(), color=_RED, linewidth=1)
        axes.set(ylabel="log2 of the scale")

    return _chart(draw, 1.0, steps) if series(Role.LOSS_SCALE) else None


def _chart(
    draw: Callable[[Any], None],
    height: float,
    steps: tuple[int, int],
    *,
    names_its_axis: bool = True,
) -> str:
    """A data URL. As an image, nothing in a chart can run or reach into the page."""
    margin = _MARGIN if names_its_axis else _MARGIN / 2
    image, total = io.BytesIO(), height + margin
    with import_extra("matplotlib", "report").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure = import_extra("matplotlib.figure", "report").Figure((_WIDTH, total))
        axes = figure.add_axes((_LEFT, 0.8 * margin / total, _RIGHT - _LEFT, height / total))
        draw(axes)
        axes.set(xlabel="step" if names_its_axis else "", xlim=(steps[0] - 0.5, steps[1] + 0.5))
        axes.locator_params(axis="x", integer=True)
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _rows(columns: dict[str, int]) -> list[tuple[str, list[int]]]:
    """A row for each gradient. Too many are gathered by layer, and then layers with neighbours."""
    ids = sorted(columns, key=_natural_order)
    layers = itertools.groupby(ids, _layer if len(ids) > _MOST_ROWS else str)
    rows = [(name, [columns[id_] for id_ in members]) for name, members in layers]
    size = -(-len(rows) // _MOST_ROWS) or 1
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    return [
        (_label(name for name, _ in part), [i for _, group in part for i in group])
        for part in parts
    ]


def _natural_order(id_: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), id_)


def _layer(id_: str) -> str:
    """
    >>> _layer("params['dense']['kernel']"), _layer("model.layers[3].bias"), _layer("params[7]")
    ("params['dense']", 'model.layers[3]', 'params[7]')
    """
    parent = id_[: max(id_.rfind("["), id_.rfind("."), 0)]
    return parent if "[" in parent or "." in parent else id_


def _label(names: Iterable[str]) -> str:
    first, *others = names
    label = printable(first) + (f" +{len(others)}" if others else "")
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
