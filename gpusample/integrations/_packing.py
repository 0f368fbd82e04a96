"""What a Hugging Face trainer needs to train and evaluate on packed documents."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset, Subset, default_collate
from transformers.trainer_utils import has_length

from ..basics import generators
from ..loaders import separation
from ..loaders.boundaries import BOUNDARIES, Collator, collate_packed, separate_of
from ..loaders.documents import IGNORED
from ..loaders.packed import PackedDataset, sampler_for
from .accelerate import data_parallel

_OPTIONAL = frozenset({*BOUNDARIES, "position_ids", "use_cache"})  # what a model is given only if it can take it


class _Packed(dict[str, Any]):
    """A batch of packed sequences. Trainers keep its type as they move it."""


class _Separate(_Packed):
    """One whose documents must be kept apart."""


def _label_count(*rows: Any) -> int:
    return sum(int(torch.as_tensor(row["labels"]).ne(IGNORED).sum()) for row in rows if "labels" in row)


class TrainersCollator(Collator):
    """Packed samples lose their unused fields, and then go to `collate`."""

    collate: Callable[[Any], Any]
    parameters: tuple[set[str], bool] | None  # the model's, unless all fields are to be kept

    def _used(self, sample: Any, separate: bool) -> Any:
        """A model that takes any name gets every field that has a value for each token."""
        if self.parameters is None:
            return sample
        (names, takes_any), per_token = self.parameters, np.shape(sample["position_ids"])
        names = names | ({"labels", "position_ids"} if separate else {"labels"})
        return {k: v for k, v in sample.items() if k in names or (takes_any and np.shape(v) == per_token)}

    def _packed(self, samples: Any, separate: bool) -> Any:
        batch = self.collate([self._used(sample, separate) for sample in samples])
        may_relabel = self.collate is not collate_packed and "labels" in samples[0]
        if may_relabel and _label_count(batch) > _label_count(*samples):
            raise ValueError(
                "data_collator makes labels of its own, which put packed prompts, padding or first tokens in the loss. "
                "Leave it out, or let it keep each -100 of the samples' labels"
            )
        return _Separate(batch) if separate else _Packed(batch)


def _is_ready(dataset: Any) -> bool:
    """Whether it holds packed samples. Those that were converted have lost their mark, but their positions restart."""
    stored = isinstance(dataset, list) or "position_ids" in (getattr(dataset, "column_names", None) or ())
    for sample in itertools.islice(dataset, 64) if stored else ():
        if not separate_of(sample, True) or "attention_mask" in sample or np.ndim(sample["position_ids"]) != 1:
            return False
        if separate_of(sample, False) or 0 in sample["position_ids"][1:]:
            return True
    return False


def _is_packed(dataset: Any) -> bool:
    return isinstance(dataset, PackedDataset) or _is_ready(dataset)


def _fitted(batch: Mapping[str, Any], left_out: frozenset[str], one_row: bool) -> dict[str, Any]:
    inputs = {name: value for name, value in {**batch, "use_cache": False}.items() if name not in left_out}
    rows = [name for name, value in inputs.items() if getattr(value, "shape", ())[:2] == batch["input_ids"].shape]
    return inputs | {name: inputs[name].flatten(0, 1)[None] for name in rows if one_row}


def _probe(dataset: Any, index: Any, collator: Callable[[Any], Any]) -> Any:
    """The check's batch as a loader would make it, with any further fields of one of its samples."""
    with generators.borrowed():
        sample = {} if isinstance(dataset, IterableDataset) else dataset[index]
        positions, places = sample.get("position_ids", torch.empty(0)), torch.arange(separation.LENGTH)
        per_token = [name for name, value in sample.items() if np.shape(value)[:1] == (len(positions),)]
        cut = {name: torch.as_tensor(sample[name])[places % len(positions)] for name in per_token}
        rows: list[Any] = [cut | row for row in separation.probe()]
        if type(positions) is list:
            rows = [{name: value.tolist() for name, value in row.items()} for row in rows]
        return collator([{**sample, **row} for row in rows])


class PackingMixin:
    """Overrides those methods of the trainer, and of TRL's, that make, prepare and score a batch."""

    args: Any
    accelerator: Any
    data_collator: Any
    model: Any
    _fit: Callable[[Any], dict[str, Any]] | None = None  # turns a batch into what keeps this model's documents apart
    _stand_in: Any = None

    def __init__(self, packing: bool, *args: Any, **kwargs: Any) -> None:
        names = list(inspect.signature(super().__init__).parameters)[: len(args)]
        given = dict(zip(names, args, strict=False)) | kwargs
        sft = isinstance(self, getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", ()))
        if sft and (packing or _is_packed(given.get("train_dataset"))):  # it takes only a Hugging Face dataset
            row: dict[str, Any] = {"input_ids": [0, 0], "labels": [0, 0]}
            if not given.get("formatting_func"):  # TRL then leaves prompts out of any other dataset's loss too
                row |= {"prompt": "", "completion": ""}
            self._stand_in = sys.modules["datasets"].Dataset.from_list([row])
            args = tuple(self._stand_in if one is given["train_dataset"] else one for one in args[:4]) + args[4:]
            kwargs |= {"train_dataset": self._stand_in} if "train_dataset" in kwargs else {}
        super().__init__(*args, **kwargs)
        if self._stand_in is not None:
            self.train_dataset = given["train_dataset"]
        self._trainers_collator = self.data_collator if given.get("data_collator") is None else None
        self._probes: dict[bool, Callable[[], Any]] = {}  # for training, and for evaluation
        self._losses: list[torch.Tensor] = []  # each evaluated batch's summed loss, and its number of labels

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        ready = _is_packed(dataset) or dataset is self._stand_in
        return dataset if ready else super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        unpacked = {name: dataset for name, dataset in datasets.items() if not _is_packed(dataset)}
        super()._reject_skip_prepare_without_labels(unpacked, *args)  # type: ignore[misc]

    def _get_collator_with_removed_columns(self, given: Any, *args: Any, **kwargs: Any) -> TrainersCollator:
        """A collator that only pads, or that the trainer chose, is not meant for packed samples."""
        collator = TrainersCollator(False, super()._get_collator_with_removed_columns(given, *args, **kwargs))  # type: ignore[misc]
        stock = given is self._trainers_collator or type(given) is transformers.DataCollatorWithPadding
        collator.collate = collate_packed if stock else given
        collator.parameters = separation.parameters_of(self.model) if self.args.remove_unused_columns else None
        return collator

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        ready = _is_ready(dataset) or self.data_collator is collate_packed
        if ready and has_length(dataset) and hasattr(dataset, "column_names"):
            dataset = Subset(dataset, range(len(dataset)))  # or the trainer would remove its positions
        elif isinstance(dataset, PackedDataset) and not is_training:
            dataset = Subset(dataset, list(sampler_for(dataset, shuffle=False, num_replicas=1)))
        loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)  # type: ignore[misc]
        self._will_read(dataset, 0, collator := loader.collate_fn, is_training)
        if isinstance(collator, TrainersCollator):
            collator.packing = ready
            parts = getattr(getattr(self.accelerator, "parallelism_config", None), "sp_size", 1)
            if collator.collate is collate_packed and (isinstance(loader, DataLoaderDispatcher) or parts > 1):
                collator.collate = default_collate  # those cut each field of a batch up, which boundaries cannot be
        return loader

    def _will_read(self, dataset: Any, index: Any, collator: Callable[[Any], Any], training: bool) -> None:
        """The model is checked at its first packed batch, by when the trainer has placed and sharded it."""
        self._probes[training] = functools.partial(_probe, dataset, index, collator)
        if training or not self.is_in_train:  # type: ignore[attr-defined]
            self._fit = None

    def _find_fit(self) -> Callable[[Any], dict[str, Any]]:
        """The first way to give the model a batch in which it keeps documents apart."""
        model, (names, takes_any) = self.model, separation.parameters_of(self.model)
        make = self._probes.get(model.training) or self._probes[not model.training]
        unknown = frozenset() if takes_any else _OPTIONAL - names
        ways = [(unknown | set(more), one_row) for more in ((), BOUNDARIES) for one_row in (False, True)]

        causes = []
        for left_out, one_row in ways[2:3] if self.args.n_gpu > 1 else ways:  # DataParallel deals the rows out
            fit = functools.partial(_fitted, left_out=left_out, one_row=one_row)
            try:
                separation.measure(model, lambda: fit(self._prepare_input(make())))  # type: ignore[attr-defined]  # noqa: B023
                return fit
            except Exception as cause:  # some layers raise at boundaries that they cannot keep
                causes.append(cause)
        own = "attention_mask" in (batch := make()) or "cu_seq_lens_q" not in batch
        way = "A data_collator or a dataset must keep position_ids, and add no attention_mask. " * own
        raise ValueError(
            f"gpusample cannot make this {type(model).__name__} keep packed documents apart: {causes[0]!s:.300}. "
            f"{way}{separation.WAY_OUT}"
        ) from causes[0]

    def _prepare_inputs(self, inputs: Any) -> Any:
        if isinstance(inputs, _Separate):
            self._fit = self._fit or self._find_fit()
            inputs = self._fit(inputs)
        return super()._prepare_inputs(inputs)  # type: ignore[misc]

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Score a batch as the trainer does, and count a packed one's labels. The results have the batch's own rows."""
        step = functools.partial(super().prediction_step, model)  # type: ignore[misc]
        if not isinstance(inputs, _Packed) or "labels" not in inputs:
            return step(inputs, *args, **kwargs)
        labels, loop = inputs["labels"].clone(), self.accelerator.gradient_state
        if loop.end_of_dataloader and loop.remainder > 0:  # Accelerate fills the ranks' last batches with repeats
            labels[max(0, loop.remainder - data_parallel(self.accelerator)[0] * len(labels)) :] = IGNORED
        shared, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            loss, *others = step(type(inputs)(inputs, labels=labels), *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = shared
        if loss is not None:
            count = (labels != IGNORED).sum().to(loss.device)
            self._losses.append(torch.stack([loss.float().where(count > 0, 0) * count, count]))

        def in_rows(value: torch.Tensor) -> torch.Tensor:
            return value[0].unflatten(0, labels.shape) if value.shape[:2] == (1, labels.numel()) else value

        return loss, *recursively_apply(in_rows, others)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate as the trainer does. Packed rows differ in their labels, so the loss is a mean over labels."""
        self._losses = []
        result = super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        if self._losses:
            total, count = self.accelerator.reduce(torch.stack(self._losses).sum(0))
            result.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = float(total / count)
        return result
