"""The base of every sampler: it gives an order epochs, ranks and state."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import torch

from ..basics import checks, seeds
from ..compute import dispatch
from ..devices import choice
from ..devices.choice import CPU, Device, Target
from ..orders.base import Order
from . import ranks, state
from .iteration import CHUNK, Iteration, ints, pieces
from .placement import Placement
from .progress import FINISHED, Cursor, Point, Progress
from .share import Share
from .state import State


class Options(TypedDict, total=False):
    group: Any
    pad: bool
    endless: bool
    epoch_size: int | None
    device: Device | None
    block_size: int | None


class OptionsAndGenerator(Options, total=False):
    generator: torch.Generator | None


class OptionsAndRanks(Options, total=False):
    seed: int | None
    rank: int | None
    num_replicas: int | None
    drop_last: bool


class AllOptions(OptionsAndRanks, OptionsAndGenerator, total=False):
    pass


class Sampler(torch.utils.data.DistributedSampler[int]):
    """An epoch is one sequence for all ranks, and rank r of W reads every W-th position of it from r on.

    This derives from torch's `DistributedSampler` so that trainers know not to shard it again.

    Args:
        seed, generator: at most one. With neither, torch's global generator gives the seed, on a single rank only.
        rank, num_replicas, group: by default those of the default process group, looked up at each use.
        drop_last, pad: if the ranks do not divide the epoch, cut its end, else pad it, else leave it uneven.
        endless: yield the epochs end to end, for ever.
        epoch_size: cut that endless sequence into epochs of this many samples, counting all ranks.
        device: where to compute. Tensors land on a device that is named, and on the CPU for "auto".
        block_size: the most indices to compute at once.
    """

    _sliced = False  # whether the order itself is one rank's part

    def __init__(
        self,
        order: Order,
        *,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        drop_last: bool = False,
        pad: bool = True,
        endless: bool = False,
        epoch_size: int | None = None,
        device: Device | None = "auto",
        block_size: int | None = None,
    ) -> None:
        self._order, self._progress = order, Progress()
        self._ranks = ranks.Ranks(rank, num_replicas, group)
        self.drop_last, self.pad = checks.flag("drop_last", drop_last), checks.flag("pad", pad)
        self._endless = checks.flag("endless", endless)
        self._epoch_size = None if epoch_size is None else checks.integer("epoch_size", epoch_size, 1)
        if endless and epoch_size:
            raise ValueError(f"got both endless=True and epoch_size={epoch_size}: epoch_size alone gives such epochs")
        if (endless or epoch_size) and not order.length:
            raise ValueError(f"{'endless' if endless else 'epoch_size'} needs at least one sample, and there are none")
        self._placement = Placement(device)
        self._block_size = None if block_size is None else checks.integer("block_size", block_size, 1, 2**31)
        self._seeded = seed is not None or generator is not None or not order.random
        self.seed = seeds.resolve(seed, generator) if order.random or seed is not None else 0
        self.shuffle = order.random
        if num_replicas is not None:
            self._require_seed(num_replicas)

    # Sizes and ranks

    def _length_of(self, order: Order) -> int | None:
        return None if self._endless else self._epoch_size or order.length

    @property
    def _length(self) -> int | None:
        """The positions in an epoch, counting all ranks."""
        return self._length_of(self._order)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks.resolve()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks.resolve()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """This rank's samples in a whole epoch."""
        if self._endless:
            raise AttributeError("an endless sampler has no num_samples")
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """All ranks' samples in a whole epoch, padding included."""
        mine = self.num_samples
        return mine * self.num_replicas if self.pad or self.drop_last else self._length or 0

    @property
    def num_padded(self) -> int:
        """How many of this rank's samples, at the end of the current epoch, repeat earlier ones: 0 or 1."""
        share = self._share(self._progress.start(), *self._ranks.resolve())
        if not share.count or share.length is None:
            return 0
        return int(share.position + share.rank + (share.count - 1) * share.world >= share.length)

    def __len__(self) -> int:
        count = self._share(Point(0, 0), *self._ranks.resolve()).count
        if count is None:
            raise TypeError("an endless sampler has no len(): pass epoch_size instead for epochs of a fixed length")
        return count

    def __bool__(self) -> bool:
        return self._endless or len(self) > 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe(self._order)} seed={self.seed} epoch={self.epoch}>"

    def _share(self, point: Point, rank: int, world: int) -> Share:
        length, position, count = self._length, point.position, None
        if length is not None:
            position = min(position, length)
            left = length - position
            count = left // world if self.drop_last else len(range(0 if self.pad else rank, left, world))
        return Share(self._order, self.seed, length, point.epoch, position, rank, world, count)

    def _require_seed(self, world: int) -> None:
        if world > 1 and not self._seeded:
            raise ValueError(f"this sampler has {world} ranks but no seed, so they could disagree: pass seed=")

    def _my_share(self, point: Point) -> Share:
        """This rank's share, for drawing from: by now the ranks must be known."""
        rank, world = self._ranks.resolve(iterating=True)
        self._require_seed(world)
        return self._share(point, rank, world)

    def check_ranks_agree(self, group: Any = None) -> None:
        """Raise unless every rank of `group` (by default, all) has the same sequence and place. All must call it."""
        mine = self.state_dict()
        rules = {"num_replicas": self.num_replicas, "drop_last": self.drop_last, "pad": self.pad}
        ranks.check_agreement(state.fields(mine.pop("order")) | mine | rules, group)

    # Epochs and state

    @property
    def epoch(self) -> int:
        """The epoch being read, or else the one that the next iteration reads."""
        return self._progress.start().epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A loaded state still holds, unless `epoch` is later than the state's."""
        self._progress.set_epoch(checks.integer("epoch", epoch))

    def _go_to(self, epoch: int, position: int) -> None:
        self._progress.load(Point(epoch, FINISHED if position and position == self._length else position))

    def seek(self, position: int) -> None:
        """Start the next iteration after `position` samples of this epoch, counting all ranks together."""
        limit = checks.MAX_ITEMS if self._length is None else self._length
        self._go_to(self.epoch, checks.integer("position", position, 0, limit))

    def _describe(self, order: Order) -> str:
        cut = " endless=True" if self._endless else f" epoch_size={self._epoch_size}" if self._epoch_size else ""
        return order.description + cut

    def _state_of(self, cursor: Cursor | None) -> State:
        epoch, position = cursor.point if cursor else self._progress.saved()
        cursor = cursor or self._progress.following()
        reading = cursor.share if cursor and not cursor.finished else None  # new weights wait for the next iteration
        order, seed = (reading.order, reading.seed) if reading else (self._order, self.seed)
        length = self._length_of(order)
        return state.write(self._describe(order), seed, epoch, position if length is None else min(position, length))

    def state_dict(self) -> State:
        """Five plain values, equal on all ranks, that resume this sampler on any device and number of ranks."""
        return self._state_of(None)

    def load_state_dict(self, state_dict: State) -> None:
        """Adopt a state's seed, epoch and position. A state that is refused changes nothing."""
        self.seed, epoch, position = state.read(state_dict, self._describe(self._order), self._length)
        self._seeded = True
        self._go_to(epoch, position)

    # Drawing

    def _place(self, landing: torch.device = CPU) -> Target:
        return self._placement.target(self._order, self._length, landing)

    def _landing(self) -> torch.device:
        return self._placement.landing()

    def indices(self, start: int = 0, count: int | None = None, *, device: Device | None = None) -> torch.Tensor:
        """This rank's samples of the whole current epoch, or `count` of them from `start`. It moves nothing."""
        share = self._my_share(Point(self.epoch, 0))
        limit = checks.MAX_ITEMS // share.world if share.count is None else share.count
        start = checks.integer("start", start, 0, limit, IndexError)
        if count is None and share.count is None:
            raise ValueError("count is needed, because this sampler is endless")
        count = limit - start if count is None else checks.integer("count", count, 0, limit - start, IndexError)
        place = self._place() if device is None else choice.target_for(device)
        out = dispatch.empty(count, torch.int64, self._landing() if device is None else place.device)
        return dispatch.fill(share.job, out, place, start)

    def _begin(self, unit: int = 1, whole_units: bool = False) -> Cursor:
        """Start an iteration that hands out `unit` samples at a time."""
        share = self._my_share(self._progress.start())
        if share.world > 1 or self._sliced:
            ranks.refuse_second_sharding()
        if whole_units and share.count is not None:
            share = dataclasses.replace(share, count=share.count - share.count % unit)
        cursor = Cursor(share, unit)
        self._progress.begin(cursor)
        return cursor

    def _blocks(self, share: Share, landing: torch.device, unit: int = 1) -> Iterator[torch.Tensor]:
        return dispatch.blocks(share.job, share.count, self._place(landing), landing, self._block_size, unit)

    def _pieces(self, share: Share) -> Iterator[Iterable[Any]]:
        return pieces(self._blocks(share, CPU), 4 * CHUNK, ints)

    def __iter__(self) -> Iteration:
        return Iteration.over(self)


class OnSampler:
    """Something that reads one sampler, and whose epoch and state are that sampler's."""

    _source: Sampler

    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    def state_dict(self) -> State:
        return self._source.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._source.load_state_dict(state_dict)

    def __bool__(self) -> bool:
        return self._source._endless or len(self) > 0  # type: ignore[arg-type]
