"""Draws inside the training step never wait for the GPU, or only once."""

import re
from concurrent.futures import ThreadPoolExecutor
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


@pytest.mark.parametrize("name", ["few with replacement", "more from each row", "sizes"])
def test_without_a_wait_bad_input_trips_an_assertion(name):
    """In a process of its own, since that ends the CUDA context."""
    code = (
        "import sys, torch; sys.path.append('tests'); from gpu.test_step import STEP_CALLS\n"
        f"STEP_CALLS[{name!r}](-torch.ones(4, 600, device='cuda'), non_blocking=True); torch.cuda.synchronize()"
    )
    run = python("-c", code, check=False, cwd=ROOT)
    assert run.returncode and re.search("gpusample.* got a.* negative", run.stdout + run.stderr)


@pytest.mark.parametrize(
    "call",
    [
        "gs.multinomial(torch.ones(9).cuda(), 2, True, starts=[0, 5], sizes=[-3, 1], non_blocking=True)",
        "gs.AliasTable([1, 1], device='cuda').sample((1, 2), exclude=([1, 0], [0], [2]))",
    ],
)
def test_without_a_wait_a_bad_row_trips_an_assertion(call):
    run = python("-c", f"import torch, gpusample as gs; {call}; torch.cuda.synchronize()", check=False)
    assert run.returncode and re.search("gpusample.* got a.* outside its", run.stdout + run.stderr)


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
    weights, race = torch.rand(7, 401, generator=torch.Generator().manual_seed(0)), "gpusample_kernels.gpu.race"
    monkeypatch.setattr(import_module(race), "MOST_COMPARISONS", 0)
    monkeypatch.setattr(import_module(race), "MOST_KEYS", 350 if count == 30 else 1300)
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


# The longest and the shortest rows of each way to draw, and then a vector's.
SHAPES = [(3, 1), (3, 256), (2, 257), (2, 4096), (17, 4097), (2, 8192), (2, 8193), (8193, 5)]
SHAPES += [(1,), (129,), (1024,), (1025,), (4096,), (4097,), (2**16,)]


def awkward(shape):
    """Many are equal, many are zero, and the last is positive."""
    weights = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 4).floor() ** 9
    return weights.index_fill_(-1, torch.tensor(shape[-1] - 1), 0.5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_way_to_draw_gives_the_cpus_draws(shape):
    weights = awkward(shape)
    most = int(weights.count_nonzero(-1).min())
    for count, replacement in [(1, True), (33, True), (min(3, most), False), (min(2000, most), False), (most, False)]:
        found = gs.multinomial(weights.cuda(), count, replacement, seed=1, counter=3)
        assert found.tolist() == gs.multinomial(weights, count, replacement, seed=1, counter=3).tolist()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_way_to_draw_names_a_bad_weight_and_then_forgets_it(shape):
    good, size = awkward(shape).cuda() + 1, shape[-1]
    last = "".join(rf"\[{n - 1}\]" for n in shape)
    for count, replacement in [(2, True), (1, False), (min(2, size), False), (size, False)]:
        for value in (-1.0, float("nan"), float("inf")):
            (bad := good.clone()).view(-1)[-1] = value
            with pytest.raises(ValueError, match=f"weights{last} is {value}"):
                gs.multinomial(bad, count, replacement)
        (few := good.clone()).view(-1)[-size:][0 if replacement else count - 1 :] = 0
        with pytest.raises(ValueError, match="all zero|only .* positive"):
            gs.multinomial(few, count, replacement)
        assert gs.multinomial(good, count, replacement).max() < size


def test_keys_that_tie_in_their_leading_bits_are_settled_by_the_rest():
    weights = torch.ones(2**18)  # over 10,000 keys share their 32 leading bits with another
    assert (
        gs.multinomial(weights.cuda(), len(weights), seed=1).cpu().equal(gs.multinomial(weights, len(weights), seed=1))
    )


@pytest.mark.parametrize(
    ("shape", "count", "replacement"),
    [((4096,), 256, True), ((4096,), 256, False), ((9, 8192), 40, True), ((9, 18), 1, False), ((9, 256), 64, False)],
)
def test_a_small_draw_is_one_launch_and_one_wait_with_no_copy(shape, count, replacement):
    weights = torch.ones(shape, device="cuda")
    assert counted(lambda: gs.multinomial(weights, count, replacement, seed=1)) == (1, 0, 1)


def test_calls_that_are_under_way_together_have_a_verdict_each():
    def work(bad):
        with torch.cuda.stream(torch.cuda.Stream()):
            weights, errors = torch.full((9,), -1.0 if bad else 1.0, device="cuda"), 0
            for _ in range(30):
                try:
                    gs.multinomial(weights, 1, seed=1)
                except ValueError:
                    errors += 1
            return errors

    work(False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [True, False] * 2)) == [30, 0] * 2


def test_a_call_that_was_interrupted_leaves_no_verdict_for_the_next(monkeypatch):
    def interrupt(stream):
        raise KeyboardInterrupt

    weights = torch.ones(9, device="cuda")
    gs.multinomial(weights, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.cuda.Stream, "synchronize", interrupt)
        gs.multinomial(-weights, 1)
    assert gs.multinomial(weights, 9).sum() == 36
