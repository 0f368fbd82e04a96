"""A sampler's iterator, which has a state and runs no Python code for each item."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Self

from ..basics import callers
from ..reading.reader import Reader
from ..reading.schedule import Scheduled
from ..reading.state import State


def _raising(error: BaseException) -> Iterator[Any]:
    raise error
    yield


def _runs(reader: Reader) -> Iterator[Iterator[Any]]:
    """An error is handed on inside a run. Raised here, it would end the iteration for a loop that catches it."""
    pieces = None
    while True:
        try:
            if reader.sync() or pieces is None:
                pieces = reader.pieces()
            if (run := reader.hand_over(pieces)) is None:
                return reader.end()
        except BaseException as error:
            pieces, run = None, _raising(error)
        yield run


class Iteration(itertools.chain):
    """Binds its epoch and position at the first `next`."""

    _reader: Reader

    @classmethod
    def over(cls, reader: Reader) -> Self:
        self: Any = cls.from_iterable(_runs(reader))
        self._reader, reader.iterator = reader, weakref.ref(self)
        return self

    def state_dict(self) -> State:
        return self._reader.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._reader.sampler.load_state_dict(state_dict)


class Iterated(Scheduled):
    """A sampler or a batch sampler."""

    def __iter__(self) -> Iteration:
        return Iteration.over(Reader(self))


def refuse_override(source: object) -> None:
    """Loaders read a sampler by position, which is what lets them resume it. They never call its `__iter__`."""
    if isinstance(source, Iterated) and type(source).__iter__ is not Iterated.__iter__:
        raise TypeError(
            f"{type(source).__name__} overrides __iter__, which gpusample would bypass here, since it reads samplers "
            "by position. Give it num_replicas=1 and wrap it in gpusample.CustomSampler, or use torch's DataLoader"
        )
    own = type(source).__len__.__module__ if hasattr(source, "__len__") else "torch."
    if isinstance(source, Iterated) and not own.startswith(("gpusample.", "torch.")):
        callers.warn(f"{type(source).__name__} overrides __len__, which does not change what gpusample's loaders yield")
