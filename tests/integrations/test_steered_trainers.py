"""Whatever a random program does to a sampler, each trainer sees what a plain loop does, and so does a resume."""

import pytest

from support import ROOT, torchrun

for name in ("lightning", "accelerate", "transformers", "torchdata"):
    pytest.importorskip(name)

from jobs import steered  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("trainer", steered.TRAINERS)
def test_a_trainer_sees_what_a_plain_loop_does_and_resumes_from_any_checkpoint(trainer, seed, tmp_path):
    steered.check(trainer, steered.Program(seed), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 103))
@pytest.mark.parametrize("trainer", steered.TRAINERS)
def test_so_does_one_with_workers(trainer, seed, tmp_path):
    steered.check(trainer, steered.Program(seed, workers=2), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", steered.TRAINERS)
def test_so_do_two_ranks(trainer, tmp_path):
    assert torchrun(2, ROOT / "tests/jobs/steered.py", trainer, tmp_path).stdout.count("all agree") == 2
