"""Which rank this process is, found as late as possible."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from ..basics import callers, checks

# Accelerate's and Lightning's code that splits a loader's batches among the ranks itself.
_SHARDERS = ("BatchSamplerShard.", "DataLoaderDispatcher.", "_DatasetSamplerWrapper.")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """The arguments, else `group`, else the default process group, else one process."""

    def __init__(self, rank: int | None, world: int | None, group: Any = None) -> None:
        self.given_world = None if world is None else checks.integer("num_replicas", world, 1, checks.MAX_RANKS)
        self._rank = (
            None if rank is None else checks.integer("rank", rank, 0, (self.given_world or checks.MAX_RANKS) - 1)
        )
        if self.given_world == 1:
            self._rank = 0
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self._group = group

    @property
    def given(self) -> dict[str, Any]:
        return {"rank": self._rank, "num_replicas": self.given_world, "group": self._group}

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group cannot be pickled, so its numbers travel."""
        return Ranks, (self._rank, self.given_world) if self._group is None else self.resolve()

    def resolve(self, iterating: bool = False) -> tuple[int, int]:
        """(rank, world size). Until it is `iterating`, a sampler may yet be given a process group."""
        rank, world = self._rank, self.given_world
        if rank is not None and world is not None:
            return rank, world
        if has_process_group():
            world = world or dist.get_world_size(self._group)
            rank = dist.get_rank(self._group) if rank is None else rank
        elif iterating:
            launched = os.environ.get("WORLD_SIZE", "1")
            if world is not None or rank or (launched.isdigit() and int(launched) > 1):
                found = f"num_replicas={world}" if world else f"rank={rank}" if rank else f"WORLD_SIZE={launched}"
                raise RuntimeError(
                    f"got {found} but there is no process group, so every rank would read the same samples: call "
                    "torch.distributed.init_process_group before iterating, or pass both rank= and num_replicas="
                )
        else:
            return rank or 0, world or 1
        return checks.integer("rank", rank or 0, 0, (world or 1) - 1), world or 1


class Stride(NamedTuple):
    """The slice start::step, fixed now. It serves as ranks do, but allows a start past the step."""

    start: int
    step: int

    @property
    def given(self) -> dict[str, Any]:
        return {"rank": self.start, "num_replicas": self.step, "group": None}

    def resolve(self, iterating: bool = False) -> tuple[int, int]:
        return self


WHOLE = Stride(0, 1)


def refuse_second_sharding() -> None:
    if callers.called_from(*_SHARDERS):
        raise RuntimeError(
            "this sampler shards itself and the trainer shards it again, which would drop most of the data. With "
            "Accelerate, use gpusample.integrations.accelerate.prepare_loader instead of accelerator.prepare(loader); "
            "with Transformers, gpusample.integrations.transformers.Trainer; with Lightning, "
            "use_distributed_sampler=False. Or give the sampler num_replicas=1"
        )
