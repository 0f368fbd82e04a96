"""Random programs that steer a sampler under each trainer. As a script: steered.py TRAINER FOLDER, on each rank."""

import itertools
import logging
import os
import random
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

import gpusample as gs
from gpusample.integrations.accelerate import prepare_loader
from gpusample.integrations.lightning import SamplerCallback, setup_loader
from gpusample.integrations.transformers import Trainer

N, STEPS = 2100, 24
WORLD = int(os.environ.get("WORLD_SIZE", 1))
BATCH = 400 // WORLD  # so an epoch is five whole steps and a short one
LOADERS = [gs.DataLoader, torch.utils.data.DataLoader, StatefulDataLoader]


class Program:
    """What is done to the sampler after which step."""

    def __init__(self, seed, workers=0):
        pick, self.seed, self.workers = random.Random(seed), seed, workers
        self.kind, self.cut = LOADERS[seed % 3], pick.choice([{}, {"epoch_size": N}])
        self.skips = {step: pick.choice([1, 2, 7]) for step in pick.sample(range(1, STEPS), 3)}
        self.looks, self.resumes = pick.sample(range(1, STEPS), 3), pick.sample(range(1, STEPS), 3)
        self.reweights = {step: [pick.randint(0, 9), 3] for step in pick.sample(range(1, STEPS), 3)}
        self.mixed, self.weights = seed % 2, {0: 2}  # for a sampler with a weight for each item: their period, by step

    def start(self, step=0):
        """A user keeps the weights of each item, and gives them to the sampler before a resume."""
        if self.mixed:
            self.sampler = gs.MixtureSampler([N, N], num_samples=N, seed=7, **self.cut)
        else:
            period = self.weights[max(at for at in self.weights if at <= step)]
            self.sampler = gs.WeightedRandomSampler(torch.arange(2.0 * N) % period, N, seed=7, **self.cut)
        self.seen = []
        return self.kind(range(2 * N), BATCH, sampler=self.sampler, num_workers=self.workers)

    def after_step(self, step, loader):
        if step in self.looks:
            for _ in itertools.islice(loader, 2):
                pass
        if self.mixed and step in self.reweights:
            self.sampler.reweight(self.reweights[step])
        if not self.mixed and self.sampler.state_dict()["position"] == N:
            self.weights[step] = step + 2
            self.sampler.set_weights(torch.arange(2.0 * N) % self.weights[step])
        if step in self.skips:
            gs.BatchSampler(self.sampler, BATCH).skip(self.skips[step])

    def plain(self):
        loader = gs.DataLoader(range(2 * N), BATCH, sampler=self.start().sampler)
        while True:
            for batch in loader:
                self.seen.append(batch.tolist())
                self.after_step(len(self.seen), loader)
                if len(self.seen) == STEPS:
                    return self.seen


def own_loop(program, loader, save, step):
    while True:
        for batch in loader:
            program.seen.append(batch.tolist())
            program.after_step(step := step + 1, loader)
            save(step)
            if step == STEPS:
                return


def with_accelerate(program, folder, step):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare_loader(accelerator, program.start(step))
    if step:
        accelerator.load_state(folder / str(step))
    own_loop(program, loader, lambda now: step or accelerator.save_state(folder / str(now)), step)
    accelerator.wait_for_everyone()


_fabric = []


def with_fabric(program, folder, step):
    if not _fabric:
        _fabric.append(lightning.Fabric(accelerator="cpu", devices=WORLD, strategy="ddp" if WORLD > 1 else "auto"))
        _fabric[0].launch()
    loader = setup_loader(fabric := _fabric[0], program.start(step))
    if step:
        fabric.load(folder / str(step), {"loader": loader})
    own_loop(program, loader, lambda now: step or fabric.save(folder / str(now), {"loader": loader}), step)


class Task(lightning.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.weight, self.program = torch.nn.Parameter(torch.zeros(1)), program

    def training_step(self, batch, _):
        self.program.seen.append(batch.tolist())
        self.program.after_step(self.global_step + 1, self.trainer.train_dataloader)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(program, folder, step):
    when = {"every_n_train_steps": 1} if program.seed % 4 else {"save_on_train_epoch_end": True}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [SamplerCallback()] + [saver] * (not step)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=WORLD, max_steps=STEPS, callbacks=callbacks, enable_checkpointing=not step, **quiet
    )
    trainer.fit(Task(program), program.start(step), ckpt_path=folder / f"step={step}.ckpt" if step else None)
    if not step and not program.seed % 4:
        program.resumes = sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))[:-1]


class Model(torch.nn.Linear):
    def forward(self, x):
        self.program.seen.append(x.tolist())
        return {"loss": self.weight.sum()}


class Steering(transformers.TrainerCallback):
    def __init__(self, program):
        self.program = program

    def on_step_end(self, args, state, control, train_dataloader=None, **_):
        self.program.after_step(state.global_step, train_dataloader)


def with_transformers(program, folder, step):
    model, sampler = Model(1, 1), program.start(step).sampler
    model.program, saving = program, "no" if step else "steps" if program.seed % 4 else "epoch"
    options = {"per_device_train_batch_size": BATCH, "dataloader_num_workers": program.workers, "max_steps": STEPS}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, save_strategy=saving, save_steps=1, **options, **quiet)
    rows = [{"x": i} for i in range(2 * N)]
    trainer = Trainer(model, arguments, train_dataset=rows, train_sampler=sampler, callbacks=[Steering(program)])
    trainer.train(str(folder / f"checkpoint-{step}") if step else None)
    trainer.accelerator.wait_for_everyone()
    if saving == "epoch":
        program.resumes = sorted(int(path.name[11:]) for path in folder.glob("checkpoint-*"))[:-1]


TRAINERS = {
    "lightning": with_lightning,
    "fabric": with_fabric,
    "accelerate": with_accelerate,
    "transformers": with_transformers,
}


def check(trainer, program, folder):
    TRAINERS[trainer](program, folder, 0)
    seen, expected = program.seen, program.plain()
    assert [batch[:2] for batch in seen] == [batch[:2] for batch in expected] and seen == expected
    assert program.resumes
    for step in program.resumes:
        TRAINERS[trainer](program, folder, step)
        assert program.seen == expected[step:], step


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for seed in range(200, 204):
        check(sys.argv[1], Program(seed, workers=2 * (seed == 203)), Path(sys.argv[2], str(seed)))
    print("all agree")
