"""What the integrations have in common."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from ..basics import callers
from ..loaders.data import DataLoader
from ..loaders.tensor import TensorLoader
from ..reading.plan import FINISHED, Plan, Point
from ..reading.schedule import Schedule, Scheduled, sampler_of, schedule_of
from ..samplers.base import SharesState


def schedule_in(loader: Any) -> Schedule | None:
    """That of the gpusample sampler which anyone's loader reads, if there is one."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    for candidate in (loader, batches, getattr(batches, "sampler", None), sampler, getattr(sampler, "sampler", None)):
        if isinstance(candidate, Scheduled):
            return schedule_of(candidate)
    return None


_SETTINGS = (
    "collate_fn multiprocessing_context num_workers persistent_workers pin_memory prefetch_factor worker_init_fn"
)


def settings_of(loader: Any) -> dict[str, Any]:
    """Those of a `DataLoader` that have nothing to do with its order."""
    return {name: getattr(loader, name) for name in _SETTINGS.split()}


def as_ours(loader: Any) -> Any:
    """A gpusample loader in place of torch's or torchdata's with a gpusample sampler, which workers would run ahead of.

    Any other loader stays, and so does one with something that gpusample's cannot do.
    """
    stock = isinstance(loader, data.DataLoader) and type(loader).__module__.startswith(("torch.", "torchdata."))
    if not (stock and schedule_in(loader) and loader.in_order) or (is_stateful(loader) and is_stateful(loader.dataset)):
        return loader
    order = {"batch_size": loader.batch_size, "sampler": loader.sampler, "drop_last": loader.drop_last}
    if loader.batch_size is None and loader.batch_sampler is not None:
        order = {"batch_sampler": loader.batch_sampler}
    with contextlib.suppress(TypeError):  # a sampler or batch sampler of the user's stands in between
        return DataLoader(
            loader.dataset, timeout=loader.timeout, generator=loader.generator, **order, **settings_of(loader)
        )
    return loader


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def go_on(schedule: Schedule) -> None:
    """Call before each of a trainer's epochs. The next loop starts at the state's place, whatever came before."""
    epoch, position = (track := schedule.progress.now()).point
    plan = Plan(track.plan.succession, Point(epoch + (position == FINISHED), 0))
    schedule.progress.restart(plan.load(track.point) if 0 < position < FINISHED else plan)


def refuse_growth(schedule: Schedule, planned: int, way: str) -> None:
    """Call before an epoch whose steps the trainer has counted for a dataset of the `planned` size."""
    if schedule.resized and (size := schedule.coming_order().bound) != planned:
        raise ValueError(
            f"the dataset has grown from {planned} to {size} items, and the epoch would be cut short. {way}"
        )


def end_epoch(schedule: Schedule) -> None:
    """The trainer has cut its epoch short. After a load, a seek or a skip, the sampler is where it was sent."""
    track = schedule.progress.now()
    if track.followed and schedule.length and track.point.position != FINISHED:
        schedule.go_to(track.point.epoch, schedule.length)


def adopt_ranks(schedule: Schedule, rank: int, world: int, processes: int) -> None:
    """Use a trainer's data-parallel rank and size, unless the user chose others."""
    schedule.ranks.trainers = rank, world
    mine = schedule.presharded if schedule.presharded.step > 1 else schedule.ranks.resolve()
    if world < processes and mine[1] >= world and tuple(mine) != (rank, world):
        callers.warn(
            f"this gpusample sampler is rank {mine[0]} of {mine[1]}, but the trainer's data-parallel rank is {rank} of "
            f"{world}, so ranks that hold parts of one model may get different rows. Leave out rank, num_replicas and "
            "group, or give the trainer's"
        )


class PlacedLoader(SharesState):
    """A gpusample loader whose batches are moved to a trainer's device."""

    def __init__(self, loader: Any, move: Callable[[Any], Any]) -> None:
        if not isinstance(loader := as_ours(loader), DataLoader | TensorLoader):
            raise TypeError(
                "loader must be a gpusample DataLoader or TensorLoader, or torch's or torchdata's DataLoader with a "
                f"gpusample sampler and no subclass, got {type(loader).__module__}.{type(loader).__name__}"
            )
        self.loader = self._source = loader
        self.move = move
        self.sampler = sampler_of(loader.sampler)

    @property
    def dataset(self) -> Any:
        return self.loader.dataset  # type: ignore[union-attr]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return PlacedIterator(self)


class PlacedIterator(Iterator[Any]):
    """It is no generator, which would end at the first error."""

    def __init__(self, placed: PlacedLoader) -> None:
        self._placed, self._batches = placed, iter(placed.loader)

    def __len__(self) -> int:
        return len(self._placed)

    def __bool__(self) -> bool:
        return True

    def delivered(self) -> None:
        """A batch is about to be returned."""

    def ended(self) -> None:
        """There are no more."""

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self.ended()
            raise
        except BaseException:
            del self  # or the traceback would hide that the loop has let go of it
            raise
        self.delivered()
        return self._placed.move(batch)
