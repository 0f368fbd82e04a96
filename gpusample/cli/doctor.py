"""gpusample doctor. It calls the kernels directly, so that no fallback can hide a fault."""

import argparse
import functools
import json
import platform
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from gpusample_kernels import plain

from .. import __version__
from ..basics import checks
from ..compute import answers, selfcheck
from ..compute.variants import KERNELS
from ..devices import choice
from ..devices.choice import CPU
from ..devices.feed import block_sizes, feed
from ..devices.streams import link
from ..orders.base import Kernels
from .families import FAMILIES, SEED

MOST = 2**24  # torch.multinomial takes no more weights


def versions() -> dict[str, str]:
    found = {"gpusample": __version__, "python": platform.python_version(), "system": platform.platform()}
    for name in ("torch", "triton", "numba", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found | {"cuda": torch.version.cuda or torch.version.hip or "none in this build of torch"}


def _choose(asked: str) -> tuple[torch.device, str]:
    if asked != "auto":
        device = choice.target_for(asked).device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"--device must be auto, cpu, cuda or cuda:N, got {asked!r}: no kernel runs there")
        return device, "--device names it"
    if choice.mode() == "cpu":
        return CPU, "GPUSAMPLE_BACKEND is cpu"
    return choice.best_device(), choice.cuda_obstacle() or "it is this process's CUDA device"


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The better of two runs, after whatever compiling the checks did."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        _synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _examine(name: str, kernels: Kernels, device: torch.device, count: int) -> dict[str, Any]:
    family = FAMILIES[name]
    for section in dict.fromkeys([*(KERNELS[kernel].section for kernel in family.kernels), name]):
        answers.verify(kernels, device, section)
    for kernel in family.kernels if device.type == "cuda" else ():
        for variant in KERNELS[kernel].variants:
            answers.verify_kernel(kernels, device, kernel, variant)
    on_host = torch.rand(count, generator=torch.Generator().manual_seed(SEED), device=CPU) + 0.01
    expected, weights = torch.empty(count, dtype=torch.int64, device=CPU), on_host.to(device)
    family.sample(plain.compiled(), on_host)(expected, 0)
    write, out = family.sample(kernels, weights), torch.empty_like(expected, device=device)
    _synchronize(device)  # the feed's stream does not wait for this one
    arrived = torch.cat([block.clone() for block in feed(link(device), write, block_sizes(0, count, 2**19))])
    if not arrived.equal(expected):
        raise RuntimeError(f"position {int((arrived != expected).nonzero()[0])} differs from the CPU's")
    ours = _seconds(lambda: family.sample(kernels, weights)(out, 0), device)
    return {"seconds": ours, "peer": family.peer_name, "peer_seconds": _seconds(lambda: family.peer(weights), device)}


def _attempt(check: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
    try:
        return {"ok": True, **(check() or {})}
    except Exception as error:
        return {"ok": False, "error": f"{type(error).__name__}: {error}"}


def _show(name: str, result: dict[str, Any]) -> None:
    line = f"{name:<12} ok" if result["ok"] else f"{name:<12} FAILED  {result['error']}"
    if "seconds" in result:
        ours, theirs = result["seconds"], result["peer_seconds"]
        line += f"  {ours * 1e3:9.2f} ms  {theirs / ours:6.1f}x {result['peer']} ({theirs * 1e3:.2f} ms)"
    print(line, flush=True)


def run(arguments: argparse.Namespace) -> int:
    count, (device, reason) = checks.integer("--count", arguments.count, 3, MOST), _choose(arguments.device)
    triton = device.type == "cuda" or choice.mode() == "triton"
    load = functools.partial(selfcheck.triton_kernels, device) if triton else plain.compiled
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    report: dict[str, Any] = {
        "versions": versions(),
        "device": f"{device} ({name})",
        "reason": reason,
        "kernels": "Triton" if triton else "Numba",
        "count": count,
        "checks": {},
    }
    if not arguments.json:
        print(*(f"{name:<12} {version}" for name, version in report["versions"].items()), sep="\n")
        print(f"{'device':<12} {report['device']}, because {reason}\n{'kernels':<12} {report['kernels']}\n")
        print(f"Known answers, then {count:,} indices through the feed against the CPU's, then the time:")
    work: dict[str, Callable[[], dict[str, Any] | None]] = {"feed": lambda: selfcheck.verify_feed(device)}
    if triton:
        work["batches"] = lambda: selfcheck.verify_batches(load(), device)
    for family in FAMILIES:
        work[family] = functools.partial(lambda family: _examine(family, load(), device, count), family)
    for family, check in work.items():
        report["checks"][family] = result = _attempt(check)
        if not arguments.json:
            _show(family, result)
    report["ok"] = all(result["ok"] for result in report["checks"].values())
    print(json.dumps(report, indent=2) if arguments.json else "\nAll agree." if report["ok"] else "\nMISMATCH.")
    return 0 if report["ok"] else 1
