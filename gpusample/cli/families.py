"""What `gpusample doctor` runs and times for each family of kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels.spec import Span, tree_size

from ..orders.base import Kernels, Order
from ..orders.chunks import ChunkOrder
from ..orders.lanes import Lanes
from ..orders.mixture.order import MixtureOrder
from ..orders.mixture.sources import Sources
from ..orders.permutation import SliceOrder, network
from ..orders.weighted import AliasOrder, RaceOrder, RangeOrder

SEED = 7
SIZES, SHARES = [10**12, 1000, 1], [0.5, 0.3, 0.2]

Write = Callable[..., Any]  # write(out, first): a result's items from `first` on


class Family(NamedTuple):
    """Kernels that work together. known_answers.json has a section of the family's name."""

    kernels: tuple[str, ...]  # its functions in gpusample_kernels
    sample: Callable[[Kernels, torch.Tensor], Write]  # a typical job with one index for each weight, on their device
    peer_name: str
    peer: Callable[[torch.Tensor], object]  # the nearest that torch has to that job


def _epoch_of(build: Callable[[Kernels, torch.Tensor, int], Order]) -> Callable[[Kernels, torch.Tensor], Write]:
    def sample(kernels: Kernels, weights: torch.Tensor) -> Write:
        order = build(kernels, weights, len(weights))
        return lambda out, first: order.fill(kernels, out, SEED, Span(0, first, 1, order.length))

    return sample


def _inverse(kernels: Kernels, weights: torch.Tensor) -> Write:
    values, net = torch.arange(len(weights), device=weights.device), network(len(weights), SEED)
    return lambda out, first: kernels.lookup(out, values[first : first + len(out)], net, 0, True)


def _rows(kernels: Kernels, weights: torch.Tensor) -> Write:
    rows, net = torch.arange(len(weights), device=weights.device)[:, None], network(len(weights), SEED)
    return lambda out, first: kernels.shuffle_rows(out[:, None], rows, net, first)


def _slices_of(drawn: torch.Tensor) -> Write:
    return lambda out, first: out.copy_(drawn[first : first + len(out)])


def _sized(kernels: Kernels, weights: torch.Tensor) -> Write:
    sizes = torch.arange(len(weights) // 16 + 1, device=weights.device)
    return _slices_of(kernels.sized_permutations(sizes, 16, len(sizes), SEED, 0)[0].view(-1))


def _ragged(kernels: Kernels, weights: torch.Tensor) -> Write:
    sizes = (len(weights) // torch.arange(1, len(weights) // 16 + 2, device=weights.device) ** 2).clamp(min=1)
    halves = [kernels.ragged_draws(weights, len(weights) - sizes, sizes, 8, way, SEED, 0)[0] for way in (False, True)]
    return _slices_of(torch.cat(halves).view(-1))


def _exclusions(kernels: Kernels, weights: torch.Tensor) -> Write:
    drawn, table = torch.arange(len(weights), device=weights.device)[:, None], kernels.alias_table(weights)[0]
    return _slices_of(kernels.exclude(drawn, table, drawn.clone(), None, None, SEED, 0)[0][:, 0])


def _priorities(kernels: Kernels, weights: torch.Tensor) -> Write:
    size, drawn = len(weights), torch.arange(len(weights), device=weights.device)
    tree, status = weights.new_zeros(size + tree_size(size), dtype=torch.float64), drawn.new_zeros(4)
    kernels.update_priorities(tree, status, size, drawn, weights)
    kernels.priority_draws(drawn, tree.new_empty(size), tree, status, size, SEED)
    return _slices_of(drawn)


def _with_replacement(weights: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(weights, len(weights), replacement=True)


def _randperm(weights: torch.Tensor) -> torch.Tensor:
    return torch.randperm(len(weights), device=weights.device)


FAMILIES = {
    "permutation": Family(
        ("block", "strided"),
        _epoch_of(lambda kernels, weights, count: SliceOrder("", count, count, count)),
        "torch.randperm",
        _randperm,
    ),
    "row_permutations": Family(
        ("row_permutations",),
        lambda kernels, weights: lambda out, first: kernels.row_permutations(out, network(1024, SEED), 0, first, 1024),
        "torch.randperm",
        _randperm,
    ),
    "sized": Family(("sized_permutations",), _sized, "torch.randperm", _randperm),
    "lookup": Family(("lookup",), _inverse, "torch.randperm", _randperm),
    "rows": Family(("shuffle_rows",), _rows, "torch.randperm", _randperm),
    "alias": Family(
        ("summarise", "alias_table", "alias_draws"),
        _epoch_of(AliasOrder),
        "torch.multinomial",
        _with_replacement,
    ),
    "few_draws": Family(
        ("few_draws",),
        lambda kernels, weights: _slices_of(kernels.few_draws(weights, len(weights), SEED, 0)[0]),
        "torch.multinomial",
        _with_replacement,
    ),
    "ranges": Family(
        ("range_draws",),
        _epoch_of(lambda kernels, weights, count: RangeOrder(SIZES, SHARES, count)),
        "torch.randint",
        lambda weights: torch.randint(SIZES[0], weights.shape, device=weights.device),
    ),
    "race": Family(
        ("summarise", "race"),
        _epoch_of(RaceOrder),
        "torch.multinomial",
        lambda weights: torch.multinomial(weights, len(weights)),
    ),
    "mixture": Family(
        ("mixture",),
        _epoch_of(lambda kernels, weights, count: MixtureOrder(Sources(SIZES, {}), SHARES, count)),
        "torch.multinomial",
        lambda weights: torch.multinomial(weights[:3], len(weights), replacement=True),
    ),
    "windows": Family(
        ("windows",),
        _epoch_of(
            lambda kernels, weights, count: ChunkOrder(np.diff(np.arange(101) * count // 100), 8, Lanes.checked(8))
        ),
        "torch.randperm",
        _randperm,
    ),
    "row_draws": Family(
        ("row_draws",),
        lambda kernels, weights: _slices_of(kernels.row_draws(weights[None], len(weights), True, SEED, SEED, 0)[0][0]),
        "torch.multinomial",
        _with_replacement,
    ),
    "ragged": Family(("ragged_draws",), _ragged, "torch.multinomial", _with_replacement),
    "exclusions": Family(("alias_table", "exclude"), _exclusions, "torch.multinomial", _with_replacement),
    "priorities": Family(
        ("update_priorities", "priority_draws"),
        _priorities,
        "torch.multinomial",
        _with_replacement,
    ),
}
