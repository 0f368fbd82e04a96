"""The Hugging Face Trainer on a gpusample loader."""

from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from ..loaders.data import DataLoader
from ..samplers.base import Sampler
from ..samplers.uniform import RandomSampler

__all__ = ["Trainer"]

_LOADER_SETTINGS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "worker_init_fn",
)


class GpusampleState(transformers.TrainerCallback, ExportableState):
    """Keeps the loader's state in a checkpoint's trainer_state.json, under this class's name."""

    loader: DataLoader[Any] | None = None
    global_batch = 0

    def state(self) -> dict[str, Any]:
        saved = {} if self.loader is None else {"sampler": self.loader.state_dict(), "global_batch": self.global_batch}
        return {"args": {}, "attributes": {}, **saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self.loader = loader = train_dataloader
        self.global_batch = loader.batch_size * loader.sampler.num_replicas * args.gradient_accumulation_steps
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if not state.global_step or args.ignore_data_skip:
            return
        if "sampler" not in saved:
            raise ValueError(
                "this checkpoint was trained in another order, without gpusample: "
                "pass ignore_data_skip=True to go on from the start of its epoch"
            )
        if saved["global_batch"] != self.global_batch:
            raise ValueError(
                f"the checkpoint has {saved['global_batch']} samples a step and this run has {self.global_batch}. The "
                "Trainer counts steps, so keep ranks * batch size * gradient_accumulation_steps the same"
            )
        loader.load_state_dict(saved["sampler"])


class Trainer(transformers.Trainer):
    """The Hugging Face `Trainer`, resuming exactly and at once.

    Args:
        args: Those of `transformers.Trainer`.
        train_sampler: Any gpusample sampler. By default, a shuffle seeded by `data_seed`, or else by `seed`.
        kwargs: Those of `transformers.Trainer`.

    Example:
        >>> import transformers
        >>> arguments = transformers.TrainingArguments("run", data_seed=7, use_cpu=True, report_to="none")
        >>> trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=[{"input": [0.0]}] * 20)
        >>> trainer.get_train_dataloader().sampler
        <RandomSampler shuffle size=20 num_samples=20 seed=7 epoch=0>
    """

    def __init__(self, *args: Any, train_sampler: Sampler | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.train_sampler = train_sampler
        self.add_callback(GpusampleState())

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Build the loader to train on.

        Returns:
            A gpusample loader with the settings of the one that the stock Trainer would use.
        """
        stock, args, sampler = super().get_train_dataloader(), self.args, self.train_sampler
        if sampler is None:
            strategy = getattr(args, "train_sampling_strategy", "random")
            if strategy not in ("random", "sequential"):
                raise ValueError(f"train_sampling_strategy must be 'random' or 'sequential', got {strategy!r}")
            shard = stock.batch_sampler  # Accelerate has worked out which ranks read the same data
            sampler = RandomSampler(
                stock.dataset,
                shuffle=strategy == "random",
                seed=args.seed if args.data_seed is None else args.data_seed,
                rank=getattr(shard, "process_index", None),
                num_replicas=getattr(shard, "num_processes", None),
                drop_last=args.dataloader_drop_last,
            )
        settings = {name: getattr(stock, name) for name in _LOADER_SETTINGS}
        return DataLoader(
            stock.dataset, self._train_batch_size, sampler=sampler, drop_last=args.dataloader_drop_last, **settings
        )

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        """Skip nothing on a resume, since the loader's state is already loaded.

        Args:
            dataloader: The loader to train on.
            num_batches: The batches that the stock Trainer would skip.

        Returns:
            The same loader.
        """
        return dataloader
