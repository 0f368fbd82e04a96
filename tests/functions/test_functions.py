import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
from support import python


def test_a_permutation_indexes_like_a_list():
    p, whole = gs.Permutation(50, 3), gs.randperm(50, seed=3).tolist()
    assert (len(p), list(p), p[7], p[-1], type(p[0])) == (50, whole, whole[7], whole[-1], int)
    for part in np.s_[:, 5:40:3, ::-1, 40:5:-7, 9:9, 60:, -5:, -99::-1, :: 10**30]:
        assert p[part].tolist() == whole[part]
    assert list(pickle.loads(pickle.dumps(p))) == whole


def test_empty_and_single_permutations_work():
    assert (gs.randperm(0).tolist(), gs.randperm(1).tolist()) == ([], [0])
    assert (gs.Permutation(0)[:].tolist(), list(gs.Permutation(0)), gs.Permutation(1)[0]) == ([], [], 0)
    assert gs.Permutation(0).take(torch.tensor([])).tolist() == []


def test_numpy_and_torch_integers_count():
    expected = gs.randperm(9, seed=2**63)
    assert gs.randperm(np.int32(9), seed=np.uint64(2**63)).equal(expected)
    assert gs.RandomSampler(torch.tensor(9), seed=np.uint64(2**63), rank=np.int8(0)).indices().equal(expected)
    assert gs.RandomSampler(np.zeros(9), seed=2**63).indices().equal(expected)


def test_a_generator_gives_one_seed_and_is_advanced():
    generator = torch.Generator().manual_seed(1)
    first, second = gs.randperm(99, generator=generator), gs.randperm(99, generator=generator)
    assert not first.equal(second)
    sampler = gs.RandomSampler(99, generator=generator.manual_seed(1))
    assert list(sampler) == first.tolist()
    assert gs.shuffle_slice(torch.arange(99), generator=generator).equal(second)
    assert not hasattr(sampler, "generator")


def test_the_global_generator_seeds_the_rest():
    torch.manual_seed(4)
    sampler, later = gs.RandomSampler(99), gs.randperm(99)
    torch.manual_seed(4)
    assert gs.randperm(99).tolist() == list(sampler) != later.tolist()


def test_an_empty_out_is_resized():
    out = torch.empty(0, dtype=torch.int32)
    assert gs.randperm(5, seed=0, out=out).tolist() == gs.randperm(5, seed=0).tolist() == out.tolist()


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_change_no_index(threads):
    weights, before = torch.arange(1000.0), torch.get_num_threads()
    p, sampler = gs.Permutation(2**22 + 3), gs.WeightedRandomSampler(weights, 2**20 + 1, seed=0)
    torch.set_num_threads(threads)
    try:
        shuffled, drawn = p[:], gs.multinomial(weights, 2**20 + 1, True, seed=0)
    finally:
        torch.set_num_threads(before)
    assert shuffled.equal(torch.cat([p[i : i + 2**16] for i in range(0, len(p), 2**16)]))
    assert drawn.tolist() == list(sampler)


def test_results_follow_the_default_device_and_samplers_do_not():
    expected = list(gs.RandomSampler(9, seed=0))
    with torch.device("meta"):
        assert gs.randperm(9).is_meta
        assert gs.randperm(9, seed=0, device="cpu").tolist() == expected == list(gs.RandomSampler(9, seed=0))
        assert gs.RandomSampler(9, seed=0).indices().tolist() == expected
        assert len(list(gs.WeightedRandomSampler([1, 2], replacement=False))) == 2
        assert len(list(gs.MixtureSampler([1, 2]))) == 3


def test_importing_loads_no_compiler_and_leaves_cuda_alone():
    code = """
import sys, gpusample
assert "torch" not in sys.modules
import torch
torch.cuda.is_available = torch.cuda.init = torch.cuda.device_count = None
from gpusample import *
RandomSampler(10**12, seed=0).state_dict()
print([name for name in ("triton", "numba") if name in sys.modules])"""
    assert python("-c", code).stdout.strip() == "[]"


EXACT_BELOW = {
    torch.int8: 128,
    torch.uint8: 256,
    torch.int16: 2**15,
    torch.uint16: 2**16,
    torch.uint32: 2**32,
    torch.float8_e4m3fn: 17,
    torch.bfloat16: 257,
    torch.float16: 2049,
    torch.float32: 2**24 + 1,
    torch.complex64: 2**24 + 1,
    torch.float64: 2**53 + 1,
}


@pytest.mark.parametrize("dtype", EXACT_BELOW, ids=str)
def test_a_dtype_serves_as_far_as_it_holds_every_index(dtype):
    n = EXACT_BELOW[dtype]
    p = gs.Permutation(n, 1)
    assert p.block(int(p.inverse(torch.tensor(n - 1))), 1, dtype=dtype).tolist() == [n - 1]
    result = gs.randperm(min(n, 3000), seed=1, dtype=dtype)
    assert (result.dtype, result.tolist()) == (dtype, gs.randperm(min(n, 3000), seed=1).tolist())
    with pytest.raises(ValueError, match=f"{dtype}, which holds indices below {n} exactly"):
        gs.randperm(n + 1, dtype=dtype)


def test_another_dtype_is_converted_block_by_block(device, monkeypatch):
    monkeypatch.setattr("gpusample.compute.dispatch.BULK_BLOCK", 16)
    result = gs.randperm(50, seed=1, dtype=torch.float32, device=device, layout=torch.strided, requires_grad=True)
    assert (result.device, result.requires_grad, result.is_leaf) == (device, True, True)
    assert result.tolist() == gs.randperm(50, seed=1).tolist()


@pytest.mark.parametrize("shape", [(), (2,), (9,), (2, 4), (1, 5)])
def test_out_is_resized_as_in_torch_but_not_by_a_call_that_is_refused(shape):
    out = torch.zeros(shape, dtype=torch.int64)
    with pytest.raises(ValueError, match="seed"):
        gs.randperm(5, seed=-1, out=out)
    assert out.shape == shape
    assert gs.randperm(5, seed=1, out=out) is out
    assert out.tolist() == gs.randperm(5, seed=1).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_pinned_result_is_on_the_host(device, dtype):
    result = gs.randperm(50, seed=1, device=device, dtype=dtype, pin_memory=True)
    assert (result.is_pinned(), result.tolist()) == (True, gs.randperm(50, seed=1).tolist())


def test_multinomial_takes_torchs_name_for_the_weights():
    assert gs.multinomial(input=torch.ones(9), num_samples=4, seed=1).equal(gs.multinomial([1] * 9, 4, seed=1))


def test_membership_is_answered_without_a_search():
    p = gs.Permutation(10**12)
    assert all(index in p for index in (0, 10**12 - 1, 3.0, torch.tensor(7)))
    assert not any(other in p for other in (-1, 10**12, 2.5, "3", None, float("nan"), float("inf")))


P = gs.Permutation(10)
BAD = [
    (ValueError, "n must be at least 0, got -1", lambda: gs.randperm(-1)),
    (TypeError, "n must be an integer, got 2.5", lambda: gs.randperm(2.5)),
    (TypeError, "n must be an integer, got True", lambda: gs.randperm(True)),
    (ValueError, r"n must be at most 2\^62", lambda: gs.Permutation(2**62 + 1)),
    (ValueError, "seed must be at least 0", lambda: gs.randperm(3, seed=-1)),
    (ValueError, r"seed must be at most 2\^64 - 1", lambda: gs.RandomSampler(3, seed=2**64)),
    (ValueError, "both seed=1 and a generator", lambda: gs.randperm(3, seed=1, generator=torch.Generator())),
    (ValueError, "both seed=1 and a gen", lambda: gs.DistributedSampler(3, seed=1, generator=torch.Generator())),
    (TypeError, "generator must be", lambda: gs.randperm(3, generator=5)),
    (ValueError, "dtype is torch.int32", lambda: gs.randperm(2**31 + 1, dtype=torch.int32)),
    (ValueError, "out is torch.int32", lambda: gs.Permutation(2**40).block(0, 1, out=torch.ones(1).int())),
    (TypeError, "dtype must be", lambda: gs.randperm(3, dtype=torch.bool)),
    (TypeError, "dtype must be", lambda: gs.randperm(3, dtype="int64")),
    (ValueError, "layout must be", lambda: gs.randperm(3, layout=torch.sparse_coo)),
    (TypeError, "requires_grad=True needs", lambda: gs.randperm(3, requires_grad=True)),
    (ValueError, "not pinned", lambda: gs.randperm(3, out=torch.arange(3), pin_memory=True)),
    (TypeError, "weights once", lambda: gs.multinomial([1], 1, input=[1])),
    (TypeError, "num_samples", lambda: gs.multinomial(input=[1])),
    (ValueError, "dtype is torch.int32 but out", lambda: gs.randperm(1, dtype=torch.int32, out=torch.tensor([1]))),
    (ValueError, "cannot grow", lambda: gs.randperm(3, out=torch.from_numpy(torch.arange(2).numpy()))),
    (ValueError, "out must", lambda: gs.randperm(3, out=torch.tensor([1]).expand(3))),
    (ValueError, "device='cuda:99' is absent", lambda: gs.randperm(3, device="cuda:99")),
    (ValueError, "device='cuda:99' is absent", lambda: gs.RandomSampler(3, device="cuda:99")),
    (ValueError, "device='gpu'", lambda: gs.RandomSampler(3, device="gpu")),
    (ValueError, "step", lambda: P.block(0, 2, 0)),
    (ValueError, "step", lambda: P[::0]),
    (ValueError, "step", lambda: gs.shuffle_slice(torch.ones(3), 0, 0)),
    (TypeError, "tensor must be", lambda: gs.shuffle_slice([1, 2])),
    (IndexError, "position", lambda: P[10]),
    (IndexError, "position", lambda: P[-11]),
    (IndexError, "start", lambda: P.block(10, 1)),
    (IndexError, "count", lambda: P.block(2, 4, -1)),
    (IndexError, "positions must be at most 9, got 10", lambda: P.take(torch.tensor([0, 10]))),
    (IndexError, "indices must be at least 0", lambda: P.inverse(torch.tensor([-1]))),
    (TypeError, "positions must hold integers", lambda: P.take(torch.ones(1))),
    (ValueError, "rank must be at most 1, got 2", lambda: gs.DistributedSampler(9, 2, 2)),
    (ValueError, "num_replicas", lambda: gs.DistributedSampler(9, 0)),
    (ValueError, "pass seed=", lambda: gs.RandomSampler(9, rank=0, num_replicas=2)),
    (TypeError, "group", lambda: gs.RandomSampler(9, group=-100)),
    (TypeError, "data_source", lambda: gs.RandomSampler(1e9)),
    (TypeError, "data_source", lambda: gs.RandomSampler("1000")),
    (TypeError, "replacement", lambda: gs.RandomSampler(9, 5)),
    (ValueError, "data_source is empty", lambda: gs.RandomSampler(0, num_samples=1)),
    (ValueError, "endless needs", lambda: gs.RandomSampler(0, endless=True)),
    (ValueError, "epoch_size", lambda: gs.RandomSampler(9, endless=True, epoch_size=3)),
    (ValueError, "shuffle=False", lambda: gs.RandomSampler(9, True, shuffle=False)),
    (ValueError, "block_size", lambda: gs.RandomSampler(9, block_size=0)),
    (ValueError, "epoch", lambda: gs.RandomSampler(9).set_epoch(-1)),
    (ValueError, "position must be at most 9", lambda: gs.RandomSampler(9).seek(10)),
    (IndexError, "count", lambda: gs.RandomSampler(9).indices(5, 5)),
    (ValueError, "count", lambda: gs.RandomSampler(9, endless=True).indices()),
    (ValueError, "batch_size", lambda: gs.BatchSampler(gs.RandomSampler(9), 0)),
    (ValueError, "output", lambda: gs.BatchSampler(gs.RandomSampler(9), 2, output="array")),
    (TypeError, "use_distributed_sampler=False", lambda: gs.BatchSampler(range(9), 2)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD, ids=[f"{i}-{row[1]}" for i, row in enumerate(BAD)])
def test_bad_input_is_refused_by_name(error, message, call):
    with pytest.raises(error, match=message):
        call()
