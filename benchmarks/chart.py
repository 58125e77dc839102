"""Draw the chart of docs/performance.md from its first table: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \|.*? ([\d.]+)x \| ([\d.]+)x \|", re.MULTILINE)


def main():
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE)
    names, *columns = zip(*ROW.findall(table[0]), strict=True)
    figure = Figure(figsize=(8, 0.42 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    series = [("tx.update", -0.2, "#9ecae1"), ("tx.apply", 0.2, "#2171b5")]
    for (label, offset, colour), column in zip(series, columns, strict=True):
        places = [row + offset for row in range(len(names))]
        bars = axes.barh(places, list(map(float, column)), 0.4, label=label, color=colour)
        axes.bar_label(bars, column, padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), [name.replace("`", "") for name in names])
    axes.set(xlabel="times faster than Optax's guarded stack", ylim=(len(names) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxguard"}):
        figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
