"""Draws inside the training step never wait for the GPU, or only once."""

import re
from importlib import import_module

import pytest
import torch

import gpusample as gs
from support import ON_GPU, ROOT, counted, no_sync, python

pytestmark = ON_GPU


def test_rows_of_permutations_are_one_launch():
    assert counted(lambda: gs.randperm(196, rows=256, count=49, seed=1, device="cuda")) == (1, 0, 0)


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (5, False), (20, False), (20, True)])
def test_draws_by_row_wait_once_and_their_launches_do_not_follow_the_rows(count, replacement):
    few, many = (torch.ones(rows, 500, device="cuda") for rows in (2, 64))
    launches, _, syncs = counted(lambda: gs.multinomial(many, count, replacement, seed=1))
    assert (launches, syncs) == (counted(lambda: gs.multinomial(few, count, replacement, seed=1))[0], 1)


STEP_CALLS = {
    "few with replacement": lambda w, **o: gs.multinomial(w[0], 9, True, seed=1, **o),
    "many with replacement": lambda w, **o: gs.multinomial(w[0], 999, True, seed=1, **o),
    "few without": lambda w, **o: gs.multinomial(w[0], 3, seed=1, **o),
    "many without": lambda w, **o: gs.multinomial(w[0], 300, seed=1, **o),
    "one from each row": lambda w, **o: gs.multinomial(w, 1, seed=1, **o),
    "more from each row": lambda w, **o: gs.multinomial(w, 3, seed=1, **o),
    "sizes": lambda w, **o: gs.randperm((w[0] * 9).long(), count=4, seed=1, **o),
}


@pytest.mark.parametrize("name", STEP_CALLS)
def test_a_call_waits_once_and_with_non_blocking_never(name):
    call, weights = STEP_CALLS[name], torch.rand(4, 600, generator=torch.Generator().manual_seed(0))
    on_gpu = weights.cuda()
    assert call(on_gpu).tolist() == call(weights, non_blocking=True).tolist()
    with no_sync():
        found = call(on_gpu, non_blocking=True)
    assert found.tolist() == call(weights).tolist()
    assert counted(lambda: call(on_gpu))[2] == 1


@pytest.mark.parametrize("name", ["more from each row", "sizes"])
def test_without_a_wait_bad_input_trips_an_assertion(name):
    """In a process of its own, since that ends the CUDA context."""
    code = (
        "import sys, torch; sys.path.append('tests'); from gpu.test_step import STEP_CALLS\n"
        f"STEP_CALLS[{name!r}](-torch.ones(4, 600, device='cuda'), non_blocking=True); torch.cuda.synchronize()"
    )
    run = python("-c", code, check=False, cwd=ROOT)
    assert run.returncode and re.search("gpusample.* got a.* negative", run.stdout + run.stderr)


def test_a_table_draws_in_one_launch_on_any_stream():
    table, stream = gs.AliasTable(range(99), device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert table.sample((2, 9), seed=1).tolist() == gs.AliasTable(range(99)).sample((2, 9), seed=1).tolist()
    assert counted(lambda: table.sample(99, seed=1)) == (1, 0, 0)


def test_a_large_update_is_spread_over_many_programs():
    slots = torch.randint(50_000, (9000,), generator=torch.Generator().manual_seed(0))
    samplers = [gs.PrioritySampler(50_000, seed=0, device=device) for device in ("cuda", "cpu")]
    for sampler in samplers:
        sampler.update(slots, torch.arange(9000.0))
    samplers[0].update(slots, torch.where(torch.arange(9000) < 8000, 1.0, -1.0))
    with pytest.raises(ValueError, match=r"priorities\[8000\] is -1"):
        samplers[0].check()
    assert samplers[0].state_dict()["priorities"].equal(samplers[1].state_dict()["priorities"])
    assert [x.tolist() for x in samplers[0].sample(99)] == [x.tolist() for x in samplers[1].sample(99)]


@pytest.mark.parametrize("count", [3, 30])
def test_a_matrix_whose_keys_are_too_many_is_raced_in_parts(monkeypatch, count):
    weights = torch.rand(7, 101, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(import_module("gpusample_kernels.gpu.race"), "MOST_KEYS", 350)
    assert gs.multinomial(weights.cuda(), count, seed=1).tolist() == gs.multinomial(weights, count, seed=1).tolist()


def test_drawing_and_updating_priorities_takes_three_launches_and_no_wait():
    sampler = gs.PrioritySampler(10**6, seed=0, device="cuda")
    sampler.update(range(0, 10**6, 999), 1.0)

    def step():
        indices, probabilities = sampler.sample(256)
        sampler.update(indices, probabilities)

    step()
    with no_sync():
        step()
        sampler.update([1, 2], [3.0, 4.0])
    assert counted(step) == (3, 0, 0)


def test_priorities_fall_back_with_the_same_draws_on_the_same_device(monkeypatch, unchecked):
    on_gpu, on_cpu = (gs.PrioritySampler(50, seed=0, device=device) for device in ("cuda", "cpu"))
    for sampler in (on_gpu, on_cpu):
        sampler.update(range(50), range(50))
    monkeypatch.setattr(import_module("gpusample_kernels.gpu.priorities"), "launch", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="priority_draws"):
        indices, _ = on_gpu.sample(20)
    assert indices.is_cuda and indices.tolist() == on_cpu.sample(20)[0].tolist()


def test_the_replay_example_learns_on_cuda():
    report = python("-W", "error:gpusample computes", ROOT / "examples/replay.py", "--device", "cuda").stdout
    assert float(re.search(r"on cuda.* within ([\d.]+)", report)[1]) < 0.05
