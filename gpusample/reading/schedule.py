"""Gives an order epochs, ranks and state."""

import copy
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch

from ..basics import callers, checks, distributed, seeds
from ..compute.placement import Placement
from ..devices.choice import CPU, Device, Target
from ..functions.split import safe_sizes
from ..orders.base import PAST_FIELDS, Fields, Order
from ..orders.composed import Recut
from . import peeks, state
from .cursor import Batching, Cursor, Place
from .plan import FINISHED, Plan, Point, Succession
from .progress import READ_AHEAD, Progress
from .ranks import WHOLE, Ranks, Stride
from .shard import Remainder, Shard
from .state import State


class Schedule:
    """All that a sampler knows. An epoch is one sequence, and rank r of W reads every W-th position of it from r on.

    Most arguments are those of the samplers. `dataset` is measured before each iteration. If it has grown, `resized`
    gives the order for its new size; without that, a change is an error.
    `presharded` is the slice of all ranks' sequence that the order is, if it is not the whole.
    """

    loaded = False  # whether it has been given a state, a position or a seed since it was made
    safe_sizes: tuple[int, ...] | None = None  # as the function of that name gives them, for a loader's dataset

    def __init__(
        self,
        order: Order,
        ranks: Ranks,
        *,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        drop_last: bool = False,
        pad: bool = True,
        endless: bool = False,
        epoch_size: int | None = None,
        device: Device | None = "auto",
        block_size: int | None = None,
        dataset: Sized | int | None = None,
        resized: Callable[[int], Order] | None = None,
        succession: Succession = "next_epoch",
        presharded: Stride = WHOLE,
    ) -> None:
        self.ranks, self.dataset, self.presharded = ranks, dataset, presharded
        self.resized = None if endless or epoch_size or type(dataset) is int else resized
        self.progress = Progress(Plan(succession))
        self.refreshers: list[Callable[[], None]] = []  # called before each iteration and each load
        self.drop_last, self.pad = checks.flag("drop_last", drop_last), checks.flag("pad", pad)
        self.endless = checks.flag("endless", endless) or order.endless
        self.epoch_size = None if epoch_size is None else checks.integer("epoch_size", epoch_size, 1)
        if endless and epoch_size:
            raise ValueError(f"got both endless=True and epoch_size={epoch_size}: epoch_size alone gives such epochs")
        if (endless or epoch_size) and not order.length:
            raise ValueError(f"{'endless' if endless else 'epoch_size'} needs at least one sample, and there are none")
        self.set_order(order)
        self.placement = Placement(device)
        self.block_size = None if block_size is None else checks.integer("block_size", block_size, 1, 2**31)
        self.seeded = seed is not None or generator is not None or not order.random
        self.seed = seeds.resolve(seed, generator) if order.random or seed is not None else 0
        if not self.seeded:
            self._require_seed(ranks.given_world or 1)

    def __copy__(self) -> "Schedule":
        twin, shared = object.__new__(Schedule), {id(self.order): self.order}
        own = {name: copy.copy(getattr(self, name)) for name in ("ranks", "placement")}
        vars(twin).update(vars(self), **own, progress=copy.deepcopy(self.progress, shared), refreshers=[])
        return twin

    def set_order(self, order: Order) -> None:
        """From the next iteration on."""
        self.order = Recut(order, self.epoch_size) if self.epoch_size else order

    def set_seed(self, seed: int) -> None:
        self.seed, self.seeded = checks.integer("seed", seed, 0, checks.MAX_SEED), True
        self.loaded = True

    @property
    def length(self) -> int | None:
        """The positions in an epoch, counting all ranks."""
        return None if self.endless else self.order.length

    def target(self, order: Order, landing: torch.device = CPU) -> Target:
        return self.placement.target(order, landing)

    def _require_seed(self, world: int) -> None:
        if world > 1 and not self.seeded:
            raise ValueError(f"this sampler has {world} ranks but no seed, so they could disagree: pass seed=")

    def _shard(self, order: Order, point: Point, rank: int, world: int) -> Shard:
        length = None if self.endless else order.length
        position = point.position if length is None else min(point.position, length)
        remainder: Remainder = "drop" if self.drop_last else "pad" if self.pad else "uneven"
        return Shard(order, self.seed, length, point.epoch, position, rank, world, remainder)

    def _grown(self) -> Order:
        """The order for the dataset as it is now."""
        size = checks.size_of("the dataset", self.dataset) if self.resized else 0
        return self.resized(size) if self.resized and size > self.order.bound else self.order

    def coming_order(self) -> Order:
        """An epoch that has begun is finished on its old size."""
        if (grown := self._grown()) is self.order:
            return grown
        track = self.progress.now()
        begun = track.running and track.point.position != FINISHED
        return self.order if begun or track.for_next_loop().start.position else grown

    def outline(self, point: Point) -> Shard:
        """This rank's shard, for its sizes alone. The process group may be yet to come."""
        return self._shard(self.coming_order() if self.resized else self.order, point, *self.ranks.resolve())

    def shard(self, point: Point, order: Order | None = None) -> Shard:
        """This rank's shard, for drawing from: by now the ranks must be known."""
        dataset, bound = self.dataset, self.order.bound
        size = dataset if dataset is None or type(dataset) is int else checks.size_of("the dataset", dataset)
        if size is not None and size != bound:
            if size < bound or not self.resized:
                raise ValueError(f"the dataset had {bound} items and now has {size}: make a new sampler")
            order = order or self.coming_order()
        rank, world = self.ranks.resolve(iterating=True)
        if world > 1:
            self._require_seed(world)
        return self._shard(order or self.order.snapshot(self.seed, point.epoch), point, rank, world)

    def refresh(self) -> None:
        for refresher in self.refreshers:
            refresher()

    def _start(self, redirected: Cursor | None) -> tuple[Plan | None, Point]:
        """The plan for an iteration, and where that starts. A look has no plan, and reads the whole current epoch."""
        progress = self.progress
        track = progress.now()
        if redirected:  # one that is sent to its epoch's end stops there
            stops = track.point.position == FINISHED and track.point.epoch >= redirected.origin.epoch
            return (plan := track.for_next_loop()), track.point if stops else plan.start
        if progress.paused:
            return None, Point(track.point.epoch, 0)
        for outer in progress.running() if progress.others or track.running else ():
            if peeks.is_inside(outer):
                return None, Point(outer.origin.epoch, 0)
        return (plan := track.for_next_loop()), plan.start

    def begin(
        self, batching: Batching | None, owner: Any, made_at: Place | None, redirected: Cursor | None
    ) -> tuple[Cursor, bool]:
        """Start an iteration, or go on with one that a load has `redirected`. Say if the observer wants `going_on`."""
        (plan, start), old = self._start(redirected), redirected and redirected.shard
        if self.resized and plan and not (redirected or start.position):
            self.order = self._grown()
        same = old and (old.seed, old.epoch, old.order.description) == (self.seed, start.epoch, self.order.description)
        cursor = Cursor(shard := self.shard(start, old.order if old and same else None), batching)
        cursor.owner, cursor.made_at, cursor.look = owner, made_at, plan is None
        cursor.stream = bool(self.endless or self.epoch_size)
        cursor.shared = shard.world > 1 or self.presharded.step > 1
        shard.order.hold(self.seed, start.epoch)
        watched = self.progress.observer.beginning(self, self.progress.track, cursor)
        if plan is not None:
            self.progress.begin(cursor, plan.begin(start))
        return cursor, watched

    def current(self) -> Point:
        """Where the iteration that is running started, or else where the next one will."""
        track = self.progress.now()
        if (cursor := track.followed) and (track.running or (cursor.ahead and cursor.stream)):
            return cursor.origin
        return track.for_next_loop().start

    def place(self) -> Point:
        """What a state holds."""
        if (cursor := self.progress.now().followed) and cursor.ahead:
            raise RuntimeError(READ_AHEAD)
        return self.progress.track.point

    def go_to(self, epoch: int, position: int) -> None:
        self.loaded = True
        self.progress.load(Point(epoch, FINISHED if position and position == self.length else position))

    def seek(self, position: int) -> None:
        """In the epoch of the last loop, unless that has been finished."""
        cursor = self.progress.now().followed
        self.go_to(cursor.origin.epoch if cursor and not cursor.finished else self.current().epoch, position)

    def skip(self, steps: int, batching: Batching | None) -> None:
        """Move on by so many of each rank's items. A caller that counts the epochs goes on from the one reached."""
        epoch, position = start = self.place()
        left, each = (Cursor(self.shard(point, self.order), batching).steps for point in (start, Point(0, 0)))
        if left is not None and steps > left:
            if not each:
                raise ValueError("there is nothing to skip: an epoch has no samples, or no whole batch")
            epochs, steps = divmod(steps - left - 1, each)
            epoch, position, steps, left = epoch + epochs + 1, 0, steps + 1, each
        position += steps * (batching.size if batching else 1) * self.ranks.resolve()[1]
        position = self.order.length if steps == left else checks.integer("the position", position)
        self.go_to(checks.integer("the epoch", epoch), position)
        if epoch != start.epoch and (asked := self.progress.track.plan.asked) is not None:
            self.progress.set_epoch(asked)

    def describe(self, order: Order, seed: int, epoch: int, position: int) -> str:
        past = order.past(epoch * order.length + position)
        if not self.endless:
            return order.description_at(seed, epoch, max(0, min(position, order.length - 1))) + past
        epochs, position = divmod(position, order.length)
        return order.description_at(seed, epoch + epochs, position) + ("" if order.endless else " endless=True") + past

    def fields(self, description: str) -> Fields:
        """What ranks compare: a state's fields, with one hash of the whole plan in place of the past."""
        known = state.fields(self.order.description) | state.fields(description)
        return {name: value for name, value in known.items() if name not in PAST_FIELDS}

    def state_dict(self, cursor: Cursor | None = None) -> State:
        """The state of one iteration, or else of the sampler."""
        track, order, seed = self.progress.now(), self.order, self.seed
        own, cursor = cursor is not None, cursor or track.followed
        if cursor and cursor.ahead and not callers.frame_of("torchdata", ""):  # which keeps each for its batch
            raise RuntimeError(f"this state would be wrong: {READ_AHEAD}")
        epoch, position = cursor.point if cursor else track.point
        if cursor:
            cursor.saved |= not (own or cursor.ahead)
            if position != FINISHED:  # new weights wait for the next iteration
                order, seed = cursor.shard.order, cursor.shard.seed
        position = position if self.endless else min(position, order.length)
        description = self.describe(order, seed, epoch, position)
        return dict(zip(state.KEYS, (checks.FORMAT, description, seed, epoch, position), strict=True))

    def load_state_dict(self, state_dict: State) -> None:
        self.refresh()
        # A dataset that has grown in place is finished on its old size, if the state is of that.
        current = self.resized and isinstance(state_dict, Mapping) and state_dict.get("order") == self.order.description
        safe = safe_sizes(self.dataset) if self.safe_sizes is None else self.safe_sizes
        order = self.order if current else self._grown()
        order, seed, epoch, position = state.read(state_dict, order, self.describe, self.endless, safe)
        if self.seeded and order.random and self.ranks.given["num_replicas"] == 1 and self.presharded is WHOLE:
            distributed.refuse_other_ranks_state("sampler with num_replicas=1", self.seed, seed)
        self.order = order
        self.set_seed(seed)
        self.go_to(epoch, position)


class Scheduled:
    """A sampler, or something that reads one and shares its schedule."""

    _schedule: Schedule


def sampler_of(source: Any) -> Any:
    """The source itself, or the sampler of a batch sampler, which may be torch's."""
    return source.sampler if isinstance(source, torch.utils.data.BatchSampler) else source


def schedule_of(source: Any) -> Schedule:
    sampler: Any = source.sampler if isinstance(source, torch.utils.data.BatchSampler) else source
    return sampler._schedule
