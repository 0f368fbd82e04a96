"""Real trainers and real processes, on gloo over loopback."""

import json
import re
import shutil

import pytest
import torch

import gpusample as gs
from support import ROOT, interleave, torchrun

pytestmark = pytest.mark.slow

JOBS = ROOT / "tests/jobs"
TRAINERS, RELEASE = ("lightning", "trainer", "accelerate"), pytest.mark.release


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        ("hugging_face", 2),
        ("model_parallel", 4),
        ("lightning_ranks", 2),
        ("agreement", 2),
        ("two_ranks", 2),
        ("packed", 2),
    ],
)
def test_every_rank_passes_every_check(tmp_path, job, ranks):
    checks = re.findall(r"def (check_\w+)", (JOBS / f"{job}.py").read_text())
    passed = re.findall(r"passed (\w+)", torchrun(ranks, JOBS / f"{job}.py", cwd=tmp_path).stdout)
    assert checks and sorted(passed) == sorted(checks * ranks)


def test_a_distributed_checkpoint_moves_from_two_ranks_to_three_to_one(tmp_path):
    steps = []
    for ranks, count in [(2, 3), (3, 2), (1, 99)]:
        everyone = json.loads(torchrun(ranks, JOBS / "some_steps.py", tmp_path, count).stdout.splitlines()[-1])
        steps += [interleave(batches) for batches in zip(*everyone, strict=True)]
    whole = gs.MixtureSampler([60, 40], num_samples=50, epoch_size=100, stages={36: [0, 1]}, seed=2**64 - 1)
    assert steps == [step.tolist() for step in whole.indices().split(12)]


def test_augmented_inputs_are_bit_identical_after_kills_on_other_ranks_and_workers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    from augmented import Augmented

    loader = gs.DataLoader(Augmented(), 12, shuffle=True, seed=7, seed_samples=True)
    expected = [batch for _ in range(3) for batch in loader]
    for ranks, workers, steps in [(2, 2, 3), (3, 0, 6), (1, 1, 99)]:
        run = torchrun(ranks, JOBS / "killed.py", steps, JOBS / "augmented.py", tmp_path, workers, check=steps == 99)
        assert steps == 99 or "SIGKILL" in run.stderr, run.stderr[-4000:]
    steps = {2: range(3), 3: range(2, 8), 1: range(6, 12)}
    logged = {path.name: torch.load(path).tolist() for path in tmp_path.glob("step*")}
    assert logged == {f"step{step}-world{world}": expected[step].tolist() for world in steps for step in steps[world]}


def weights(run):
    return json.loads(re.search(r"weights: (.*)", run.stdout)[1])


def train_in_one_process(monkeypatch):
    """What every example must learn: 3 epochs of the seed's order in steps of 8."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    import toy

    model, data = toy.Model(), toy.dataset()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(toy.EPOCHS):
        for step in gs.Permutation(len(data), 7, epoch=epoch)[:].split(8):
            model(**torch.utils.data.default_collate([data[i] for i in step]))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.flatten().tolist()


@pytest.mark.parametrize(
    ("stack", "to_the_bit"),
    [("ddp", True), *((stack, False) for stack in TRAINERS), *(pytest.param(s, True, marks=RELEASE) for s in TRAINERS)],
)
def test_a_run_that_is_killed_twice_ends_with_the_same_weights(tmp_path, monkeypatch, stack, to_the_bit):
    example, folder = ROOT / f"examples/with_{stack}.py", tmp_path / "broken"

    # An epoch is 8 steps. The checkpoints are of step 4 of epoch 0, without workers, and step 2 of epoch 1, with.
    for steps, workers in [(5, 0), (8, 2)]:
        killed = torchrun(2, JOBS / "killed.py", steps, example, folder, "--workers", workers, check=False)
        assert "SIGKILL" in killed.stderr and "weights:" not in killed.stdout, killed.stderr[-4000:]
    shutil.copytree(folder, tmp_path / "moved")

    # Killed in step 15, a run that had begun again would fail: 14 are left.
    moved = torchrun(1, JOBS / "killed.py", 15, example, tmp_path / "moved", "--batch-size", 8)
    assert weights(moved) == pytest.approx(train_in_one_process(monkeypatch), abs=1e-5)
    if to_the_bit:
        unbroken = weights(torchrun(2, example, tmp_path / "unbroken"))
        assert weights(torchrun(2, JOBS / "killed.py", 15, example, folder)) == unbroken
