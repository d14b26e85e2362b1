"""The chart: the time of a later epoch for each contender, in a panel for each workload."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .figures import median, number
from .roster import PER_ROW, ROSTER, Entry
from .run import Results

_COLOURS = {
    "shardstore": "#d9480f",
    "peer, stays compressed": "#3b6ea5",
    "uncompressed, on disk or in RAM": "#a5b4c4",
    "floor": "#f3c3a8",
}
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "shardstore"}  # small, and the same each time


def _colour(entry: Entry) -> str:
    others = "peer, stays compressed" if entry.compressed else "uncompressed, on disk or in RAM"
    return _COLOURS.get(entry.kind, _COLOURS[others])


def _panel(axes: Any, workload: str, results: Results) -> None:
    times = {entry: median(results[entry.name], "later") for entry in ROSTER[workload] if entry.name in results}
    entries = sorted(times, key=lambda entry: math.inf if math.isnan(times[entry]) else times[entry])
    longest = max((time for entry, time in times.items() if entry != PER_ROW and time > 0), default=1)
    for row, entry in enumerate(entries):
        time = times[entry]
        if math.isnan(time):
            axes.text(0, row, " failed", va="center")
        elif time > longest:  # its bar would flatten all the others
            axes.text(0, row, f" {number(time)} (extrapolated; off the scale)", va="center")
        else:
            rounds = results[entry.name]["later"]
            axes.barh(row, time, 0.7, color=_colour(entry))
            axes.plot([min(rounds), max(rounds)], [row, row], color="#222222", linewidth=0.8)
            note = " *" if entry.shuffles.startswith(("whole", "shards")) else ""
            axes.text(max(rounds), row, f" {number(time)}{note}", va="center")
    axes.set_yticks(range(len(entries)), [entry.name for entry in entries])
    axes.set(xticks=[], xlim=(0, max(axes.get_xlim()[1], longest) * 1.18), ylim=(len(entries) - 0.4, -0.6))
    axes.set_title(workload, loc="left", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(epochs: dict[str, Results], path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    with matplotlib.rc_context(_STYLE):
        columns, rows = min(2, len(epochs)), math.ceil(len(epochs) / 2)
        figure = Figure(figsize=(9, 0.9 + 2.4 * rows), layout="constrained")
        for place, (workload, results) in enumerate(epochs.items(), 1):
            _panel(figure.add_subplot(rows, columns, place), workload, results)
        figure.suptitle("Seconds for a shuffled epoch, warm cache: median and range (shorter is better)")
        keys = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
        keys.append(Patch(color="none", label="* shuffles only blocks or shards"))
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=8)
        figure.savefig(path, metadata={"Date": None})
