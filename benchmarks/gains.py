"""Plot the gains over PyMC and Stan of every model that `python -m benchmarks.table` has stored."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.never_worse import PYMC, STAN
from benchmarks.table import SHORT_SECONDS, gain

ROOT = Path(__file__).parents[1]
STYLES = {
    PYMC: {"marker": "o", "color": "#0072b2", "label": "against PyMC alone"},
    STAN: {"marker": "D", "color": "#e69f00", "label": "against Stan, where there is a program"},
}
LOSS = "#c1121f"
TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

#: A model's label, and its gain over each peer that has one.
Row = tuple[str, dict[str, float]]


def _row(record: dict) -> Row:
    seconds = {name: found["seconds"] for name, found in record["contenders"].items()}
    gains = {peer: ratio for peer in STYLES if (ratio := gain(seconds, peer))}
    return f"{record['title']} ({record['size']:,})", gains


def _draw_rows(axes: Axes, rows: list[Row], limits: tuple[float, float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=9)
    axes.set(xlim=limits, xlabel="times faster")
    axes.minorticks_off()
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.axvspan(limits[0], 1, color=LOSS, alpha=0.1, linewidth=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.text(0.9, -0.8, "slower", color=LOSS, ha="right", va="center", fontsize=9)
    for y, (_, gains) in enumerate(rows):
        for peer, ratio in gains.items():
            axes.hlines(y, 1, ratio, color=LOSS if ratio < 1 else "0.7")
            axes.plot(ratio, y, markersize=5.5, zorder=3, **STYLES[peer])


def _caption(records: list[dict]) -> str:
    machines = [record["machine"] for record in records]
    processors = " or ".join(sorted({machine["cpu"] for machine in machines}))
    releases = " or ".join(sorted({machine["versions"]["pymc"] for machine in machines}))
    return (
        f"One core of {processors}, with PyMC {releases}.\nRows or steps are in brackets. Against "
        f"Stan, a call under {SHORT_SECONDS * 1e6:.0f} µs counts without each side's empty call."
    )


def draw(records: list[dict]) -> Figure:
    """Two columns of models, from the greatest gain over PyMC to the least."""
    rows = sorted(map(_row, records), key=lambda row: -row[1][PYMC])
    ratios = [ratio for _, gains in rows for ratio in gains.values()]
    limits = min(0.3, *ratios) / 1.3, max(3, *ratios) * 1.3
    length = (len(rows) + 1) // 2
    figure = Figure(figsize=(10, 1.7 + 0.18 * length), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), (rows[:length], rows[length:]), strict=True):
        _draw_rows(axes, column, limits)
        axes.set_ylim(length - 0.4, -1.5)
    figure.legend(
        handles=[Line2D([], [], linestyle="", **style) for style in STYLES.values()],
        title="A model's log-density and gradient with ss.enable()",
        title_fontsize=13,
        loc="outside upper center",
        ncols=len(STYLES),
        frameon=False,
    )
    figure.supxlabel(_caption(records), fontsize=9, color="0.3")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gains", description=__doc__)
    stored = ROOT / "benchmarks" / "results" / "models.json"
    parser.add_argument("results", nargs="?", type=Path, default=stored, help="the JSON file")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "gains.png", help="the image")
    options = parser.parse_args()
    if not (path := options.results).is_file():
        parser.error(f"there is no {path}; write it by python -m benchmarks.table --output {path}")
    records = list(json.loads(path.read_text()).values())
    if not (records and all(PYMC in record["contenders"] for record in records)):
        parser.error(f"{path} must hold only whole models, as python -m benchmarks.table writes")
    draw(records).savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
