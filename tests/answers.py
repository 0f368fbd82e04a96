"""Puts kernels through the known answers, which define format 1 by example."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample.basics import seeds
from gpusample.devices.choice import CPU
from gpusample.orders import buckets
from gpusample.orders.base import Kernels, Order
from gpusample.orders.chunks import ChunkOrder, Windows
from gpusample.orders.grouped import GroupedOrder
from gpusample.orders.lanes import Lanes
from gpusample.orders.mixture.order import MixtureOrder
from gpusample.orders.mixture.sources import Nested, Sources
from gpusample.orders.permutation import SliceOrder, network
from gpusample.orders.subset import SpacedIndices
from gpusample.orders.weighted import AliasOrder, RaceOrder, RangeOrder
from gpusample_kernels.spec import Counter, Span, tree_size

Case = dict[str, Any]


@functools.cache
def sections() -> dict[str, list[Case]]:
    return json.loads((Path(__file__).parents[1] / "gpusample/known_answers.json").read_text(encoding="utf-8"))


def fingerprint(indices: list[int]) -> str:
    return hashlib.sha256(" ".join(map(str, indices)).encode()).hexdigest()[:16]


def _accepted(result: torch.Tensor, good: bool) -> list[int]:
    assert good
    return result.flatten().tolist()


class Trial(NamedTuple):
    """One known answer, and the kernels that are to give it."""

    kernels: Kernels
    device: torch.device
    case: Case

    def key(self, purpose: bytes) -> int:
        return seeds.key(purpose, self.case["seed"])

    def counter(self, name: str) -> Counter:
        return self.vector("counters") if "counters" in self.case else self.case.get(name, 0)

    def vector(self, name: str) -> torch.Tensor:
        return torch.tensor(self.case[name], device=self.device)

    def weights(self) -> torch.Tensor:
        weights = torch.tensor(self.case["weights"], dtype=getattr(torch, self.case["dtype"]), device=CPU)
        return weights.repeat(self.case["repeat"]).to(self.device)

    def out(self) -> torch.Tensor:
        return torch.empty(self.case["count"], dtype=getattr(torch, self.case.get("out", "int64")), device=self.device)

    def places(self) -> torch.Tensor:
        return self.case["start"] + self.case["step"] * torch.arange(self.case["count"], device=self.device)

    def span(self, length: int) -> Span:
        return Span(self.case["epoch"], self.case["start"], self.case["step"], length)


def _bits(*results: torch.Tensor) -> list[int]:
    return [bits for result in results for bits in result.cpu().view(torch.int64).flatten().tolist()]


def _draws(trial: Trial, kernel: str, purpose: bytes) -> list[int]:
    draw = getattr(trial.kernels, kernel)
    return _accepted(*draw(trial.weights(), trial.case["count"], trial.key(purpose), trial.counter("epoch")))


def _sized(trial: Trial) -> list[int]:
    (kernels, _, case), sizes, key = trial, trial.vector("sizes"), trial.key(b"sizes")
    return _accepted(*kernels.sized_permutations(sizes, case["width"], 2**62, key, trial.counter("counter")))


def _row_permutations(trial: Trial) -> list[int]:
    case, counter = trial.case, trial.counter("counter")
    out, net = trial.out(), network(case["size"], case["seed"])
    trial.kernels.row_permutations(out, net, counter, case["start"], case["width"])
    return out.tolist()


def _row_draws(trial: Trial) -> list[int]:
    case, rest = trial.case, (trial.key(b"row sums"), trial.key(b"row race"), trial.counter("counter"))
    weights = trial.weights().view(-1, case["size"])
    totals = weights.new_empty(len(weights), dtype=torch.float64)
    drawn = trial.kernels.row_draws(weights, case["count"], case["replacement"], *rest, totals=totals)
    return _accepted(*drawn) + _bits(totals)


def _ragged(trial: Trial) -> list[int]:
    case, bounds = trial.case, (trial.vector("starts"), trial.vector("sizes"))
    rest = case["replacement"], trial.key(b"ragged sums" if case["replacement"] else b"race"), trial.counter("counter")
    return _accepted(*trial.kernels.ragged_draws(trial.weights(), *bounds, case["count"], *rest))


def _exclusions(trial: Trial) -> list[int]:
    bounds = (trial.vector(name) if name in trial.case else None for name in ("starts", "sizes"))
    tensors = *map(trial.vector, ("drawn", "table", "indices")), *bounds
    return _accepted(*trial.kernels.exclude(*tensors, trial.key(b"redraw"), trial.counter("counter")))


def _priority_updates(trial: Trial) -> list[int]:
    (kernels, device, case), weights = trial, trial.weights()
    squares = torch.arange(len(weights), device=CPU) ** 2
    slots = (squares % case["modulus"]).to(device)
    tree, status = weights.new_zeros(case["size"] + tree_size(case["size"]), dtype=torch.float64), slots.new_zeros(4)
    kernels.update_priorities(tree, status, case["size"], slots, weights)
    return _bits(tree, status)


def _priorities(trial: Trial) -> list[int]:
    (kernels, device, case), out = trial, trial.out()
    tree = torch.tensor(case["tree"], dtype=torch.float64, device=device)
    shares, status = tree.new_empty(len(out)), torch.tensor([case.get("start", 0), 0, 0, 0], device=device)
    kernels.priority_draws(out, shares, tree, status, case["size"], trial.key(b"priorities"))
    return _bits(out, shares, status)


def _shuffled_rows(trial: Trial) -> list[int]:
    rows = torch.arange(trial.case["size"], device=trial.device)[trial.case["start"] :: trial.case["step"], None]
    out = trial.out()[:, None]
    trial.kernels.shuffle_rows(out, rows.to(out.dtype), network(len(rows), trial.case["seed"]), 0)
    return out.flatten().tolist()


def _batches(trial: Trial) -> list[int]:
    """Each batch's size, and then its indices."""
    kernels, case, places = trial.kernels, trial.case, trial.places().to(trial.device)
    values, size = case["values"] * case["repeat"], case["batch_size"]
    by_group = case["by"] == "group"
    found = buckets.by_group(values, size) if by_group else buckets.by_length(values, size, case.get("max_tokens"))
    order, seed = GroupedOrder(found, case["whole"], case["together"]), case["seed"]

    def lookup(items: Order, seed: int, epoch: int, positions: Any) -> torch.Tensor:
        return items.at(kernels, torch.from_numpy(positions).to(places.device), seed, epoch)

    batches = order.decode(order.at(kernels, places, seed, case["epoch"]).cpu().numpy(), seed, case["epoch"], lookup)
    return [x for batch in batches for x in (len(batch), *batch)]


def _lookup(trial: Trial) -> list[int]:
    (kernels, _, case), out = trial, trial.out()
    kernels.lookup(out, trial.places(), network(case["size"], case["seed"]), case["epoch"], case["inverse"])
    return out.tolist()


def _windows(trial: Trial) -> list[int]:
    case, length = trial.case, trial.case["edges"][-1]
    out = trial.out()
    windows = Windows.of(*(np.array(case[name]) for name in ("edges", "starts", "firsts")))
    windows.fill(trial.kernels, out, case["lanes"], trial.key(b"chunk window"), trial.span(length), None)
    return out.tolist()


def _alias_draws(trial: Trial) -> list[int]:
    out, table = trial.out(), torch.tensor(trial.case["table"], device=trial.device)
    span = trial.span(trial.case["length"])._replace(epoch=0)
    trial.kernels.alias_draws(out, table, trial.key(b"alias"), span, None, trial.counter("epoch"))
    return out.tolist()


def _read(trial: Trial, order: Order) -> list[int]:
    (kernels, _, case), out = trial, trial.out()
    assert order.description == case.get("order", order.description)
    order.fill(kernels, out, case["seed"], trial.span(order.length))
    return out.tolist()


def _mixture(trial: Trial) -> list[int]:
    case = trial.case
    nested = {i: Nested(SpacedIndices(range(case["sizes"][i]))) for i in case.get("sequential", ())}
    stages = dict(case.get("stages", ()))
    return _read(trial, MixtureOrder(Sources(case["sizes"], nested), case["weights"], case["length"], stages))


# What gives each section of known_answers.json.
COMPUTED_BY: dict[str, Callable[[Trial], list[int]]] = {
    "permutation": lambda t: _read(t, SliceOrder("", **t.case["slice"])),
    "lookup": _lookup,
    "rows": _shuffled_rows,
    "row_permutations": _row_permutations,
    "sized": _sized,
    "summary": lambda t: list(t.kernels.summarise(t.weights())),
    "alias_table": lambda t: _accepted(*t.kernels.alias_table(t.weights())),
    "alias_draws": _alias_draws,
    "alias": lambda t: _read(t, AliasOrder(t.kernels, t.weights(), t.case["length"])),
    "few_draws": lambda t: _draws(t, "few_draws", b"alias"),
    "ranges": lambda t: _read(t, RangeOrder(t.case["sizes"], t.case["weights"], t.case["length"])),
    "winners": lambda t: _draws(t, "race", b"race"),
    "race": lambda t: _read(t, RaceOrder(t.kernels, t.weights(), t.case["length"])),
    "row_draws": _row_draws,
    "ragged": _ragged,
    "exclusions": _exclusions,
    "priority_updates": _priority_updates,
    "priorities": _priorities,
    "mixture": _mixture,
    "windows": _windows,
    "chunks": lambda t: _read(
        t, ChunkOrder(np.array(t.case["sizes"]), t.case["window"], Lanes.checked(t.case["lanes"]))
    ),
    "grouped": _batches,
}
