"""The examples that are whole training programs."""

import re

import pytest

from support import ROOT, python, torchrun

pytestmark = pytest.mark.slow


def test_pretraining_is_killed_and_goes_on_with_other_ranks_a_new_source_and_new_weights(tmp_path):
    script = ROOT / "examples/pretrain.py", tmp_path
    assert "SIGKILL" in torchrun(2, ROOT / "tests/jobs/killed.py", 35, *script, "--steps", 80, check=False).stderr
    report = torchrun(1, *script, "--steps", 128, "--anneal").stdout
    assert "from sample 1920, on 1 ranks" in report
    indices = (tmp_path / "indices.txt").read_text().split()
    assert len(set(indices)) == len(indices) == 128 * 64
    counts, losses = zip(*re.findall(r"(\d+) samples, held-out loss ([\d.]+)", report), strict=True)
    assert list(map(int, counts)) == pytest.approx([2048 * share for share in (2.1, 0.7, 1.2)], abs=8)
    assert max(map(float, losses)) < 3.5  # a uniform guess has 5.5


def test_batches_by_length_train_with_less_padding():
    report = python(ROOT / "examples/by_length.py", "--functions", 200).stdout
    waste, losses = (list(map(float, re.findall(name + r" ([\d.]+)", report))) for name in ("real", "loss"))
    assert max(waste[1:]) < 1.5 < waste[0] and max(losses) < 4


def test_prioritised_replay_learns_the_values():
    report = python(ROOT / "examples/replay.py", "--device", "cpu").stdout
    assert float(re.search(r"within ([\d.]+)", report)[1]) < 0.05


def test_link_prediction_learns_to_rank_held_out_edges():
    before, after = map(float, re.findall(r"0\.\d+", python(ROOT / "examples/links.py", "--device", "cpu").stdout))
    assert before < 0.55 and after > 0.6


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = pytest.importorskip("finetune")
    try:
        example.transformers.AutoConfig.from_pretrained(example.MODEL)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    return example


def test_packed_fine_tuning_has_the_losses_of_its_examples_one_by_one(tmp_path, finetune):
    from language_models import loss_one_by_one

    def expected(rows):
        labelled = ([x if kept else -100 for x, kept in zip(*row.values(), strict=True)] for row in rows)
        return loss_one_by_one(trainer.model, [row | {"labels": x} for row, x in zip(rows, labelled, strict=True)])

    trainer = finetune.tuner(tmp_path, 1)
    for module in trainer.model.modules():
        module.p = 0.0  # no dropout
    held_out, train = (list(packed.documents) for packed in (trainer.eval_dataset, trainer.train_dataset))
    first = next(iter(trainer.get_train_dataloader().batch_sampler))
    losses = expected(held_out), expected([train[number] for spans in first for number in spans[:, 0]])
    assert (trainer.evaluate()["eval_loss"], trainer.train().training_loss) == pytest.approx(losses, rel=1e-5)


def test_fine_tuning_that_is_killed_ends_with_the_same_lower_loss(tmp_path, finetune):
    script, loss = (ROOT / "examples/finetune.py", "--steps", 5), r"([\d.]+) before, ([\d.]+) after"
    assert "SIGKILL" in torchrun(1, ROOT / "tests/jobs/killed.py", 4, *script, tmp_path / "a", check=False).stderr
    resumed = re.search(loss, torchrun(1, ROOT / "tests/jobs/killed.py", 4, *script, tmp_path / "a").stdout)
    unbroken = re.search(loss, torchrun(1, *script, tmp_path / "b").stdout)
    assert resumed.groups() == unbroken.groups() and float(unbroken[2]) < float(unbroken[1])
