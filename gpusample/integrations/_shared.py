"""What the integrations have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from ..basics import callers
from ..loaders.data import DataLoader
from ..loaders.tensor import TensorLoader
from ..reading.ranks import Ranks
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


def adopt_ranks(schedule: Schedule, rank: int, world: int, processes: int) -> None:
    """Use a trainer's data-parallel rank and size, unless the user chose others."""
    if isinstance(schedule.ranks, Ranks):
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

    def __init__(self, loader: DataLoader[Any] | TensorLoader, move: Callable[[Any], Any]) -> None:
        if not isinstance(loader, DataLoader | TensorLoader):
            raise TypeError(f"loader must be a gpusample DataLoader or TensorLoader, got {type(loader).__name__}")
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
