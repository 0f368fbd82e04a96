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


def test_two_ranks_pass_every_collective_check(tmp_path):
    checks = re.findall(r"def (check_\w+)", (JOBS / "two_ranks.py").read_text())
    passed = re.findall(r"passed (\w+)", torchrun(2, JOBS / "two_ranks.py", cwd=tmp_path).stdout)
    assert sorted(passed) == sorted(checks * 2)


def test_a_distributed_checkpoint_moves_from_two_ranks_to_three_to_one(tmp_path):
    steps = []
    for ranks, count in [(2, 3), (3, 2), (1, 99)]:
        everyone = json.loads(torchrun(ranks, JOBS / "some_steps.py", tmp_path, count).stdout.splitlines()[-1])
        steps += [interleave(batches) for batches in zip(*everyone, strict=True)]
    assert steps == [step.tolist() for step in gs.randperm(100, seed=2**64 - 1).split(12)]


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


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stack", ["ddp", "lightning", "trainer", "accelerate"])
def test_a_run_that_is_killed_twice_ends_with_the_same_weights(tmp_path, monkeypatch, stack):
    example, folder = ROOT / f"examples/with_{stack}.py", tmp_path / "broken"
    unbroken = weights(torchrun(2, example, tmp_path / "unbroken"))
    assert unbroken == pytest.approx(train_in_one_process(monkeypatch), abs=1e-5)

    # An epoch is 8 steps. The checkpoints are of step 4 of epoch 0, without workers, and step 2 of epoch 1, with.
    for steps, workers in [(5, 0), (8, 2)]:
        killed = torchrun(2, JOBS / "killed.py", steps, example, folder, "--workers", workers, check=False)
        assert "SIGKILL" in killed.stderr and "weights:" not in killed.stdout, killed.stderr[-4000:]
    shutil.copytree(folder, tmp_path / "moved")

    # Killed in step 15, a run that had begun again would fail: 14 are left.
    assert weights(torchrun(2, JOBS / "killed.py", 15, example, folder)) == unbroken
    moved = torchrun(1, JOBS / "killed.py", 15, example, tmp_path / "moved", "--batch-size", 8)
    assert weights(moved) == pytest.approx(unbroken, abs=1e-5)
