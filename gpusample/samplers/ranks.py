"""Which rank this process is, found as late as possible, and the checks that keep ranks from losing data."""

import os
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

from ..basics import checks

# Accelerate's and Lightning's code that splits a loader's batches among the ranks itself.
_SHARDERS = ("BatchSamplerShard.", "DataLoaderDispatcher.", "_DatasetSamplerWrapper.")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """The arguments, else `group`, else the default process group, else one process."""

    def __init__(self, rank: int | None, world: int | None, group: Any = None) -> None:
        self._world = None if world is None else checks.integer("num_replicas", world, 1, checks.MAX_RANKS)
        self._rank = None if rank is None else checks.integer("rank", rank, 0, (self._world or checks.MAX_RANKS) - 1)
        if self._world == 1:
            self._rank = 0
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self._group = group

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group cannot be pickled, so its numbers travel."""
        return Ranks, (self._rank, self._world) if self._group is None else self.resolve()

    def resolve(self, iterating: bool = False) -> tuple[int, int]:
        """(rank, world size). Until it is `iterating`, a sampler may yet be given a process group."""
        rank, world = self._rank, self._world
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


def shared_seed(seed: int) -> int:
    """Collective: rank 0's seed."""
    box = [seed]
    if has_process_group():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def called_from(*prefixes: str) -> bool:
    """Whether a function whose qualified name starts so is on the call stack. Use this only to raise an error."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_qualname.startswith(prefixes):
        frame = frame.f_back
    return frame is not None


def refuse_second_sharding() -> None:
    if called_from(*_SHARDERS):
        raise RuntimeError(
            "this sampler shards itself and the trainer shards it again, which would drop most of the data. With "
            "Accelerate, use gpusample.integrations.accelerate.prepare_loader instead of accelerator.prepare(loader); "
            "with Transformers, gpusample.integrations.transformers.Trainer; with Lightning, "
            "use_distributed_sampler=False. Or give the sampler num_replicas=1"
        )


def check_agreement(mine: dict[str, Any], group: Any) -> None:
    """Collective: raise on every rank unless all hold the same values, naming those that differ."""
    if not has_process_group():
        return
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group)
    faults = []
    for name in dict.fromkeys(name for values in everyone for name in values):
        first = everyone[0].get(name)
        other = next((rank for rank, values in enumerate(everyone) if values.get(name) != first), None)
        if other is not None:
            faults.append(f"{name} is {first} on rank 0 but {everyone[other].get(name)} on rank {other}")
    if faults:
        raise ValueError(f"the ranks' samplers disagree: {'; '.join(faults)}")
