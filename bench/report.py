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

import torch
from llvmlite.binding import get_host_cpu_name

from gpusample.cli.doctor import versions

from .bulk import SAME_ON_CPU
from .harness import OURS, Figure, Row, Run


def machine() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/cpuinfo").read_text()
        vectors = next((name for name in ("avx512f", "avx2") if name in text), "")
        processor = f"{re.findall(r'model name.*: (.*)', text)[0]} ({get_host_cpu_name()}) {vectors}".strip()
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else "none"
    found = {"date": str(datetime.date.today()), "cpu": f"{processor}, {os.cpu_count()} cores", "gpu": gpu} | versions()
    for peer in ("scipy", "grain", "torchdata", "mosaicml-streaming", "pyarrow", "transformers", "cpprb"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[peer] = metadata.version(peer)
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def _amount(figure: Figure, unit: str) -> str:
    if unit != "s":
        return f"{_rounded(figure.median) if figure.median < 100 else f'{figure.median:,.0f}'} {unit}"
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
    resolved = row.unit == "s" or ours >= 1  # less memory than that is noise
    return {name: figure.median / ours for name, figure in row.figures.items() if name != OURS and resolved}


def _break_even(rows: list[Row]) -> list[str]:
    """For each job on a GPU, the smallest size from which on it beats gpusample on the CPU."""
    lines = []
    for job in dict.fromkeys(row.job for row in rows if SAME_ON_CPU in row.figures):
        gains = {row.size: _ratios(row)[SAME_ON_CPU] for row in rows if row.job == job and SAME_ON_CPU in row.figures}
        paying = [size for size in gains if all(gain > 1 for other, gain in gains.items() if other >= size)]
        lines.append(f"- {job}: the GPU pays {f'from n = {_size(min(paying))}' if paying else 'at no size measured'}.")
    return lines


def table(run: Run, setting: dict[str, str]) -> str:
    lines = ["# Benchmark results", "", "; ".join(f"{name}: {value}" for name, value in setting.items()) + ".", ""]
    lines += ["Medians, ± half the range. A ratio is the peer's figure over gpusample's: below 1, the peer wins.", ""]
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


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    bars = {}
    for row in rows:
        torchs = [(name, ratio) for name, ratio in _ratios(row).items() if name.split(".")[0].split()[0] == "torch"]
        if torchs and row.unit == "s" and not row.job.startswith("cold"):
            bars[f"{row.job}; n = {_size(row.size)}; {_where(row)}"] = torchs[0][1]
    picture = Picture(figsize=(10, 1.2 + 0.27 * len(bars)), layout="constrained")
    axes, ratios = picture.subplots(), list(bars.values())
    colours = ["#2a7ab0" if ratio > 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{_rounded(ratio)}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="torch's time over gpusample's", title=title, ylim=(len(bars), -1))
    axes.set_xlim(min([1, *ratios]) / 5, max([1, *ratios]) * 8)
    axes.tick_params(axis="y", labelsize=8)
    picture.savefig(path, dpi=100)


def write(run: Run, folder: Path, with_plot: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    setting = machine()
    rows = [dataclasses.asdict(row) | {"figures": {k: v._asdict() for k, v in row.figures.items()}} for row in run.rows]
    (folder / "results.json").write_text(json.dumps({"machine": setting, "rows": rows}, indent=1) + "\n")
    if with_plot and run.has("matplotlib"):
        plot(run.rows, f"{setting['cpu']}; GPU: {setting['gpu']}", folder / "results.png")
    (folder / "results.md").write_text(table(run, setting), encoding="utf-8")
