"""Under gpusample's Trainer, packed documents have the loss that they have one by one, or the model is refused."""

import pytest
import torch

import gpusample as gs

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("gpusample.integrations.transformers")
from language_models import configuration, examples, loss_one_by_one, tiny, with_flash_attention  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*gpusample")]

ROWS = examples()
PACKED = gs.PackedDataset(ROWS, 16)
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
QUIET |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "learning_rate": 0.0}


def sampler(**options):
    return gs.PackingSampler([len(row["input_ids"]) for row in ROWS], 16, whole=True, seed=1, **options)


def trainer(folder, model, settings=(), **given):
    arguments = transformers.TrainingArguments(str(folder), **QUIET | dict(settings))
    return integration.Trainer(model, arguments, **{"train_dataset": PACKED, "eval_dataset": PACKED} | given)


def assert_right(made, expected, tolerance=1e-5):
    assert made.evaluate()["eval_loss"] == pytest.approx(expected, rel=tolerance)
    assert made.train().training_loss == pytest.approx(expected, rel=tolerance)


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w0")


class Wrapper(torch.utils.data.Dataset):
    def __len__(self):
        return len(PACKED)

    def __getitem__(self, spans):
        return {**PACKED[spans], "weights": torch.ones(16), "source": "web"}


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels=None, **others):
        return self.inner(input_ids, labels=labels, **others)


class Strict(Wrapped):
    def forward(self, input_ids, position_ids, labels):
        self.shape = input_ids.shape
        return self.inner(input_ids, position_ids=position_ids, labels=labels, use_cache=False)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_packed_dataset_needs_nothing_more_even_with_a_tokenizer_and_a_cache(tmp_path, family):
    expected = loss_one_by_one(model := tiny(family), ROWS)
    made = trainer(tmp_path, model, processing_class=tokenizer())
    model.config.use_cache = True
    assert_right(made, expected)
    assert model.config.use_cache


@pytest.mark.parametrize("model", [Wrapped, Strict])
def test_wrapped_datasets_ready_lists_and_models_of_any_signature_are_right(tmp_path, model):
    expected, ready = loss_one_by_one(inner := tiny(), ROWS), [Wrapper()[spans] for spans in sampler()]
    given = {"eval_dataset": ready, "processing_class": tokenizer()}
    assert_right(trainer(tmp_path, model(inner), train_dataset=Wrapper(), train_sampler=sampler(), **given), expected)
    assert_right(trainer(tmp_path, model(inner), train_dataset=ready, **given), expected)


def test_a_model_that_needs_a_column_is_checked_with_it(tmp_path):
    class Weighted(Wrapped):
        def forward(self, input_ids, position_ids, labels, weights):
            assert weights.shape == input_ids.shape
            return self.inner(input_ids, position_ids=position_ids, labels=labels, use_cache=False)

    packed = gs.PackedDataset([row | {"weights": row["input_ids"]} for row in ROWS], 16, columns={"weights": 0.0})
    expected = loss_one_by_one(inner := tiny(), ROWS)
    assert_right(trainer(tmp_path, Weighted(inner), train_dataset=packed, eval_dataset=packed), expected)


def test_a_stream_of_packed_samples_is_right(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(PACKED.__getitem__, sampler())

    expected = loss_one_by_one(model := tiny(), ROWS)
    assert_right(trainer(tmp_path, model, train_dataset=Stream(), eval_dataset=Stream()), expected)


def test_flash_attention_gets_boundaries_or_else_one_row_and_predictions_keep_their_rows(tmp_path, monkeypatch):
    expected = loss_one_by_one(model := tiny(use_cache=False), ROWS)
    plain = trainer(tmp_path, model).predict(PACKED)
    gs.check_packing(with_flash_attention(model, monkeypatch))
    assert_right(trainer(tmp_path, model), expected)
    assert_right(made := trainer(tmp_path, strict := Strict(model)), expected)
    assert strict.shape == (1, 64)
    flat = made.predict(PACKED)
    assert flat.label_ids.tolist() == plain.label_ids.tolist() and flat.predictions.shape == (4, 16, 64)
    torch.testing.assert_close(flat.predictions, plain.predictions, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_mixes_documents_is_refused_and_trains_on_joined_ones(tmp_path, family):
    made = trainer(tmp_path, tiny(family))
    for run in (made.train, made.evaluate, lambda: made.predict(PACKED), lambda: gs.check_packing(made.model)):
        with pytest.raises(ValueError, match="keep packed documents apart.*separate=False"):
            run()
    joined = gs.PackedDataset(ROWS, 16, separate=False)
    made = trainer(tmp_path, tiny(family), train_dataset=joined, eval_dataset=joined, processing_class=tokenizer())
    assert made.train().global_step == 1
    losses = [made.evaluate()["eval_loss"] for made.args.per_device_eval_batch_size in (1, 3)]
    assert losses[0] == pytest.approx(losses[1])


def test_a_model_whose_positions_start_elsewhere_is_refused(tmp_path):
    gs.check_packing(Strict(tiny("gpt2")))
    with pytest.raises(ValueError, match="separate=False"):
        trainer(tmp_path, tiny("roberta")).train()


def test_a_given_collator_is_used_and_checked_with_the_model(tmp_path):
    expected = loss_one_by_one(model := tiny(), ROWS)
    assert_right(trainer(tmp_path, model, data_collator=transformers.default_data_collator), expected)
    relabelling = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    with pytest.raises(ValueError, match="makes labels of its own"):
        trainer(tmp_path, model, data_collator=relabelling).train()
    masking = transformers.DataCollatorForSeq2Seq(tokenizer())
    with pytest.raises(ValueError, match="add no attention_mask"):
        trainer(tmp_path, model, data_collator=masking).train()


@pytest.mark.parametrize("collator", [None, gs.collate_packed])
def test_packed_samples_that_were_copied_or_stored_are_still_right_or_refused(tmp_path, collator):
    ready = [{name: values.tolist() for name, values in PACKED[spans].items()} for spans in sampler()]
    copies = [{name: torch.tensor(values) for name, values in sample.items()} for sample in ready]
    for dataset in (copies, pytest.importorskip("datasets").Dataset.from_list(ready)):
        given = {"train_dataset": dataset, "eval_dataset": dataset, "data_collator": collator}
        assert_right(trainer(tmp_path, model := tiny(), **given), loss_one_by_one(model, ROWS))
        with pytest.raises(ValueError, match="separate=False"):
            trainer(tmp_path, tiny("bloom"), **given).train()


def test_a_batch_with_nothing_to_predict_leaves_the_evaluation_loss_alone(tmp_path):
    packed = gs.PackedDataset([*ROWS, {"input_ids": [5] * 16, "labels": [-100] * 16}], 16)
    made = trainer(tmp_path, model := tiny(), {"per_device_eval_batch_size": 1}, eval_dataset={"a": packed})
    assert made.evaluate()["eval_a_loss"] == pytest.approx(loss_one_by_one(model, ROWS))


def test_bfloat16_dropout_checkpointing_experts_and_lora_are_not_refused(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], lora_dropout=0.5)
    model = peft.get_peft_model(tiny("mixtral", attention_dropout=0.5, output_router_logits=True).bfloat16(), lora)
    made = trainer(tmp_path, model, {"bf16": True, "gradient_checkpointing": True, "learning_rate": 0.1})
    before = made.evaluate()["eval_loss"]
    made.train()
    assert made.evaluate()["eval_loss"] != before


def test_the_trainer_resumes_on_packed_documents_with_dropout(tmp_path):
    def weights(checkpoint=None):
        settings = {"max_steps": 5, "per_device_train_batch_size": 2, "learning_rate": 0.01, "save_strategy": "steps"}
        (made := trainer(tmp_path, tiny(attention_dropout=0.5), settings | {"save_steps": 1})).train(checkpoint)
        return made.model.lm_head.weight

    assert weights().equal(weights(str(tmp_path / "checkpoint-3")))


@pytest.mark.parametrize("settings", [{}, {"packing": True, "dataset_kwargs": {"skip_prepare_dataset": True}}])
def test_trls_trainer_takes_packed_rows(tmp_path, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Tuner(integration.TrainerMixin, trl.SFTTrainer):
        pass

    rows = [{"input_ids": row["input_ids"], "completion_mask": [x > 0 for x in row["labels"]]} for row in ROWS]
    packed, expected = gs.PackedDataset(datasets.Dataset.from_list(rows), 16), loss_one_by_one(model := tiny(), ROWS)
    arguments = trl.SFTConfig(str(tmp_path), bf16=False, max_length=4, **QUIET | settings)
    made = Tuner(model, arguments, None, packed, eval_dataset=packed, processing_class=tokenizer())
    assert_right(made, expected)
    assert made.evaluate(packed)["eval_loss"] == pytest.approx(expected)
    stored = datasets.Dataset.from_list([packed[spans] for spans in sampler()])
    assert_right(Tuner(model, arguments, None, stored, stored, tokenizer()), expected)


def test_trl_scores_no_prompt_of_ordinary_rows_beside_packed_training_data(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Tuner(integration.TrainerMixin, trl.SFTTrainer):
        pass

    rows = datasets.Dataset.from_list([{"input_ids": [3, 4, 5], "completion_mask": [0, 0, 1]}])
    made = Tuner(tiny(), trl.SFTConfig(str(tmp_path), bf16=False, **QUIET), None, PACKED, rows, tokenizer())
    assert next(iter(made.get_eval_dataloader()))["labels"].tolist() == [[-100, -100, 5]]


@pytest.mark.release
@pytest.mark.parametrize("family", transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_family_is_right_or_refused(tmp_path, family):
    try:
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(configuration(family)).num_parameters()
        assert size < 3e7
        expected = loss_one_by_one(model := tiny(family), ROWS)
    except Exception as error:
        pytest.skip(f"cannot be built tiny: {type(error).__name__}")
    made = trainer(tmp_path, model)
    try:
        inputs = made._prepare_inputs(next(iter(made.get_train_dataloader())))
    except ValueError as error:
        assert "separate=False" in str(error)
        pytest.xfail(f"refused: {error.__cause__}")
    with torch.no_grad():
        logits = model.eval()(**inputs).logits.flatten(0, 1).float()
    found = torch.nn.functional.cross_entropy(logits[:-1], inputs["labels"].flatten()[1:])
    assert float(found) == pytest.approx(expected, rel=1e-4)
