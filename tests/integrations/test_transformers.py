"""The Hugging Face Trainer and its kin in one process, resumed from every checkpoint that they write."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import gpusample as gs
from gpusample.diagnostics.trainers import OLDEST

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("gpusample.integrations.transformers")
Trainer, TrainerMixin = integration.Trainer, integration.TrainerMixin

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*gpusample")]

QUIET = {"save_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, index):
        self.seen.append(index.tolist())
        return {"loss": self.weight.sum()}


def train(folder, checkpoint=None, size=11, sampler=None, kind=Trainer, **changes):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3} | changes
    arguments = transformers.TrainingArguments(str(folder), **QUIET, **settings)
    model, extra = Recorder(), {"train_sampler": sampler} if sampler else {}
    kind(model, arguments, train_dataset=[{"index": i} for i in range(size)], **extra).train(
        checkpoint and str(checkpoint)
    )
    return model.seen


@pytest.mark.parametrize("endless", [False, True])
def test_the_trainer_resumes_from_every_checkpoint(tmp_path, endless):
    def sampler(seed):
        return gs.MixtureSampler([8, 3], [1, 1], num_samples=12, seed=seed, endless=endless)

    whole = train(tmp_path, sampler=sampler(1), max_steps=9)
    assert (
        whole == gs.MixtureSampler([8, 3], [1, 1], num_samples=12, seed=1, epoch_size=36).indices().view(-1, 2).tolist()
    )
    for step in range(1, 9):
        options = {"max_steps": 9, "restore_callback_states_from_checkpoint": step % 2 == 0}
        assert (
            train(tmp_path / "later", tmp_path / f"checkpoint-{step}", sampler=sampler(2), **options)
            == whole[2 * step :]
        )


def test_dataloader_drop_last_reaches_a_sampler_of_batches(tmp_path):
    sampler = gs.GroupedBatchSampler([0] * 11, 2, seed=0, rank=0, num_replicas=4)
    assert len(sampler) == 2
    train(tmp_path, sampler=sampler, dataloader_drop_last=True, max_steps=1)
    assert len(sampler) == 1


def test_a_resume_with_other_batches_says_what_must_stay(tmp_path):
    train(tmp_path, sampler=gs.GroupedBatchSampler([0] * 11, 2, seed=0), max_steps=1)
    with pytest.raises(ValueError, match="need the same batch size on a rank"):
        train(tmp_path, tmp_path / "checkpoint-1", sampler=gs.GroupedBatchSampler([0] * 11, 3, seed=0))


def test_the_trainer_refuses_a_resume_that_cannot_be_exact(tmp_path):
    train(tmp_path / "ours")
    with pytest.raises(ValueError, match="4 samples a step and this run has 6"):
        train(tmp_path, tmp_path / "ours/checkpoint-1", gradient_accumulation_steps=3)
    with pytest.raises(ValueError, match="size is 11 in the state but 12"):
        train(tmp_path, tmp_path / "ours/checkpoint-1", size=12)
    train(tmp_path / "stock", kind=transformers.Trainer)
    with pytest.raises(ValueError, match="ignore_data_skip"):
        train(tmp_path, tmp_path / "stock/checkpoint-1")
    assert (
        train(tmp_path, tmp_path / "stock/checkpoint-4", ignore_data_skip=True)[0]
        == gs.Permutation(11, 42, epoch=1)[:2].tolist()
    )


def test_group_by_length_makes_batches_of_like_lengths_and_resumes(tmp_path):
    def run(folder, checkpoint=None):
        new = "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__
        options = {"train_sampling_strategy": "group_by_length"} if new else {"group_by_length": True}
        options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
        arguments, model = (
            transformers.TrainingArguments(str(folder), num_train_epochs=2, **QUIET, **options),
            Recorder(),
        )
        rows = [{"index": i, "input_ids": [0] * length} for i, length in enumerate(lengths)]
        trainer = Trainer(
            model, arguments, lambda batch: {"index": torch.tensor([row["index"] for row in batch])}, rows
        )
        trainer.train(checkpoint and str(checkpoint))
        return model.seen

    lengths = [1 + i * i % 23 for i in range(23)]
    whole, sampler = run(tmp_path), gs.GroupedBatchSampler.by_length(lengths, 3, together=2, seed=42)
    assert whole == [*sampler, *sampler]
    for step in (1, 4, 6):
        assert run(tmp_path / "later", tmp_path / f"checkpoint-{step}") == whole[2 * step :]


class OwnGenerator:
    """As TRL's sampler for GRPO: copies in consecutive rows, shuffled by a generator that is never seeded again."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(torch.randperm(11, generator=self.generator)[:5].repeat_interleave(2).tolist())


def with_sampler(make, *bases):
    return type("Mine", bases or (Trainer,), {"_get_train_sampler": lambda self, *_: make()})


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (OwnGenerator, lambda batch: batch[0] == batch[1]),
        (lambda: torch.utils.data.WeightedRandomSampler([0, 1] * 5 + [0], 10), lambda batch: batch[0] % 2),
        (lambda: gs.SubsetRandomSampler(range(1, 11), seed=3), lambda batch: 0 not in batch),
    ],
)
def test_a_trainers_own_sampler_is_kept_and_resumes(tmp_path, make, holds):
    whole = train(tmp_path, kind=with_sampler(make))
    assert len(whole) == 15 and all(map(holds, whole)) and whole[:5] != whole[5:10]
    for step, batches in [(1, 2), (3, 5), (5, 9)]:
        assert train(tmp_path / "later", tmp_path / f"checkpoint-{step}", kind=with_sampler(make)) == whole[batches:]


def test_a_checkpoint_of_the_shuffle_that_once_replaced_that_sampler_can_be_continued(tmp_path):
    whole, mine = train(tmp_path), with_sampler(OwnGenerator)
    with pytest.raises(ValueError, match=r"train_sampler=gpusample.RandomSampler\(dataset, seed=0\)"):
        train(tmp_path / "later", tmp_path / "checkpoint-1", kind=mine)
    with pytest.warns(UserWarning, match="replaces this trainer's OwnGenerator"):
        rest = train(tmp_path / "later", tmp_path / "checkpoint-1", kind=mine, sampler=gs.RandomSampler(11, seed=0))
    assert rest == whole[2:]


@pytest.mark.parametrize(("kind", "step"), [(gs.DataLoader, 4), (torch.utils.data.DataLoader, 3)])
def test_the_stock_trainer_replaying_epoch_0_warns(tmp_path, kind, step):
    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            return kind(self.train_dataset, 2, sampler=gs.RandomSampler(11, seed=1))

    whole = train(tmp_path, kind=Stock)
    with warnings.catch_warnings(record=True, action="always") as caught:
        rest = train(tmp_path / "later", tmp_path / f"checkpoint-{step}", kind=Stock)
    warned = any("replaying epoch 0" in str(warning.message) for warning in caught)
    assert warned == (rest != whole[2 * step :])  # older releases do reach gpusample's loader
    assert warned or kind is gs.DataLoader


def test_a_train_sampler_may_give_batches(tmp_path):
    batches = [[3], [1, 4, 5], [9, 2]]
    assert train(tmp_path, sampler=gs.CustomSampler(batches)) == batches * 3


def test_a_mixin_that_would_be_bypassed_is_refused(tmp_path):
    with pytest.raises(TypeError, match="first base"):
        type("Late", (transformers.Trainer, TrainerMixin), {})

    class Own(Trainer):
        def get_train_dataloader(self):
            return transformers.Trainer.get_train_dataloader(self)

    with pytest.raises(TypeError, match="first base"):
        train(tmp_path, kind=Own)


class SequenceParallel:
    """Stands for DeepSpeed's adapter: it hides the loader, and hands on each batch as two."""

    def __init__(self, dl):
        self.dl, self.iter, self.micro_batches = dl, iter(dl), []

    def __len__(self):
        return 2 * len(self.dl)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.micro_batches:
            if (batch := next(self.iter, None)) is None:
                self.iter = iter(self.dl)
                batch = next(self.iter)
            self.micro_batches = [{"index": part} for part in batch["index"].split(1)]
        return self.micro_batches.pop(0)


def test_a_loader_that_deepspeed_has_wrapped_resumes_or_is_refused(tmp_path):
    class Wrapped(Trainer):
        def get_train_dataloader(self):
            return SequenceParallel(super().get_train_dataloader())

    options = {"kind": Wrapped, "size": 6, "gradient_accumulation_steps": 1, "num_train_epochs": 2}
    whole = train(tmp_path, **options)
    assert train(tmp_path / "later", tmp_path / "checkpoint-8", **options) == whole[8:]
    with pytest.raises(ValueError, match="sequence-parallel"):
        train(tmp_path / "later", tmp_path / "checkpoint-3", **options)


def test_deepspeeds_tensor_parallel_ranks_are_known_before_its_mesh_is_made():
    from gpusample.integrations.accelerate import data_parallel

    plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})
    accelerator = SimpleNamespace(deepspeed_plugin=plugin, state=SimpleNamespace(), process_index=5, num_processes=8)
    assert data_parallel(accelerator) == (2, 4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"index": i} for i in range(20))


def test_an_iterable_dataset_trains_and_resumes_as_with_the_stock_trainer(tmp_path):
    def seen(checkpoint=None, **extra):
        arguments = transformers.TrainingArguments(str(tmp_path), **QUIET, per_device_train_batch_size=2, max_steps=3)
        Trainer(model := Recorder(), arguments, train_dataset=Stream(), **extra).train(checkpoint)
        return model.seen

    assert (seen(), seen(str(tmp_path / "checkpoint-2"))) == ([[0, 1], [2, 3], [4, 5]], [[4, 5]])
    with pytest.raises(TypeError, match="IterableDataset"):
        seen(train_sampler=gs.RandomSampler(20))


def test_a_strategy_that_shards_itself_is_refused(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(str(tmp_path), **QUIET, train_sampling_strategy="batch_rebalance")
    trainer = Trainer(Recorder(), arguments, train_dataset=[{"input_ids": [1]}] * 64)
    monkeypatch.setitem(vars(trainer.accelerator.state), "num_processes", 2)
    oldest = pytest.importorskip("accelerate").__version__ == OLDEST["accelerate"]  # which refuses it first
    with pytest.raises(ValueError, match="even_batches" if oldest else "BatchRebalanceSampler shards itself"):
        trainer.get_train_dataloader()


def test_a_run_goes_on_with_a_grown_dataset_and_its_schedule_ends_with_it(tmp_path):
    def run(size, epochs, step=None):
        arguments = transformers.TrainingArguments(
            str(tmp_path), **QUIET, per_device_train_batch_size=4, num_train_epochs=epochs
        )
        trainer = Trainer(model := Recorder(), arguments, train_dataset=[{"index": i} for i in range(size)])
        trainer.train(step and str(tmp_path / f"checkpoint-{step}"))
        assert trainer.state.global_step == trainer.state.max_steps and trainer.lr_scheduler.get_last_lr()[0] == 0
        return model.seen

    run(12, 1)
    expected = [batch.tolist() for epoch in (1, 2) for batch in gs.Permutation(22, 42, epoch=epoch)[:].split(4)]
    assert run(22, 3, 3) == expected and run(22, 3, 5) == expected[2:]
    with pytest.raises(ValueError, match="Finish that epoch on the first 12 items"):
        run(22, 3, 2)


def test_a_dataset_that_grows_during_a_run_is_refused(tmp_path):
    class Growing(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            rows.append({"index": 4})

    rows, arguments = [{"index": i} for i in range(4)], transformers.TrainingArguments(str(tmp_path), **QUIET)
    with pytest.raises(ValueError, match="grown from 4 to 5.*resume"):
        Trainer(Recorder(), arguments, train_dataset=rows, callbacks=[Growing()]).train()
