"""NumPy stands in for Numba at a process's start, with the same bits."""

import pytest
import torch

import answers
import gpusample as gs
from gpusample.compute import engines
from gpusample_kernels import plain
from support import SAMPLERS, python

CASES = [(family, case) for family in ("permutation", "lookup") for case in answers.sections()[family]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize(("family", "case"), CASES)
def test_numpy_alone_gives_the_known_answer(family, case, dtype, monkeypatch):
    monkeypatch.setattr(plain, "indices_left", 10**12)
    monkeypatch.setattr(plain, "compiled", None)
    if dtype is torch.int32 and family == "permutation" and max(case["first"]) < 2**24:
        case = case | {"out": "int32"}
    indices = answers.COMPUTED_BY[family](answers.Trial(plain, torch.device("cpu"), case))
    assert (indices[:4], answers.fingerprint(indices)) == (case["first"], case["fingerprint"])


@pytest.mark.parametrize("indices", [10**12, 10**4])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_is_the_same_before_and_across_the_change(kind, indices, monkeypatch):
    def epochs():
        sampler = SAMPLERS[kind](seed=2**64 - 1, rank=1, num_replicas=3, epoch_size=50, block_size=7)
        return [list(sampler) for _ in range(3)]

    expected = epochs()
    monkeypatch.setattr(engines, "_compiled", lambda: engines._PLAIN)
    monkeypatch.setattr(plain, "indices_left", indices)
    assert epochs() == expected


@pytest.mark.slow
def test_numba_is_loaded_only_once_it_pays():
    code = """
import sys, torch, gpusample as gs
part, _ = gs.random_split(range(10**12), [0.5, 0.5], seed=1)
print(next(iter(gs.DataLoader(part, 3, shuffle=True, seed=1))).tolist(), "numba" in sys.modules)
gs.randperm(9, out=(out := torch.empty(0, dtype=torch.int32))).resize_(99)
for _ in range(10**4):
    gs.randperm(1000)
print("numba" in sys.modules)
"""
    part, _ = gs.random_split(range(10**12), [0.5, 0.5], seed=1)
    expected = next(iter(gs.DataLoader(part, 3, shuffle=True, seed=1))).tolist()
    assert python("-c", code).stdout == f"{expected} False\nTrue\n"
