"""A loader's iterator."""

import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from ..reading.reader import Reader


class Supply(Iterator[Any]):
    """Loads a reader's batches, from the first that is not yet delivered. It must not refer to the reader."""

    usable: Any = True  # whether it can go on. If it cannot, a new one loads the same batch again

    def recover(self, error: BaseException) -> bool:
        """Call after an error. True if that was the batch's own, so that the next call gives the next batch."""
        self.usable = False
        return False

    def close(self) -> None:
        """Stop any workers now. A traceback may keep it alive, and the collector takes seconds to stop them."""


class Delivery(Iterator[Any]):
    """Counts batches as it delivers them. It is no generator, which would end at the first error."""

    _supply: Supply | None = None

    def __init__(self, source: Any, supply: Callable[[Reader], Supply], loader: Sized) -> None:
        self._reader, self._open, self._loader = Reader(source, loader), supply, loader
        self._reader.iterator = weakref.ref(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def _close(self) -> None:
        supply, self._supply = self._supply, None
        if supply:
            supply.close()

    __del__ = _close

    def __next__(self) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as `tracers.uncompiled`, which would cost every batch a call
            return torch.compiler.disable(Delivery.__next__)(self)
        reader, supply = self._reader, None
        try:
            changed = reader.sync()
            if self._supply and (changed or reader.finished or not self._supply.usable):
                self._close()
            if reader.finished:
                reader.end()
                raise StopIteration
            supply = self._supply = self._supply or self._open(reader)
            batch, supply = next(supply), None
            reader.advance()
            return batch
        except BaseException as error:
            if supply and supply.recover(error):
                reader.advance(failed=True)
            if supply and isinstance(error, StopIteration):
                raise RuntimeError("the dataset raised StopIteration, which would end the epoch early") from error
            raise
        finally:
            del self, reader  # or a traceback would hide that the loop has let go of them
