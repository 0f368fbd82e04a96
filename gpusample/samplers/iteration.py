"""An iterator with state that runs no Python frame for each item."""

import array
import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self

import numpy as np
import torch

from .progress import Cursor
from .share import Share
from .state import State

CHUNK = 2048  # indices in a piece that becomes lists: few enough that their Python ints stay in the cache


class Source(Protocol):
    """What an iteration needs from a sampler or a batch sampler."""

    def _begin(self) -> Cursor: ...

    def _pieces(self, share: Share) -> Iterator[Iterable[Any]]: ...

    def _state_of(self, cursor: Cursor | None) -> State: ...

    def load_state_dict(self, state_dict: State) -> None: ...


def ints(values: np.ndarray) -> Iterator[int]:
    """Makes each int as it is asked for, which is faster than a list. Only a reversed array knows its length."""
    return reversed(array.array("q", values[::-1].tobytes()))


def pieces(
    blocks: Iterator[torch.Tensor], size: int, convert: Callable[[Any], Iterable[Any]]
) -> Iterator[Iterable[Any]]:
    """`convert` of each run of `size` indices in the blocks: a NumPy array on the host, a tensor elsewhere."""
    for block in blocks:
        values = block.numpy() if block.is_cpu else block
        for first in range(0, len(values), size):
            yield convert(values[first : first + size])


def _runs(source: Source, slot: list[Cursor]) -> Iterator[Iterator[Any]]:
    while not slot:  # a load empties the slot, and the iteration begins again
        slot.append(cursor := source._begin())
        for items in source._pieces(cursor.share):
            cursor.rest = iter(items)
            cursor.handed += operator.length_hint(cursor.rest)
            yield cursor.rest
            if not slot:
                break


class Iteration(itertools.chain):
    """Binds its epoch and position at the first `next`, since trainers call `iter` early, and more than once."""

    _source: Source
    _slot: list[Cursor]  # shared with the generator, which must not refer back to the iterator

    @classmethod
    def over(cls, source: Source) -> Self:
        slot: list[Cursor] = []
        self: Any = cls.from_iterable(_runs(source, slot))
        self._source, self._slot = source, slot
        return self

    def state_dict(self) -> State:
        return self._source._state_of(self._slot[0] if self._slot else None)

    def load_state_dict(self, state_dict: State) -> None:
        self._source.load_state_dict(state_dict)
        if self._slot:
            collections.deque(self._slot.pop().rest, maxlen=0)
