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
