"""A cost as tables: plain, in colour, and for a notebook."""

import collections
import dataclasses
import html
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxguard._core.findings import Source
from jaxguard._core.rendering import code_at, plain_text, printable, styled_text
from jaxguard.costs._memory import MemoryUse
from jaxguard.costs._units import duration, operations, place, size

if TYPE_CHECKING:
    from rich.console import RenderableType

    from jaxguard.costs._cost import Cost

_MEMORY_ROWS, _COLLECTIVE_ROWS, _FLOP_ROWS = 12, 8, 5
_PLAIN_WIDTH = 120
_LONGEST_CODE = 56


@dataclasses.dataclass(frozen=True)
class _Table:
    """The first two columns hold figures. The last is the one to cut where space is short."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    rest: str = ""


def headline(cost: "Cost") -> str:
    devices = f"{cost.device_count} x {cost.on}" if cost.device_count > 1 else cost.on
    each = " on each device" if cost.device_count > 1 else ""
    verdict = "fits in" if cost.fits else "does not fit in"
    needs = f"needs {size(cost.peak_bytes)}{each}"
    return printable(f"{cost.name} on {devices} {needs}, and {verdict} {size(cost.device_bytes)}")


def describe(use: MemoryUse) -> str:
    """The leaf, or the line and its code."""
    return use.path or _line(use.source)


def plain(cost: "Cost") -> str:
    from rich.console import Console

    text = io.StringIO()
    console = Console(file=text, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False)
    console.print(*_figures(cost), sep="\n")
    tables = "\n".join(line.rstrip() for line in text.getvalue().splitlines())
    return f"{tables}\n\n{plain_text(cost.findings)}".rstrip()


def renderables(cost: "Cost") -> Iterator["RenderableType"]:
    yield from _figures(cost)
    for finding in cost.findings:
        yield from ("", styled_text(finding))


def page(cost: "Cost", picture: str) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        sides = ("right" if column < 2 else "left" for column in range(len(cells)))
        texts = (html.escape(printable(cell)) for cell in cells)
        tags = (
            f'<{tag} style="text-align:{s}">{t}</{tag}>' for s, t in zip(sides, texts, strict=True)
        )
        return f"<tr>{''.join(tags)}</tr>"

    parts = [picture]
    for table in _tables(cost):
        rows = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
        parts.append(f"<p><b>{html.escape(table.title)}</b></p><table>{rows}</table>")
        parts.append(f"<p>{html.escape(table.rest)}</p>" if table.rest else "")
    return f"<div>{''.join(parts)}<pre>{html.escape(plain_text(cost.findings))}</pre></div>"


def _figures(cost: "Cost") -> Iterator["RenderableType"]:
    from rich.table import Table
    from rich.text import Text

    yield Text(headline(cost), style="bold green" if cost.fits else "bold red")
    for table in _tables(cost):
        grid = Table(box=None, header_style="dim", pad_edge=False, expand=True)
        for column, title in enumerate(table.header):
            is_last = column == len(table.header) - 1
            side = "right" if column < 2 else "left"
            grid.add_column(title, justify=side, no_wrap=True, ratio=1 if is_last else None)  # type: ignore[arg-type]
        for cells in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in cells))
        yield from (Text(f"\n{table.title}", style="bold"), grid)
        if table.rest:
            yield Text(table.rest, style="dim")


def _tables(cost: "Cost") -> list[_Table]:
    tables = [_memory(cost), _collectives(cost), _callbacks(cost), _flops(cost)]
    return [table for table in tables if table.rows]


def _memory(cost: "Cost") -> _Table:
    shown = _worth_a_row([use.bytes for use in cost.memory], _MEMORY_ROWS)
    rows = [
        (
            size(use.bytes),
            f"{use.bytes / cost.peak_bytes:.0%}",
            use.phase if use.phase and use.group == "temporaries" else str(use.group),
            _arrays(use.arrays),
            describe(use),
        )
        for use in cost.memory[:shown]
    ]
    groups = (
        f"{name} {size(count)}"
        for name, count in cost.groups.items()
        if count * 200 >= cost.peak_bytes  # Less than half a percent is not named.
    )
    hidden = [use.bytes for use in cost.memory[shown:]]
    header = ("bytes", "share", "what", "arrays", "leaf or line")
    return _Table(f"Memory: {', '.join(groups)}", header, rows, _rest(hidden, size(sum(hidden))))


def _collectives(cost: "Cost") -> _Table:
    rows = [
        (
            size(each.bytes),
            _count(each.count, each.in_conditional, each.is_count_exact),
            each.kind,
            ",".join(each.axes),
            f"{place(each.source)}  {each.path}" if each.path else _line(each.source),
        )
        for each in cost.collectives[:_COLLECTIVE_ROWS]
    ]
    totals = [each.bytes * each.count for each in cost.collectives]
    hidden = totals[_COLLECTIVE_ROWS:]
    title = f"Collectives: {size(sum(totals))} in a call"
    header = ("bytes", "count", "kind", "axes", "line")
    return _Table(title, header, rows, _rest(hidden, size(sum(hidden))))


def _callbacks(cost: "Cost") -> _Table:
    rows = [
        (size(each.bytes), _count(each.count, each.in_conditional), each.kind, _line(each.source))
        for each in cost.callbacks
    ]
    hidden = rows[_COLLECTIVE_ROWS:]
    rest = f"and {len(hidden)} more" if hidden else ""
    return _Table(
        "Host callbacks", ("bytes", "count", "kind", "line"), rows[:_COLLECTIVE_ROWS], rest
    )


def _flops(cost: "Cost") -> _Table:
    total = cost.total_flops
    shown = _worth_a_row([line.flops for line in cost.flops], _FLOP_ROWS)
    rows = [
        (operations(line.flops), f"{line.flops / total:.0%}", _line(line.source))
        for line in cost.flops[:shown]
    ]
    limits = {"arithmetic": cost.arithmetic_seconds, "bandwidth": cost.bandwidth_seconds}
    times = [f"{name} {duration(time)}" for name, time in limits.items() if time is not None]
    title = f"Arithmetic: {operations(total)}"
    if cost.least_seconds is not None:
        title += f". A call takes at least {duration(cost.least_seconds)} ({', '.join(times)})"
    hidden = [line.flops for line in cost.flops[shown:]]
    return _Table(
        title, ("operations", "share", "line"), rows, _rest(hidden, operations(sum(hidden)))
    )


def _worth_a_row(amounts: Sequence[int], most: int) -> int:
    """How many rows to show. Less than a thousandth of the first is not worth one."""
    return sum(1000 * amount >= amounts[0] for amount in amounts[:most])


def _line(source: Source | None) -> str:
    code = code_at(source).strip() if source else ""
    if len(code) > _LONGEST_CODE:
        code = f"{code[: _LONGEST_CODE - 3]}..."
    return f"{place(source)}  {code}".rstrip()


def _arrays(types: Sequence[str]) -> str:
    """The largest, and how many there are."""
    if not types:
        return ""
    alike = collections.Counter(types)[types[0]]
    text = f"{alike} x {types[0]}" if alike > 1 else types[0]
    others = len(types) - alike
    return f"{text} +{others}" if others else text


def _count(count: int, may_not_run: bool, is_exact: bool = True) -> str:
    text = f"<={count}" if may_not_run else str(count)
    return text if is_exact else f"{text} a trip"


def _rest(hidden: Sequence[int], total: str) -> str:
    return f"and {total} in {len(hidden)} more" if hidden else ""
