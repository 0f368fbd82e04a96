"""How far one iteration has got."""

import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from ..basics import checks
from .plan import FINISHED, Point
from .shard import Shard

# "ended": its loop was told that there is no more. "failed": it was dropped at an item that could not be loaded, which
# a resume must try again. "redirected": a load has sent its loop elsewhere.
Status = Literal["running", "ended", "dropped", "failed", "redirected"]


class Batching(NamedTuple):
    """How an iteration groups samples into the items that it hands out."""

    size: int
    drop_last: bool


def batching_of(source: Any) -> Batching | None:
    """That of a batch sampler, which may be torch's."""
    if not isinstance(source, torch.utils.data.BatchSampler):
        return None
    return Batching(checks.integer("batch_size", source.batch_size, 1), bool(source.drop_last))


class Cursor:
    """Counts the items that an iteration has delivered.

    A loader counts each in `handed`. A sampler hands over a whole piece at once, so that no Python code runs for each
    item, and what is still in that piece is subtracted.
    """

    status: Status = "running"
    interrupted = False  # whether the items computed ahead for it must be thrown away
    saved = False  # whether a state was taken from it
    owner: Any = None  # a weak reference to the loader or batch sampler, if there is one
    rest: Iterator[Any] = iter(())  # the items of the newest piece that have not been taken

    def __init__(self, shard: Shard, batching: Batching | None) -> None:
        self.origin = Point(shard.epoch, shard.position)
        self._earlier = 0  # items delivered under another batching
        self._cut(shard, batching)

    def _cut(self, shard: Shard, batching: Batching | None) -> None:
        self.shard, self.batching, self.handed = shard, batching, 0
        self.size = batching.size if batching else 1
        self.total = self._samples_of(shard.rank)
        self.last = self.total and -(-self.total // self.size)  # the number of items

    def _samples_of(self, rank: int) -> int | None:
        count = self.shard.count_of(rank)
        return count - count % self.size if count and self.batching and self.batching.drop_last else count

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the count and not the iteration."""
        state = self.__dict__ | {"handed": self.handed - operator.length_hint(self.rest)}
        state["status"] = "dropped" if self.status == "running" else self.status
        return {name: value for name, value in state.items() if name not in ("rest", "owner")}

    @property
    def samples(self) -> int:
        """What this rank has taken of `shard`, with a short last batch counted as whole."""
        return (self.handed - operator.length_hint(self.rest)) * self.size

    @property
    def items(self) -> int:
        """All that it has delivered."""
        return self._earlier + self.handed - operator.length_hint(self.rest)

    @property
    def steps(self) -> int | None:
        """The items that it has for the rank with the most."""
        samples = self._samples_of(0)
        return samples and -(-samples // self.size)

    @property
    def finished(self) -> bool:
        """Whether this rank has had all its samples."""
        return self.total is not None and self.samples >= self.total

    @property
    def point(self) -> Point:
        """Where all ranks together are. One that runs out early waits there for the others, until its loop ends."""
        shard = self.shard
        if self.status == "failed":
            return Point(shard.epoch, shard.position + (self.samples - self.size) * shard.world)
        if self.status == "ended" or (self.finished and self.samples >= (self._samples_of(0) or 0)):
            return Point(shard.epoch, FINISHED)
        return Point(shard.epoch, shard.position + self.samples * shard.world)

    def interrupt(self) -> None:
        """Take back the newest piece, so that the next item has to be asked for."""
        self.handed -= len(list(self.rest))
        self.interrupted = True

    def rebatch(self, batching: Batching | None) -> None:
        self.interrupt()
        self._earlier = self.items
        self._cut(self.shard.after(self.samples), batching)
