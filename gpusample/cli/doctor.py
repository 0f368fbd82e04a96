"""gpusample doctor. It forbids a fallback, which could hide a fault."""

import argparse
import functools
import itertools
import json
import os
import platform
import timeit
from collections.abc import Callable
from importlib import metadata
from typing import Any
from unittest import mock

import torch

from gpusample_kernels import plain

from .. import __version__
from ..basics import checks
from ..compute import selfcheck, trials
from ..devices import choice
from ..devices.choice import CPU
from .families import FAMILIES, PEERS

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


def _seconds(job: Callable[[torch.Tensor], object], weights: torch.Tensor) -> float:
    """The better of two runs, after whatever compiling the checks did."""
    wait = torch.cuda.current_stream(weights.device).synchronize if weights.is_cuda else int
    return min(timeit.repeat(lambda: (job(weights), wait()), number=1, repeat=2))


def _try_kernels(device: torch.device, triton: bool) -> None:
    kernels = selfcheck.triton_kernels(device) if triton else plain.compiled()
    for name, variant in itertools.product(trials.TRIALS, trials.VARIANTS):
        if hasattr(kernels, name):  # a loader's kernels are the GPU's alone
            trials.verify(kernels, device, name, variant)


def _examine(name: str, device: torch.device, count: int, triton: bool) -> dict[str, Any]:
    peer, job = FAMILIES[name]
    on_host = torch.rand(count, generator=torch.Generator().manual_seed(0), device=CPU) + 0.01
    with mock.patch.dict(os.environ, GPUSAMPLE_BACKEND="cpu"):
        expected, weights = job(on_host).flatten(), on_host.to(device)
    with mock.patch.dict(os.environ, GPUSAMPLE_BACKEND="triton" if triton else "cpu"):
        if not (found := job(weights).flatten().cpu()).equal(expected):
            raise RuntimeError(f"position {int((found != expected).nonzero()[0])} differs from the CPU's")
        return {"seconds": _seconds(job, weights), "peer": peer, "peer_seconds": _seconds(PEERS[peer], weights)}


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
        print(f"Known answers, then {count:,} indices against the CPU's, then the time:")
    work: dict[str, Callable[[], Any]] = {
        "answers": lambda: _try_kernels(device, triton),
        "feed": lambda: selfcheck.verify_feed(device),
        **{family: functools.partial(_examine, family, device, count, triton) for family in FAMILIES},
    }
    for family, check in work.items():
        report["checks"][family] = result = _attempt(check)
        if not arguments.json:
            _show(family, result)
    report["ok"] = all(result["ok"] for result in report["checks"].values())
    print(json.dumps(report, indent=2) if arguments.json else "\nAll agree." if report["ok"] else "\nMISMATCH.")
    return 0 if report["ok"] else 1
