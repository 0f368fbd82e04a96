"""Teach a pretrained model to describe the functions of Python's library, with TRL and LoRA on packed examples.

python examples/finetune.py runs/finetune     Run it again after a kill, and it goes on exactly.
"""

import argparse
import ast
import os
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from transformers.trainer_utils import get_last_checkpoint

import gpusample
from gpusample.integrations.transformers import TrainerMixin

MODEL, SEQUENCE_LENGTH = "distilbert/distilgpt2", 128


class Tuner(TrainerMixin, trl.SFTTrainer):
    pass


def examples(tokenizer: transformers.PreTrainedTokenizerBase) -> datasets.Dataset:
    """A question about each function, and the first line of its docstring. Only that answer counts in the loss."""
    rows = []
    for path in sorted(Path(os.__file__).parent.glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)):
                prompt = tokenizer(f"Question: What does {path.stem}.{node.name} do?\nAnswer:").input_ids
                answer = [*tokenizer(" " + doc.splitlines()[0]).input_ids, tokenizer.eos_token_id]
                rows.append({"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)})
    return datasets.Dataset.from_list(rows)


def tuner(folder: Path, steps: int) -> Tuner:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = examples(tokenizer)
    train, held_out = gpusample.random_split(rows, [len(rows) - 40, 40], seed=7)
    arguments = trl.SFTConfig(
        str(folder),
        max_steps=steps,
        save_steps=2,
        save_total_limit=2,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    return Tuner(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=gpusample.PackedDataset(train, SEQUENCE_LENGTH),
        eval_dataset=gpusample.PackedDataset(held_out, SEQUENCE_LENGTH),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    trainer = tuner(options.folder, options.steps)
    print(trainer.get_train_dataloader().sampler.summary())
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    print(f"held-out loss of the answers: {before:.4f} before, {trainer.evaluate()['eval_loss']!r} after")


if __name__ == "__main__":
    main()
