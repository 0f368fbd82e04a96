"""torchrun --nproc-per-node 2 examples/with_lightning.py runs/lightning"""

import os

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint

import gpusample
from gpusample.integrations.lightning import SamplerCallback


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.Model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    options, task = toy.options(), Task()
    loader = gpusample.DataLoader(
        toy.dataset(),
        options.batch_size,
        shuffle=True,
        seed=7,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        multiprocessing_context="forkserver" if options.workers else None,  # forked ones can hang under DDP
    )
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        strategy="ddp",
        max_epochs=toy.EPOCHS,
        callbacks=[SamplerCallback(), ModelCheckpoint(options.folder, every_n_train_steps=toy.SAVE_EVERY)],
        logger=False,
    )
    trainer.fit(task, loader, ckpt_path=max(options.folder.glob("*.ckpt"), key=os.path.getmtime, default=None))
    task.model.report()


if __name__ == "__main__":
    main()
