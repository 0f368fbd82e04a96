"""Packed documents on two ranks, with a copy of the model on each or with shards of one."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from checks import run
from torch.distributed.fsdp import fully_shard

import gpusample as gs
from gpusample.integrations.transformers import Trainer

sys.path.append(str(Path(__file__).parents[1]))
from language_models import examples, loss_one_by_one, tiny

ROWS = examples()
PACKED = gs.PackedDataset(ROWS, 16)


def trainer(model):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "max_steps": 2, "learning_rate": 0.0}
    arguments = transformers.TrainingArguments(
        "run", use_cpu=True, report_to="none", save_strategy="no", logging_steps=1, **sizes
    )
    return Trainer(model, arguments, train_dataset=PACKED, eval_dataset=PACKED)


def check_ddp_trains_and_evaluates_with_no_row_counted_twice():
    expected, made = loss_one_by_one(model := tiny(), ROWS), trainer(model)
    assert made.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert made.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="separate=False"):
        trainer(tiny("bloom")).train()


def gradients(wrap, check):
    model, batch = wrap(tiny(use_cache=False)), next(iter(gs.DataLoader(PACKED, 2)))
    for _ in range(2):
        check(model)
        model(**batch).loss.backward()
    return [getattr(one.grad, "_local_tensor", one.grad) for one in model.parameters()]


def sharded(model):
    for part in (*model.base_model.children(), model):
        for module in part if isinstance(part, torch.nn.ModuleList) else [part] * (part is model):
            fully_shard(module)
    return model


def check_the_check_works_under_ddp_and_fsdp_and_leaves_their_gradients_alone():
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        assert all(map(torch.equal, gradients(wrap, gs.check_packing), gradients(wrap, id)))
        with pytest.raises(ValueError, match="depend on the others"):
            gs.check_packing(wrap(tiny("bloom")))


torch.distributed.init_process_group("gloo")
run(globals())
