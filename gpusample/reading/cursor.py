"""How far one iteration has got."""

import operator
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch

from ..basics import checks
from .plan import FINISHED, Point
from .shard import Shard

# "ended": its loop was told that there is no more. "failed": it was dropped at an item that could not be loaded, which
# a resume must try again. "redirected": a load has sent its loop elsewhere.
Status = Literal["running", "ended", "dropped", "failed", "redirected"]

Place = tuple[int, CodeType, int]  # a frame's id, code and instruction. The frame itself would keep the iterator alive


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
    saved = False  # whether the sampler's state was taken while it followed this
    stream = False  # whether its sampler has `endless` or `epoch_size`
    goes_on = False  # whether the next loop must start at its place even so: after a reweight, or in a copy
    shared = False  # whether other ranks read the same epoch
    look = False  # whether it runs inside another loop, and so leaves no trace
    rest: Iterator[Any] = iter(())  # the items of the newest piece that have not been taken

    # What reads it, as `peeks` finds out.
    owner: Any = None  # a weak reference to the loader or batch sampler, if there is one
    iterator: Any = None  # and to the iterator that the loop holds
    made_at: Place | None = None  # where that iterator was made
    calls: Collection[Place | None] = ()  # the calls that fetched the first batch
    statement: Place | None = None  # the `for` statement that did, if one did
    unit = 1  # the items in each of the loop's batches, where torch's `BatchSampler` groups them
    fetched: int | None = None  # the batches that torch's loader has been asked for, where that reads it
    buffered = False  # whether a wrapper of that loader always holds one of them back
    ahead = False  # whether more has been taken from it than the loop has got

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
        """A copy has the count and not the iteration, so its next loop goes on from there."""
        state = self.__dict__ | {"handed": self.handed - operator.length_hint(self.rest)}
        if self.status == "running":
            state |= {"status": "dropped", "goes_on": not self.ahead}
        of_its_loop = "rest", "owner", "iterator", "made_at", "calls", "statement"
        return {name: value for name, value in state.items() if name not in of_its_loop}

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
    def batches(self) -> int:
        """Those that its loop has got."""
        return -(-self.items // self.unit) if self.fetched is None else self.fetched

    @property
    def finished(self) -> bool:
        """Whether this rank has had all its samples. Those that workers have taken for a look do not count."""
        taken = self.last is not None and self.handed - operator.length_hint(self.rest) >= self.last
        return taken and not (self.ahead and self.batches <= 1)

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
