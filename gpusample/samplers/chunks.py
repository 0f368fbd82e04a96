"""The shuffle for data that is stored in chunks."""

from collections.abc import Sized
from typing import Any, Self

import numpy as np

from ..basics import checks
from ..functions.split import stable_part
from ..orders.chunks import MOST_CHUNKS, ChunkOrder
from ..orders.lanes import Lanes
from .attributes import argument
from .base import Sampler, is_stream, schedule_from, with_common_arguments


@with_common_arguments
class ChunkSampler(Sampler):
    """A shuffle that reads only a few chunks at a time, such as files or row groups. An epoch has every item once.

    Args:
        sizes: The items in each chunk, in the dataset's order: a list of sizes or datasets, a `ConcatDataset`, or
            a part of a stable split of one.
        window: The most chunks that are shuffled together.
        lanes: How many such windows are read side by side. If the world size divides it, ranks read different chunks.
        workers: The loader's `num_workers`, or a multiple of it. Each worker then gets lanes of its own.
        global_batch_size: The loader's batch size times the ranks, which `workers` needs. A multiple of `lanes`.
        (common)

    Example:
        >>> sampler = gpusample.ChunkSampler([3, 3, 3], window=1, seed=7)
        >>> [index // 3 for index in sampler]
        [1, 1, 1, 2, 2, 2, 0, 0, 0]
    """

    window = argument("window", read=lambda self: self._chunks.window)
    lanes = argument("lanes", read=lambda self: self._chunks.lanes.lanes)
    workers, global_batch_size = argument("workers"), argument("global_batch_size")

    def __init__(
        self,
        sizes: Any,
        *,
        window: int = 8,
        lanes: int = 1,
        workers: int = 1,
        global_batch_size: int | None = None,
        **common: Any,
    ) -> None:
        window, spread = checks.integer("window", window, 1), Lanes.checked(lanes, workers, global_batch_size)
        self.workers, self.global_batch_size = workers, global_batch_size
        sizes = sizes.chunk_sizes(sizes.dataset) if stable_part(sizes) else sizes
        self._chunks = ChunkOrder(checks.size_array(sizes, MOST_CHUNKS, 0), window, spread, is_stream(common))
        super().__init__(schedule_from(self._chunks, common))

    @classmethod
    @with_common_arguments
    def even(
        cls,
        data_source: Sized | int,
        chunk_size: int,
        *,
        window: int = 8,
        lanes: int = 1,
        workers: int = 1,
        global_batch_size: int | None = None,
        **common: Any,
    ) -> Self:
        """For chunks of one size, but for a shorter last one.

        Args:
            data_source: A dataset, or its size. The size may not change afterwards.
            chunk_size: The items in a chunk. For a part of a stable split, those of the whole dataset.
            window: The most chunks that are shuffled together.
            lanes: How many such windows are read side by side.
            workers: The loader's `num_workers`, or a multiple of it. Each worker then gets lanes of its own.
            global_batch_size: The loader's batch size times the ranks, which `workers` needs. A multiple of `lanes`.
            (common)

        Returns:
            The sampler.
        """
        size, each = checks.size_of("data_source", data_source), checks.integer("chunk_size", chunk_size, 1)
        size = part.n if (part := stable_part(data_source)) else size
        if (count := max(1, -(-size // each))) > MOST_CHUNKS:
            raise ValueError(
                f"chunk_size must be at least {-(-size // MOST_CHUNKS)}, for at most 2^24 chunks, got {each}"
            )
        sizes = np.minimum(each, size - each * np.arange(count))
        sizes = data_source.chunk_sizes(sizes) if part else sizes  # type: ignore[union-attr]
        spread: dict[str, Any] = {"lanes": lanes, "workers": workers, "global_batch_size": global_batch_size}
        sampler = cls(sizes, window=window, **spread, **common)
        sampler._schedule.dataset = data_source
        return sampler
