"""Splits of a dataset that store nothing."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..basics import agreement, callers, checks, distributed, seeds
from ..compute.dispatch import CPU_BLOCK
from ..devices.choice import CPU
from .permutation import Permutation
from .stable import StablePart

Item = TypeVar("Item", covariant=True)

MOST_LISTED = 2**24  # a longer slice stores nothing, and a shorter one is a list, as in torch
MOST_PARTS = 2**20


class PartIndices(Sequence[int]):
    """A stretch of a permutation or of a stable part, which reads like the list that torch's `random_split` makes."""

    def __init__(self, permutation: Permutation | StablePart, places: range) -> None:
        self.permutation, self.places = permutation, places

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` uses protocol 2. There it is a tensor, since `torch.load` refuses unknown classes."""
        if protocol > 2 or len(self) > MOST_LISTED:
            return PartIndices, (self.permutation, self.places)
        return torch.from_numpy(np.asarray(self)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "PartIndices":
        return self  # it never changes

    def __copy__(self) -> list[int]:
        return self.copy()

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        return f"{self.permutation}[{self.places.start}:{self.places.stop}:{self.places.step}]"

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            part = PartIndices(self.permutation, self.places[position])
            return part if len(part) > MOST_LISTED else part.copy()
        return self.permutation[self._place(position)]

    def copy(self) -> list[int]:
        return np.asarray(self).tolist()

    def _place(self, position: int) -> int:
        try:
            return self.places[position]
        except IndexError:
            raise IndexError(f"index {position} is outside this part of {len(self)} items") from None

    def take(self, positions: Iterable[int]) -> list[int]:
        places = np.fromiter(map(self._place, positions), np.int64)
        return self.permutation.take(torch.from_numpy(places)).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        start, step = self.places.start if self.places else 0, self.places.step if len(self) > 1 else 1
        return np.asarray(self.permutation.block(start, len(self), step, device=CPU).numpy(), dtype)

    def __iter__(self) -> Iterator[int]:
        for first in range(0, len(self), CPU_BLOCK):
            yield from self[first : first + CPU_BLOCK]

    def __reversed__(self) -> Iterator[int]:
        return iter(PartIndices(self.permutation, self.places[::-1]))

    def _place_of(self, index: Any) -> int:
        if index not in Permutation(self.permutation.n):
            return -1
        if isinstance(self.permutation, StablePart):
            return self.permutation.position_of(int(index))
        return int(self.permutation.inverse(torch.tensor(int(index), device=CPU)))

    def __contains__(self, index: Any) -> bool:
        return self._place_of(index) in self.places

    def count(self, index: Any) -> int:
        return int(index in self)

    def index(self, index: Any, start: int = 0, stop: int | None = None) -> int:
        if (place := self._place_of(index)) not in self.places[start:stop]:
            raise ValueError(f"{index!r} is not in this part")
        return self.places.index(place)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PartIndices):
            return NotImplemented
        if isinstance(other, PartIndices) and repr(self) == repr(other):
            return True
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __add__(self, other: Any) -> list[int]:
        return self.copy() + other.copy() if isinstance(other, list | PartIndices) else NotImplemented

    def __radd__(self, other: Any) -> list[int]:
        return other + self.copy() if isinstance(other, list) else NotImplemented


class Part(torch.utils.data.Subset[Item]):
    """A `Subset` that looks up a batch's indices together."""

    def __getstate__(self) -> dict[str, Any]:
        lazy = isinstance(self.indices, PartIndices)
        return vars(self) | ({"indices": None, "_lazy": vars(self.indices)} if lazy else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if lazy := vars(self).pop("_lazy", None):
            self.indices = PartIndices(**lazy)

    def locate(self, positions: Sequence[int]) -> list[int]:
        """The same items' indices in the whole dataset."""
        positions = positions.tolist() if hasattr(positions, "tolist") else positions
        indices = self.indices  # a user may have assigned a list
        return indices.take(positions) if isinstance(indices, PartIndices) else [indices[i] for i in positions]

    def chunk_sizes(self, sizes: Any) -> np.ndarray:
        """For a part of a stable split, how many of its items lie in each of the whole dataset's chunks."""
        stored, part = checks.size_array(sizes, 2**24, 0), stable_part(self)
        if part is None or stored.sum() != part.n:
            raise ValueError("chunk_sizes needs a split with stable=True, and sizes that sum to the whole dataset's")
        return np.diff(part.below(stored.cumsum()), prepend=0)

    def __getitem__(self, position: Any) -> Any:
        several = isinstance(position, list) or getattr(position, "ndim", 0) > 0
        return self.dataset[self.locate(position) if several else self.indices[position]]

    def __getitems__(self, positions: list[int]) -> list[Item]:
        fetch = getattr(self.dataset, "__getitems__", None)
        indices = self.locate(positions)
        return fetch(indices) if callable(fetch) else [self.dataset[index] for index in indices]


def stable_part(dataset: Any) -> StablePart | None:
    indices = dataset.indices if isinstance(dataset, Part) else None
    part = indices.permutation if isinstance(indices, PartIndices) else None
    return part if isinstance(part, StablePart) and len(dataset) == part.length else None


def safe_sizes(data: Any) -> tuple[int, ...] | None:
    """None, unless `data` rests on an ordinary split, which is wholly new at each size of its dataset. It can then have
    grown only from these sizes, by gaining further datasets."""
    if isinstance(data, PartIndices):
        return None if isinstance(data.permutation, StablePart) else ()
    if isinstance(data, torch.utils.data.Subset):
        return None if safe_sizes(data.indices) is None and safe_sizes(data.dataset) is None else ()
    if isinstance(data, torch.utils.data.ConcatDataset) and any(safe_sizes(one) is not None for one in data.datasets):
        return tuple(data.cumulative_sizes)
    return None


def _from_fractions(fractions: list[float], n: int) -> list[int]:
    """Round down, and deal what is left to the parts in turn."""
    lengths = [math.floor(n * fraction) for fraction in fractions]
    each, extra = divmod(max(0, n - sum(lengths)), len(lengths))
    lengths = [length + each + (i < extra) for i, length in enumerate(lengths)]
    lengths[lengths.index(max(lengths))] -= sum(lengths) - n  # floats may have rounded up
    for i, length in enumerate(lengths):
        if not length:
            callers.warn(f"part {i} of this gpusample split is empty: its fraction of {n} items is {fractions[i]}")
    return lengths


def _lengths(given: Any, n: int, stable: bool) -> list[int]:
    """For a stable split, they are the fractions in units of 10^-12."""
    if not isinstance(given, Iterable):
        raise TypeError(f"lengths must be a list of counts or of fractions, got {given!r}")
    if len(given := list(itertools.islice(given, MOST_PARTS + 1))) > MOST_PARTS:
        raise ValueError("lengths must have at most 2^20 parts, and seems endless")
    values = [one.item() if hasattr(one, "item") else one for one in given]
    for i, value in enumerate(values):
        if checks.real(f"lengths[{i}]", value) < 0:
            raise ValueError(f"lengths[{i}] must not be negative, got {value}")
    if stable and not math.isclose(sum(values), 1, rel_tol=1e-6):
        raise ValueError(f"with stable=True, lengths must be fractions that sum to 1, and not counts: got {values}")
    if stable:
        return [round(value * 10**12) for value in values]
    if math.isclose(total := sum(values), 1):
        return _from_fractions(values, n)
    if math.isclose(sum(given), 1):  # in their own precision, such as float32, in which torch rounds them too
        return _from_fractions(given, n)
    if not all(isinstance(value, numbers.Integral) for value in values):
        raise ValueError(f"lengths has fractions, which must sum to 1, but {values} sum to {total:.10g}")
    if total != n:
        raise ValueError(f"lengths has counts, which must sum to the dataset's {n} items, but {values} sum to {total}")
    return [int(value) for value in values]


def random_split(
    dataset: Any,
    lengths: Sequence[float],
    generator: torch.Generator | None = None,
    *,
    seed: int | None = None,
    stable: bool = False,
) -> list[torch.utils.data.Subset[Any]]:
    """Split a dataset at random into parts that store nothing, and are the same in every epoch and on every rank.

    Args:
        dataset: Anything with a `len` that can be indexed. An integer n stands for `range(n)`.
        lengths: The parts' sizes, or fractions that sum to 1. Fractions are rounded as torch rounds them.
        generator: Gives the seed, and is advanced. With neither, torch's global generator does.
        seed: An integer from 0 to 2^64 - 1. On several ranks it, or `generator`, is needed. The split is unrelated
            to a shuffle with the same seed.
        stable: Keep every item in its part when items are appended to the dataset. It needs fractions and a seed.
            A part's size is then only near its fraction, and its items are in the dataset's order.

    Returns:
        A `Subset` for each length. Its `indices` read like a list that cannot be changed.

    Example:
        >>> train, test = gpusample.random_split(range(10**12), [0.9, 0.1], seed=7)
        >>> len(test), test[0] in test.indices, test[0] in train.indices
        (100000000000, True, False)
    """
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise TypeError("dataset is an IterableDataset, which has no indices to split")
    n = checks.size_of("dataset", dataset)
    ends = list(itertools.accumulate(shares := _lengths(lengths, n, checks.flag("stable", stable)), initial=0))
    if seed is None and generator is None and (stable or distributed.processes() > 1):
        raise ValueError("this split has no seed, so one run or rank could train on what another holds out: pass seed=")
    key = seeds.key(b"stable split" if stable else b"split", seeds.resolve(seed, generator))
    if agreement.Agreement().state(ends, str(key)):
        callers.warn("ranks have other seeds for this gpusample split, so one trains on what another holds out")
    whole: Any = range(n) if isinstance(dataset, numbers.Integral) else dataset
    if stable:
        parts = [StablePart(n, key, shares, number) for number in range(len(shares))]
        return [Part(whole, PartIndices(part, range(part.length))) for part in parts]
    permutation = Permutation(n, key)
    return [Part(whole, PartIndices(permutation, range(*pair))) for pair in itertools.pairwise(ends)]
