"""The Hugging Face Trainer, and the trainers built on it, on a gpusample loader."""

import math
import sys
from pathlib import Path
from typing import Any

import transformers
from accelerate import skip_first_batches
from torch.utils.data import IterableDataset
from transformers.trainer_callback import ExportableState

from ..basics import callers
from ..diagnostics.loops import watch_of
from ..diagnostics.trainers import check_version
from ..loaders.data import DataLoader
from ..loaders.packed import PackedDataset, sampler_for
from ..reading.plan import FINISHED
from ..reading.schedule import Schedule, schedule_of
from ..reading.state import OtherSequence, fields, has_grown
from ..samplers.base import Sampler
from ._packing import PackingMixin, TrainersCollator
from ._shared import adopt_ranks, end_epoch, go_on, refuse_growth, settings_of
from ._trainers_order import TrainersOrder
from .accelerate import data_parallel, split_batch

__all__ = ["Trainer", "TrainerMixin"]


def _ours(loader: Any) -> DataLoader[Any]:
    """DeepSpeed's sequence parallelism wraps the loader, and so does XLA."""
    for candidate in (loader, *getattr(loader, "__dict__", {}).values()):
        if isinstance(candidate, DataLoader):
            return candidate
    raise TypeError(
        f"this trainer trains on a {type(loader).__name__}, not on the one that gpusample builds. Pass train_sampler= "
        "instead of overriding get_train_dataloader, or make gpusample's the first base: Mine(TrainerMixin, Other)"
    )


def _first_item(schedule: Schedule) -> Any:
    """That of a sampler whose items are batches or packed sequences, and else None."""
    shard = schedule.shard(schedule.current()._replace(position=0)) if schedule.order.numbered else None
    return next(iter(shard.items(0, 1, schedule.target(shard.order)))) if shard and shard.count != 0 else None


class _Step(int):
    """A checkpoint's global step, from which the Trainer works out its epoch and its place in that by `//` and `%`.

    That assumes that no epoch was cut short, as by a skip. This answers from the count of epochs that was saved.
    """

    epochs: float

    def __floordiv__(self, steps_an_epoch: int) -> int:
        return int(self.epochs)

    def __mod__(self, steps_an_epoch: int) -> int:
        return int(self.epochs % 1 * steps_an_epoch + 1e-3)


class GpusampleState(transformers.TrainerCallback, ExportableState):
    """Keeps the loader's state in a checkpoint's trainer_state.json, under this class's name."""

    loader: DataLoader[Any] | None = None
    wrapper: Any = None
    global_batch = 0
    epochs: int | None = None  # the number that the Trainer had planned, if it has been allowed more
    fewer_steps = 0  # by which the earlier epochs, on a smaller dataset, were shorter than they would be now

    def state(self) -> dict[str, Any]:
        saved = {} if self.loader is None else {"sampler": self.loader.state_dict(), "global_batch": self.global_batch}
        saved |= {"fewer_steps": self.fewer_steps} if self.fewer_steps else {}
        if getattr(self.wrapper, "micro_batches", None):  # DeepSpeed has read them, and not yet handed them on
            saved["unfinished"] = True
        return {"args": {}, "attributes": {}, **saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        state.global_step, state.num_train_epochs = int(state.global_step), self.epochs or state.num_train_epochs
        if isinstance(getattr(train_dataloader, "dataset", None), IterableDataset):
            return
        self.wrapper, self.loader = train_dataloader, (loader := _ours(train_dataloader))
        world = schedule_of(loader).ranks.resolve()[1]
        self.global_batch = (loader.batch_size or 1) * world * args.gradient_accumulation_steps
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if state.global_step and not args.ignore_data_skip:
            self._resume(loader, saved)
        else:
            loader.set_epoch(int(state.epoch or 0))
        watch_of(loader).integrated, self._size = True, schedule_of(loader).coming_order().bound
        self.pause(True)

    def pause(self, paused: bool) -> None:
        if self.loader is not None:
            schedule_of(self.loader).progress.paused = paused

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self.loader is not None:
            go_on(schedule_of(self.loader))
            refuse_growth(schedule_of(self.loader), self._size, "Save at each epoch's end, and resume from there")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """An epoch that the Trainer or the sampler ends early ends for both."""
        if self.loader is not None and not getattr(self.wrapper, "micro_batches", None):
            if control.should_epoch_stop:
                end_epoch(schedule_of(self.loader))
            if schedule_of(self.loader).progress.now().point.position == FINISHED:
                control.should_epoch_stop, state.epoch = True, float(math.ceil(state.epoch or 0))

    on_epoch_end = on_step_end

    def _resume(self, loader: DataLoader[Any], saved: dict[str, Any]) -> None:
        if "sampler" not in saved or "unfinished" in saved:
            cause = (
                "was saved between two of DeepSpeed's sequence-parallel parts of a batch, where gpusample cannot resume"
                if "sampler" in saved
                else "was trained in another order, without gpusample"
            )
            raise ValueError(
                f"this checkpoint {cause}: pass ignore_data_skip=True to go on from the start of its epoch"
            )
        try:
            loader.load_state_dict(saved["sampler"])
        except OtherSequence as error:
            if "kind" in error.fields and fields(saved["sampler"]["order"])["kind"] == "shuffle":
                error.add_note("To go on with its shuffle, pass train_sampler=gpusample.RandomSampler(dataset, seed=0)")
            if "batches" in error.fields:
                error.add_note("Batches by length need the same batch size on a rank, and ranks * accumulation")
            raise
        if saved["global_batch"] != self.global_batch:
            raise ValueError(
                f"the checkpoint has {saved['global_batch']} {'samples' if loader.batch_size else 'batches'} a step "
                f"and this run has {self.global_batch}. The Trainer counts steps, so keep ranks * batch size * "
                "gradient_accumulation_steps the same"
            )


class TrainerMixin(PackingMixin):
    """Makes a subclass of the Hugging Face `Trainer`, such as TRL's `SFTTrainer`, resume exactly and at once.

    It must be the first base. The trainer's own sampler or batch sampler is kept, through `CustomSampler`. A model
    that gets packed documents is made to keep them apart, or else refused.

    Args:
        args: Those of the trainer.
        train_sampler: Any gpusample sampler, in place of the trainer's own.
        kwargs: Those of the trainer.

    Example:
        >>> import transformers
        >>> class Resumable(TrainerMixin, transformers.Seq2SeqTrainer):
        ...     pass
    """

    state: Any
    train_dataset: Any
    _checkpoint: Any = None  # the TrainerState that this run resumes from

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"gpusample's TrainerMixin would do nothing in {cls.__name__}: make it the first base")

    def __init__(self, *args: Any, train_sampler: Sampler | None = None, **kwargs: Any) -> None:
        check_version("transformers")
        packing = train_sampler is not None and schedule_of(train_sampler).order.sequence_length is not None
        super().__init__(packing, *args, **kwargs)
        self.train_sampler = train_sampler
        self._gpusample = GpusampleState()
        self.add_callback(self._gpusample)  # type: ignore[attr-defined]

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("resume_from_checkpoint")
        path = Path(folder or "", transformers.trainer.TRAINER_STATE_NAME)
        self._checkpoint = transformers.TrainerState.load_from_json(path) if folder and path.exists() else None
        try:
            return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._gpusample.pause(False)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> tuple[Any, ...]:
        """Plan the run as the trainer does, but let `max_steps` alone end it, since a skip makes an epoch shorter."""
        epochs, steps_an_epoch, *others, steps = super().set_initial_training_values(args, dataloader, *rest)  # type: ignore[misc]
        self._counts_epochs = epochs < sys.maxsize and not isinstance(self.train_dataset, IterableDataset)
        self._gpusample.epochs = epochs
        self._gpusample.fewer_steps = self._fewer_steps(dataloader, steps_an_epoch) if args.max_steps <= 0 else 0
        most = sys.maxsize if self._counts_epochs and args.max_steps > 0 else epochs
        return most, steps_an_epoch, *others, steps - self._gpusample.fewer_steps

    def _fewer_steps(self, loader: Any, steps_an_epoch: int) -> int:
        """After the dataset has grown, the run's steps are those that were done and those that are left."""
        state = self._checkpoint
        saved = state.stateful_callbacks.get(GpusampleState.__name__, {}) if state and self._counts_epochs else {}
        if (
            "sampler" in saved
            and not state.epoch % 1
            and has_grown(fields(saved["sampler"]["order"]), fields(_ours(loader).state_dict()["order"]))
        ):
            return int(state.epoch) * steps_an_epoch - state.global_step
        return saved.get("fewer_steps", 0)

    def _load_callback_state(self) -> None:
        super()._load_callback_state()  # type: ignore[misc]
        handler = self.callback_handler  # type: ignore[attr-defined]
        handler.callbacks = [self._gpusample if isinstance(one, GpusampleState) else one for one in handler.callbacks]
        if self._counts_epochs and self.state.epoch:
            self.state.global_step = _Step(self.state.global_step)
            self.state.global_step.epochs = self.state.epoch

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Fetch a step's batches. Any other loop over the loader, such as a callback's, does not move its state."""
        self._gpusample.pause(False)
        fetched = super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]
        self._gpusample.pause(True)
        return fetched

    def get_train_dataloader(self) -> DataLoader[Any]:
        """A gpusample loader with the settings of the trainer's own, which is kept for an `IterableDataset`."""
        theirs, args, sampler = super().get_train_dataloader(), self.args, self.train_sampler  # type: ignore[misc]
        if isinstance(self.train_dataset, IterableDataset) and sampler is None:
            return theirs
        if isinstance(self.train_dataset, IterableDataset):
            raise TypeError("train_dataset is an IterableDataset, which has no indices for train_sampler to choose")
        stock, (rank, world) = TrainersOrder(theirs), data_parallel(self.accelerator)
        size = split_batch(stock.batch_size, world) if self.accelerator.split_batches else stock.batch_size
        if sampler is None and (stock.shards or world) < world:  # the trainer has turned Accelerate's sharding off
            raise ValueError(
                f"this trainer's {stock.name} shards itself, and gpusample would shard it again. Choose another "
                "train_sampling_strategy, or pass train_sampler=gpusample.GroupedBatchSampler.by_length(...)"
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        if sampler is None and isinstance(theirs.dataset, PackedDataset) and stock.is_plain:
            sampler = sampler_for(theirs.dataset, shuffle=stock.shuffles, seed=seed, drop_last=stock.drop_last)
        elif sampler is None:
            sampler = stock.matched(seed, size, world * args.gradient_accumulation_steps)
        elif not stock.is_plain:
            callers.warn(f"gpusample's train_sampler replaces this trainer's {stock.name}. Leave it out to keep that")
        adopt_ranks(schedule := schedule_of(sampler), rank, world, self.accelerator.num_processes)
        if schedule.ranks.resolve()[1] * schedule.presharded.step < world:
            callers.warn("ranks will train on the same samples: leave num_replicas out of this gpusample sampler")
        settings, first = settings_of(theirs), _first_item(schedule)
        if schedule.order.sequence_length and isinstance(collator := theirs.collate_fn, TrainersCollator):
            collator.packing = True
            self._will_read(theirs.dataset, first, collator, True)
        if isinstance(first, list):
            schedule.drop_last |= stock.drop_last
            return DataLoader(theirs.dataset, batch_sampler=sampler, **settings)
        return DataLoader(theirs.dataset, size, sampler=sampler, drop_last=stock.drop_last, **settings)

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        """Skip nothing on a resume, since the loader's state is already loaded."""
        stream = isinstance(self.train_dataset, IterableDataset)
        return skip_first_batches(dataloader, num_batches) if stream else dataloader


class Trainer(TrainerMixin, transformers.Trainer):
    """The Hugging Face `Trainer`, resuming exactly and at once.

    Args:
        args: Those of `transformers.Trainer`.
        train_sampler: Any gpusample sampler. By default the Trainer's own order, seeded by `data_seed` or `seed`.
        kwargs: Those of `transformers.Trainer`.

    Example:
        >>> import transformers
        >>> arguments = transformers.TrainingArguments("run", data_seed=7, use_cpu=True, report_to="none")
        >>> trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=[{"input": [0.0]}] * 20)
        >>> trainer.get_train_dataloader().sampler
        <RandomSampler shuffle size=20 num_samples=20 seed=7 epoch=0>
    """
