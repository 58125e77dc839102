"""The peak as a picture: one bar beside the device's memory, and then a bar for each line."""

import html
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxguard._core.rendering import printable
from jaxguard.costs._roles import Group
from jaxguard.costs._tables import describe, headline
from jaxguard.costs._units import size

if TYPE_CHECKING:
    from jaxguard.costs._cost import Cost

_COLOURS: dict[str, str] = {
    Group.PARAMETERS: "#0072b2",
    Group.OPTIMIZER_STATE: "#56b4e9",
    Group.OTHER_STATE: "#9ad0f0",
    Group.BATCH: "#009e73",
    Group.OTHER_ARGUMENTS: "#7ccba2",
    Group.CONSTANTS: "#d9c93a",
    Group.RESULTS: "#cc79a7",
    Group.TEMPORARIES: "#e69f00",
    Group.RESERVED: "#b0b0b0",
}
_WIDTH, _MARGIN, _ROW = 900, 16, 20
_LINES, _LONGEST_BAR, _LONGEST_LABEL = 15, 240, 74
_LEGEND_COLUMNS = 4


def svg(cost: "Cost") -> str:
    legend_rows = -(-len(cost.groups) // _LEGEND_COLUMNS)
    lines_top = 104 + legend_rows * _ROW
    height = lines_top + min(len(cost.memory), _LINES) * _ROW + _MARGIN
    shapes = [
        _box(0, 0, _WIDTH, height, "white"),
        _text(_MARGIN, 24, headline(cost), 'font-weight="bold"'),
        *_whole_peak(cost, top=52),
        *_legend(cost, top=88),
        *_lines(cost, lines_top),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="monospace" font-size="12" fill="#222">'
        f"{''.join(shapes)}</svg>"
    )


def _whole_peak(cost: "Cost", top: int) -> Iterator[str]:
    scale = (_WIDTH - 2 * _MARGIN) / max(cost.peak_bytes, cost.device_bytes, 1)
    left = float(_MARGIN)
    for group, count in cost.groups.items():
        yield _box(left, top, count * scale, 24, _COLOURS[group])
        left += count * scale
    limit = _MARGIN + cost.device_bytes * scale
    yield _box(limit - 1, top - 14, 2, 42, "#222")
    label = f"{cost.on}: {size(cost.device_bytes)}"
    if limit > _WIDTH / 2:
        yield _text(limit - 5, top - 5, label, 'text-anchor="end"')
    else:
        yield _text(limit + 5, top - 5, label)


def _legend(cost: "Cost", top: int) -> Iterator[str]:
    for number, (group, count) in enumerate(cost.groups.items()):
        row, column = divmod(number, _LEGEND_COLUMNS)
        x, y = _MARGIN + column * (_WIDTH - 2 * _MARGIN) / _LEGEND_COLUMNS, top + row * _ROW
        yield _box(x, y, 12, 12, _COLOURS[group])
        yield _text(x + 18, y + 10, f"{group} {size(count)}")


def _lines(cost: "Cost", top: int) -> Iterator[str]:
    for number, use in enumerate(cost.memory[:_LINES]):
        y, right = top + number * _ROW, _MARGIN + 66
        length = _LONGEST_BAR * use.bytes / cost.memory[0].bytes
        yield _text(right, y + 11, size(use.bytes), 'text-anchor="end"')
        yield _box(right + 8, y, max(length, 1), 14, _COLOURS[use.group])
        yield _text(right + _LONGEST_BAR + 18, y + 11, describe(use)[:_LONGEST_LABEL])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(printable(text))}</text>'
