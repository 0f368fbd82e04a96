"""Four ranks: two copies of a model, each split over two. Ranks 0 and 1 must read the same rows, as must 2 and 3."""

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from checks import disagreement, gathered, heard, run
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import gpusample as gs
from gpusample.integrations.accelerate import prepare_loader
from gpusample.integrations.lightning import SamplerCallback, setup_loader
from gpusample.integrations.transformers import Trainer

dist.init_process_group("gloo")
RANK = dist.get_rank()
MINE = gs.randperm(16, seed=1)[RANK // 2 :: 2].tolist()

# Accelerate refuses model parallelism on CPUs. All that follows that one check is its own.
accelerate.ParallelismConfig._validate_accelerator = lambda *_: None


def loader(**options):
    return gs.DataLoader(range(16), 2, shuffle=True, **{"seed": 1} | options)


def rows(batches):
    return torch.cat(list(batches)).tolist()


def check_a_mesh_of_one_dimension_is_a_group():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert rows(loader(group=mesh["dp"])) == MINE
    with pytest.raises(ValueError, match="2 dimensions.*data-parallel"):
        loader(group=mesh)


class Split(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(1, 2), []

    def configure_model(self):
        parallelize_module(self.linear, self.device_mesh["tensor_parallel"], ColwiseParallel())

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.linear(batch[:, None].float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(batches, *callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, callbacks=[*callbacks], **quiet
    )
    trainer.fit(task := Split(), batches)
    return task.seen


def check_lightning_uses_its_data_parallel_ranks_or_raises():
    assert fit(loader(), SamplerCallback()) == MINE
    theirs = torch.utils.data.DataLoader(range(16), 2, sampler=gs.RandomSampler(16, seed=1))
    assert fit(theirs, SamplerCallback()) == fit(loader(rank=RANK // 2, num_replicas=2)) == MINE
    with pytest.raises(RuntimeError, match="gpusample.*one model.*SamplerCallback"):
        fit(loader())


def check_fabric_uses_its_data_parallel_ranks():
    strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda model, mesh: model, 2, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    assert rows(setup_loader(fabric, loader())) == MINE


def reset_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def check_prepare_loader_uses_accelerates_data_parallel_ranks():
    for split in ("tp_size", "cp_size"):
        reset_accelerate()
        config = accelerate.ParallelismConfig(dp_shard_size=2, **{split: 2})
        accelerator = accelerate.Accelerator(cpu=True, parallelism_config=config)
        assert rows(prepare_loader(accelerator, loader())) == MINE
        odd = prepare_loader(accelerator, gs.DataLoader(range(7), 2))
        assert rows(accelerator.gather_for_metrics(batch) for batch in odd) == list(range(7))
        with heard() as messages:
            prepare_loader(accelerator, loader(rank=RANK, num_replicas=4))
        assert len(messages) == 1 and "parts of one model" in messages[0]


def check_with_one_copy_of_the_model_a_missing_seed_and_prepare_raise():
    reset_accelerate()
    accelerator = accelerate.Accelerator(cpu=True, parallelism_config=accelerate.ParallelismConfig(tp_size=4))
    torch.manual_seed(RANK)
    assert sum(gathered(disagreement(prepare_loader(accelerator, loader(seed=None))))) == 3
    with pytest.raises(RuntimeError, match="one model.*prepare_loader"):
        rows(accelerator.prepare(loader()))


def check_the_hugging_face_trainer_trains_a_split_model_on_the_same_rows():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if RANK == 0:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained("tiny")
    dist.barrier()
    data = [{"input_ids": torch.full((4,), i), "labels": torch.full((4,), i)} for i in range(16)]

    class Recording(Trainer):
        def training_step(self, model, inputs, *rest):
            seen.extend(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *rest)

    for sampler in (None, gs.RandomSampler(16, seed=1)):
        reset_accelerate()
        split, seen = transformers.distributed.DistributedConfig(tp_size=4), []
        model = transformers.LlamaForCausalLM.from_pretrained("tiny", distributed_config=split)
        options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments("run", num_train_epochs=1, data_seed=1, **options)
        Recording(model, arguments, train_dataset=data, train_sampler=sampler).train()
        assert gathered(seen) == [gs.randperm(16, seed=1).tolist()] * 4


run(globals())
