"""Latency against offered load."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

TITLES = {"mpd": "mpd serve", "triton": "mpd on NVIDIA Triton", "wrapper": "FastAPI and transformers"}


def plot_curve(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, title) in enumerate(TITLES.items()):
        offered, median, tail = (
            [p[key] for p in result["points"][name]] for key in ("offered", "p50", "p95")
        )
        axes.plot(offered, median, "o-", color=f"C{index}", label=title)
        axes.plot(offered, tail, ":", color=f"C{index}")
    axes.plot([], [], ":", color="grey", label="95th percentiles")
    axes.set(
        xlabel="Offered load (requests a second, one text each)", ylabel="Median latency (ms)", yscale="log"
    )
    axes.set_title(f"{result['model']}, {result['machine']['cores']} cores", loc="left")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
