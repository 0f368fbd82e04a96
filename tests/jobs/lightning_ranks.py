"""Lightning's Trainer and Fabric on two ranks."""

from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from augmented import Augmented
from checks import gathered, run
from torchdata.stateful_dataloader import StatefulDataLoader

import gpusample as gs
from gpusample.integrations.lightning import SamplerCallback, setup_loader


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.seen += (batch[-1] if isinstance(batch, list) else batch).tolist()
        return self.weight.sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters())


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 2} | quiet | options
    return lightning.Trainer(accelerator="cpu", callbacks=[*callbacks], **options)


def mine(n, epochs):
    return [index for epoch in epochs for index in gs.Permutation(n, 1, epoch=epoch)[RANK::2].tolist()]


def shuffled(n=16, kind=gs.DataLoader, **options):
    return kind(range(n), 2, sampler=gs.RandomSampler(n, seed=1), **options)


def refusal(loader):
    """The first error of a fit: Lightning's teardown raises another on top of it."""
    with pytest.raises((RuntimeError, TypeError)) as caught:
        trainer().fit(Recorder(), loader)
    return str(caught.value.__context__ or caught.value)


def check_lightning_keeps_a_batch_sampler_or_is_refused():
    def batches():
        return gs.BatchSampler(gs.RandomSampler(8, seed=1), 2)

    trainer().fit(task := Recorder(), gs.DataLoader(range(8), batch_sampler=batches()))
    assert task.seen == [x for epoch in (0, 1) for x in gs.Permutation(8, 1, epoch=epoch)[RANK::2].tolist()]
    assert "use_distributed_sampler=False" in refusal(torch.utils.data.DataLoader(range(8), batch_sampler=batches()))
    assert "use_distributed_sampler=False" in refusal(torch.utils.data.DataLoader(range(8), None, sampler=batches()))


def check_a_stop_resumes_exactly_with_the_callback_and_warns_without():
    workers = {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True}
    for kind, options, steps in [
        (gs.DataLoader, {}, 3),
        (StatefulDataLoader, {}, 3),
        (torch.utils.data.DataLoader, workers, 4),
    ]:
        folder, task = Path(f"{kind.__module__}"), Recorder()
        trainer(SamplerCallback(), max_steps=steps, default_root_dir=folder).fit(task, shuffled(16, kind, **options))
        dist.barrier()
        (path,) = folder.glob("checkpoints/*")
        trainer(SamplerCallback(), enable_checkpointing=False).fit(task, shuffled(16, kind, **options), ckpt_path=path)
        assert task.seen == mine(16, range(2))
        with pytest.warns(UserWarning, match="gpusample.*SamplerCallback"):
            trainer(enable_checkpointing=False).fit(task, shuffled(16, kind, **options), ckpt_path=path)


def check_the_shorter_loader_gets_new_orders_and_overfitting_runs():
    trainer(SamplerCallback()).fit(task := Recorder(), [shuffled(16), shuffled(8)])
    assert task.seen == mine(8, range(4))
    trainer(overfit_batches=1).fit(task := Recorder(), shuffled())
    assert task.seen == [RANK, RANK + 2] * 2


def check_predict_gives_each_item_once_or_warns():
    class Hooked(Recorder):
        def predict_dataloader(self):
            return gs.DataLoader(range(25), batch_size=2, shuffle=True, seed=1)

    for task, loader in [(Recorder(), Hooked().predict_dataloader()), (Hooked(), None)]:
        assert torch.cat(trainer(SamplerCallback()).predict(task, loader)).tolist() == mine(25, [0])
    with pytest.warns(UserWarning, match="gpusample.*pads.*SamplerCallback"):
        assert sum(gathered(len(torch.cat(trainer().predict(Hooked()))))) == 26
    noisy = [gs.DataLoader(Augmented(), 3, seed=1, seed_samples=True) for _ in range(2)]
    assert torch.cat(trainer().predict(Recorder(), noisy[0])).equal(torch.cat(list(noisy[1])))


def check_a_trainer_of_one_device_reads_everything_or_warns():
    alone = {"devices": 1, "strategy": "auto"}
    assert len(trainer(SamplerCallback(), **alone).predict(Recorder(), gs.DataLoader(range(8)))) == 8
    with pytest.warns(UserWarning, match="one device.*SamplerCallback"):
        trainer(**alone).predict(Recorder(), gs.DataLoader(range(8)))


def check_an_endless_loader_is_refused():
    assert "epoch_size" in refusal(gs.DataLoader(range(8), sampler=gs.RandomSampler(8, seed=1, endless=True)))


def check_fabric_goes_on_from_a_loaded_epoch():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    for set_up in (fabric.setup_dataloaders, lambda loader: setup_loader(fabric, loader)):
        wrapped = set_up(loader := shuffled())
        loader.load_state_dict(loader.state_dict() | {"epoch": 4, "position": 4})
        assert torch.cat([batch for _ in range(3) for batch in wrapped]).tolist() == mine(16, (4, 5, 6))[2:]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    run(globals())
