"""Which rank this process is, found as late as possible."""

from typing import Any, NamedTuple

import torch.distributed as dist

from ..basics import checks
from ..basics.distributed import as_group, has_process_group, processes

EVERYONE = ()  # as `peers`: all the ranks of the default process group


class _Origin(NamedTuple):
    """What a copy knows of the process that it came from."""

    rank: int
    world: int
    process: int  # that one's rank in the default group
    grouped: bool  # whether the numbers came from a group or a trainer, which cannot be copied


class Ranks:
    """The arguments, else `group`, else a trainer's ranks, else the default process group, else one process."""

    trainers: tuple[int, int] | None = None  # the data-parallel rank and size, once an integration has said them
    arguments = "rank= and num_replicas="  # the names that an error advises
    _origin: _Origin | None = None

    def __init__(self, rank: int | None, world: int | None, group: Any = None) -> None:
        self.given_world = None if world is None else checks.integer("num_replicas", world, 1, checks.MAX_RANKS)
        rank = None if rank is None else checks.integer("rank", rank, 0, (self.given_world or checks.MAX_RANKS) - 1)
        self._rank = 0 if self.given_world == 1 else rank
        self.given = {"rank": self._rank, "num_replicas": self.given_world, "group": group}
        self._group = None if group is None else as_group(group)

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"_group": None, "trainers": None, "given": self.given | {"group": None}}
        if has_process_group() and not (self._origin and self._origin.grouped):
            grouped = self._group is not None or self.trainers is not None
            state["_origin"] = _Origin(*self.resolve(), dist.get_rank(), grouped)
        return state

    @property
    def chosen(self) -> bool:
        """Whether the user said which ranks share an epoch."""
        return bool(self.given_world or self._group is not None or (self._origin and self._origin.grouped))

    def _found(self, iterating: bool) -> tuple[int, int] | None:
        origin = self._origin
        if self._group is not None:
            return dist.get_rank(self._group), dist.get_world_size(self._group)
        if self.trainers:
            return self.trainers
        if not has_process_group():
            return origin and origin[:2]
        if not (origin and origin.grouped):
            return dist.get_rank(), dist.get_world_size()
        if iterating and origin.process != dist.get_rank():
            raise RuntimeError(
                f"this gpusample sampler was copied from rank {origin.process} to rank {dist.get_rank()}, and its "
                "group could not come with it, so it would read that rank's samples. Build it on each rank"
            )
        return origin[:2]

    def resolve(self, iterating: bool = False) -> tuple[int, int]:
        """(rank, world size). Until it is `iterating`, a sampler may yet be given a process group."""
        rank, world = self._rank, self.given_world
        if rank is not None and world is not None:
            return rank, world
        if found := self._found(iterating):
            rank, world = found[0] if rank is None else rank, world or found[1]
        elif not iterating:
            return rank or 0, world or 1
        elif world is not None or rank or processes() > 1:
            cause = f"num_replicas={world}" if world else f"rank={rank}" if rank else f"WORLD_SIZE={processes()}"
            raise RuntimeError(
                f"got {cause} but there is no process group, so every rank would read the same samples: call "
                f"torch.distributed.init_process_group before iterating, or pass both {self.arguments}"
            )
        return (checks.integer("rank", rank, 0, (world or 1) - 1) if rank else 0), world or 1

    def peers(self) -> tuple[int, ...] | None:
        """The ranks that must have the same sequence as this one, if that is known."""
        if self._group is not None:
            return tuple(dist.get_process_group_ranks(self._group))
        trainers = self.trainers is not None and self.trainers == self.resolve()
        return EVERYONE if trainers or self.resolve()[1] == dist.get_world_size() else None


class Stride(NamedTuple):
    """The slice start::step, fixed now."""

    start: int
    step: int

    def as_ranks(self) -> Ranks:
        ranks = Ranks(0, self.step)
        ranks._rank = ranks.given["rank"] = self.start  # unlike a rank, it may be past the step
        return ranks


WHOLE = Stride(0, 1)
