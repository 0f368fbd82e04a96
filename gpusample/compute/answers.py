"""Puts kernels through the known answers, which define format 1 by example."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import Span, Verdict, tree_size

from ..basics import seeds
from ..devices.choice import CPU
from ..orders import buckets
from ..orders.base import Kernels, Order
from ..orders.chunks import ChunkOrder, Windows
from ..orders.grouped import GroupedOrder
from ..orders.mixture import MixtureOrder, Nested
from ..orders.permutation import SliceOrder, network
from ..orders.subset import SpacedIndices
from ..orders.weighted import AliasOrder, RaceOrder, RangeOrder
from .variants import Layout, Variant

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
    out, source = (Layout(getattr(torch, case.get(name, "int64"))) for name in ("out", "dtype"))
    return Variant(out, source, case.get("inverse", False))


def _require(suited: bool) -> None:
    if not suited:
        raise Unsuited


def _weights(case: Case, variant: Variant, device: torch.device) -> torch.Tensor:
    weights = torch.tensor(case["weights"], dtype=getattr(torch, case["dtype"]), device=CPU)
    _require(weights.to(variant.source.dtype).double().equal(weights.double()))
    return variant.source.holding(weights.repeat(case["repeat"]), device)


def _accepted(result: torch.Tensor, verdict: Verdict) -> list[int]:
    if not torch.as_tensor(verdict, device=CPU).all():
        raise WrongAnswer("good input was taken for bad")
    return result.flatten().tolist()


def _from_weights(kernels: Kernels, device: torch.device, section: str, case: Case, variant: Variant) -> list[int]:
    weights = _weights(case, variant, device)
    if section == "summary":
        return list(kernels.summarise(weights))
    if section == "alias_table":
        return _accepted(*kernels.alias_table(weights))
    draw, purpose = (kernels.race, b"race") if section == "winners" else (kernels.few_draws, b"alias")
    key, counter = seeds.key(purpose, case["seed"]), variant.counter_of(case["epoch"], device)
    return _accepted(*draw(weights, case["count"], key, counter))


def _row_permutations(kernels: Kernels, device: torch.device, section: str, case: Case, variant: Variant) -> list[int]:
    counter = variant.counter_of(case["counter"], device)
    if section == "sized":
        sizes = variant.source.holding(torch.tensor(case["sizes"], device=CPU), device)
        key = seeds.key(b"sizes", case["seed"])
        return _accepted(*kernels.sized_permutations(sizes, case["width"], 2**62, key, counter))
    _require(case["size"] - 1 <= torch.iinfo(variant.out.dtype).max)
    out = variant.out.empty(case["count"], device)
    kernels.row_permutations(out, network(case["size"], case["seed"]), counter, case["start"], case["width"])
    return out.tolist()


def _from_sums(kernels: Kernels, device: torch.device, section: str, case: Case, variant: Variant) -> list[int]:
    """Floats count as their bits."""
    size, status = case["size"], torch.tensor([case.get("start", 0), 0, 0, 0], device=device)
    if section == "row_draws":
        keys = seeds.key(b"row sums", case["seed"]), seeds.key(b"row race", case["seed"])
        weights = _weights(case, variant, device).view(-1, size)
        counter = variant.counter_of(case.get("counter", 0), device)
        results = kernels.row_draws(weights, case["count"], case["replacement"], *keys, counter)
    elif section == "priority_updates":
        weights = _weights(case, variant, device)
        slots = torch.arange(len(weights), device=CPU) ** 2 % case["modulus"]
        results = torch.zeros(size + tree_size(size), dtype=torch.float64, device=device), status
        kernels.update_priorities(*results, size, (variant.positions or Layout()).holding(slots, device), weights)
    else:
        tree, out = (
            torch.tensor(case["tree"], dtype=torch.float64, device=device),
            variant.out.empty(case["count"], device),
        )
        results = out, tree.new_empty(len(out)), status
        kernels.priority_draws(*results[:2], tree, status, size, seeds.key(b"priorities", case["seed"]))
    return [bits for result in results for bits in result.cpu().view(torch.int64).flatten().tolist()]


def _shuffled_rows(kernels: Kernels, device: torch.device, case: Case, variant: Variant) -> list[int]:
    """Row i holds i, i + 1, ..., wrapping round. A row that does not arrive whole, at either width, counts as -1."""
    dtype, firsts, found = variant.out.dtype, torch.arange(case["size"], device=CPU)[case["start"] :: case["step"]], []
    _require(case["size"] - 1 <= torch.iinfo(dtype).max and case["size"] * variant.columns < 2**17)
    net, even = network(len(firsts), case["seed"]), {1: 1, 8: 16}.get(variant.columns, 5 * variant.columns)
    for width in (variant.columns + 1, even):  # the second is moved 16 bytes at a time
        columns, out = torch.arange(width, device=CPU), variant.out.empty(case["count"] * width, device).view(-1, width)
        kernels.shuffle_rows(out, variant.source.holding(firsts[:, None] + columns, device), net, 0)
        found.append(out.cpu() - columns.to(dtype))
    return [row[0] if len(set(row)) == 1 else -1 for row in torch.cat(found, 1).tolist()]


def _batches(kernels: Kernels, places: torch.Tensor, case: Case) -> list[int]:
    """Each batch's size, and then its indices."""
    values, size = case["values"] * case["repeat"], case["batch_size"]
    by_group = case["by"] == "group"
    found = buckets.by_group(values, size) if by_group else buckets.by_length(values, size, case.get("max_tokens"))
    order, seed = GroupedOrder(found, case["whole"], case["together"], False), case["seed"]

    def lookup(items: Order, seed: int, epoch: int, positions: Any) -> torch.Tensor:
        return items.at(kernels, torch.from_numpy(positions).to(places.device), seed, epoch)

    batches = order.decode(order.at(kernels, places, seed, case["epoch"]).cpu().numpy(), seed, case["epoch"], lookup)
    return [x for batch in batches for x in (len(batch), *batch)]


def _order(kernels: Kernels, device: torch.device, section: str, case: Case, variant: Variant) -> Order:
    if section == "permutation":
        return SliceOrder("case", **case["slice"])
    if section == "ranges":
        return RangeOrder(case["sizes"], case["weights"], case["length"])
    if section == "chunks":
        return ChunkOrder(np.array(case["sizes"]), case["window"], case["lanes"])
    if section == "mixture":
        nested = {i: Nested(SpacedIndices(range(case["sizes"][i]))) for i in case.get("sequential", ())}
        _require(not nested or variant.out == Layout())
        return MixtureOrder(case["sizes"], case["weights"], case["length"], dict(case.get("stages", ())), nested)
    order = (AliasOrder if section == "alias" else RaceOrder)(kernels, _weights(case, variant, device), case["length"])
    if order.description != case["order"]:
        raise WrongAnswer(f"the weights hash to {order.description!r}, not {case['order']!r}")
    return order


def compute(kernels: Kernels, device: torch.device, section: str, case: Case, variant: Variant) -> list[int]:
    """What a variant of the kernels gives for a case."""
    if section in ("summary", "alias_table", "winners", "few_draws"):
        return _from_weights(kernels, device, section, case, variant)
    if section in ("row_permutations", "sized"):
        return _row_permutations(kernels, device, section, case, variant)
    if section in ("row_draws", "priority_updates", "priorities"):
        return _from_sums(kernels, device, section, case, variant)
    if section == "rows":
        return _shuffled_rows(kernels, device, case, variant)
    count, start, step, seed, epoch = (case[name] for name in ("count", "start", "step", "seed", "epoch"))
    out, places = variant.out.empty(count, device), start + step * torch.arange(count, device=CPU)
    positions = variant.positions and variant.positions.holding(places, device)
    if section == "grouped":
        return _batches(kernels, places.to(device), case)
    if section == "lookup":
        _require(case["inverse"] == variant.inverse)
        values = variant.source.holding(places, device)
        kernels.lookup(out, values, network(case["size"], seed), epoch, variant.inverse)
    elif section == "windows":
        _require(max(case["firsts"]) + case["edges"][-1] <= torch.iinfo(out.dtype).max)
        windows = Windows.of(*(np.array(case[name]) for name in ("edges", "starts", "firsts")))
        span = Span(epoch, start, step, case["edges"][-1])
        windows.fill(kernels, out, case["lanes"], seeds.key(b"chunk window", seed), span, positions)
    elif section == "alias_draws":
        table, span = torch.tensor(case["table"], device=device), Span(0, start, step, case["length"])
        kernels.alias_draws(out, table, seeds.key(b"alias", seed), span, positions, variant.counter_of(epoch, device))
    elif variant.counter:  # of `block`, which no order gives a tensor
        size = case["slice"]["size"]
        _require(case["slice"] == {"length": size, "size": size, "outer": size} and start + count * step <= size)
        _require(size - 1 <= torch.iinfo(out.dtype).max)
        kernels.block(out, network(size, seed), variant.counter_of(epoch, device), start, step)
    else:
        order = _order(kernels, device, section, case, variant)
        _require(order.bound - 1 <= torch.iinfo(out.dtype).max)
        if positions is not None:
            return order.at(kernels, positions, seed, epoch).tolist()
        order.fill(kernels, out, seed, Span(epoch, start, step, order.length))
    return out.tolist()


def verify(kernels: Kernels, device: torch.device, section: str, variant: Variant | None = None) -> None:
    """Raise unless a variant, or else each case's usual one, gives every known answer of a section that suits it."""
    tested = 0
    for number, case in enumerate(sections()[section]):
        try:
            found = compute(kernels, device, section, case, variant or usual_variant(case))
        except Unsuited:
            continue
        if fingerprint(found) != case["fingerprint"]:
            raise WrongAnswer(
                f"known answer {number} of {section!r} is wrong: it begins {found[:4]}, and should {case['first']}"
            )
        tested += 1
    if not tested:
        raise WrongAnswer(f"no known answer of {section!r} suits {variant}")
