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

from gpusample_kernels.spec import Span

from .. import __version__
from ..basics import checks
from ..compute import selfcheck
from ..devices import choice
from ..devices.choice import CPU, Kernels
from ..devices.feed import feed, schedule
from ..devices.streams import link
from ..orders.base import Order
from ..orders.mixture import MixtureOrder
from ..orders.permutation import SliceOrder, network
from ..orders.weighted import AliasOrder, RaceOrder, RangeOrder

SEED = 7
MOST = 2**24  # torch.multinomial takes no more weights

Fill = Callable[..., None]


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
        return choice.place(asked).device, "--device names it"
    if choice.mode() == "cpu":
        return CPU, "GPUSAMPLE_BACKEND is cpu"
    return choice.automatic(), choice.cuda_obstacle() or "it is this process's CUDA device"


def _prepare(family: str, kernels: Kernels, weights: torch.Tensor) -> Fill:
    """One index for each weight from a family's kernels, on the weights' device."""
    count, sizes, shares = len(weights), [10**12, 1000, 1], [0.5, 0.3, 0.2]
    if family in ("lookup", "rows"):
        values, net = torch.arange(count, device=weights.device), network(count, SEED)
        if family == "lookup":
            return lambda out, first: kernels.lookup(out, values[first : first + len(out)], net, 0, True)
        return lambda out, first: kernels.shuffle_rows(out[:, None], values[:, None], net, first)
    orders: dict[str, Callable[[], Order]] = {
        "permutation": lambda: SliceOrder("", count, count, count),
        "alias": lambda: AliasOrder(kernels, weights, count),
        "race": lambda: RaceOrder(kernels, weights, count),
        "ranges": lambda: RangeOrder(sizes, shares, count),
        "mixture": lambda: MixtureOrder(sizes, shares, count),
    }
    order = orders[family]()
    return lambda out, first: order.fill(kernels, out, SEED, Span(0, first, 1, count))


def _peer(family: str, weights: torch.Tensor) -> tuple[str, Callable[[], object]]:
    count, device = len(weights), weights.device
    if family in ("alias", "race", "mixture"):
        few = weights[:3] if family == "mixture" else weights
        return "multinomial", lambda: torch.multinomial(few, count, replacement=family != "race")
    if family == "ranges":
        return "randint", lambda: torch.randint(10**12, (count,), device=device)
    return "randperm", lambda: torch.randperm(count, device=device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The better of two runs, after whatever compiling the checks did."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _examine(family: str, kernels: Kernels, device: torch.device, count: int) -> dict[str, Any]:
    selfcheck.verify(kernels, device, family)
    weights = torch.rand(count, generator=torch.Generator().manual_seed(SEED), device=CPU) + 0.01
    expected, near = torch.empty(count, dtype=torch.int64, device=CPU), weights.to(device)
    _prepare(family, choice.cpu_kernels(), weights)(expected, 0)
    fill, out = _prepare(family, kernels, near), torch.empty_like(expected, device=device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the feed's stream does not wait for this one
    arrived = torch.cat([block.clone() for block in feed(link(device), fill, schedule(0, count, 2**19))])
    if not arrived.equal(expected):
        raise RuntimeError(f"position {int((arrived != expected).nonzero()[0])} differs from the CPU's")
    peer, work = _peer(family, near)
    ours = _seconds(lambda: _prepare(family, kernels, near)(out, 0), device)
    return {"seconds": ours, "peer": f"torch.{peer}", "peer_seconds": _seconds(work, device)}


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
    load = functools.partial(choice.triton_kernels, device) if triton else choice.cpu_kernels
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
    work: dict[str, Callable[[], dict[str, Any] | None]] = {"feed": lambda: selfcheck.verify(load(), device, "feed")}
    for family in selfcheck.cases():
        work[family] = functools.partial(lambda family: _examine(family, load(), device, count), family)
    for family, check in work.items():
        report["checks"][family] = result = _attempt(check)
        if not arguments.json:
            _show(family, result)
    report["ok"] = all(result["ok"] for result in report["checks"].values())
    print(json.dumps(report, indent=2) if arguments.json else "\nAll agree." if report["ok"] else "\nMISMATCH.")
    return 0 if report["ok"] else 1
