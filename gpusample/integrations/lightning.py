"""gpusample's samplers under Lightning's Trainer and Fabric."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..basics import callers
from ..diagnostics import trainers
from ..diagnostics.loops import watch_of
from ..loaders.data import DataLoader
from ..loaders.tensor import TensorLoader
from ..reading.schedule import Schedule, schedule_of
from ..samplers.base import SharesState
from ._shared import PlacedLoader, adopt_ranks, schedule_in

__all__ = ["SamplerCallback", "setup_loader"]

# Lightning has two names, and a Trainer takes only callbacks of its own.
_NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])]
_Callback: Any = type("_Callback", tuple(importlib.import_module(name).Callback for name in _NAMES), {})


def _adopt(schedule: Schedule, strategy: Any) -> None:
    ranks = getattr(strategy, "distributed_sampler_kwargs", None) or {"rank": 0, "num_replicas": 1}
    adopt_ranks(schedule, ranks["rank"], ranks["num_replicas"], getattr(strategy, "world_size", 1))


class _TrainingLoader(NamedTuple):
    """A training loader that reads a gpusample sampler."""

    number: int  # among all the training loaders
    loader: Any
    schedule: Schedule
    cycles: int  # the sampler's epochs in one of Lightning's

    def go_to(self, epoch: int, batches: int = 0) -> None:
        """To where it is after that many batches of one of Lightning's epochs."""
        cycle, batches = divmod(batches, len(self.loader)) if self.cycles > 1 else (0, batches)
        length, position = self.schedule.length, batches and batches * trainers.global_batch(self.schedule, self.loader)
        self.schedule.go_to(epoch * self.cycles + cycle, position if length is None else min(position, length))

    def resume(self, state: Any, epoch: int, batches: Any) -> None:
        """`batches` is Lightning's count of them, or None between two epochs."""
        if state and not self.schedule.seeded and "seed" in state:
            self.schedule.set_seed(state["seed"])
        if state and " reweights=" in state.get("order", ""):  # only a load brings them back
            self.loader.load_state_dict(state)
        if batches is None:
            self.go_to(epoch)
        elif batches.is_last_batch:  # which comes early under limit_train_batches
            self.go_to(epoch, len(self.loader))
        elif state is None:
            self.go_to(epoch, batches.current.processed)
        else:
            self.loader.load_state_dict(state)


def _feeds(trainer: Any) -> Iterator[_TrainingLoader]:
    combined = trainer.fit_loop._combined_loader
    for number, loader in enumerate(combined.flattened):
        if schedule := schedule_in(loader):
            yield _TrainingLoader(number, loader, schedule, trainers.cycles(combined, loader))


def _correct(loop: dict[str, Any], epoch: int) -> None:
    """Mend the counters of a checkpoint whose last batch was of that epoch."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    unclosed = batches["total"]["processed"] - batches["total"]["completed"]  # it was saved as that batch ended
    if batches["current"]["processed"] and not batches["is_last_batch"]:  # a stop has counted the epoch as done
        for counts in epochs.values():
            counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    elif unclosed or epochs["current"]["processed"] > epoch:  # the next epoch would inherit this one's batches
        for counts in epochs.values():
            counts.update(dict.fromkeys(counts, epoch + 1))
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        batches["total"]["completed"] += unclosed
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += unclosed
        loop["state_dict"].pop("combined_loader", None)  # the next epoch may have other loaders


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class SamplerCallback(_Callback):
    """Makes Lightning's `Trainer` exact with gpusample's samplers, in gpusample's, torch's or torchdata's loader.

    The samplers get the strategy's data-parallel ranks. A run resumes at its next batch from any checkpoint, also
    after `max_steps`, `max_time` or `should_stop`. The shorter of several loaders has a new order in each cycle, and
    `predict` gives each item once.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(accelerator="cpu", callbacks=[SamplerCallback()], logger=False)
    """

    def __init__(self) -> None:
        self._epoch: int | None = None  # that of the last batch trained on
        self._states: list[Any] | None = None  # the training loaders', from a checkpoint until they are loaded
        self._undo: list[Callable[[], Any]] = []
        self._placed: list[Schedule] = []  # those that are already at the start of the coming epoch

    def _set(self, holder: Any, name: str, value: Any) -> None:
        """Until the trainer has finished."""
        self._undo.append(functools.partial(setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def _take_on(self, trainer: Any, process: Callable[[Any], Any], loader: Any) -> Any:
        if schedule := schedule_in(loader):
            _adopt(schedule, trainer.strategy)
            self._set(watch_of(schedule), "integrated", True)
            if trainer.training and trainer.reload_dataloaders_every_n_epochs and not schedule.seeded:
                callers.warn("each reload gives this gpusample sampler another seed, so no resume is exact: pass seed=")
            if trainer.predicting:
                self._set(schedule, "pad", False)
                self._set(schedule, "drop_last", False)
        return process(loader)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy  # unlike a callback, it sees each loader before Lightning takes its length
        self._set(
            strategy, "process_dataloader", functools.partial(self._take_on, trainer, strategy.process_dataloader)
        )

    def teardown(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        while self._undo:
            self._undo.pop()()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, None)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._epoch, self._placed = trainer.fit_loop.epoch_progress.current.processed, []

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["gpusample"] = {"epoch": self._epoch}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._states = loop["state_dict"].get("combined_loader", [])
        epochs = [state["epoch"] for state in self._states if {"format", "order", "epoch"} <= state.keys()]
        self._epoch = checkpoint.get("gpusample", {"epoch": min(epochs, default=None)})["epoch"]
        if self._epoch is not None:
            _correct(loop, self._epoch)

    def _cycle(self, feed: _TrainingLoader) -> None:
        if feed.cycles > 1 and not feed.schedule.progress.cycling:
            feed.schedule.progress.cycle(True)
            self._undo.append(functools.partial(feed.schedule.progress.cycle, False))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning has made its iterators by now, perhaps before it loaded the states or set the epoch."""
        loop, states, self._states = trainer.fit_loop, self._states, None
        progress, combined, feeds = loop.epoch_progress.current, loop._combined_loader, list(_feeds(trainer))
        epoch, batches = progress.processed, loop.epoch_loop.batch_progress
        within = states is not None and (epoch < progress.started if self._epoch is None else epoch == self._epoch)
        stateful = [number for number, loader in enumerate(combined.flattened) if _is_stateful(loader)]
        saved = dict(zip(stateful, states, strict=True)) if states and len(states) == len(stateful) else {}
        self._placed = [feed.schedule for feed in feeds]
        if not feeds:
            callers.warn("gpusample's SamplerCallback does nothing, since no training loader has a gpusample sampler")
        for feed in feeds:
            self._cycle(feed)
            if states is not None or epoch:
                feed.resume(saved.get(feed.number), epoch, batches if within else None)
                if not isinstance(feed.loader, SharesState):  # gpusample's own iterators have not started yet
                    combined._iterator.iterators[feed.number] = iter(feed.loader)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        for feed in _feeds(trainer):
            if feed.cycles > 1 and feed.schedule not in self._placed:
                self._cycle(feed)
                feed.go_to(trainer.fit_loop.epoch_progress.current.processed)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._placed = []


def setup_loader(fabric: Any, loader: DataLoader[Any] | TensorLoader) -> PlacedLoader:
    """Use in place of `fabric.setup_dataloaders(loader)`, which hides the state and sets the epoch from its own count.

    Args:
        fabric: A launched `Fabric`. The loader gets its data-parallel ranks.
        loader: A gpusample `DataLoader` or `TensorLoader`.

    Returns:
        A loader with the same state and `set_epoch`, whose batches are on Fabric's device. `fabric.save` and
        `fabric.load` take it.

    Example:
        >>> import lightning
        >>> loader = setup_loader(lightning.Fabric(accelerator="cpu"), gpusample.DataLoader(range(4), batch_size=2))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
    """
    trainers.check_version(type(fabric).__module__.partition(".")[0])
    placed = PlacedLoader(loader, fabric.to_device)
    _adopt(schedule_of(loader), fabric.strategy)
    return placed
