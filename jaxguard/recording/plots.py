"""The charts of the report page, each as an SVG image."""

import base64
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxguard._core.extras import import_extra
from jaxguard._core.rendering import printable
from jaxguard.recording.records import Recompile, Role
from jaxguard.recording.value_log import History

_MOST_ROWS, _LONGEST_LABEL = 48, 44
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


def gradient_heat_map(history: History, steps: tuple[int, int]) -> str | None:
    gradients = {c.id: i for i, c in enumerate(history.columns) if c.role == Role.GRADIENT}
    # Those of observed values carry the loss scale, and would take up most of the colours.
    observed = {column.id for column in history.columns if column.role == Role.VALUE}
    rows = _rows({id_: i for id_, i in gradients.items() if id_ not in observed} or gradients)
    if not rows or not len(history.starts):
        return None
    squares = np.square(history.norm, dtype=np.float64)
    norms = np.array([np.sqrt(np.nansum(squares[:, group], 1)) for _, group in rows])
    ran = np.array([~np.isnan(squares[:, group]).all(1) for _, group in rows])
    spoiled = np.array([history.nonfinite[:, group].any(1) for _, group in rows])
    edges = np.append(history.starts, history.starts[-1] + history.width) - 0.5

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


def loss_scale_chart(history: History, steps: tuple[int, int]) -> str | None:
    def series(role: Role) -> list[Any]:
        return [history.norm[:, i] for i, c in enumerate(history.columns) if c.role == role]

    def draw(axes: Any) -> None:
        for scale in series(Role.LOSS_SCALE):
            known = scale > 0
            axes.step(history.starts[known], np.log2(scale[known]), where="post", color=_BLUE)
        for skipped in series(Role.SKIPPED):
            at = history.starts[skipped > 0]
            axes.vlines(at, 0, 1, transform=axes.get_xaxis_transform(), color=_RED, linewidth=1)
        axes.set(ylabel="log2 of the scale")

    return _chart(draw, 1.0, steps) if series(Role.LOSS_SCALE) else None


def _chart(draw: Callable[[Any], None], height: float, steps: tuple[int, int]) -> str:
    """A data URL. As an image, nothing in a chart can run or reach into the page."""
    image, total = io.BytesIO(), height + _MARGIN
    with import_extra("matplotlib", "report").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure = import_extra("matplotlib.figure", "report").Figure((_WIDTH, total))
        axes = figure.add_axes((_LEFT, 0.8 * _MARGIN / total, _RIGHT - _LEFT, height / total))
        draw(axes)
        axes.set(xlabel="step", xlim=(steps[0] - 0.5, steps[1] + 0.5))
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
