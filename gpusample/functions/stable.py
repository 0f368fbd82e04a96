"""A part of a split in which no item changes sides when items are appended. docs/format.md defines it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..devices.choice import CPU
from .shuffles import randperm

BLOCK = 1024  # neighbouring items that are dealt to the parts together
_AT_ONCE = 256  # blocks


class StablePart:
    """The increasing indices of part `number`, with those methods of a `Permutation` that a part's indices use.

    Counts are arrays of Python's integers, since their products with `shares` outgrow 64 bits.
    """

    def __init__(self, n: int, seed: int, shares: list[int], number: int) -> None:
        self.n, self.seed = n, seed
        # This part and each earlier one takes a share of what is left: (its own, its own and all later ones').
        self._ratios = [(share, sum(shares[i:]) or 1) for i, share in enumerate(shares[: number + 1])]
        self.length = int(self.below([n])[0])

    def __repr__(self) -> str:
        return f"StablePart({self.n}, seed={self.seed}, ratios={self._ratios})"

    def _dealt(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the items in so many blocks, how many the earlier parts get, and how many this one does."""
        left = items = blocks.astype(object) * BLOCK
        taken = 0 * items
        for share, whole in self._ratios:
            left = left - taken
            taken = left * share // whole
        return np.array(items - left, np.int64), np.array(taken, np.int64)

    def _blocks_of(self, positions: np.ndarray) -> np.ndarray:
        """Undo `_dealt`: find the fewest items of which this part gets more than `positions`."""
        *earlier, (share, whole) = self._ratios
        needed = -((positions.astype(object) + 1) * -whole // share)
        for share, whole in reversed(earlier):
            needed = (needed - 1) * whole // (whole - share) + 1
        return ((needed - 1) // BLOCK).astype(np.int64)

    def _members(self, blocks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For a few of the blocks at a time: their places in `blocks`, this part's indices in them, and for each place
        the part's items in earlier blocks that are not among those."""
        order = blocks.argsort()
        distinct, firsts, rows = np.unique(blocks[order], return_index=True, return_inverse=True)
        edges = [*firsts[::_AT_ONCE], len(blocks)]
        for first, (start, end) in zip(range(0, len(distinct), _AT_ONCE), itertools.pairwise(edges), strict=True):
            some = distinct[first : first + _AT_ONCE]
            (others, before), (others_after, after) = self._dealt(some), self._dealt(some + 1)
            slots = randperm(BLOCK, rows=len(some), seed=self.seed, counter=torch.from_numpy(some), device=CPU).numpy()
            slots -= (others_after - others)[:, None]
            row, offset = np.divmod(np.flatnonzero((slots >= 0) & (slots < (after - before)[:, None])), BLOCK)
            skipped = after - (after - before).cumsum()
            yield order[start:end], some[row] * BLOCK + offset, skipped[rows[start:end] - first]

    def below(self, indices: Any) -> np.ndarray:
        """How many of this part's indices are less than each of those."""
        counts = np.array(indices, np.int64)
        for places, members, skipped in self._members(counts // BLOCK):
            counts[places] = skipped + members.searchsorted(counts[places])
        return counts

    def take(self, positions: torch.Tensor) -> torch.Tensor:
        indices = positions.numpy().copy()
        for places, members, skipped in self._members(self._blocks_of(indices)):
            indices[places] = members[indices[places] - skipped]
        return torch.from_numpy(indices)

    def __getitem__(self, position: int) -> int:
        return int(self.block(position, 1, 1, CPU))

    def block(self, start: int, count: int, step: int, device: torch.device) -> torch.Tensor:
        return self.take(start + step * torch.arange(count, device=device))

    def position_of(self, index: int) -> int:
        """Or -1, if another part has it."""
        before, after = self.below([index, index + 1]).tolist()
        return before if after > before else -1
