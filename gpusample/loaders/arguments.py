"""The sampler that a loader's arguments ask for."""

from collections.abc import Sized
from typing import Any

import torch

from ..basics import callers
from ..samplers.base import Resumable, Sampler
from ..samplers.batch import BatchSampler
from ..samplers.iteration import refuse_override
from ..samplers.reader import Reader
from ..samplers.uniform import RandomSampler


def _refusal(name: str, wanted: str, given: object) -> TypeError:
    kind = f"{type(given).__module__}.{type(given).__name__}"
    return TypeError(f"{name} must be {wanted}, got {kind}: no other can be resumed exactly")


def checked_sampler(sampler: Any) -> Any:
    if not isinstance(sampler, Resumable):
        raise _refusal("sampler", "a gpusample sampler", sampler)
    refuse_override(sampler)
    return sampler


def checked_batches(batches: Any) -> Any:
    """torch's own `BatchSampler` will do, and so will a sampler whose items are batches."""
    if isinstance(batches, BatchSampler) or type(batches) is torch.utils.data.BatchSampler:
        checked_sampler(batches.sampler)
    elif not (isinstance(batches, Resumable) and Reader(batches).schedule.order.numbered):
        raise _refusal("batch_sampler", "a gpusample.BatchSampler", batches)
    refuse_override(batches)
    return batches


def refuse_conflicts(shuffle: bool | None, seed: int | None) -> None:
    """For a loader that was given its sampler."""
    if shuffle:
        raise ValueError("got both a sampler and shuffle=True: the sampler alone decides the order")
    if seed is not None:
        raise ValueError(f"got both a sampler and seed={seed}: give the seed to the sampler")


def choose_sampler(
    data: Sized | int, sampler: Any, shuffle: bool | None, seed: int | None, generator: torch.Generator | None = None
) -> Sampler:
    if sampler is None:
        return RandomSampler(data, shuffle=bool(shuffle), seed=seed, generator=generator if seed is None else None)
    checked_sampler(sampler)
    refuse_conflicts(shuffle, seed)
    return sampler


class SizeCheck:
    """Warns, once for each size, of a sampler that was built for another dataset."""

    _seen: tuple[int, int] | None = None

    def __call__(self, reader: Reader, dataset: Any) -> None:
        expected = reader.schedule.order.dataset_size
        try:
            size = len(dataset)
        except (TypeError, NotImplementedError):
            return
        if expected is not None and expected != size and self._seen != (expected, size):
            self._seen = expected, size
            harm = f"the last {size - expected} are never drawn" if expected < size else "it will draw outside it"
            callers.warn(
                f"this gpusample sampler was built for {expected} items, but the dataset has {size}, so {harm}. Build "
                "the sampler from this dataset, or give the loader a Subset"
            )
