"""A rank's batch at any step of a run, counted from 0 through whole epochs."""

from typing import Any

import torch

from ..basics import checks, memory, tracers
from ..compute import dispatch
from ..compute.engines import Engine
from ..devices import choice
from ..devices.choice import Target
from . import pieces
from .cursor import Batching, Cursor
from .plan import Point
from .schedule import Schedule


def _check_tensor(step: torch.Tensor, epoch: Cursor, device: torch.device) -> None:
    """The same rules hold on the CPU, so that a program which runs there also runs on a GPU."""
    if step.ndim or step.dtype is not torch.int64:
        got = f"{step.dtype} of shape {tuple(step.shape)}"
        raise TypeError(f"step must be an integer, or an int64 tensor with no dimensions, got {got}")
    if step.device != device:
        raise ValueError(f"step is on {step.device}: put it with the tensors, on {device}")
    memory.require("step", step)
    if short := (epoch.total or 0) % epoch.size:
        raise ValueError(
            f"step is a tensor, so all batches must have one size, but an epoch's last has {short} of {epoch.size} "
            "rows: pass drop_last=True, or a sampler with endless=True"
        )
    if epoch.shard.order.needs_host:
        raise TypeError(
            "step is a tensor, but the host must prepare this sampler's order for each epoch or batch: pass an int, "
            "outside any CUDA graph"
        )
    if tracers.capturing() and step.get_device() != torch.cuda.current_device():
        tracers.refuse_capture(f"step is on {device}, where no replay would read it", "Put the tensors on its GPU")


def indices_at(schedule: Schedule, batching: Batching, step: Any, device: torch.device) -> torch.Tensor:
    """On that device. A `step` that is a tensor on a GPU is read only there."""
    tracers.refuse_recording()
    schedule.refresh()
    epoch = Cursor(shard := schedule.shard(Point(0, 0), schedule.order), batching)
    if epoch.total == 0:
        raise IndexError("this loader has no batches on this rank")
    length = shard.length or checks.MAX_ITEMS  # an endless run is one long epoch
    steps = epoch.last or length // (batching.size * shard.world)
    most = checks.MAX_ITEMS // length * steps - 1

    def on_device(engine: Engine) -> torch.Tensor | None:
        if not engine.triton or engine.device != device:
            return None
        positions = engine.kernels.step_positions(step, batching.size, most, steps, length, shard.rank, shard.world)
        return shard.order.at(engine.kernels, positions, shard.seed, 0)

    if isinstance(step, torch.Tensor):
        _check_tensor(step, epoch, device)
        if choice.mode() != "cpu" and (indices := dispatch.run(Target(device), on_device)) is not None:
            return indices
    if device.type == "cuda":
        tracers.refuse_capture(
            "every replay would get the same batch", "Pass as step a tensor that the graph increments"
        )
    number, step = divmod(checks.integer("step", step, 0, most, IndexError), steps)
    shard = schedule.shard(Point(number, 0)).after(step * batching.size)
    count = min(batching.size, shard.count or batching.size)
    return next(pieces.index_blocks(schedule, shard, count, device, count))
