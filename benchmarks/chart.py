"""Draws a race's leads as bars."""

import statistics
from collections.abc import Mapping

from matplotlib import rc_context
from matplotlib.figure import Figure

TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200)


def draw(leads: Mapping[str, float], path: str) -> None:
    names = sorted(leads, key=leads.__getitem__, reverse=True)
    values = [leads[name] for name in names]
    mean = statistics.geometric_mean(values)
    figure = Figure((10, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if value >= 1 else "#c53030" for value in values]
    axes.bar(names, [value - 1 for value in values], bottom=1, color=colours)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(mean, color="#dd6b20", linestyle="--", label=f"geometric mean, {mean:.1f}x")
    axes.set_yscale("log")
    axes.set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set(ylim=(min(*values, 1) * 0.8, values[0] * 1.2), xmargin=0.01)
    axes.set_ylabel("speed against the fastest peer")
    axes.set_xticks(names, names, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
