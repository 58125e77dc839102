"""Figures and lines as a reader wants them."""

from pathlib import Path

from jaxguard._core.findings import Source


def size(count: float) -> str:
    """Bytes in the binary units that JAX's own messages use.

    >>> size(1000), size(3 * 2**29)
    ('1000 B', '1.50 GiB')
    """
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def operations(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def place(source: Source | None) -> str:
    return f"{Path(source.file).name}:{source.line}" if source else "no line"


def _scaled(value: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= base and power < len(units) - 1:
        value, power = value / base, power + 1
    # Three digits, but no fractions of the smallest unit.
    if power == 0 or value >= 100:
        return f"{value:.0f} {units[power]}"
    decimals = 1 if value >= 10 else 2
    return f"{value:.{decimals}f} {units[power]}"
