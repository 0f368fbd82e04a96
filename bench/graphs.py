"""Neighbours and negatives, beside the quickest way in plain torch."""

import sys
from typing import Any

import torch

import gpusample as gs

from .harness import CPU, OURS, Run
from .processes import peak

FANOUT, USERS, POSITIVES, NEGATIVES = 15, 4096, 100, 64
SORTED = "torch: a key for each edge, and one sort"


def power_law(nodes: int, device: torch.device = CPU) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Weights, starts and sizes. The node of rank r has 10 * nodes / r edges."""
    generator = torch.Generator().manual_seed(0)
    sizes = 10 * nodes // (1 + torch.randperm(nodes, generator=generator))
    weights = torch.rand(int(sizes.sum()), generator=generator).add_(0.01)
    return weights.to(device), (sizes.cumsum(0) - sizes).to(device), sizes.to(device)


def by_sorting(weights: torch.Tensor, starts: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """A positive float's bits are in its order, so the row's number and those sort as one integer."""
    keys = torch.empty_like(weights).exponential_().div_(weights).view(torch.int32)
    order = (torch.repeat_interleave(sizes, output_size=len(weights)) << 32).add_(keys).argsort()
    places = torch.arange(FANOUT, device=sizes.device)
    picks = order[(starts[:, None] + places).clamp_(max=len(weights) - 1)] - starts[:, None]
    return picks.where(places < sizes[:, None], -1)


def _neighbours(run: Run, device: torch.device, nodes: int) -> None:
    weights, starts, sizes = graph = power_law(nodes, device)

    def ours() -> torch.Tensor:
        return gs.multinomial(weights, FANOUT, starts=starts, sizes=sizes, seed=1)

    def check(picks: torch.Tensor) -> bool:  # a drawn weight is about 0.6, where a uniform draw's is 0.51
        drawn = weights[(starts[:, None] + picks)[picks >= 0]]
        return (picks >= 0).sum(1).equal(sizes.clamp(max=FANOUT)) and bool(drawn.mean() > 0.53)

    job = f"{FANOUT} weighted neighbours of each node"
    run.compare(job, nodes, device, ours, {SORTED: lambda: by_sorting(*graph)}, check)
    if device == CPU and sys.platform == "linux" and not run.quick:
        setup = "__import__('bench.graphs').graphs.power_law(n)"
        code = {OURS: f"gs.multinomial(given[0], {FANOUT}, starts=given[1], sizes=given[2])"}
        code[SORTED] = "from bench.graphs import by_sorting; by_sorting(*given)"
        run.record(
            f"peak memory, {job}", nodes, CPU, "MB", {name: peak(nodes, one, setup) for name, one in code.items()}
        )


def _negatives(run: Run, device: torch.device, items: int) -> None:
    """Items are popular by a power law, and a user's positives are drawn like the negatives."""
    weights, users = torch.arange(1.0, items + 1, device=device) ** -0.75, 16 if run.tiny else USERS
    table, sums, shape = gs.AliasTable(weights), weights.double().cumsum(0), (users, NEGATIVES)
    positives = table.sample((users, POSITIVES), seed=0).sort().values

    def drawn(*shape: int) -> torch.Tensor:
        return torch.searchsorted(sums, torch.rand(shape, dtype=sums.dtype, device=device) * sums[-1])

    def hits(found: torch.Tensor) -> torch.Tensor:
        return positives.gather(1, torch.searchsorted(positives, found).clamp_(max=POSITIVES - 1)) == found

    def rejecting() -> torch.Tensor:
        found = drawn(*shape)
        rows, columns = hits(found).nonzero().T
        while len(rows):
            found[rows, columns] = again = drawn(len(rows))
            bad = (positives[rows] == again[:, None]).any(1)
            rows, columns = rows[bad], columns[bad]
        return found

    def ours() -> torch.Tensor:
        return table.sample(shape, exclude=positives, seed=1)

    peers: dict[str, Any] = {"torch: searchsorted, and again where it hits": rejecting}
    limits = {"the same with no exclusions": lambda: table.sample(shape, seed=1)}
    job = f"{NEGATIVES} negatives for each of {users:,} users with {POSITIVES} positives"
    run.compare(job, items, device, ours, peers, lambda found: not hits(found).any(), limits)


def graphs(run: Run) -> None:
    for device in run.devices:
        _neighbours(run, device, 100 if run.tiny else 10**5)
    for device, items in run.cases(10**6):
        _negatives(run, device, items)
