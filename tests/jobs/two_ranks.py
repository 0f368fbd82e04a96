"""Checks that need a real process group. Each rank prints the name of each one that it passes."""

import itertools
import pickle

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from augmented import Augmented

import gpusample as gs
from gpusample.compat import dinov3, videocomposer, yourmt3
from gpusample.integrations.accelerate import prepare_loader

early, unseeded = gs.RandomSampler(10, seed=1), gs.RandomSampler(10)
dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(RANK)


def gathered(value):
    everyone = [None, None]
    dist.all_gather_object(everyone, value)
    return everyone


def check_ranks_are_resolved_late():
    assert (early.rank, early.num_replicas, len(early)) == (RANK, 2, 5)
    assert list(early) == gs.randperm(10, seed=1)[RANK::2].tolist()
    assert torch.cat(list(gs.DataLoader(range(6), 2))).tolist() == list(range(RANK, 6, 2))
    assert next(iter(gs.TensorLoader(torch.arange(6), batch_size=3)))[0].tolist() == list(range(RANK, 6, 2))


def check_an_unseeded_sampler_asks_for_a_seed():
    with pytest.raises(ValueError, match="seed="):
        list(unseeded)


def check_ranks_outside_the_group_read_the_same_data():
    own = [dist.new_group([rank]) for rank in range(2)][RANK]
    sampler = gs.RandomSampler(10, seed=1, group=own)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == gs.randperm(10, seed=1).tolist()
    sampler.check_ranks_agree()


def check_a_foreign_sampler_and_a_split_agree_though_the_global_generators_differ():
    loader = gs.DataLoader(range(10), 2, sampler=gs.CustomSampler(torch.utils.data.RandomSampler(range(10)), seed=1))
    assert sorted(itertools.chain(*gathered(torch.cat(list(loader)).tolist()))) == list(range(10))
    loader.sampler.check_ranks_agree()
    assert len(list(gs.DataLoader(range(10), num_replicas=1))) == 10
    with pytest.raises(ValueError, match="seed="):
        gs.random_split(range(10), [5, 5])


def check_disagreement_is_named():
    later = gs.RandomSampler(10, seed=1)
    later.set_epoch(RANK)
    for name, sampler in [
        ("seed is 0 on rank 0 but 1 on rank 1", gs.RandomSampler(10, seed=RANK)),
        ("size is 10 on rank 0 but 11", gs.RandomSampler(10 + RANK, seed=0)),
        ("disagree: weights is", gs.WeightedRandomSampler([1, 2 + RANK], seed=0)),
        ("disagree: epoch is", later),
    ]:
        with pytest.raises(ValueError, match=name):
            sampler.check_ranks_agree()


def check_drop_ins_share_one_random_seed():
    for sampler in (
        yourmt3.get_random_sampler(range(10), 10),
        yourmt3.get_weighted_random_sampler([1, 2], [(0, 4), (4, 10)], replacement=False),
        yourmt3.DistributedSamplerWrapper(gs.RandomSampler(10)),
    ):
        assert sorted(itertools.chain(*gathered(list(sampler)))) == list(range(10))
    assert len(set(gathered(videocomposer.BatchSampler(10, 2, shuffle=True).seed))) == 1
    assert next(iter(videocomposer.BatchSampler(10, 2, rank=0))) == [0, 2]
    assert next(iter(dinov3.InfiniteSampler(sample_count=10))) == RANK


def check_accelerate_cannot_shard_twice():
    accelerator = Accelerator(cpu=True)
    for sampler in (gs.RandomSampler(48, seed=0), dinov3.InfiniteSampler(sample_count=48)):
        with pytest.raises(RuntimeError, match="prepare_loader"):
            next(iter(accelerator.prepare(torch.utils.data.DataLoader(range(48), 4, sampler=sampler))))
    whole = torch.utils.data.DataLoader(range(48), 4, sampler=gs.RandomSampler(48, seed=0, num_replicas=1))
    for loader in (accelerator.prepare(whole), prepare_loader(accelerator, gs.DataLoader(range(48), 4, True, seed=0))):
        assert accelerator.gather(torch.cat(list(loader))).sort().values.tolist() == list(range(48))


def check_accelerate_steps_on_an_epochs_last_batch():
    accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    for _ in prepare_loader(accelerator, gs.DataLoader(range(6), 1)):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, True, True]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer():
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)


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


def check_lightning_predicts_and_refuses_an_endless_loader():
    class Hooked(Recorder):
        def predict_dataloader(self):
            return gs.DataLoader(range(8), batch_size=2, shuffle=True, seed=1)

    for task, loader in [(Recorder(), Hooked().predict_dataloader()), (Hooked(), None)]:
        assert torch.cat(trainer().predict(task, loader)).equal(gs.randperm(8, seed=1)[RANK::2])
    noisy = [gs.DataLoader(Augmented(), 3, seed=1, seed_samples=True) for _ in range(2)]
    assert torch.cat(trainer().predict(Recorder(), noisy[0])).equal(torch.cat(list(noisy[1])))
    assert "epoch_size" in refusal(gs.DataLoader(range(8), sampler=gs.RandomSampler(8, seed=1, endless=True)))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(f"passed {name}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
