"""Lightning and the Hugging Face Trainer in one process, resumed from every checkpoint that they write."""

import pytest
import torch

import gpusample as gs

lightning, transformers = pytest.importorskip("lightning"), pytest.importorskip("transformers")
Trainer = pytest.importorskip("gpusample.integrations.transformers").Trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, index):
        self.seen.append(index.tolist())
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(
    "when", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}]
)
@pytest.mark.parametrize("options", [{}, {"epoch_size": 14}])
def test_lightning_resumes_from_every_checkpoint(tmp_path, when, options):
    def fit(folder, path=None):
        loader = gs.DataLoader(range(11), 3, sampler=gs.RandomSampler(11, seed=1, **options))
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, **quiet)
        trainer.fit(task := Recorder(), loader, gs.DataLoader(range(9), 2), ckpt_path=path)
        return task.seen

    whole, paths = fit(tmp_path / "first"), list((tmp_path / "first").iterdir())
    assert [x for batch in whole for x in batch] == gs.RandomSampler(
        11, seed=1, epoch_size=3 * options.get("epoch_size", 11)
    ).indices().tolist()
    assert len(paths) >= 3
    for path in paths:
        assert fit(tmp_path / "later", path) == whole[int(path.stem.removeprefix("step=")) :], path.name


def train(folder, checkpoint=None, size=11, sampler=None, kind=Trainer, **changes):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3} | changes
    arguments = transformers.TrainingArguments(
        str(folder), save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True, **settings
    )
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
