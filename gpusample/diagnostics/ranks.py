"""Ranks that share a sampler and disagree on it."""

from typing import Any

from ..basics.agreement import Agreement
from ..basics.distributed import has_process_group
from ..reading.cursor import Cursor
from ..reading.ranks import EVERYONE
from ..reading.schedule import Schedule
from . import trainers

_DISAGREE = (
    "the ranks share a gpusample sampler but disagree on it, so samples would be lost and others doubled: this rank "
    "has '{}' and another '{}'. Give every rank the same seed=, the same weights and the whole dataset. If each is "
    "meant to read a sequence of its own, pass num_replicas=1 and do not shard it"
)
_REWEIGHTED = (
    "the ranks have reweighted a gpusample mixture differently, so samples would be lost and others doubled: this rank "
    "at {:.200}, and another at {:.200}. Call reweight on every rank at the same step, with the same weights"
)


class Comparison:
    """Compares a sampler with the other ranks' in every epoch, at its second batch: one rank may peek at the first.

    The rank that comes later finds a difference, and raises.
    """

    _due: tuple[Any, str] | None = None  # the topic and the sequence of a loop that has not yet gone on
    _said: tuple[Any, str] | None = None  # the same for the last loop that has
    _reweights = 0

    def __init__(self) -> None:
        self._agreement = Agreement()

    def beginning(self, schedule: Schedule, cursor: Cursor) -> bool:
        """Whether there is something to compare. If an epoch is read again in another order, as after a warm-up, what
        was said of it no longer holds, and ranks compare their second orders."""
        shard, self._due = cursor.shard, None
        if (peers := EVERYONE if trainers.shards_it() else schedule.ranks.peers()) is None:
            return False
        fields = schedule.fields(schedule.describe(shard.order, shard.seed, shard.epoch, 0))
        fields |= {"seed": str(shard.seed)} if shard.order.random else {}
        sequence = " ".join(f"{name}={value}" for name, value in fields.items()).removeprefix("kind=")
        topic = (peers, shard.epoch, schedule.loaded), 0
        if self._said and self._said[0][0] == topic[0]:
            if self._said[1] == sequence:
                return False
            self._agreement.withdraw(*self._said)
            topic = topic[0], self._said[0][1] + 1
        self._due = topic, sequence
        self._agreement.peeked()
        return True

    def going_on(self) -> None:
        if due := self._due:
            if other := self._agreement.state(*due):
                raise RuntimeError(_DISAGREE.format(due[1], other))
            self._said, self._due = due, None

    def reweighting(self, schedule: Schedule, consumed: int, weights: str | None = None) -> None:
        """Say this rank's new weights. Without any, look whether another rank has set some that this one has not."""
        if not has_process_group() or (peers := schedule.ranks.peers()) is None:
            return
        topic, mine = (peers, "reweight", self._reweights), f"{consumed} with {weights}" if weights else "no such place"
        other = self._agreement.state(topic, mine) if weights else self._agreement.overhear(topic)
        if other and (weights or int(other.split()[0]) < consumed):
            raise RuntimeError(_REWEIGHTED.format(mine, other))
        self._reweights += bool(weights)
