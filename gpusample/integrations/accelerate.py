"""A gpusample loader under Hugging Face Accelerate."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device

from ..loaders.data import DataLoader
from ..loaders.tensor import TensorLoader
from ..samplers.base import SharesState
from ..samplers.reader import Reader

__all__ = ["prepare_loader"]


class _PreparedLoader(SharesState):
    remainder = -1  # tells gather_for_metrics to cut nothing: padding is not at the end of a gathered batch

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any] | TensorLoader) -> None:
        self.loader = self._source = loader
        self.sampler, self.accelerator = Reader(loader.sampler).sampler, accelerator

    @property
    def end_of_dataloader(self) -> bool:
        """Tells `accumulate` to step on an epoch's last batch."""
        return Reader(self.sampler).finished

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return _PreparedIterator(self)


class _PreparedIterator(Iterator[Any]):
    """Accelerate's active loader, from its first batch until it ends or is dropped."""

    _active = False

    def __init__(self, prepared: _PreparedLoader) -> None:
        self._prepared, self._accelerator, self._batches = prepared, prepared.accelerator, iter(prepared.loader)

    def __getattr__(self, name: str) -> Any:
        if name not in ("end_of_dataloader", "remainder"):
            raise AttributeError(name)
        return getattr(self._prepared, name)

    def __len__(self) -> int:
        return len(self._prepared)

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        except BaseException:
            del self  # or the traceback would hide that the loop has let go of it
            raise
        if not self._active:
            self._active = True
            self._accelerator.gradient_state._add_dataloader(self)
        return send_to_device(batch, self._accelerator.device, non_blocking=self._accelerator.non_blocking)

    def _leave(self) -> None:
        if self._active:
            self._active = False
            self._accelerator.gradient_state._remove_dataloader(self)

    __del__ = _leave


def prepare_loader(accelerator: Accelerator, loader: DataLoader[Any] | TensorLoader) -> _PreparedLoader:
    """Use in place of `accelerator.prepare(loader)`, which would shard the loader again.

    Args:
        accelerator: Its `save_state` and `load_state` will cover the loader.
        loader: A gpusample `DataLoader` or `TensorLoader`.

    Returns:
        A loader with the same state and `set_epoch`, whose batches are on the accelerator's device.

    Example:
        >>> from accelerate import Accelerator
        >>> loader = prepare_loader(Accelerator(cpu=True), gpusample.DataLoader(range(4), batch_size=2))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
    """
    if not isinstance(loader, DataLoader | TensorLoader):
        raise TypeError(f"loader must be a gpusample DataLoader or TensorLoader, got {type(loader).__name__}")
    prepared = _PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared
