"""gpusample's samplers under Lightning's Trainer and Fabric."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..basics import callers
from ..diagnostics import trainers
from ..diagnostics.loops import watch_of
from ..reading.cursor import Cursor, batching_of
from ..reading.plan import Plan
from ..reading.schedule import Schedule, schedule_of
from ..reading.state import KEYS, OtherSequence, State
from ..samplers.base import SharesState
from ._shared import PlacedLoader, adopt_ranks, as_ours, end_epoch, go_on, is_stateful, refuse_growth, schedule_in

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

    def state(self) -> State | None:
        """There is none while the workers of a loader that gpusample could not replace are ahead."""
        cursor = self.schedule.progress.now().followed
        return None if cursor and cursor.ahead else self.schedule.state_dict()

    def start_at(self, epoch: int) -> None:
        """Unless the user has loaded a place."""
        self.schedule.progress.paused = False
        self.schedule.progress.set_epoch(epoch)
        self.schedule.progress.paused = True

    def resume(self, state: State, reloaded: bool) -> None:
        """A sampler that Lightning has `reloaded` between two epochs may be meant to differ from the one saved."""
        if not (reloaded and self.schedule.seeded and self.schedule.seed != state["seed"]):
            with contextlib.suppress(*[OtherSequence] * reloaded):
                return self.schedule.load_state_dict(state)
        self.start_at(state["epoch"] + (state["position"] > 0))

    def succeed(self, old: "_TrainingLoader") -> None:
        """Go on as a resume from the old sampler's state would, unless the user has loaded or reweighted this one."""
        if not (self.schedule.loaded or self.schedule.order.reweights) and (state := old.state()):
            with contextlib.suppress(ValueError):  # a new mixture may lack a source that the old one was reweighted to
                return self.resume(state, reloaded=True)
        epoch, position = old.schedule.progress.now().point
        self.start_at(epoch + (position > 0))

    def count_to(self, epoch: int, batches: int) -> None:
        """For a checkpoint that lacks its place: go to where so many batches of one of Lightning's epochs leave it."""
        cycle, batches = divmod(batches, len(self.loader)) if self.cycles > 1 else (0, batches)
        length, position = self.schedule.length, batches and batches * trainers.global_batch(self.schedule, self.loader)
        self.schedule.go_to(epoch * self.cycles + cycle, position if length is None else min(position, length))


def _sampler_state(saved: Any) -> State | None:
    """The one in a loader's state. torchdata's has it inside, and with some settings it is from an earlier step."""
    if not isinstance(saved, dict) or saved.get("_steps_since_snapshot"):
        return None
    return saved if tuple(saved) == KEYS else next(filter(None, map(_sampler_state, saved.values())), None)


def _feeds(trainer: Any) -> Iterator[_TrainingLoader]:
    combined = trainer.fit_loop._combined_loader
    for number, loader in enumerate(combined.flattened if combined is not None else ()):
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


def _follow(feed: _TrainingLoader, counts: Any, fetcher: Any) -> None:
    """After a load, a seek or a skip, set Lightning's count of this epoch's batches by what the sampler has left."""
    source = getattr(feed.loader, "_source", None)
    left = Cursor(feed.schedule.outline(feed.schedule.place()), batching_of(source)).last
    if source is not None and left is not None:
        limited = fetcher.length < len(feed.loader)  # limit_train_batches counts those that were trained on
        done = max(fetcher.length - left, counts.ready if limited else 0)
        counts.ready = counts.started = counts.processed = counts.completed = done
        fetcher.fetched, fetcher.done = done, done >= fetcher.length


class SamplerCallback(_Callback):
    """Makes Lightning's `Trainer` exact with gpusample's samplers, in gpusample's, torch's or torchdata's loader.

    The samplers get the strategy's data-parallel ranks. Every checkpoint has their states, and a run resumes at its
    next batch from any, also after `max_steps`, `max_time` or `should_stop`. A `skip`, a `seek` or a `reweight` works
    as in a plain loop. The shorter of several loaders has a new order in each cycle. `predict` gives each item once.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(accelerator="cpu", callbacks=[SamplerCallback()], logger=False)
    """

    def __init__(self) -> None:
        self._epoch: int | None = None  # that of the last batch trained on
        self._saved: dict[str, Any] | None = None  # what a checkpoint says of the loaders, until they are loaded
        self._within = False  # whether the coming epoch is one that a checkpoint was saved in
        self._feeds: list[_TrainingLoader] = []
        self._stateless: set[int] = set()  # the ids of the loaders that stand in for torch's
        self._sizes: dict[int, int] = {}  # by a schedule's id, its size when Lightning last counted its batches
        self._undo: list[Callable[[], Any]] = []

    def _set(self, holder: Any, name: str, value: Any) -> None:
        """Until the trainer has finished."""
        self._undo.append(functools.partial(setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def _wrap(self, holder: Any, name: str, wrapper: Callable[..., Any], trainer: Any) -> None:
        self._set(holder, name, functools.partial(wrapper, trainer, getattr(holder, name)))

    def _take_on(self, trainer: Any, process: Callable[[Any], Any], loader: Any) -> Any:
        if schedule := schedule_in(loader):
            _adopt(schedule, trainer.strategy)
            self._set(watch_of(schedule), "integrated", True)
            if trainer.predicting:
                self._set(schedule, "pad", False)
                self._set(schedule, "drop_last", False)
            elif trainer.training:
                self._set(schedule.progress, "paused", True)
                given, loader, self._sizes[id(schedule)] = loader, as_ours(loader), schedule.coming_order().bound
                self._stateless |= set() if is_stateful(given) else {id(loader)}
        return process(loader)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning has no hook for a loader before it takes its length, nor for the time just before a fetch."""
        trainers.check_version(type(trainer.fit_loop).__module__.partition(".")[0])
        self._wrap(trainer.strategy, "process_dataloader", self._take_on, trainer)
        self._wrap(trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch, trainer)
        self._wrap(trainer.fit_loop.epoch_loop, "advance", self._take_step, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        while self._undo:
            self._undo.pop()()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = self._saved.get("samplers") if self._saved else {feed.number: feed.state() for feed in self._feeds}
        checkpoint["gpusample"] = {"epoch": self._epoch, "samplers": states}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        loaders = loop["state_dict"].pop("combined_loader", [])  # which Lightning loads too early, or not at all
        epochs = [state["epoch"] for state in loaders if tuple(state) == KEYS]
        self._saved = {"epoch": min(epochs, default=None), "loaders": loaders} | checkpoint.get("gpusample", {})
        self._epoch = self._saved["epoch"]
        if self._epoch is not None:
            _correct(loop, self._epoch)

    def _meet(self, trainer: Any) -> None:
        """A sampler that is new to this run goes on from its forerunner, or else starts at Lightning's epoch."""
        known, self._feeds = {feed.number: feed for feed in self._feeds}, list(_feeds(trainer))
        for feed in self._feeds:
            if (old := known.get(feed.number)) is None:
                feed.start_at(trainer.current_epoch * feed.cycles)
            elif old.schedule is not feed.schedule:
                feed.succeed(old)

    def _resume(self, trainer: Any, saved: dict[str, Any]) -> None:
        loaders, progress = trainer.fit_loop._combined_loader.flattened, trainer.fit_loop.epoch_progress.current
        epoch, batches = progress.processed, trainer.fit_loop.epoch_loop.batch_progress
        self._within = within = epoch < progress.started if self._epoch is None else epoch == self._epoch
        stateful = [number for number, loader in enumerate(loaders) if is_stateful(loader)]
        if len(stateful) != len(saved["loaders"]):
            stateful = [number for number in stateful if id(loaders[number]) not in self._stateless]
        own = dict(zip(stateful, saved["loaders"], strict=True)) if len(stateful) == len(saved["loaders"]) else {}
        for number, state in own.items() if within else ():
            if not isinstance(loaders[number], SharesState):
                loaders[number].load_state_dict(state)
        for feed in self._feeds:
            feed.schedule.progress.restart(Plan(feed.schedule.progress.track.plan.succession))  # with no `set_epoch`
            exact = (saved.get("samplers") or {}).get(feed.number)
            if state := exact or _sampler_state(own.get(feed.number)):
                feed.resume(state, bool(trainer.reload_dataloaders_every_n_epochs) and not within)
            if not (exact or (state and within and not batches.is_last_batch)):
                last = len(feed.loader) if within and batches.is_last_batch else None  # early, under a limit
                feed.count_to(epoch, last or batches.current.processed * within)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        saved, self._saved = self._saved, None
        self._feeds = self._feeds if trainer.global_step and not saved else []  # a second fit goes on
        self._meet(trainer)
        if not self._feeds:
            callers.warn("gpusample's SamplerCallback does nothing, since no training loader has a gpusample sampler")
        for feed in self._feeds:
            self._set(feed.schedule.progress, "paused", True)
        if saved:
            self._resume(trainer, saved)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._meet(trainer)

    def _pause(self, paused: bool) -> None:
        for feed in self._feeds:
            feed.schedule.progress.paused = paused

    def _start_epoch(self, trainer: Any, stock: Callable[[Any], None], fetcher: Any) -> None:
        """Each sampler goes on from its state. Only a `set_epoch` with another number than Lightning's is heeded."""
        combined, within, self._within = trainer.fit_loop._combined_loader, self._within, False
        self._pause(False)
        for feed in () if within else self._feeds:
            go_on(feed.schedule)
            if (asked := feed.schedule.progress.unheeded) not in (None, trainer.current_epoch):
                feed.schedule.progress.set_epoch(asked)
                go_on(feed.schedule)
            if planned := self._sizes.get(id(feed.schedule)):
                refuse_growth(feed.schedule, planned, "Pass reload_dataloaders_every_n_epochs=1")
        early = combined._iterator  # Lightning may have made it before the states were loaded
        stock(fetcher)
        for number, loader in enumerate(combined.flattened) if combined._iterator is early else ():
            if not isinstance(loader, SharesState) and (schedule_in(loader) or (within and is_stateful(loader))):
                early.iterators[number] = iter(loader)

    def _take_step(self, trainer: Any, stock: Callable[[Any], None], fetcher: Any) -> None:
        alone = len(trainer.fit_loop._combined_loader.flattened) == 1 and fetcher.length
        for feed in self._feeds if alone else ():
            if feed.schedule.progress.track.resumes:
                _follow(feed, trainer.fit_loop.epoch_loop.batch_progress.current, fetcher)
        self._pause(False)
        try:
            stock(fetcher)
        finally:
            self._pause(True)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        self._epoch = trainer.current_epoch
        if not hasattr(trainer.fit_loop._data_fetcher, "_batch"):  # or training_step does its own fetching
            self._pause(True)
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for feed in self._feeds if trainer.is_last_batch else ():  # which comes early under limit_train_batches
            end_epoch(feed.schedule)


def setup_loader(fabric: Any, loader: Any) -> PlacedLoader:
    """Use in place of `fabric.setup_dataloaders(loader)`, which hides the state and sets the epoch from its own count.

    Args:
        fabric: A launched `Fabric`. The loader gets its data-parallel ranks.
        loader: A gpusample `DataLoader` or `TensorLoader`, or torch's or torchdata's loader with a gpusample sampler.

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
    _adopt(schedule_of(placed), fabric.strategy)
    return placed
