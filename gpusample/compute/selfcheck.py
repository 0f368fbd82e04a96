"""Holds a set of kernels to the known answers, which define format 1 by example."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from gpusample_kernels.spec import Span

from ..devices.choice import CPU, Kernels
from ..devices.feed import feed
from ..devices.streams import link
from ..orders.base import Order
from ..orders.mixture import MixtureOrder
from ..orders.permutation import SliceOrder, network
from ..orders.weighted import AliasOrder, RaceOrder, RangeOrder

Case = dict[str, Any]


@functools.cache
def cases() -> dict[str, list[Case]]:
    """The known answers of each family of kernels."""
    return json.loads((Path(__file__).parents[1] / "known_answers.json").read_text(encoding="utf-8"))


def fingerprint(indices: list[int]) -> str:
    return hashlib.sha256(" ".join(map(str, indices)).encode()).hexdigest()[:16]


def _order(kernels: Kernels, device: torch.device, family: str, case: Case) -> Order:
    if family == "permutation":
        return SliceOrder("case", **case["slice"])
    if family in ("ranges", "mixture"):
        return (RangeOrder if family == "ranges" else MixtureOrder)(case["sizes"], case["weights"], case["length"])
    weights = torch.tensor(case["weights"] * case["repeat"], dtype=getattr(torch, case["dtype"]), device=device)
    return (AliasOrder if family == "alias" else RaceOrder)(kernels, weights, case["length"])


def compute(kernels: Kernels, device: torch.device, family: str, case: Case) -> list[int]:
    """What the kernels give for a case."""
    count, start, step = case["count"], case["start"], case["step"]
    out = torch.empty(count, dtype=getattr(torch, case.get("out", "int64")), device=device)
    if family == "lookup":
        values = start + step * torch.arange(count, device=device)
        kernels.lookup(out, values, network(case["size"], case["seed"]), case["epoch"], case["inverse"])
    elif family == "rows":
        rows = torch.arange(case["size"], device=device)[start::step, None]
        kernels.shuffle_rows(out[:, None], rows, network(len(rows), case["seed"]), 0)
    else:
        order = _order(kernels, device, family, case)
        if "order" in case and order.description != case["order"]:
            raise RuntimeError(f"the weights hash to {order.description!r}, not {case['order']!r}")
        order.fill(kernels, out, case["seed"], Span(case["epoch"], start, step, order.length))
    return out.tolist()


def _verify_feed(device: torch.device) -> None:
    def count_up(out: torch.Tensor, first: int) -> None:
        torch.arange(first, first + len(out), out=out, device=out.device)

    size, turns = 2**14, 5
    arrived = [block.clone() for block in feed(link(device), count_up, ((i * size, size) for i in range(turns)))]
    if not torch.cat(arrived).equal(torch.arange(size * turns, device=CPU)):
        raise RuntimeError("blocks reached the host damaged")


def verify(kernels: Kernels, device: torch.device, family: str) -> None:
    """Raise unless a family of kernels, or "feed", gives what it must."""
    if family == "feed":
        _verify_feed(device)
        return
    for number, case in enumerate(cases()[family]):
        indices = compute(kernels, device, family, case)
        if fingerprint(indices) != case["fingerprint"]:
            raise RuntimeError(f"known answer {number} is wrong: it begins {indices[:4]}, and should {case['first']}")
