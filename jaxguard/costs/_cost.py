"""What a step costs, as a value."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxguard._core.findings import Finding
from jaxguard._core.report import Report, jsonable
from jaxguard.costs import _picture, _tables
from jaxguard.costs._arithmetic import Callback, LineFlops
from jaxguard.costs._collectives import Collective
from jaxguard.costs._memory import MemoryUse

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Cost:
    """The compiler's figures for one call. Prints as tables in a terminal, a log and a notebook.

    The peak is what one device holds during a call: the arguments, the results that do not reuse a
    donated argument, XLA's block of temporaries, and constants of 1 MiB or more.

    A multiply-add counts as two operations, and any other as one for each entry. Loops multiply,
    and a conditional counts as its dearest branch. Linear algebra, FFTs and foreign kernels are not
    counted. The times are lower bounds, not forecasts: they take the card's dense 16-bit rate,
    halved for 32 bits and doubled for 8, and know nothing of its cache.

    Attributes:
        name: The function's.
        on: What it was compiled for.
        device_count: How many of those it runs on.
        peak_bytes: The memory that it needs on each.
        device_bytes: The memory that each has.
        memory: The parts of the peak, largest first. They add up to it.
        collectives: What devices exchange, those that send the most first.
        callbacks: Its calls back into Python.
        flops: Its floating-point operations by line, the most first.
        arithmetic_seconds: The time of its matrix products at the card's highest rate.
        bandwidth_seconds: The time of its kernels' reads and writes at the card's bandwidth.
        findings: An error if it does not fit, and notes on what would make it cheaper.
    """

    name: str
    on: str
    device_count: int
    peak_bytes: int
    device_bytes: int
    memory: tuple[MemoryUse, ...]
    collectives: tuple[Collective, ...]
    callbacks: tuple[Callback, ...]
    flops: tuple[LineFlops, ...]
    arithmetic_seconds: float | None
    bandwidth_seconds: float | None
    findings: tuple[Finding, ...]

    @property
    def fits(self) -> bool:
        """Whether `peak_bytes` is within `device_bytes`."""
        return self.peak_bytes <= self.device_bytes

    @property
    def groups(self) -> Mapping[str, int]:
        """The bytes of the peak in each group, such as `"optimizer state"`, largest first."""
        totals: collections.Counter[str] = collections.Counter()
        for use in self.memory:
            totals[str(use.group)] += use.bytes
        return dict(totals.most_common())

    @property
    def total_flops(self) -> int:
        """Those of all lines, on all devices together."""
        return sum(line.flops for line in self.flops)

    @property
    def least_seconds(self) -> float | None:
        """The least time that arithmetic and bandwidth allow. `None` if neither rate is known."""
        known = [s for s in (self.arithmetic_seconds, self.bandwidth_seconds) if s is not None]
        return max(known, default=None)

    @property
    def report(self) -> Report:
        """The findings, as `check` gives its own."""
        return Report(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with every field and property but `report`."""
        derived = ("fits", "groups", "total_flops", "least_seconds")
        return dict(jsonable(self), **{name: getattr(self, name) for name in derived})

    def to_json(self) -> str:
        """Every row of the tables, as JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def to_svg(self) -> str:
        """A picture of the peak by line, beside the device's memory."""
        return _picture.svg(self)

    def __repr__(self) -> str:
        return _tables.plain(self)

    def _repr_html_(self) -> str:
        return _tables.page(self, self.to_svg())

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        return _tables.renderables(self)
