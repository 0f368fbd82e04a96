"""Ranks, workers, batches and datasets with which an order's reads are no longer local."""

from ..functions.split import safe_sizes
from ..reading.cursor import Cursor
from ..reading.schedule import Schedule


def lost_gain(schedule: Schedule, cursor: Cursor) -> str | None:
    shard, (lanes, workers, step) = cursor.shard, cursor.shard.order.lanes or (0, 1, 1)
    loader, length = cursor.owner and cursor.owner(), shard.order.length
    start = shard.position + shard.epoch * length * shard.order.joined
    if safe_sizes(getattr(loader, "dataset", schedule.dataset)) == ():
        fault, remedy = "a part of a split, whose neighbouring items are stored far apart", "Split it with stable=True"
    elif lanes % shard.world:
        fault = f"lanes={lanes}, which its {shard.world} ranks do not divide"
        remedy = "In a new run, make lanes a multiple of each world size that it may have"
    elif lanes and schedule.epoch_size and length % shard.world:
        fault = f"epoch_size={length}, which its {shard.world} ranks do not divide"
        remedy = "Make it a multiple of lanes"
    elif workers == 1 or (count := getattr(loader, "num_workers", 0)) < 2:
        return None
    elif workers % count:
        fault, remedy = f"workers={workers}, which num_workers={count} does not divide", "Change num_workers"
    elif (size := cursor.size * shard.world) != step:
        fault, remedy = f"global_batch_size={step}, and the ranks' batches hold {size}", "Change the batch size"
    elif start % step:
        fault = f"global_batch_size={step}, and this loop starts in the middle of such a batch"
        remedy = "Make num_samples, epoch_size and any seek multiples of it"
    else:
        return None
    return f"this gpusample sampler has {fault}, so chunks are read several times. The samples are right. {remedy}"
