"""Batches cut straight from a sampler's blocks."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch

from ..basics import checks
from ..devices import streams
from ..devices.choice import CPU
from .base import OnSampler, Sampler
from .iteration import CHUNK, Iteration, pieces
from .progress import Cursor
from .share import Share
from .state import State


class BatchSampler(OnSampler, torch.utils.data.BatchSampler):
    """Batches of a gpusample sampler, with that sampler's state, as lists, NumPy arrays or tensors.

    Lists pass fastest through a `DataLoader`'s workers. Tensors land on the sampler's device if it names one.
    """

    sampler: Sampler

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        drop_last: bool = False,
        *,
        output: Literal["list", "numpy", "tensor"] = "list",
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                f"sampler must be a gpusample sampler, got {type(sampler).__module__}.{type(sampler).__name__}. If "
                "Lightning put that one in, use gpusample.DataLoader or Trainer(use_distributed_sampler=False)"
            )
        if output not in ("list", "numpy", "tensor"):
            raise ValueError(f"output must be 'list', 'numpy' or 'tensor', got {output!r}")
        self.sampler = self._source = sampler
        self.output = output
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.drop_last = checks.flag("drop_last", drop_last)

    def __iter__(self) -> Iteration:
        return Iteration.over(self)

    def _state_of(self, cursor: Cursor | None) -> State:
        return self.sampler._state_of(cursor)

    def _begin(self) -> Cursor:
        return self.sampler._begin(self.batch_size, self.drop_last)

    def _cut(self, values: Any) -> list[Any]:
        """Host batches are copies: a block's memory is reused, and a view would carry all of it to a worker."""
        size = self.batch_size
        if self.output == "list" and len(values) % size == 0:
            return values.reshape(-1, size).tolist()
        parts = [values[first : first + size] for first in range(0, len(values), size)]
        if self.output == "list":
            return [part.tolist() for part in parts]
        return [part.copy() if self.output == "numpy" else torch.from_numpy(part.copy()) for part in parts]

    def _pieces(self, share: Share) -> Iterator[Iterable[Any]]:
        size, landing = self.batch_size, self.sampler._landing() if self.output == "tensor" else CPU
        blocks = self.sampler._blocks(share, landing, size)
        if landing != CPU:
            return ([batch] for block in blocks for batch in streams.cut_for_any_stream(block, size))
        return pieces(blocks, max(1, CHUNK // size) * size, self._cut)
