"""Drawing the results of `bench`."""

import os
from collections.abc import Sequence
from typing import Any

from ..errors import LaunchError


def check(path: str) -> None:
    """Refuse before the benchmark runs, rather than after."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise LaunchError("--plot needs matplotlib.", "pip install matplotlib", 2) from None
    if os.path.splitext(path)[1][1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise LaunchError(f"cannot tell the image format of {path!r}.", "end the name in .png, .svg or .pdf", 2)
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        raise LaunchError(f"cannot write {path!r}.", "name a file in a directory that exists and is writable", 2)


def draw(rows: Sequence[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    series: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        series.setdefault(f"{row['backend']} {row['collective']} {row['dtype']}", []).append(row)
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{rows[0]['world_size']} ranks, {rows[0]['device']}")
    panels = (("p50_us", "time, p50 (µs)", "log"), ("busbw_gbs", "bus bandwidth (GB/s)", "linear"))
    for axes, (key, title, scale) in zip(figure.subplots(1, 2), panels, strict=True):
        for label, points in series.items():
            axes.plot([row["bytes"] for row in points], [row[key] for row in points], marker=".", label=label)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="bytes", ylabel=title, yscale=scale)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise LaunchError(f"cannot write {path!r} ({error.strerror}).") from None
