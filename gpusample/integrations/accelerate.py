"""A gpusample loader under Hugging Face Accelerate."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply, send_to_device

from ..diagnostics.loops import watch_of
from ..diagnostics.trainers import check_version, model_parallel_size
from ..loaders.data import DataLoader
from ..reading.schedule import schedule_of
from ._shared import PlacedIterator, PlacedLoader, adopt_ranks

__all__ = ["prepare_loader", "prepare_scheduler"]


class Step(NamedTuple):
    """One item from each rank."""

    world: int
    size: int | None  # the samples in each, if it is a batch of positions
    real: int  # the positions, of all ranks, that are no padding


def data_parallel(accelerator: Accelerator) -> tuple[int, int]:
    """The rank and the number of ranks, among those that read different rows."""
    check_version("accelerate")
    deepspeed = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})  # whose mesh is made only with the model
    together = deepspeed.get("tensor_parallel", {}).get("autotp_size") or model_parallel_size(vars(accelerator.state))
    return accelerator.process_index // together, accelerator.num_processes // together


def split_batch(batch_size: int | None, world: int) -> int:
    """One rank's part of a batch, under `split_batches=True`."""
    if batch_size is None or batch_size % world:
        raise ValueError(
            f"split_batches=True needs a batch size that the {world} ranks divide, and this gpusample loader has "
            f"{batch_size or 'batches of any size'}. Give it each rank's batches, and turn split_batches off"
        )
    return batch_size // world


class _PreparedLoader(PlacedLoader):
    def __init__(self, accelerator: Accelerator, loader: Any) -> None:
        move = functools.partial(send_to_device, device=accelerator.device, non_blocking=accelerator.non_blocking)
        super().__init__(loader, move)
        self.accelerator = accelerator

    @property
    def batch_sampler(self) -> Any:
        raise AttributeError(
            "a gpusample loader from prepare_loader has no batch_sampler, and needs no skip_first_batches: "
            "accelerator.load_state(folder) alone resumes it. To skip by hand, call loader.sampler.seek(samples)"
        )

    @property
    def end_of_dataloader(self) -> bool:
        """Tells `accumulate` to step on an epoch's last batch."""
        cursor = schedule_of(self).progress.now().followed
        return cursor is not None and cursor.finished

    def __iter__(self) -> Iterator[Any]:
        return _PreparedIterator(self)


class _PreparedIterator(PlacedIterator):
    """Accelerate's active loader, from its first batch until it ends or is dropped."""

    _placed: _PreparedLoader
    _active = False
    remainder = -1  # tells Accelerate to cut nothing: padding is not at the end of a gathered batch

    @property
    def end_of_dataloader(self) -> bool:
        return self._placed.end_of_dataloader

    @property
    def step(self) -> Step:
        """That of the item last delivered."""
        cursor = schedule_of(self._placed).progress.now().cursor
        if not cursor or not cursor.handed:  # a load has come since
            return Step(0, None, 0)
        shard, before = cursor.shard, cursor.samples - cursor.size
        size = cursor.size if cursor.total is None else min(cursor.size, cursor.total - before)
        left = size * shard.world if shard.length is None else shard.length - shard.position - before * shard.world
        return Step(shard.world, size if cursor.size > 1 else None, min(size * shard.world, left))

    def _repeated_steps(self) -> list[Any]:
        """How far each scheduler has got that Accelerate steps once for every process."""
        schedulers = self._placed.accelerator._schedulers
        return [one.get_last_lr() for one in schedulers if one.step_with_optimizer and not one.split_batches]

    def _watch_schedulers(self) -> None:
        processes = self._placed.accelerator.num_processes
        if processes > 1 and self._active and self._repeated_steps() != self._rates:
            watch_of(self._placed).warn(
                f"Accelerate steps a prepared scheduler {processes} times a step, but the len() of a gpusample loader "
                f"is already one rank's, so a schedule of that length runs {processes} times too fast. Use "
                "gpusample.integrations.accelerate.prepare_scheduler(accelerator, scheduler), with its length in steps"
            )

    def delivered(self) -> None:
        self._watch_schedulers()
        if not self._active:
            self._active, self._rates = True, self._repeated_steps()
            self._placed.accelerator.gradient_state._add_dataloader(self)

    def ended(self) -> None:
        self._watch_schedulers()
        self.__del__()

    def __del__(self) -> None:
        if self._active:
            self._active = False
            self._placed.accelerator.gradient_state._remove_dataloader(self)


def _real_rows(gathered: Any, step: Step, processes: int) -> Any:
    """Of every process's rows, one rank after another, those that are no padding, in the order of the sequence."""
    each, extra = divmod(len(gathered), processes)
    apart = each * (processes // step.world)  # model-parallel neighbours have the same rows
    if extra or each != step.size:
        return gathered  # they are not one for each sample
    rows = [place % step.world * apart + place // step.world for place in range(step.real)]
    return gathered[rows] if isinstance(gathered, torch.Tensor) else [gathered[row] for row in rows]


def _real_batches(accelerator: Accelerator, step: Step, given: Any, as_objects: bool) -> Any:
    """The rows of each whole batch of a step that is no padding. The ranks' batches may differ in size."""
    owners = range(0, accelerator.num_processes, accelerator.num_processes // step.world)[: step.real]

    def rows_of(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(tensor)).split(max(sizes))
        return torch.cat([parts[owner][: sizes[owner]] for owner in owners])

    try:
        recursively_apply(lambda tensor: tensor, given, error_on_other_type=True)
    except TypeError:
        as_objects = True
    if not as_objects:
        return recursively_apply(rows_of, given)
    parts = gather_object([list(given)])
    return [row for owner in owners for row in parts[owner]]


def _gather_for_metrics(
    accelerator: Accelerator, stock: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    active = accelerator.gradient_state.active_dataloader
    step = active.step if isinstance(active, _PreparedIterator) and accelerator.num_processes > 1 else None
    if step is None or step.world != data_parallel(accelerator)[1]:
        return stock(input_data, use_gather_object)
    if step.size is None:
        return _real_batches(accelerator, step, input_data, use_gather_object)
    gathered = stock(input_data, use_gather_object)
    trim = functools.partial(_real_rows, step=step, processes=accelerator.num_processes)
    of_objects = isinstance(gathered, list) and len(gathered) != len(input_data)  # a list of tensors keeps its length
    return trim(gathered) if of_objects else recursively_apply(trim, gathered)


def prepare_loader(accelerator: Accelerator, loader: Any) -> _PreparedLoader:
    """Use in place of `accelerator.prepare(loader)`, which would shard the loader again.

    The loader gets the accelerator's data-parallel ranks, and follows its `split_batches`.

    Args:
        accelerator: Its `save_state` and `load_state` will cover the loader. Inside a loop over the loader, its
            `gather_for_metrics` will give each sample's row once, in the sampler's order.
        loader: A gpusample `DataLoader` or `TensorLoader`, or torch's or torchdata's loader with a gpusample sampler.

    Returns:
        A loader with the same state and `set_epoch`, whose batches are on the accelerator's device.

    Example:
        >>> from accelerate import Accelerator
        >>> loader = prepare_loader(Accelerator(cpu=True), gpusample.DataLoader(range(4), batch_size=2))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
    """
    prepared = _PreparedLoader(accelerator, loader)
    schedule, loader = schedule_of(prepared), prepared.loader
    adopt_ranks(schedule, *data_parallel(accelerator), accelerator.num_processes)
    if accelerator.split_batches and (world := schedule.ranks.resolve()[1]) > 1:
        batches: Any = loader.batch_sampler or loader.sampler if isinstance(loader, DataLoader) else loader
        whole = vars(batches).setdefault("_unsplit", getattr(batches, "batch_size", None))  # if prepared again
        batches.batch_size = split_batch(whole, world)
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = functools.partial(
            _gather_for_metrics, accelerator, accelerator.gather_for_metrics
        )
    accelerator.register_for_checkpointing(prepared)
    return prepared


def prepare_scheduler(accelerator: Accelerator, scheduler: Any) -> Any:
    """Use in place of `accelerator.prepare(scheduler)`, which would step it once for every process.

    Args:
        accelerator: It must have prepared the optimizer. Its `save_state` and `load_state` will cover the scheduler.
        scheduler: A learning-rate scheduler whose length is in optimizer steps, as `len(loader)` counts them.

    Returns:
        A scheduler that steps once whenever the optimizer has.

    Example:
        >>> from accelerate import Accelerator
        >>> accelerator = Accelerator(cpu=True)
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=3.0)
        >>> scheduler, optimizer = torch.optim.lr_scheduler.LinearLR(optimizer), accelerator.prepare(optimizer)
        >>> prepare_scheduler(accelerator, scheduler).get_last_lr()
        [1.0]
    """
    prepared = accelerator.prepare_scheduler(scheduler)
    prepared.split_batches = True  # which is how Accelerate says "once a step"
    return prepared
