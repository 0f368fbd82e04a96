"""torchrun --nproc-per-node 2 examples/with_trainer.py runs/trainer"""

import torch
import toy
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from gpusample.integrations.transformers import Trainer


def main() -> None:
    options, model = toy.options(), toy.Model()
    arguments = TrainingArguments(
        str(options.folder),
        data_seed=7,
        per_device_train_batch_size=options.batch_size,
        dataloader_num_workers=options.workers,
        num_train_epochs=toy.EPOCHS,
        save_steps=toy.SAVE_EVERY,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=toy.dataset())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    model.report()


if __name__ == "__main__":
    main()
