"""The process group. Every rank must call `shared_seed` and `check_agreement`."""

import os
from typing import Any

import torch.distributed as dist

from . import seeds


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def processes() -> int:
    """The size of the default process group, or else of the launch that will make one."""
    if has_process_group():
        return dist.get_world_size()
    launched = os.environ.get("WORLD_SIZE", "1")
    return int(launched) if launched.isdigit() else 1


def as_group(group: Any) -> Any:
    if hasattr(group, "mesh_dim_names"):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions, {group.mesh_dim_names}: pass the data-parallel "
                "one, such as mesh['dp']. If there are two, flatten them into one first"
            )
        return group.get_group()
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group must be a process group or DeviceMesh that this rank belongs to, got {group!r}")
    return group


def shared_seed(seed: int | None, own: int | None = None) -> int:
    """The seed given. With none, rank 0's `own`, which by default is drawn from its global generator."""
    if seed is not None:
        return seeds.resolve(seed, None)
    box = [seeds.resolve(own, None)]
    if has_process_group():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def refuse_other_ranks_state(kind: str, seed: int, saved: int) -> None:
    """Call when something that each rank has for itself, with a seed that the user gave, loads a state."""
    if seed != saved and has_process_group() and dist.get_world_size() > 1:
        raise ValueError(
            f"this rank's {kind} has seed={seed}, and the state has {saved}, so it is probably another rank's. "
            "torch.distributed.checkpoint keeps one copy of each key: save each rank's own under a key that has its "
            f"rank, such as f'replay/{{rank}}'. To load this state all the same, build it with seed={saved}"
        )


def check_agreement(mine: dict[str, Any], group: Any) -> None:
    """Raise on every rank unless all hold the same values, naming those that differ."""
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
