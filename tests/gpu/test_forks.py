"""A forked child goes on with the right indices, on the CPU, and leaves its parent's memory alone."""

import gc

import pytest
import torch

import gpusample as gs
from support import ON_GPU, SAMPLERS, in_fork, python, take

pytestmark = [*ON_GPU, pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_child_continues_the_parents_live_iterator(kind, batched):
    def make(device):
        sampler = SAMPLERS[kind](seed=1, endless=True, device=device, block_size=64)
        return iter(gs.BatchSampler(sampler, 3) if batched else sampler)

    expected, live = take(make("cpu"), 300), make("cuda")
    assert take(live, 5) == expected[:5]
    assert in_fork(lambda: take(live, 295)) == take(live, 295) == expected[5:]


def test_a_child_does_not_read_the_rest_of_a_large_pinned_block():
    torch.ones(1, device="cuda")
    live, expected = iter(gs.RandomSampler(2**20, seed=0)), gs.Permutation(2**20)[:200_000].tolist()
    take(live, 100_000)
    assert in_fork(lambda: take(live, 100_000)) == expected[100_000:]


@pytest.mark.parametrize("replacement", [False, True])
def test_a_child_starts_the_next_epoch_and_drops_everything(replacement):
    weights = torch.arange(1.0, 70_001)
    held = {"sampler": gs.WeightedRandomSampler(weights, None, replacement, seed=0)}
    held["sampler"].indices(device="cuda"), list(held["sampler"])
    held["batches"] = iter(gs.TensorLoader(torch.arange(99, device="cuda"), batch_size=9))
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            next(held["batches"])

    def child():
        first = take(held["sampler"], 3)
        held.clear()
        return first

    assert in_fork(child) == take(held["sampler"], 3)


def test_a_child_collects_a_loop_that_the_parent_abandoned_in_a_cycle():
    torch.ones(1, device="cuda")
    gc.disable()
    try:
        cycle = [iter(gs.DataLoader(range(10**6), batch_size=8, shuffle=True, seed=0))]
        cycle += [next(cycle[0]), cycle]
        del cycle
        assert in_fork(gc.collect) > 0
    finally:
        gc.enable()


def test_a_child_that_exits_normally_frees_nothing_either():
    code = """
import os, sys, gpusample
live = iter(gpusample.WeightedRandomSampler([1, 2], 9000, seed=0, device="cuda"))
next(live)
if child := os.fork():
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert python("-c", code).stdout.strip() == "0"


def test_a_child_says_that_it_cannot_read_weights_on_a_gpu():
    sampler = gs.WeightedRandomSampler(torch.ones(9, device="cuda"), seed=0)
    assert "use spawn, or CPU weights" in in_fork(lambda: list(sampler))


def test_a_child_says_why_it_cannot_draw_from_a_table_on_the_gpu():
    table = gs.AliasTable([1, 2], device="cuda")
    assert "use spawn, or CPU weights" in in_fork(lambda: table.sample(3))
