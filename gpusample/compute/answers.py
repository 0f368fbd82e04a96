"""Puts kernels through the known answers, which define format 1 by example."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels.spec import Counter, Span, tree_size

from ..basics import seeds
from ..devices.choice import CPU
from ..orders import buckets
from ..orders.base import Kernels, Order
from ..orders.chunks import ChunkOrder, Windows
from ..orders.grouped import GroupedOrder
from ..orders.lanes import Lanes
from ..orders.mixture.order import MixtureOrder
from ..orders.mixture.sources import Nested, Sources
from ..orders.permutation import SliceOrder, network
from ..orders.subset import SpacedIndices
from ..orders.weighted import AliasOrder, RaceOrder, RangeOrder
from .variants import KERNELS, TensorType, Variant

Case = dict[str, Any]


class Unsuited(Exception):
    """This known answer cannot be computed by that variant of that kernel."""


class WrongAnswer(RuntimeError):
    pass


@functools.cache
def sections() -> dict[str, list[Case]]:
    return json.loads((Path(__file__).parents[1] / "known_answers.json").read_text(encoding="utf-8"))


def fingerprint(indices: list[int]) -> str:
    return hashlib.sha256(" ".join(map(str, indices)).encode()).hexdigest()[:16]


def usual_variant(case: Case) -> Variant:
    out, source = (TensorType(getattr(torch, case.get(name, "int64"))) for name in ("out", "dtype"))
    return Variant(out, source, case.get("inverse", False), counter=TensorType() if "counters" in case else None)


def _require(suited: bool) -> None:
    if not suited:
        raise Unsuited


def _accepted(result: torch.Tensor, good: bool) -> list[int]:
    if not good:
        raise WrongAnswer("good input was taken for bad")
    return result.flatten().tolist()


class Trial(NamedTuple):
    """One known answer, and the kernels that are to give it."""

    kernels: Kernels
    device: torch.device
    case: Case
    variant: Variant

    def key(self, purpose: bytes) -> int:
        return seeds.key(purpose, self.case["seed"])

    def counter(self, name: str) -> Counter:
        if "counters" in self.case:
            _require(self.variant.counter is not None)
            return self.vector("counters")
        return self.variant.counter_of(self.case.get(name, 0), self.device)

    def vector(self, name: str) -> torch.Tensor:
        return torch.tensor(self.case[name], device=self.device)

    def weights(self) -> torch.Tensor:
        weights = torch.tensor(self.case["weights"], dtype=getattr(torch, self.case["dtype"]), device=CPU)
        _require(weights.to(self.variant.source.dtype).double().equal(weights.double()))
        return self.variant.source.holding(weights.repeat(self.case["repeat"]), self.device)

    def out(self, bound: int = 0) -> torch.Tensor:
        _require(bound - 1 <= torch.iinfo(self.variant.out.dtype).max)
        return self.variant.out.empty(self.case["count"], self.device)

    def places(self) -> torch.Tensor:
        return self.case["start"] + self.case["step"] * torch.arange(self.case["count"], device=CPU)

    def positions(self) -> torch.Tensor | None:
        return self.variant.positions and self.variant.positions.holding(self.places(), self.device)

    def span(self, length: int) -> Span:
        return Span(self.case["epoch"], self.case["start"], self.case["step"], length)


def _bits(*results: torch.Tensor) -> list[int]:
    return [bits for result in results for bits in result.cpu().view(torch.int64).flatten().tolist()]


def _draws(trial: Trial, kernel: str, purpose: bytes) -> list[int]:
    draw = getattr(trial.kernels, kernel)
    return _accepted(*draw(trial.weights(), trial.case["count"], trial.key(purpose), trial.counter("epoch")))


def _sized(trial: Trial) -> list[int]:
    kernels, device, case, variant = trial
    sizes, key = variant.source.holding(torch.tensor(case["sizes"], device=CPU), device), trial.key(b"sizes")
    return _accepted(*kernels.sized_permutations(sizes, case["width"], 2**62, key, trial.counter("counter")))


def _row_permutations(trial: Trial) -> list[int]:
    case, counter = trial.case, trial.counter("counter")
    out, net = trial.out(case["size"]), network(case["size"], case["seed"])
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
    (kernels, device, case, variant), weights = trial, trial.weights()
    squares = torch.arange(len(weights), device=CPU) ** 2
    slots = (variant.positions or TensorType()).holding(squares % case["modulus"], device)
    tree, status = weights.new_zeros(case["size"] + tree_size(case["size"]), dtype=torch.float64), slots.new_zeros(4)
    kernels.update_priorities(tree, status, case["size"], slots, weights)
    return _bits(tree, status)


def _priorities(trial: Trial) -> list[int]:
    (kernels, device, case, _), out = trial, trial.out()
    tree = torch.tensor(case["tree"], dtype=torch.float64, device=device)
    shares, status = tree.new_empty(len(out)), torch.tensor([case.get("start", 0), 0, 0, 0], device=device)
    kernels.priority_draws(out, shares, tree, status, case["size"], trial.key(b"priorities"))
    return _bits(out, shares, status)


def _shuffled_rows(trial: Trial) -> list[int]:
    """Row i holds i, i + 1, ..., wrapping round. A row that does not arrive whole, at either width, counts as -1."""
    kernels, device, case, variant = trial
    dtype, firsts, found = variant.out.dtype, torch.arange(case["size"], device=CPU)[case["start"] :: case["step"]], []
    _require(case["size"] - 1 <= torch.iinfo(dtype).max and case["size"] * variant.columns < 2**17)
    net, even = network(len(firsts), case["seed"]), {1: 1, 8: 16}.get(variant.columns, 5 * variant.columns)
    for width in (variant.columns + 1, even):  # the second is moved 16 bytes at a time
        columns, out = torch.arange(width, device=CPU), variant.out.empty(case["count"] * width, device).view(-1, width)
        kernels.shuffle_rows(out, variant.source.holding(firsts[:, None] + columns, device), net, 0)
        found.append(out.cpu() - columns.to(dtype))
    return [row[0] if len(set(row)) == 1 else -1 for row in torch.cat(found, 1).tolist()]


def _batches(trial: Trial) -> list[int]:
    """Each batch's size, and then its indices."""
    kernels, case, places = trial.kernels, trial.case, trial.places().to(trial.device)
    values, size = case["values"] * case["repeat"], case["batch_size"]
    by_group = case["by"] == "group"
    found = buckets.by_group(values, size) if by_group else buckets.by_length(values, size, case.get("max_tokens"))
    order, seed = GroupedOrder(found, case["whole"], case["together"], False), case["seed"]

    def lookup(items: Order, seed: int, epoch: int, positions: Any) -> torch.Tensor:
        return items.at(kernels, torch.from_numpy(positions).to(places.device), seed, epoch)

    batches = order.decode(order.at(kernels, places, seed, case["epoch"]).cpu().numpy(), seed, case["epoch"], lookup)
    return [x for batch in batches for x in (len(batch), *batch)]


def _lookup(trial: Trial) -> list[int]:
    (kernels, device, case, variant), out = trial, trial.out()
    _require(case["inverse"] == variant.inverse)
    values = variant.source.holding(trial.places(), device)
    kernels.lookup(out, values, network(case["size"], case["seed"]), case["epoch"], variant.inverse)
    return out.tolist()


def _windows(trial: Trial) -> list[int]:
    case, length = trial.case, trial.case["edges"][-1]
    out = trial.out(max(case["firsts"]) + length + 1)
    windows = Windows.of(*(np.array(case[name]) for name in ("edges", "starts", "firsts")))
    windows.fill(trial.kernels, out, case["lanes"], trial.key(b"chunk window"), trial.span(length), trial.positions())
    return out.tolist()


def _alias_draws(trial: Trial) -> list[int]:
    out, table = trial.out(), torch.tensor(trial.case["table"], device=trial.device)
    span = trial.span(trial.case["length"])._replace(epoch=0)
    trial.kernels.alias_draws(out, table, trial.key(b"alias"), span, trial.positions(), trial.counter("epoch"))
    return out.tolist()


def _read(trial: Trial, order: Order) -> list[int]:
    (kernels, _, case, _), out = trial, trial.out(order.bound)
    if order.description != case.get("order", order.description):
        raise WrongAnswer(f"the order is {order.description!r}, not {case['order']!r}")
    if (positions := trial.positions()) is not None:
        return order.at(kernels, positions, case["seed"], case["epoch"]).tolist()
    order.fill(kernels, out, case["seed"], trial.span(order.length))
    return out.tolist()


def _permutation(trial: Trial) -> list[int]:
    case, size = trial.case, trial.case["slice"]["size"]
    if not trial.variant.counter:
        return _read(trial, SliceOrder("", **case["slice"]))
    inside = case["start"] + case["count"] * case["step"] <= size  # no order gives `block` a counter on the device
    _require(inside and case["slice"] == {"length": size, "size": size, "outer": size})
    out, net = trial.out(size), network(size, case["seed"])
    trial.kernels.block(out, net, trial.counter("epoch"), case["start"], case["step"])
    return out.tolist()


def _mixture(trial: Trial) -> list[int]:
    case = trial.case
    nested = {i: Nested(SpacedIndices(range(case["sizes"][i]))) for i in case.get("sequential", ())}
    _require(not nested or trial.variant.out == TensorType())
    stages = dict(case.get("stages", ()))
    return _read(trial, MixtureOrder(Sources(case["sizes"], nested), case["weights"], case["length"], stages))


# What gives each section of known_answers.json.
COMPUTED_BY: dict[str, Callable[[Trial], list[int]]] = {
    "permutation": _permutation,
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


def verify(kernels: Kernels, device: torch.device, section: str, variant: Variant | None = None) -> None:
    """Raise unless a variant, or else each case's usual one, gives every known answer of a section that suits it."""
    tested = 0
    for number, case in enumerate(sections()[section]):
        try:
            found = COMPUTED_BY[section](Trial(kernels, device, case, variant or usual_variant(case)))
        except Unsuited:
            continue
        if fingerprint(found) != case["fingerprint"]:
            raise WrongAnswer(
                f"known answer {number} of {section!r} is wrong: it begins {found[:4]}, and should {case['first']}"
            )
        tested += 1
    if not tested:
        raise WrongAnswer(f"no known answer of {section!r} suits {variant}")


class _OneKernel:
    """Passes over the known answers that would launch any other kernel."""

    def __init__(self, kernels: Kernels, name: str) -> None:
        setattr(self, name, getattr(kernels, name))

    def __getattr__(self, name: str) -> Any:
        raise Unsuited


def verify_kernel(kernels: Kernels, device: torch.device, name: str, variant: Variant) -> None:
    verify(_OneKernel(kernels, name), device, KERNELS[name].section, variant)
