"""Runs torch's iterator, with or without workers, over a reader's indices."""

from collections.abc import Iterator, Sized
from typing import Any

import torch

from .delivery import Supply


class IndexFeed:
    """Stands for the sampler in torch's iterator. Reading ahead here moves no state."""

    indices: Iterator[Any] | None = None  # set while an iterator starts
    starts = 0

    def __init__(self, source: Sized) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source) if self.indices is None else self.indices  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._source)


def _watched(indices: Iterator[Any], failures: list[bool]) -> Iterator[Any]:
    try:
        yield from indices
    except Exception:
        failures.append(True)
        raise


class TorchSupply(Supply):
    """Persistent workers serve the newest, and an older one is replaced when its loop next moves."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any], feed: IndexFeed, indices: Iterator[Any]) -> None:
        self._loader, self._feed, self._taken = loader, feed, 0
        self._failures: list[bool] = []
        feed.indices, feed.starts = _watched(indices, self._failures), feed.starts + 1
        self._start = feed.starts
        try:
            self._iterator: Any = torch.utils.data.DataLoader.__iter__(loader)
        finally:
            feed.indices = None

    @property
    def usable(self) -> bool:
        return self._iterator is not None and (self._start == self._feed.starts or not self._loader.persistent_workers)

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._taken += 1
        return batch

    def recover(self, error: BaseException) -> bool:
        """Only a batch's own error skips it. After Ctrl-C, a dead worker or the sampler's error, it is loaded anew."""
        consumed = getattr(self._iterator, "_rcvd_idx", self._taken + 1) > self._taken  # absent without workers
        skipped = consumed and isinstance(error, Exception) and not self._failures
        self._taken += skipped
        if not skipped and (consumed or "DataLoader timed out" not in str(error)):
            self._loader._iterator = None
            self.close()
        return skipped

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if hasattr(iterator, "_shutdown_workers") and iterator is not self._loader._iterator:  # persistent ones stay
            iterator._shutdown_workers()
