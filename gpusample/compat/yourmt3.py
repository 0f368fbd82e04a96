"""Drop-ins for YourMT3's samplers.

With no `seed`, a function takes one from torch's global generator. Under a process group it broadcasts rank 0's, so
every rank must make the same calls.
"""

from collections.abc import Sequence, Sized

import numpy as np

from ..basics import checks, seeds
from ..basics.distributed import has_process_group, shared_seed
from ..devices.choice import Device
from ..orders.weights import source_weights
from ..samplers.uniform import RandomSampler
from ..samplers.weighted import WeightedRandomSampler
from ._presets import create_merged_train_dataset_info, discount_to_target
from ._wrapper import DatasetFromSampler, DistributedSamplerWrapper

__all__ = [
    "DatasetFromSampler",
    "DistributedSamplerWrapper",
    "create_merged_train_dataset_info",
    "discount_to_target",
    "get_list_of_weighted_random_samplers",
    "get_random_sampler",
    "get_weighted_random_sampler",
]


def _agreed(seed: int | None) -> int | None:
    return shared_seed(seed) if has_process_group() else seed


def get_random_sampler(
    dataset: Sized | int, num_samples: int | None, *, seed: int | None = None, device: Device | None = "auto"
) -> RandomSampler:
    """Successive shuffles of a dataset.

    Args:
        dataset: The dataset, or its size.
        num_samples: The samples in an epoch, counting all ranks. None is the size.
        seed: An integer from 0 to 2^64 - 1. By default a random one, which rank 0 broadcasts.
        device: Where to compute.

    Returns:
        The sampler.

    Example:
        >>> sorted(yourmt3.get_random_sampler(range(3), 6))
        [0, 0, 1, 1, 2, 2]
    """
    return RandomSampler(dataset, num_samples=num_samples, seed=_agreed(seed), device=device)


def _sizes(index_ranges: Sequence[Sequence[int]]) -> list[int]:
    sizes, reached = [], 0
    for i, (first, end) in enumerate(index_ranges):
        if first != reached:
            raise ValueError(f"dataset_index_ranges[{i}] must start at {reached}, where the last ended, got {first}")
        sizes.append(checks.integer(f"the end of dataset_index_ranges[{i}]", end, reached) - reached)
        reached += sizes[-1]
    return checks.sizes_of(sizes)


def get_weighted_random_sampler(
    dataset_weights: Sequence[float],
    dataset_index_ranges: Sequence[Sequence[int]],
    num_samples_per_epoch: int | None = None,
    replacement: bool = True,
    *,
    seed: int | None = None,
    device: Device | None = "auto",
) -> WeightedRandomSampler:
    """An item of a dataset with weight w and n of the N items has weight w * (1 - n / N). One dataset is uniform.

    So the weights are not the datasets' shares: `gpusample.MixtureSampler` takes those.

    Args:
        dataset_weights: A weight for each dataset.
        dataset_index_ranges: Each dataset's first index and end, end to end from 0.
        num_samples_per_epoch: The samples in an epoch, counting all ranks. By default, the total size.
        replacement: If False, no item repeats within an epoch.
        seed: An integer from 0 to 2^64 - 1. By default a random one, which rank 0 broadcasts.
        device: Where to compute.

    Returns:
        The sampler.

    Example:
        >>> set(yourmt3.get_weighted_random_sampler([0, 1], [(0, 99), (99, 100)]))
        {99}
    """
    sizes = _sizes(dataset_index_ranges)
    total, weights = sum(sizes), [1.0]
    if len(sizes) > 1 or len(dataset_weights) != 1:
        given = source_weights(dataset_weights, len(sizes))
        weights = [weight * ((total - size) / total) for weight, size in zip(given, sizes, strict=True)]
    count = total if num_samples_per_epoch is None else num_samples_per_epoch
    if replacement:
        return WeightedRandomSampler.from_ranges(sizes, weights, count, seed=_agreed(seed), device=device)
    checks.integer("the number of items, without replacement,", total, 1, checks.MAX_WEIGHTS)
    return WeightedRandomSampler(np.repeat(weights, sizes), count, False, seed=_agreed(seed), device=device)


def get_list_of_weighted_random_samplers(
    num_samplers: int,
    dataset_weights: Sequence[float],
    dataset_index_ranges: Sequence[Sequence[int]],
    num_samples_per_epoch: int | None = None,
    replacement: bool = True,
    *,
    seed: int | None = None,
    device: Device | None = "auto",
) -> list[WeightedRandomSampler]:
    """Independent results of `get_weighted_random_sampler`.

    Args:
        num_samplers: How many.
        dataset_weights: A weight for each dataset.
        dataset_index_ranges: Each dataset's first index and end, end to end from 0.
        num_samples_per_epoch: The samples in an epoch, counting all ranks. By default, the total size.
        replacement: If False, no item repeats within an epoch.
        seed: An integer from 0 to 2^64 - 1. By default a random one, which rank 0 broadcasts.
        device: Where to compute.

    Returns:
        The samplers.

    Example:
        >>> [len(one) for one in yourmt3.get_list_of_weighted_random_samplers(2, [1], [(0, 9)])]
        [9, 9]
    """
    arguments = dataset_weights, dataset_index_ranges, num_samples_per_epoch, replacement
    numbers = range(checks.integer("num_samplers", num_samplers, 1))
    each = [None if seed is None else seeds.key(b"sampler", seeds.resolve(seed, None), i) for i in numbers]
    return [get_weighted_random_sampler(*arguments, seed=one, device=device) for one in each]
