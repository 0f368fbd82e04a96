"""A run as JSON, a Markdown table and a plot."""

import contextlib
import dataclasses
import datetime
import json
import math
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name

from gpusample.cli.doctor import versions

from .bulk import SAME_ON_CPU
from .harness import OURS, Figure, Row, Run
from .processes import FRESH, IMPORT


def machine() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/cpuinfo").read_text()
        vectors = next((name for name in ("avx512f", "avx2") if name in text), "")
        processor = f"{re.findall(r'model name.*: (.*)', text)[0]} ({get_host_cpu_name()}) {vectors}".strip()
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else "none"
    found = {"date": str(datetime.date.today()), "cpu": f"{processor}, {os.cpu_count()} cores", "gpu": gpu} | versions()
    for peer in ("scipy", "grain", "torchdata", "mosaicml-streaming", "pyarrow", "transformers", "trl", "cpprb"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[peer] = metadata.version(peer)
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def _amount(figure: Figure, unit: str) -> str:
    if unit != "s":
        return f"{_rounded(round(figure.median, 2 if unit == 'MB' else 4))} {unit}"
    scale, name = next((pair for pair in ((1, "s"), (1e-3, "ms")) if figure.median >= pair[0]), (1e-6, "µs"))
    spread = f" ±{50 * (figure.high - figure.low) / figure.median:.0f}%" if figure.runs > 1 else ""
    return f"{_rounded(figure.median / scale)} {name}{spread}"


def _size(size: int) -> str:
    power = int(math.log10(size) + 1e-9)
    return "1" if size == 1 else f"10^{power}" if size == 10**power else f"{size / 10**power:g} x 10^{power}"


def _where(row: Row) -> str:
    return row.device if row.threads == 1 else f"{row.device}, {row.threads} threads"


def _ratios(row: Row) -> dict[str, float]:
    ours = row.figures[OURS].median
    resolved = row.unit != "MB" or ours >= 1  # less memory than that is noise
    power = -1 if row.unit.endswith("/s") else 1  # of a rate, more is better
    return {name: (figure.median / ours) ** power for name, figure in row.figures.items() if name != OURS and resolved}


def _paying(gains: dict[int, float]) -> str:
    paying = [size for size in gains if all(gain > 1 for other, gain in gains.items() if other >= size)]
    return f"from n = {_size(min(paying))}" if paying else "at no size measured"


def _break_even(rows: list[Row]) -> list[str]:
    """The smallest sizes from which on a GPU beats the CPU, and a fresh process beats torch's."""
    lines = []
    for job in dict.fromkeys(row.job for row in rows if SAME_ON_CPU in row.figures and row.threads == 1):
        gains = {row.size: _ratios(row)[SAME_ON_CPU] for row in rows if row.job == job and SAME_ON_CPU in row.figures}
        lines.append(f"- {job}: the GPU pays {_paying(gains)}.")
    for peer in dict.fromkeys(name for row in rows if row.job == FRESH for name in _ratios(row) if name != IMPORT):
        gains = {row.size: _ratios(row)[peer] for row in rows if row.job == FRESH and peer in row.figures}
        lines.append(f"- {FRESH}: gpusample beats {peer} {_paying(gains)}.")
    return lines


def table(run: Run, setting: dict[str, str]) -> str:
    lines = ["# Benchmark results", "", "; ".join(f"{name}: {value}" for name, value in setting.items()) + ".", ""]
    lines += ["Medians, ± half the range. A ratio is the peer's cost over gpusample's: below 1, the peer wins.", ""]
    if run.missing:
        lines += [f"Peers that were not installed: {', '.join(sorted(run.missing))}.", ""]
    lines += ["| Job | n | Device | gpusample | Peer or limit | Its figure | Ratio |", "|---|---|---|---|---|---|---|"]
    for row in run.rows:
        start, ratios = [row.job, _size(row.size), _where(row), _amount(row.figures[OURS], row.unit)], _ratios(row)
        peers = [
            [name, _amount(figure, row.unit), f"{_rounded(ratios[name])}x" if name in ratios else ""]
            for name, figure in row.figures.items()
            if name != OURS
        ]
        for i, peer in enumerate(peers or [[""] * 3]):
            lines.append("| " + " | ".join([*([""] * 4 if i else start), *peer]) + " |")
    return "\n".join([*lines, "", *_break_even(run.rows)]).rstrip() + "\n"


PLOTTED = {
    "permutation into a buffer": "A permutation",
    "weighted, with replacement, n draws": "n weighted draws, table included",
    "weighted, without replacement, n draws": "The same without replacement",
    "iterating a sampler": "Iterating a sampler",
    "first index, in a warm process": "First index, warm process",
    FRESH: "First index, fresh process",
}


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Time against n, for the main jobs and their peers."""
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(11, 6.4), layout="constrained")
    for axes, (job, name) in zip(picture.subplots(2, 3).flat, PLOTTED.items(), strict=True):
        lines: dict[str, dict[int, float]] = {}
        for row in (row for row in rows if row.job == job and row.threads == 1):
            for who, figure in row.figures.items():
                label = (
                    re.sub(r" \(scaled.*", "", who)
                    + " (scaled)" * (who.startswith("Grain") and job.startswith("iterating"))
                    + (f" on {row.device}" if row.device != "cpu" else "")
                )
                if who not in ("fill", "range", SAME_ON_CPU, IMPORT):
                    lines.setdefault(label, {})[row.size] = figure.median
        for label, points in lines.items():
            style: dict[str, Any] = {"color": "black", "linewidth": 2} if label == OURS else {"linewidth": 1.2}
            axes.loglog(list(points), list(points.values()), "o-", label=label, markersize=3, **style)
        axes.set(title=name, xlabel="n", ylabel="seconds")
        if lines:
            axes.legend(fontsize=7, frameon=False)
    picture.suptitle(title, fontsize=10)
    picture.savefig(path, dpi=90)


def write(run: Run, folder: Path, with_plot: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    setting = machine()
    rows = [dataclasses.asdict(row) | {"figures": {k: v._asdict() for k, v in row.figures.items()}} for row in run.rows]
    (folder / "results.json").write_text(json.dumps({"machine": setting, "rows": rows}, indent=1) + "\n")
    if with_plot and run.has("matplotlib"):
        plot(run.rows, f"{setting['cpu']}; GPU: {setting['gpu']}", folder / "results.png")
    (folder / "results.md").write_text(table(run, setting), encoding="utf-8")
