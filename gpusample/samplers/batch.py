"""Batches cut straight from a sampler's blocks."""

from typing import Any

import torch

from ..basics import checks
from ..reading.pieces import Output
from .attributes import Stored, is_built
from .base import Sampler, SharesState
from .iteration import Iterated, refuse_override


def _checked_output(name: str, output: Any) -> Output:
    if output not in ("list", "numpy", "tensor"):
        raise ValueError(f"{name} must be 'list', 'numpy' or 'tensor', got {output!r}")
    return output


def _at_once(name: str, check: Any, doc: str) -> Any:
    def write(self: "BatchSampler", value: Any) -> None:
        self.__dict__[name] = check(name, value) if is_built(self) else value
        if is_built(self):
            self._schedule.progress.interrupt()

    return Stored(write, f"{doc} Assigning it takes effect at the next batch.")


class BatchSampler(SharesState, Iterated, torch.utils.data.BatchSampler):
    """Batches of a gpusample sampler, with that sampler's epoch and state.

    Args:
        sampler: A gpusample sampler.
        batch_size: The samples in each of this rank's batches.
        drop_last: Leave out a short last batch.
        output: "list", "numpy" or "tensor". Lists pass fastest through a `DataLoader`'s workers. Tensors land on the
            sampler's device if it names one.

    Example:
        >>> list(gpusample.BatchSampler(gpusample.RandomSampler(5, seed=7), 2))
        [[1, 0], [2, 4], [3]]
    """

    batch_size = _at_once("batch_size", lambda name, size: checks.integer(name, size, 1), "The samples in a batch.")
    drop_last = _at_once("drop_last", checks.flag, "Whether to leave out a short last batch.")
    output = _at_once("output", _checked_output, "The type of a batch.")

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool = False, *, output: Output = "list") -> None:
        self.sampler = sampler
        self.output, self.batch_size, self.drop_last = output, batch_size, drop_last

    def _set_sampler(self, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                f"sampler must be a gpusample sampler, got {type(sampler).__module__}.{type(sampler).__name__}. Wrap "
                "it: gpusample.CustomSampler(sampler, seed=0). If Lightning put that one in, use gpusample.DataLoader "
                "with batch_size=, or Trainer(use_distributed_sampler=False) and no overfit_batches"
            )
        refuse_override(sampler)
        self._source = self.__dict__["sampler"] = sampler

    sampler: Any = Stored(_set_sampler, "Assigning another takes effect at the next loop.")
    _schedule: Any = property(lambda self: self._source._schedule)
