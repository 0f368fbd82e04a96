"""Orders that give fixed indices, the same in every epoch."""

import re
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch

from ..basics import checks
from ..basics.arrays import as_array, on_host
from ..basics.tracers import refuse_reading
from ..devices.choice import CPU
from ..devices.tables import Table
from .base import Fields, Kernels, Lookup, Order, digest
from .permutation import SliceOrder


def refuse_index(index: int, size: int) -> None:
    if index >= size:
        raise IndexError(
            f"this gpusample sampler has indices up to {index}, which is outside the dataset of {size} items. They "
            "must index the dataset that the loader was given"
        )


class _Given(Order):
    random = has_kernels = False

    def confine(self, size: int, batches: bool = False) -> None:
        refuse_index(self.bound - 1, size)


class ListedIndices(_Given):
    """Indices in a table."""

    _table: Table

    def __init__(self, indices: np.ndarray) -> None:
        self.length, self.bound = len(indices), int(indices.max()) + 1
        self.description = f"subset size={self.length} indices={digest(indices)}"
        self._table = Table(torch.from_numpy(indices))

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        return self._table.on(positions.device).index_select(0, positions % self.length)

    def restored(self, saved: Fields, drawn: int, lookup: Lookup) -> Order:
        """The part of a split that a state names, if it has these indices."""
        if named := re.fullmatch(r"(\d+):(-?[1-9]\d*):(\d{1,19}):(\d{1,20})", saved.get("indices", "")):
            start, step, n, seed = map(int, named.groups())
            places = range(start, start + step * self.length, step)
            if min(places[0], places[-1]) >= 0 and max(places[0], places[-1]) < n <= checks.MAX_ITEMS and seed < 2**64:
                part = SpacedIndices(places, n, seed)
                if lookup(part, 0, 0, range(self.length)).equal(self._table.on(CPU)):
                    part.bound = self.bound
                    return part
        return self


class SpacedIndices(_Given):
    """Evenly spaced indices, or those at evenly spaced places of the shuffle of `n` items by `seed`."""

    def __init__(self, places: range, n: int = 0, seed: int = 0) -> None:
        self._start, self._step = (places.start if places else 0), (places.step if len(places) > 1 else 1)
        self._shuffle, self._seed = SliceOrder("", n, n, n) if n else None, seed
        self.has_kernels = bool(n)
        self.length, self.bound = len(places), n or (max(places[0], places[-1]) + 1 if places else 0)
        self.description = f"subset size={self.length} indices={self._start}:{self._step}" + (f":{n}:{seed}" * (n > 0))

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        places = self._start + positions % self.length * self._step
        return self._shuffle.at(kernels, places, self._seed, 0) if self._shuffle else places


class ComputedIndices(_Given):
    """Those below `bound` that the host works out from their positions. `name` says all that they depend on."""

    needs_host = True

    def __init__(self, take: Callable[[list[int]], list[int]], length: int, bound: int, name: str) -> None:
        self._take, self.length, self.bound = take, length, bound
        self.description = f"subset size={length} indices={digest(name)}"

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        refuse_reading(positions)
        return positions.new_tensor(self._take((positions % self.length).tolist()))


def _as_array(indices: Any) -> np.ndarray:
    if not hasattr(indices, "ndim") and isinstance(indices, Sized) and len(indices) > 2**32:
        raise ValueError(f"indices has {len(indices)} items, too many to list: pass a range or a split's indices")
    array = on_host(as_array("indices", indices))
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else type(indices).__name__
        raise TypeError(f"indices must be a sequence of integers in one dimension, got {got}")
    if len(array) and array.dtype.kind not in "iu":
        way = "For a mask, pass np.flatnonzero(mask)" if array.dtype == bool else "For other keys, use CustomSampler"
        raise TypeError(f"indices must be integers, got {array.dtype}. {way}")
    return array


def given_indices(indices: Any) -> Order:
    """A copy of the indices. The same values are the same order, whatever holds them."""
    values = indices if isinstance(indices, range) else _as_array(indices)
    if not len(values):
        return SpacedIndices(range(0))
    low, high = sorted((values[0], values[-1])) if isinstance(values, range) else (values.min(), values.max())
    if low < 0 or high >= checks.MAX_ITEMS:
        raise IndexError(f"indices has {low if low < 0 else high}, which is outside any dataset")
    if isinstance(values, range):
        return SpacedIndices(values)
    values = values.astype(np.int64)
    first, step = int(values[0]), int(values[1] - values[0]) if len(values) > 1 else 1
    if step and (np.diff(values) == step).all():
        return SpacedIndices(range(first, first + step * len(values), step))
    return ListedIndices(values)
