"""The plot of accuracy against speed, with a panel for each task."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.frontier.ours import OURS
from benchmarks.frontier.peers import PEERS, TAUGHT
from benchmarks.frontier.tasks import TASKS

OUR_COLOUR = "#0b5cad"
OUR_MARKERS = dict(zip(OURS, "*osDv^", strict=True))
PEER_COLOURS = dict(zip(PEERS, ("#7f7f7f", "#8c564b", "#2ca02c", "#e0701a", "#c2185b"), strict=True))


def plot(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(14, 4.3), layout="constrained")
    for axes, (task, (title, *_)) in zip(figure.subplots(1, len(TASKS)), TASKS.items(), strict=True):
        rows = sorted(
            (row for row in results if row["task"] == task), key=lambda row: row["texts_per_second"]
        )
        ours = [_place(row) for row in rows if row["name"] in OURS]
        axes.plot([x for x, _ in ours], [y for _, y in ours], color=OUR_COLOUR, alpha=0.3)
        for row in rows:
            axes.plot(*_place(row), **_style(row["name"]))
        axes.set(title=title, xscale="log", xlabel="Texts a second")
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("Accuracy (%)")
    handles = [Line2D([], [], label=f"mpd {name}", **_style(name)) for name in OURS]
    handles += [Line2D([], [], label=name, **_style(name)) for name in PEERS]
    handles.append(Line2D([], [], label="hollow: a peer taught by our teacher", **_style("TF-IDF" + TAUGHT)))
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def _place(row: dict[str, Any]) -> tuple[float, float]:
    return row["texts_per_second"], 100 * row["accuracy"]


def _style(name: str) -> dict[str, Any]:
    if name in OURS:
        size = 14 if name == "teacher" else 8
        return {"marker": OUR_MARKERS[name], "color": OUR_COLOUR, "markersize": size, "linestyle": ""}
    colour, fill = PEER_COLOURS[name.removesuffix(TAUGHT)], "none" if name.endswith(TAUGHT) else "full"
    return {"marker": "o", "color": colour, "markersize": 8, "linestyle": "", "fillstyle": fill}
