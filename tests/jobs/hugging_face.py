"""Accelerate, the Trainer, TRL and sentence-transformers on two ranks."""

import functools

import accelerate
import datasets
import pytest
import sentence_transformers
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from checks import disagreement, gathered, heard, run
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import gpusample as gs
from gpusample.integrations.accelerate import prepare_loader, prepare_scheduler
from gpusample.integrations.transformers import Trainer, TrainerMixin

dist.init_process_group("gloo")
RANK = dist.get_rank()
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False, "logging_strategy": "no"}


def rows(batches):
    return torch.cat(list(batches)).tolist()


def check_accelerate_cannot_shard_twice():
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(RuntimeError, match="prepare_loader"):
        next(iter(accelerator.prepare(gs.DataLoader(range(48), 4, shuffle=True, seed=0))))
    whole = gs.DataLoader(range(48), 4, shuffle=True, seed=0, num_replicas=1)
    for loader in (accelerator.prepare(whole), prepare_loader(accelerator, gs.DataLoader(range(48), 4, True, seed=0))):
        assert sorted(accelerator.gather(torch.cat(list(loader))).tolist()) == list(range(48))


def check_a_sampler_that_accelerate_shards_must_agree_and_keep_its_sample_seeds():
    accelerator = accelerate.Accelerator(cpu=True)
    torch.manual_seed(RANK)
    found = disagreement(accelerator.prepare(gs.DataLoader(range(48), 4, shuffle=True, num_replicas=1)))
    assert sorted(gathered(found)) == [False, True]
    with heard() as messages:
        list(accelerator.prepare(gs.DataLoader(range(48), 4, True, num_replicas=1, seed=0, seed_samples=True)))
    assert len(messages) == 1 and "seed_samples" in messages[0], messages


def check_accelerate_steps_on_an_epochs_last_batch():
    accelerator, synced = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), []
    for _ in prepare_loader(accelerator, gs.DataLoader(range(6), 1)):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, True, True]


def check_a_schedule_as_long_as_the_loader_ends_with_it_or_warns():
    def rates(prepare):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=1)
        loader, found = prepare_loader(accelerator, gs.DataLoader(range(16), 2)), []
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=4)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, len(loader))
        optimizer = accelerator.prepare(optimizer)
        scheduler = prepare(accelerator, scheduler)
        for _ in loader:
            with accelerator.accumulate():
                found += scheduler.get_last_lr()
                optimizer.step()
                scheduler.step()
        return found

    assert rates(prepare_scheduler) == [4, 3, 2, 1]
    with pytest.warns(UserWarning, match="2 times too fast.*gpusample.integrations.accelerate.prepare_scheduler"):
        assert rates(accelerate.Accelerator.prepare) == [4, 2, 0, 0]


def check_gather_for_metrics_gives_each_sample_once_and_in_order():
    accelerator = accelerate.Accelerator(cpu=True)
    for n, size in [(25, 4), (24, 4), (7, 1), (9, 9), (1, 3)]:
        tensors, objects = [], []
        for batch in prepare_loader(accelerator, gs.DataLoader(range(n), size)):
            first, second = accelerator.gather_for_metrics([batch, {"twice": 2 * batch}])
            assert second["twice"].equal(2 * first)
            tensors.append(first)
            objects += accelerator.gather_for_metrics([str(index) for index in batch.tolist()])
        assert rows(tensors) == list(map(int, objects)) == list(range(n))
    batches = gs.DataLoader(range(9), batch_sampler=gs.CustomSampler([[0, 1], [2, 3], [4, 5]]))
    assert rows(map(accelerator.gather_for_metrics, prepare_loader(accelerator, batches))) == list(range(6))
    for seed in range(4):  # batches of 1 to 3, of which the last step repeats one
        grouped = functools.partial(gs.GroupedBatchSampler, [0, 1, 1, 1, 2, 2, 3, 4, 4, 4], 3, together=2, seed=seed)
        loader = prepare_loader(accelerator, gs.DataLoader(range(10), batch_sampler=grouped()))
        gathered = [index for batch in loader for index in accelerator.gather_for_metrics(batch.tolist())]
        loader.set_epoch(0)
        assert (
            gathered == rows(map(accelerator.gather_for_metrics, loader)) == grouped(num_replicas=1).indices().tolist()
        )
    stock = accelerator.prepare(torch.utils.data.DataLoader(range(25), 4))
    assert rows(map(accelerator.gather_for_metrics, stock)) == list(range(25))


def check_skip_first_batches_never_skips_twice():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = gs.DataLoader(range(16), 2)
    with pytest.raises(AttributeError, match="gpusample.*load_state"):
        accelerator.skip_first_batches(prepare_loader(accelerator, loader), 2)
    loader.sampler.seek(8)
    with pytest.raises(RuntimeError, match="gpusample.*remove that call"):
        list(accelerator.skip_first_batches(loader, 2))


def check_split_batches_keeps_the_global_batch():
    config = accelerate.DataLoaderConfiguration(split_batches=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader, tensors = gs.DataLoader(range(16), 8), gs.TensorLoader(torch.arange(16), batch_size=8)
    for _ in range(2):
        assert [len(batch) for batch in prepare_loader(accelerator, loader)] == [4, 4]
        assert [len(batch) for (batch,) in prepare_loader(accelerator, tensors)] == [4, 4]
    with pytest.raises(ValueError, match="split_batches"):
        prepare_loader(accelerator, gs.DataLoader(range(16), 3))
    with pytest.raises(ValueError, match="split_batches"):
        prepare_loader(accelerator, gs.DataLoader(range(2), batch_sampler=gs.GroupedBatchSampler([0, 0], 2, seed=0)))
    arguments = transformers.TrainingArguments("run", accelerator_config={"split_batches": True}, **QUIET)
    trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=[{"input": [0.0]}] * 32)
    assert [len(batch["input"]) for batch in trainer.get_train_dataloader()] == [4] * 4


def check_evaluating_on_a_sampler_that_shards_itself_warns():
    class Evaluating(Trainer):
        def get_eval_dataloader(self, _=None):
            return gs.DataLoader([{"input": torch.zeros(1)}] * 5, 2)

    with pytest.warns(UserWarning, match="metrics will count.*padding"):
        Evaluating(torch.nn.Linear(1, 1), transformers.TrainingArguments("run", **QUIET)).evaluate([])


WORDS = [f"w{i}" for i in range(12)]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate([*WORDS, "."])}, "."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return words


def language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if RANK == 0:
        config = transformers.LlamaConfig(vocab_size=13, eos_token_id=12, pad_token_id=12, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained("tiny")
    dist.barrier()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), eos_token=".", pad_token=".")
    return {"model": transformers.LlamaForCausalLM.from_pretrained("tiny"), "processing_class": words}


def resumes(kind, build, read, steps):
    """What each rank trained on in each step of an unbroken run. Runs resumed at `steps` must repeat its rest."""

    def train(checkpoint=None):
        class Recording(TrainerMixin, kind):
            def training_step(self, model, inputs, *rest):
                seen.append(read(inputs))
                return super().training_step(model, inputs, *rest)

        seen, folder = [], kind.__name__ + ("-later" if checkpoint else "")
        Recording(**build({"output_dir": folder, "save_steps": 1, "num_train_epochs": 2} | QUIET)).train(checkpoint)
        dist.barrier()
        return seen

    whole = train()
    for step in steps:
        assert train(f"{kind.__name__}/checkpoint-{step}") == whole[step:], step
    return list(zip(*gathered(whole), strict=True))


def check_trls_sft_trainer_resumes():
    def build(options):
        data = datasets.Dataset.from_dict({"text": [f"{word} {word}" for word in WORDS]})
        arguments = trl.SFTConfig(per_device_train_batch_size=2, data_seed=1, **options)
        return language_model() | {"args": arguments, "train_dataset": data}

    steps = resumes(trl.SFTTrainer, build, lambda inputs: inputs["input_ids"][:, 0].tolist(), (2, 4))
    order = gs.RandomSampler(12, seed=1, epoch_size=24, num_replicas=1).indices()
    assert torch.tensor(steps).transpose(1, 2).flatten().equal(order)


def check_trls_grpo_trainer_keeps_its_groups_and_resumes():
    def build(options):
        arguments = trl.GRPOConfig(per_device_train_batch_size=4, num_generations=4, max_completion_length=2, **options)
        rest = {"train_dataset": datasets.Dataset.from_dict({"prompt": WORDS[:6]}), "reward_funcs": reward}
        return language_model() | {"args": arguments} | rest

    def reward(completions, **_):
        return [float(len(completion)) for completion in completions]

    steps = resumes(trl.GRPOTrainer, build, lambda inputs: [row["prompt"] for row in inputs], (4,))
    assert {len(set(batch)) for step in steps for batch in step} == {1}
    assert sorted(batch[0] for step in steps[:3] for batch in step) == WORDS[:6]


def check_sentence_transformers_keeps_no_duplicates_and_resumes():
    def build(options):
        embedding = StaticEmbedding(tokenizer(), embedding_dim=4)
        model = sentence_transformers.SentenceTransformer(modules=[embedding], device="cpu")
        data = datasets.Dataset.from_dict({"anchor": WORDS[:3] * 4, "positive": [f"{word} ." for word in WORDS]})
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            per_device_train_batch_size=3, batch_sampler="no_duplicates", **options
        )
        loss = MultipleNegativesRankingLoss(model)
        return {"model": model, "args": arguments, "train_dataset": data, "loss": loss}

    def read(inputs):
        return inputs["anchor_input_ids"].tolist(), inputs["positive_input_ids"][::2].tolist()

    steps = resumes(sentence_transformers.SentenceTransformerTrainer, build, read, (3,))
    assert {tuple(sorted(anchors)) for step in steps for anchors, _ in step} == {(0, 1, 2)}
    assert sorted(item for step in steps[:2] for _, items in step for item in items) == list(range(12))


run(globals())
