"""One whole epoch, by position."""

from typing import Any

import numpy as np

from .schedule import Schedule
from .shard import Shard

LISTED = 2**22  # an epoch up to this long is computed at once; a longer one an item at a time


class WholeEpoch:
    """A finite sampler's current epoch for all ranks together, fixed now."""

    def __init__(self, schedule: Schedule) -> None:
        epoch = schedule.current().epoch
        order = schedule.order.snapshot(schedule.seed, epoch)
        self._schedule, self._shard = schedule, Shard(order, schedule.seed, order.length, epoch, 0)
        self._listed = self._compute(0, order.length) if order.length <= LISTED else None

    def _compute(self, first: int, count: int) -> np.ndarray:
        return self._shard.numbers(first, count, self._schedule.target(self._shard.order))

    def __getitem__(self, position: int) -> Any:
        position = range(self._shard.order.length)[position]
        number = self._compute(position, 1) if self._listed is None else self._listed[position : position + 1]
        return self._shard.decode(number, self._schedule.target(self._shard.order))[0]
