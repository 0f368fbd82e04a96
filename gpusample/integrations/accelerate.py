"""A gpusample loader under Hugging Face Accelerate."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device

from ..loaders.data import DataLoader
from ..loaders.tensor import TensorLoader
from ..samplers.base import OnSampler

__all__ = ["prepare_loader"]


class _PreparedLoader(OnSampler):
    remainder = -1  # tells gather_for_metrics to cut nothing: padding is not at the end of a gathered batch

    def __init__(self, accelerator: Accelerator, loader: DataLoader | TensorLoader) -> None:
        self.loader, self._accelerator = loader, accelerator
        self.sampler = self._source = loader._source
        self.end_of_dataloader = False  # tells accumulate() to step on an epoch's last batch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator, self.end_of_dataloader = self._accelerator, False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self.loader:
                cursor = self._source._progress.following()
                self.end_of_dataloader = cursor is not None and cursor.finished
                yield send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
        finally:
            accelerator.gradient_state._remove_dataloader(self)


def prepare_loader(accelerator: Accelerator, loader: DataLoader | TensorLoader) -> _PreparedLoader:
    """Use in place of `accelerator.prepare(loader)`, which would shard the loader again.

    Batches go to the accelerator's device, and `save_state` and `load_state` cover the loader.
    """
    if not isinstance(loader, DataLoader | TensorLoader):
        raise TypeError(f"loader must be a gpusample DataLoader or TensorLoader, got {type(loader).__name__}")
    prepared = _PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared
