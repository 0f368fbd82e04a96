"""What a user's source gave for one epoch, kept compactly."""

import functools
import hashlib
import itertools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..basics import memory
from ..basics.arrays import as_array, on_host
from .base import digest

MOST_UNSIZED = 10**7  # indices taken from a source with no len(), before it is held to be endless


def _plain(item: Any) -> Any:
    """A copy in Python's own types, since a source may reuse what it yielded."""
    if type(item) is int:
        return item
    if isinstance(item, torch.Tensor):
        memory.require("source", item)
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        item = item.tolist()
    if isinstance(item, list | range):
        if len(item) > 2**31:
            raise ValueError(f"source gave a batch of {len(item)} indices, too many to list")
        return [one if type(one) is int else _plain(one) for one in item]
    if type(item) is tuple:
        return tuple(one if isinstance(one, bool | float) else _plain(one) for one in item)
    if isinstance(item, bool | float) or item is None:
        raise TypeError(f"source must give indices or batches of them, and gave {item!r} ({type(item).__name__})")
    return int(item) if isinstance(item, numbers.Integral) else item


def _items(given: Iterable[Any], length: int | None) -> list[Any]:
    if length is not None:
        return list(map(_plain, itertools.islice(given, length + 1)))
    items, count = [], 0
    for item in map(_plain, given):
        items.append(item)
        size = len(item) if isinstance(item, list | tuple) else 1
        if (count := count + (size or 1)) > MOST_UNSIZED:
            raise ValueError(
                f"source has no len() and has given over {MOST_UNSIZED:,} indices, so it seems endless. Let it give "
                "one epoch, and pass endless=True if you want them end to end. If it is finite, give it a len()"
            )
    return items


class Listing:
    """Indices, batches of them, or else a dataset's other keys, such as strings or tuples.

    `length` is the number of items expected, if that is known. At most one more is taken.
    """

    _ends: np.ndarray | None = None  # where each batch ends among the indices
    _keys: list[Any] | None = None

    def __init__(self, given: Iterable[Any], length: int | None) -> None:
        if isinstance(given, torch.Tensor | np.ndarray):
            given = on_host(as_array("source", given))
        if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind == "i":
            self._indices, self.count = given.astype(np.int64), len(given)
        else:
            self._keep(_items(given, length))
        if len(self._indices) and (low := self._indices.min()) < 0:
            raise IndexError(f"source gave the index {low}, which is outside any dataset")
        self.highest = int(self._indices.max(initial=-1))
        if self._keys is not None:
            self.digest = hashlib.blake2b(ascii(self._keys).encode(), digest_size=8).hexdigest()
        else:
            self.digest = digest(self._indices) if self._ends is None else digest(self._indices, self._ends)

    def _keep(self, items: list[Any]) -> None:
        self.count, kinds = len(items), set(map(type, items))
        flat = list(itertools.chain.from_iterable(items)) if kinds == {list} else items
        if not set(map(type, flat)) <= {int}:
            self._keys, flat = items, []
        elif kinds == {list}:
            self._ends = np.cumsum(list(map(len, items)))
        try:
            self._indices = np.array(flat, np.int64)
        except OverflowError:
            raise IndexError(f"source gave the index {max(flat, key=abs)}, which is outside any dataset") from None

    @property
    def has_batches(self) -> bool:
        return self._ends is not None

    @functools.cached_property
    def of_batches(self) -> "Listing":
        """The same with lists for its tuples, which a loader may take for batches or for keys."""
        return Listing([list(key) if type(key) is tuple else key for key in self._keys or ()], self.count)

    def pick(self, positions: np.ndarray) -> list[Any]:
        if self._keys is not None:
            return [_plain(self._keys[position]) for position in positions.tolist()]
        if self._ends is None:
            return self._indices[positions].tolist()
        starts, ends = np.where(positions, self._ends[positions - 1], 0).tolist(), self._ends[positions].tolist()
        return [self._indices[start:end].tolist() for start, end in zip(starts, ends, strict=True)]
