"""What a trainer gets wrong without its integration, as the call stack shows. Each raises, or returns a warning."""

import functools
import sys
from typing import Any

from torch.torch_version import TorchVersion

from ..basics.callers import frame_of
from ..reading.cursor import Cursor
from ..reading.schedule import Schedule

CALLBACK = "Trainer(callbacks=[gpusample.integrations.lightning.SamplerCallback()])"
PREPARE = "gpusample.integrations.accelerate.prepare_loader(accelerator, loader)"
_WITH_ACCELERATE = f"With Accelerate, use {PREPARE} instead of accelerator.prepare(loader)"
_MODEL_PARALLEL = "this gpusample sampler would give different rows to ranks that hold parts of one model"

# The oldest versions that `make release-check` tests.
OLDEST = {"accelerate": "1.10.1", "lightning": "2.5.1", "torchdata": "0.11.0", "transformers": "5.25.0"}


@functools.cache
def check_version(package: str) -> None:
    """Lightning has several names."""
    version = getattr(sys.modules.get(package), "__version__", None)
    oldest = OLDEST.get("lightning" if "lightning" in package else package)
    if version and oldest and TorchVersion(version) < oldest:
        raise RuntimeError(f"with {package} {version}, gpusample could shard or resume wrongly: use {oldest} or later")


def model_parallel_size(state: dict[str, Any]) -> int:
    """How many neighbouring ranks read the same rows, by the attributes of Accelerate's state."""
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    return sizes.get("tp", 1) * sizes.get("cp", 1)


def shards_it() -> bool:
    """Whether a trainer takes this rank's part from the sequence that is being drawn."""
    return bool(frame_of("accelerate", "BatchSamplerShard.") or frame_of("lightning", "_DatasetSamplerWrapper."))


def batches_it() -> bool:
    return bool(frame_of("torch", "BatchSampler.__iter__") or frame_of("torchdata", "_BatchSamplerIterator."))


def keeps_snapshots() -> bool:
    """Whether torchdata's loader with workers is reading."""
    if frame := frame_of("torchdata", "_Stateful", "StatefulDataLoader."):
        check_version("torchdata")
    return bool(frame and frame_of("torchdata", "_StatefulMultiProcessingDataLoaderIter."))


def sharded_draw(schedule: Schedule) -> str | None:
    if shards_it() or frame_of("accelerate", "DataLoaderDispatcher."):
        raise RuntimeError(
            "this gpusample sampler shards itself and the trainer shards it again, which would drop most of the data. "
            f"{_WITH_ACCELERATE}; with Transformers, gpusample.integrations.transformers.Trainer; with Lightning, "
            "use_distributed_sampler=False. Or give the sampler num_replicas=1, and one seed= on all ranks"
        )
    if frame_of("gpusample", "CustomOrder._list"):
        raise ValueError(
            "source shards itself: it reads a gpusample sampler, which gives only this rank's part. CustomSampler "
            "would shard it again, and most of the data would be lost. Give that sampler num_replicas=1"
        )
    frame = None if schedule.ranks.chosen else frame_of("accelerate", "DataLoaderShard.__iter__")
    if frame and model_parallel_size(sys.modules["accelerate.state"].AcceleratorState._shared_state) > 1:
        raise RuntimeError(f"{_MODEL_PARALLEL}. {_WITH_ACCELERATE}")
    if frame_of("transformers", "Trainer.evaluation_loop"):
        return (
            "the Trainer's metrics will count this gpusample sampler's padding, and see its rows in another order: "
            "leave evaluation to the Trainer's own loader"
        )
    return None


def first_loop(cursor: Cursor, resumes: bool, loaded: bool) -> str | None:
    """Call at a sampler's first loop, and at the first after a load."""
    if resumes and cursor.origin.position and frame_of("accelerate", "SkipBatchSampler."):
        raise RuntimeError(
            "this gpusample sampler has loaded its place, and skip_first_batches would skip as much again: remove that "
            "call. With Transformers, use gpusample.integrations.transformers.Trainer"
        )
    # The stock Hugging Face Trainer does not always reach `set_epoch` when it resumes.
    at_start = not (loaded or cursor.origin.epoch) and cursor.shard.order.random and "transformers" in sys.modules
    frame = frame_of("transformers", "Trainer.get_batch_samples") if at_start else None
    if frame and (frame.f_locals["self"].state.epoch or 0) >= 1:
        return (
            "the Trainer has resumed in a later epoch, and this gpusample sampler is replaying epoch 0. Use "
            "gpusample.integrations.transformers.Trainer(train_sampler=sampler)"
        )
    return None


def lost_sample_seeds() -> str | None:
    if frame_of("accelerate", "DataLoaderShard.", "DataLoaderDispatcher.", "SkipBatchSampler."):
        return f"this gpusample loader was rebuilt, and lost its seed_samples=True. {_WITH_ACCELERATE}"
    return None


def passed_over() -> str | None:
    if "accelerate" in sys.modules and frame_of("accelerate", "Accelerator.prepare"):
        return (
            "accelerator.prepare does nothing to a gpusample TensorLoader: its batches are not moved, and it is left "
            f"out of save_state and gather_for_metrics. {_WITH_ACCELERATE}"
        )
    return None


def refuse_read_ahead() -> None:
    if frame_of("lightning", "_PrefetchDataFetcher."):
        raise RuntimeError(
            "Lightning reads one batch ahead of a loader with no len(), and each resume would lose it: "
            "give the gpusample sampler epoch_size= instead of endless=True"
        )


def cycles(combined: Any, loader: Any) -> int:
    """How often Lightning starts one of several training loaders in an epoch."""
    try:
        return -(-len(combined) // len(loader)) if combined._mode == "max_size_cycle" else 1
    except (TypeError, NotImplementedError, ZeroDivisionError):
        return 1


def global_batch(schedule: Schedule, loader: Any) -> int:
    """The positions that all ranks take in one step."""
    batches = getattr(loader, "batch_sampler", None) or getattr(loader, "sampler", None)
    size = getattr(batches, "batch_size", None) or getattr(loader, "batch_size", None) or 1
    return size * schedule.ranks.resolve()[1]


def _fault_of_a_fit(schedule: Schedule, epoch: int, loop: Any, loader: Any) -> str | None:
    if schedule.order.random and cycles(loop._combined_loader, loader) > 1:
        return "Lightning cycles the shorter of its training loaders, and would give it the same order in each cycle"
    if not getattr(loop, "_loaded_from_state_dict", loop.restarting):
        return None
    batches, cursor = loop.epoch_loop.batch_progress, schedule.progress.now().cursor
    if batches.current.processed and not batches.is_last_batch and not schedule.loaded:
        return (
            "Lightning's checkpoint is from the middle of an epoch, and it has not loaded the sampler's place, so "
            "samples will be lost or repeated. That follows a stop by max_time or should_stop, reading "
            "estimated_stepping_batches, or a loader with no state"
        )
    if (loaded := schedule.progress.track.resumes) and 0 < loaded.position < (schedule.length or 0):
        if loaded.epoch < epoch:
            return f"Lightning has counted epoch {loaded.epoch} as finished, so the rest of it will be lost"
        grown = batches.current.processed * global_batch(schedule, loader) > loaded.position
        if grown and not batches.is_last_batch and cycles(loop._combined_loader, loader) == 1:
            return "Lightning counts batches, and they have grown since the checkpoint, so samples will be lost"
    spent = batches.is_last_batch and batches.current.completed == batches.current.processed
    if spent and loop.restarting and epoch == loop.epoch_progress.current.started:
        return "with max_steps, Lightning skips nearly all of the epoch that follows an end-of-epoch checkpoint"
    early = getattr(loader, "num_workers", 0) and not hasattr(loader, "seed_samples")  # ours start workers late
    if early and cursor and cursor.items and cursor.shard.epoch != epoch:
        return f"Lightning started the workers before set_epoch({epoch}), so an earlier epoch's order will be replayed"
    return None


def under_lightning(schedule: Schedule, epoch: int) -> str | None:
    """Lightning calls `set_epoch` for every loader that it runs, before the first batch."""
    frame = frame_of("lightning", "_set_sampler_epoch")
    if not (frame and frame.f_back and (trainer := frame.f_back.f_locals.get("trainer"))):
        return None
    loader = frame.f_locals["dataloader"]
    check_version(frame.f_globals["__name__"].partition(".")[0])
    world, theirs = schedule.ranks.resolve()[1], trainer.distributed_sampler_kwargs
    if not schedule.ranks.chosen and theirs and theirs["num_replicas"] != world:
        raise RuntimeError(f"{_MODEL_PARALLEL}. Use {CALLBACK}")
    if not schedule.ranks.chosen and not theirs and world > 1:
        fault: str | None = f"this Trainer has one device, but would get only one rank's part of {world}"
    elif trainer.predicting and schedule.pad and not schedule.drop_last and (schedule.length or 0) % world:
        fault = "predict will return some items twice, because the sampler pads so that all ranks get as many"
    else:
        fault = _fault_of_a_fit(schedule, epoch, trainer.fit_loop, loader) if trainer.training else None
    return fault and f"gpusample: {fault}. Use {CALLBACK}"
