"""What every sampler offers its users."""

import copy
import inspect
import re
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch

from ..basics import checks, distributed, memory, tracers
from ..compute import dispatch
from ..devices import choice
from ..devices.choice import Device
from ..diagnostics.loops import Watch, watch_of
from ..orders.base import Order
from ..reading import pieces
from ..reading.cursor import batching_of
from ..reading.plan import Plan, Point
from ..reading.progress import Track
from ..reading.ranks import Ranks
from ..reading.schedule import Schedule, Scheduled, schedule_of
from ..reading.state import State
from .attributes import Fixed, Setting, argument, forwarded, is_built, new_one_with
from .iteration import Iterated

Documented = TypeVar("Documented", bound=Callable[..., Any])

_OWN_ORDER = "for an order of your own, derive from torch.utils.data.Sampler, and wrap it in gpusample.CustomSampler"

_COMMON = """\
seed: An integer from 0 to 2^64 - 1. On several ranks a random sampler needs this or `generator`.
generator: Gives the seed, once. With neither, torch's global generator does.
rank: This process's rank. By default, its rank in `group`.
num_replicas: The number of ranks that share an epoch. By default, the size of `group`; 1 reads everything.
group: The process group, or `DeviceMesh` of one dimension, that shares an epoch. By default the whole world.
drop_last: If the ranks do not divide an epoch, cut its end.
pad: If they do not and it is not cut, repeat its start, so that all ranks get as many samples.
endless: Yield the epochs end to end for ever, with no `len`.
epoch_size: Cut that endless sequence into epochs of this many samples (or batches, if it yields those) of all ranks.
device: Where to compute. "auto" uses the GPU that the process already uses, and never starts CUDA. Tensors land
    on a device that is named, and otherwise on the CPU.
block_size: The most indices to compute at once."""
_DEFAULTS = dict.fromkeys(re.findall(r"^\w+", _COMMON, re.MULTILINE)) | {"device": "auto", "pad": True}
_DEFAULTS |= {"drop_last": False, "endless": False}


def with_common_arguments(documented: Documented) -> Documented:
    """Spells out `**common` in a signature, and the line "(common)" in a docstring, for `help` and for tools."""
    before, found, after = (documented.__doc__ or "").partition("(common)")
    if found:
        own = re.search(r"^ *drop_last: ", before, re.MULTILINE)
        common = re.sub(r"drop_last: .*\n", "", _COMMON) if own else _COMMON
        documented.__doc__ = before + textwrap.indent(common, before.rpartition("\n")[2]).lstrip() + after
    function: Any = vars(documented).get("__init__", documented)
    *named, _ = (signature := inspect.signature(function)).parameters.values()
    others = ((name, value) for name, value in _DEFAULTS.items() if name not in signature.parameters)
    named += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in others)
    function.__signature__ = signature.replace(parameters=named)
    return documented


def schedule_from(order: Order, common: Mapping[str, Any], **others: Any) -> Schedule:
    """`common` is a constructor's further keywords."""
    if unknown := common.keys() - _DEFAULTS.keys():
        raise TypeError(f"this gpusample sampler got an unexpected keyword argument {min(unknown)!r}")
    arguments = {**common, **others}
    ranks = Ranks(*(arguments.pop(name, None) for name in ("rank", "num_replicas", "group")))
    return Schedule(order, ranks, **arguments)


def is_stream(common: Mapping[str, Any]) -> bool:
    return bool(common.get("endless") or common.get("epoch_size"))


class Stateful(Scheduled):
    """A sampler, a batch sampler or a loader."""

    def state_dict(self) -> State:
        """Save the place after the last item that was delivered, whatever has been prepared beyond it.

        Returns:
            Five plain values, equal on all ranks, that resume on any device, batch size and number of ranks.
        """
        return self._schedule.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        """Adopt a state's seed, epoch and position. A loop that is running goes on from there.

        Args:
            state_dict: What `state_dict` returned. One of another sequence is refused, and changes nothing.
        """
        self._schedule.load_state_dict(state_dict)


class Resumable(Stateful, Iterated):
    """A sampler with a state."""

    seed = Setting(lambda self: self._schedule.seed, lambda self, seed: self._schedule.set_seed(seed), "The seed.")

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, schedule.progress.observer = schedule, Watch()

    def __copy__(self) -> Self:
        """A copy has a place of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _schedule=copy.copy(self._schedule))
        return twin

    def skip(self, samples: int) -> None:
        """Move on from the place that `state_dict` gives, through any epochs. A running loop goes on from there.

        Args:
            samples: How many of this rank's samples to pass over, or batches where it yields those.
        """
        watch_of(self).steering(self._schedule)
        self._schedule.skip(checks.integer("samples", samples), None)


class Sampler(Resumable, torch.utils.data.DistributedSampler[int]):
    """The base of gpusample's samplers, which shard themselves and resume exactly.

    An epoch is one sequence for all ranks, and rank r of W reads every W-th position of it from r on. This derives
    from torch's `DistributedSampler` so that trainers know not to shard it again.

    For an order of your own, derive from torch's `Sampler`, and let `CustomSampler` shard and resume it.

    Args:
        schedule: What gpusample's own samplers build from their arguments.

    Example:
        >>> sampler = gpusample.RandomSampler(10, seed=7)
        >>> sampler.seek(6)
        >>> len(list(sampler)), sampler.epoch
        (4, 1)
    """

    epoch = Setting(
        lambda self: self._schedule.current().epoch,
        lambda self, epoch: self._assign_epoch(epoch),
        "The epoch being read, or else the next. Assigning it calls `set_epoch`, unless it gives 0 to a new sampler.",
    )
    drop_last = forwarded(
        "_schedule", "drop_last", "Whether to cut an epoch that the ranks do not divide.", checks.flag
    )
    pad = forwarded("_schedule", "pad", "Whether to pad an epoch that the ranks do not divide.", checks.flag)
    rank = argument("rank", "start", read=lambda self: self._schedule.ranks.resolve()[0])
    num_replicas = argument("num_replicas", "step", read=lambda self: self._schedule.ranks.resolve()[1])
    num_samples = argument(
        "num_samples", "epoch_size", read=lambda self: self._all_samples() and len(self), doc="This rank's in an epoch."
    )
    total_size = argument("epoch_size", read=lambda self: self._total_size(), doc="All ranks' samples, with padding.")
    shuffle, replacement = argument("shuffle"), argument("replacement")
    generator = Fixed("A generator only gives the seed, at construction. Assign seed, or call set_epoch")
    weights = argument("weights")
    endless, epoch_size = argument("endless"), argument("epoch_size")

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if Sampler in cls.__bases__ and not cls.__module__.startswith("gpusample."):  # trainers would not shard it
            raise TypeError(_OWN_ORDER)

    def __init__(self, schedule: Schedule) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(_OWN_ORDER)
        self.__dict__["shuffle"] = schedule.order.random
        Resumable.__init__(self, schedule)

    def _assign_epoch(self, epoch: int) -> None:
        if epoch == 0 and self._schedule.progress.track == Track(Plan()):  # as in torch, it only says where to start
            return None
        if vars(self).get("_assigning"):  # a subclass's set_epoch assigns it, as torch's does
            return Sampler.set_epoch(self, epoch)
        self._assigning = True
        try:
            self.set_epoch(epoch)
        finally:
            self._assigning = False

    def _all_samples(self) -> int:
        if self._schedule.length is None:
            raise AttributeError("an endless sampler has no num_samples or total_size")
        return self._schedule.length

    def _total_size(self) -> int:
        return self.num_samples * self.num_replicas if self.pad or self.drop_last else self._all_samples()

    @property
    def num_padded(self) -> int:
        """How many of this rank's samples or batches, at the end of this epoch, repeat earlier ones: 0 or 1."""
        return self._schedule.outline(self._schedule.current()).padded

    def __len__(self) -> int:
        count = self._schedule.outline(Point(0, 0)).count
        if count is None:
            raise TypeError(f"an endless sampler has no len(). {new_one_with(self, 'epoch_size')}")
        return count

    def __bool__(self) -> bool:
        return self._schedule.endless or len(self) > 0

    def __repr__(self) -> str:
        order = self._schedule.order.description + (" endless=True" if self._schedule.endless else "")
        return f"<{type(self).__name__} {order} seed={self.seed} epoch={self.epoch}>"

    def check_ranks_agree(self, group: Any = None) -> None:
        """Raise, naming what differs, unless all ranks have the same sequence and place. Every rank must call it.

        Args:
            group: The process group to compare. By default, the whole world.
        """
        mine = self.state_dict()
        rules = {"num_replicas": self.num_replicas, "drop_last": self.drop_last, "pad": self.pad}
        distributed.check_agreement(self._schedule.fields(mine.pop("order")) | mine | rules, group)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch.

        Args:
            epoch: Its number, from 0. A loaded state still holds, unless this is later than the state's epoch.
        """
        watch_of(self).setting_epoch(self._schedule, epoch := checks.integer("epoch", epoch))
        self._schedule.progress.set_epoch(epoch)

    def seek(self, position: int) -> None:
        """Skip or go back within the current epoch. A loop that is running goes on from there.

        Args:
            position: The samples or batches of this epoch to count as consumed, by all ranks together.
        """
        length = self._schedule.length
        position = checks.integer("position", position, 0, checks.MAX_ITEMS if length is None else length)
        watch_of(self).steering(self._schedule)
        self._schedule.seek(position)

    @tracers.uncompiled
    def indices(
        self, start: int = 0, count: int | None = None, *, epoch: int | None = None, device: Device | None = None
    ) -> torch.Tensor:
        """This rank's samples of a whole epoch. It moves nothing.

        Args:
            start: How many of them to skip. Where a sampler yields batches, this and `count` count those.
            count: How many to give. By default, all the rest.
            epoch: By default, the current one.
            device: Where they are computed and land. By default, as the sampler's `device` says.

        Returns:
            An int64 vector. Batches are laid end to end.
        """
        tracers.refuse_recording()
        schedule = self._schedule
        shard = schedule.shard(Point(self.epoch if epoch is None else checks.integer("epoch", epoch), 0))
        limit = checks.MAX_ITEMS // shard.world if shard.count is None else shard.count
        start = checks.integer("start", start, 0, limit, IndexError)
        if count is None and shard.count is None:
            raise ValueError("count is needed, because this sampler is endless")
        count = limit - start if count is None else checks.integer("count", count, 0, limit - start, IndexError)
        target = None if device is None else choice.target_for(device)
        landing = target.device if target else schedule.placement.landing()
        target = target or schedule.target(shard.order)
        if shard.order.numbered:
            return pieces.as_indices(shard.items(start, count, target, landing), landing, flatten=True)
        return dispatch.fill(shard.job, memory.empty((count,), torch.int64, landing), target, start)


class SharesState(Stateful):
    """A batch sampler or a loader. Its epoch and state are those of the sampler that it reads."""

    _source: Any  # that sampler, or a batch sampler of it
    epoch, seed, rank, num_replicas, pad, shuffle = (Fixed("That is set in its sampler") for _ in range(6))

    def _holder(self) -> Any:
        source = self._source
        return source if isinstance(source, Scheduled) else source.sampler  # torch's BatchSampler has no state

    @property
    def _schedule(self) -> Schedule:  # type: ignore[override]
        return schedule_of(self._holder())

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch.

        Args:
            epoch: Its number, from 0. A loaded state still holds, unless this is later than the state's epoch.
        """
        if is_built(self) and hasattr(holder := self._holder(), "set_epoch"):  # a subclass may skip __init__
            holder.set_epoch(epoch)

    def state_dict(self) -> State:
        return self._holder().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._holder().load_state_dict(state_dict)

    def skip(self, batches: int) -> None:
        """Move on from the place that `state_dict` gives, through any epochs. A running loop goes on from there.

        Args:
            batches: How many of this rank's batches to pass over. None of them is loaded.
        """
        source: Any = self
        while isinstance(source, SharesState) and not batching_of(source):
            source = source._source
        watch_of(self).steering(self._schedule)
        self._schedule.skip(checks.integer("batches", batches), batching_of(source))

    def __bool__(self) -> bool:
        return self._schedule.endless or len(self) > 0  # type: ignore[arg-type]
