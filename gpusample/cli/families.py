"""The families of kernels, each with a job for `gpusample doctor` to compare and to time."""

from collections.abc import Callable
from typing import Any

import torch

from ..functions.draws import AliasTable, multinomial
from ..functions.permutation import Permutation
from ..functions.priority import PrioritySampler
from ..functions.shuffles import randperm
from ..functions.slices import shuffle_slice
from ..samplers.chunks import ChunkSampler
from ..samplers.mixture import MixtureSampler
from ..samplers.weighted import WeightedRandomSampler

SIZES, SHARES = [10**9, 10**6, 5 * 10**4], [5.0, 3.0, 2.0]

Job = Callable[[torch.Tensor], torch.Tensor]  # gives about one index for each of those weights, on their device

PEERS: dict[str, Job] = {
    "torch.randperm": lambda w: torch.randperm(len(w), device=w.device),
    "torch.randint": lambda w: torch.randint(SIZES[0], w.shape, device=w.device),
    "torch.multinomial": lambda w: torch.multinomial(w, len(w), replacement=True),
    "torch.multinomial without replacement": lambda w: torch.multinomial(w, len(w)),
    "torch.multinomial of a 16th": lambda w: torch.multinomial(w, len(w) // 16 + 1, replacement=True),
}
SHUFFLE, UNIFORM, WEIGHTED, RACE, FEW = PEERS


def _numbers(w: torch.Tensor, each: int = 1) -> torch.Tensor:
    return torch.arange(-(-len(w) // each), device=w.device)


def _epoch(sampler: Callable[..., Any], w: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    return sampler(*arguments, **options, seed=1, num_replicas=1).indices(device=w.device)


def _ragged(w: torch.Tensor) -> torch.Tensor:
    sizes = (len(w) // (_numbers(w, 16) + 1) ** 2).clamp(min=1)
    return torch.cat([multinomial(w, 8, way, starts=len(w) - sizes, sizes=sizes, seed=1) for way in (False, True)])


def _priorities(w: torch.Tensor) -> torch.Tensor:
    (sampler := PrioritySampler(len(w), seed=1, device=w.device)).update(_numbers(w), w)
    return sampler.sample(len(w))[0]


FAMILIES: dict[str, tuple[str, Job]] = {  # each with the nearest that torch has
    "permutation": (SHUFFLE, lambda w: randperm(len(w), seed=1, device=w.device)),
    "row_permutations": (SHUFFLE, lambda w: randperm(1024, rows=len(w) // 1024 + 1, seed=1, device=w.device)),
    "sized": (SHUFFLE, lambda w: randperm(_numbers(w, 16), count=16, seed=1)),
    "lookup": (SHUFFLE, lambda w: Permutation(len(w)).inverse(_numbers(w))),
    "rows": (SHUFFLE, lambda w: shuffle_slice(_numbers(w), seed=1)),
    "alias": (WEIGHTED, lambda w: AliasTable(w).sample(len(w), seed=1)),
    "few_draws": (FEW, lambda w: multinomial(w, len(w) // 16, True, seed=1)),
    "ranges": (UNIFORM, lambda w: _epoch(WeightedRandomSampler.from_ranges, w, SIZES, SHARES, len(w))),
    "race": (RACE, lambda w: multinomial(w, len(w), seed=1)),
    "mixture": (UNIFORM, lambda w: _epoch(MixtureSampler, w, SIZES, SHARES, num_samples=len(w))),
    "windows": (SHUFFLE, lambda w: _epoch(ChunkSampler.even, w, len(w), len(w) // 99 + 1, lanes=8)),
    "row_draws": (WEIGHTED, lambda w: multinomial(w[None], len(w), True, seed=1)),
    "ragged": (WEIGHTED, _ragged),
    "exclusions": (WEIGHTED, lambda w: AliasTable(w).sample(len(w), exclude=_numbers(w)[:, None], seed=1)),
    "priorities": (WEIGHTED, _priorities),
}
