"""Which lane each position belongs to, so that a lane stays with one rank and one of its loader's workers."""

from typing import Any, NamedTuple

import numpy as np

from ..basics import checks

MOST_LANES = 2**24


class Lanes(NamedTuple):
    """Step s reads the s mod `workers`-th group of `lanes` lanes, and its positions take those lanes in turn."""

    lanes: int = 1
    workers: int = 1
    step: int = 1  # all ranks' positions in a step. It matters only with several workers

    @classmethod
    def checked(cls, lanes: int, workers: int = 1, global_batch_size: int | None = None) -> "Lanes":
        lanes, workers = checks.integer("lanes", lanes, 1, MOST_LANES), checks.integer("workers", workers) or 1
        checks.integer("lanes * workers", lanes * workers, 1, MOST_LANES)
        if workers > 1 and global_batch_size is None:
            raise ValueError(f"workers={workers} needs global_batch_size: the loader's batch size times the ranks")
        step = lanes if global_batch_size is None else checks.integer("global_batch_size", global_batch_size, 1, 2**31)
        if step % lanes:
            raise ValueError(f"global_batch_size must be a multiple of lanes={lanes}, got {step}")
        return cls(lanes, workers, step if workers > 1 else lanes)

    @property
    def total(self) -> int:
        return self.lanes * self.workers

    @property
    def round(self) -> int:
        """The positions in which each worker has one step."""
        return self.step * self.workers

    @property
    def description(self) -> str:
        return f" lanes={self.lanes}" + f" workers={self.workers} global_batch_size={self.step}" * (self.workers > 1)

    def first_with(self, number: int) -> int:
        """The first position that is its lane's `number`-th. It is in lane 0."""
        rounds, inside = divmod(number, self.step // self.lanes)
        return rounds * self.round + inside * self.lanes

    def before(self, position: int, lane: Any) -> Any:
        """How many positions of a lane, or of each of an array of lanes, come before that one."""
        (rounds, inside), (group, lane) = divmod(position, self.round), divmod(lane, self.lanes)
        in_step = np.clip(inside - group * self.step, 0, self.step)
        return rounds * (self.step // self.lanes) - (lane - in_step) // self.lanes

    def locate(self, positions: Any) -> tuple[Any, Any]:
        """Each position's lane, and how many of that lane's come before it."""
        steps, inside = positions // self.step, positions % self.step
        lane = steps % self.workers * self.lanes + inside % self.lanes
        return lane, steps // self.workers * (self.step // self.lanes) + inside // self.lanes
