"""The order of the loader that a Hugging Face trainer built, as a gpusample sampler."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from torch.utils import data
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..loaders.converted import MATCHES, converted
from ..orders.custom import layers
from ..samplers.base import Sampler
from ..samplers.custom import CustomSampler
from ..samplers.grouped import GroupedBatchSampler
from ..samplers.uniform import RandomSampler


class _Reproducible:
    """A trainer's batch sampler, whose own generators follow the global one, which `CustomSampler` seeds."""

    def __init__(self, batch_sampler: Any) -> None:
        self.batch_sampler = batch_sampler

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        for layer in layers(self.batch_sampler):
            if isinstance(generator := getattr(layer, "generator", None), torch.Generator):
                generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))

    def __iter__(self) -> Iterator[Any]:
        batches = itertools.islice(self.batch_sampler, len(self))  # a trainer takes no more
        return (list(batch) if type(batch) is tuple else batch for batch in batches)


class TrainersOrder:
    """What a prepared loader would have read, before Accelerate sharded it."""

    def __init__(self, loader: Any) -> None:
        batches, self._dataset = loader.batch_sampler, loader.dataset
        self._batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
        self.shards: int | None = batches.num_processes if isinstance(batches, BatchSamplerShard) else None
        self._sampler: Any = self._batches.sampler if type(self._batches) is data.BatchSampler else None
        self.batch_size: int | None = getattr(self._batches, "batch_size", None)
        self.shuffles = type(self._sampler) is not data.SequentialSampler
        self.drop_last = bool(getattr(self._batches, "drop_last", False))

    @property
    def name(self) -> str:
        return type(self._batches if self._sampler is None else self._sampler).__name__

    @property
    def is_plain(self) -> bool:
        """Whether it is only a shuffle, or the items in order."""
        plain = type(self._sampler) in (data.RandomSampler, SeedableRandomSampler, data.SequentialSampler)
        return plain and len(self._sampler) == len(self._dataset) and not getattr(self._sampler, "replacement", False)

    def matched(self, seed: int, batch_size: int | None, together: int) -> Any:
        """A sampler of indices if one matches, and else of batches of that size, which the ranks take in turn.

        That is how Accelerate deals them, and some trainers need neighbouring rows to stay together. `together` is
        the batches in one step of the optimizer, on all ranks.
        """
        sampler = self._sampler
        if isinstance(sampler, Sampler):
            return sampler
        if type(sampler) in (data.RandomSampler, SeedableRandomSampler, data.SequentialSampler):
            options: dict[str, Any] = {"shuffle": self.shuffles, "seed": seed, "drop_last": self.drop_last}
            count = None if len(sampler) == len(sampler.data_source) else len(sampler)
            return RandomSampler(sampler.data_source, getattr(sampler, "replacement", False), count, **options)
        if type(sampler) in MATCHES:
            seeded = hasattr(sampler, "seed") or sampler.generator is not None
            ours = converted(sampler, {} if seeded else {"seed": seed}, None)
            ours.drop_last = ours.drop_last or self.drop_last
            return ours
        if type(sampler) is LengthGroupedSampler:
            options = {"together": together, "seed": seed, "drop_last": self.drop_last}
            return GroupedBatchSampler.by_length(sampler.lengths, batch_size, **options)
        if batch_size != self.batch_size and sampler is None:
            raise ValueError(f"gpusample cannot split the batches of a {self.name}: turn split_batches off")
        batches = self._batches if sampler is None else data.BatchSampler(sampler, batch_size or 1, self.drop_last)
        return CustomSampler(_Reproducible(batches), seed=seed, drop_last=self.drop_last)
