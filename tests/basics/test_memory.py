"""No tensor, and no change to one during a call, ends the process or damages its heap."""

import os

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import gpusample as gs
from gpusample_kernels.spec import Summary
from support import in_fork

pytestmark = pytest.mark.filterwarnings("ignore")

N = 5000


def freed(dtype, left=0):
    tensor = torch.ones(N, dtype=dtype)
    tensor.untyped_storage().resize_(left)
    return tensor


def fake(dtype):
    with FakeTensorMode():
        return torch.ones(N, dtype=dtype)


def cut_short(dtype, path):
    torch.ones(N, dtype=dtype).numpy().tofile(path)
    mapped = np.memmap(path, torch.ones(0, dtype=dtype).numpy().dtype, "r+")
    os.truncate(path, 8)
    return torch.from_numpy(mapped)


HOLLOW = {
    "freed": lambda dtype, path: freed(dtype),
    "shrunk": lambda dtype, path: freed(dtype, 64),
    "fake": lambda dtype, path: fake(dtype),
    "functional": lambda dtype, path: torch._to_functional_tensor(torch.ones(N, dtype=dtype)),
    "zero": lambda dtype, path: torch._efficientzerotensor(N, dtype=dtype),
    "cut short": cut_short,
}
USES = {
    "weights": (torch.float32, lambda x: gs.multinomial(x, 3, seed=1)),
    "weights of a sampler": (torch.float64, lambda x: gs.WeightedRandomSampler(x, seed=1)),
    "weights of sources": (torch.float32, lambda x: gs.MixtureSampler([5] * N, x)),
    "labels": (torch.int64, gs.WeightedRandomSampler.balanced),
    "out": (torch.int64, lambda x: gs.randperm(N, seed=1, out=x)),
    "out of a block": (torch.int32, lambda x: gs.Permutation(N).block(0, N, out=x)),
    "tensor": (torch.float32, lambda x: gs.shuffle_slice(x, seed=1)),
    "positions": (torch.int64, gs.Permutation(9).take),
    "indices": (torch.int64, gs.SubsetRandomSampler),
    "source": (torch.int64, lambda x: list(gs.CustomSampler(x))),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_with_no_memory_is_refused_by_name(tmp_path, kind, use):
    dtype, call = USES[use]
    message = in_fork(lambda: str(call(HOLLOW[kind](dtype, tmp_path / "mapped"))))
    assert f"Error: {use.split()[0]} " in message
    assert ("cut short" if kind == "cut short" else "no memory") in message


def test_a_read_only_mapping_is_read_and_never_written(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(N))
    mapped = np.load(tmp_path / "a.npy", "r")
    assert "out is in memory that is read-only" in in_fork(lambda: gs.randperm(N, out=torch.from_numpy(mapped)))
    assert gs.shuffle_slice(torch.from_numpy(mapped), seed=1).equal(gs.randperm(N, seed=1))
    writable = np.load(tmp_path / "a.npy", "r+")
    gs.randperm(N, seed=1, out=torch.from_numpy(writable))
    assert mapped.tolist() == gs.randperm(N, seed=1).tolist()
    os.truncate(tmp_path / "a.npy", 200)
    assert "cut short" in in_fork(lambda: gs.multinomial(mapped, 1))


def test_a_sampler_under_fake_tensors_raises():
    def draw():
        with FakeTensorMode():
            return list(gs.RandomSampler(N, seed=1))

    assert "fake" in in_fork(draw)


def test_writing_out_tells_autograd():
    for write in (lambda out: gs.randperm(9, out=out), lambda out: gs.multinomial([1] * 9, 9, out=out)):
        order, x = gs.randperm(9, seed=1), torch.ones(9, requires_grad=True)
        loss = x[order[:5]].sum()
        write(order)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert gs.randperm(9, seed=1, out=torch.empty(9, dtype=torch.int64)).equal(gs.randperm(9, seed=1))


BEFORE_AND_AFTER = {
    "more are positive": (np.arange(N) < 80, np.ones(N)),
    "fewer are positive": (np.ones(N), np.arange(N) < 3),
    "all are zero": (np.ones(N), np.zeros(N)),
    "they have grown": (np.full(N, 1e-9), np.arange(N)),
    "they are no numbers": (np.ones(N), np.full(N, np.nan)),
}


@pytest.mark.parametrize("change", BEFORE_AND_AFTER)
def test_kernels_stay_in_bounds_when_the_weights_are_not_those_that_were_counted(kernels, device, change):
    before, after = (torch.tensor(w, dtype=torch.float64, device=device) for w in BEFORE_AND_AFTER[change])
    summary = kernels.summarise(before)
    indices, verdict = kernels.race(after, 70, 1, 0, summary=summary)
    possible = bool(after.isfinite().all()) and int(after.count_nonzero()) >= 70
    if verdict:
        assert possible and len(set(indices.tolist())) == 70 and after[indices].min() > 0
    else:  # the CPU may also refuse weights that are good, but not those of the summary
        assert not possible or device.type == "cpu"


def test_a_race_writes_no_more_than_was_counted():
    from gpusample_kernels import cpu

    weights = torch.ones(10**6)
    few = Summary(70, *cpu.summarise(weights)[1:])
    assert in_fork(lambda: cpu.race(weights, 70, 1, 0, summary=few)[1]) is False


@pytest.mark.parametrize("seed", range(4))
def test_the_pairing_of_an_alias_table_stays_in_its_queue_whatever_the_sums(seed):
    from gpusample_kernels.cpu import alias

    surplus = torch.randint(-(2**32), 2**32, (N,), generator=torch.Generator().manual_seed(seed)) + (seed - 2) * 2**30
    queue = torch.full((N + 2,), 2**30, dtype=torch.int32)

    def pair():
        alias._pair_kernel(alias.buffer(surplus), alias.buffer(queue), 0)
        return int((surplus >> 32).max())

    assert in_fork(pair) < N


@pytest.mark.parametrize("count", [100, 3000, 90_000])
def test_a_result_holds_no_scratch_memory(count):
    drawn = gs.multinomial(torch.rand(10**5), count, seed=1)
    assert drawn.untyped_storage().nbytes() <= 2 * drawn.nbytes


@pytest.mark.parametrize(
    "call",
    [
        lambda n: gs.WeightedRandomSampler.balanced(np.broadcast_to(np.int8(1), n)),
        lambda n: gs.AliasTable(torch.ones(1, dtype=torch.float16).expand(n)),
        lambda n: gs.GroupedBatchSampler.by_length(torch.ones(1).short().expand(n), batch_size=4),
        lambda n: gs.PackingSampler(range(n), 8),
    ],
)
def test_a_limit_is_checked_before_anything_is_copied(call):
    with pytest.raises(ValueError, match="must be at most"):
        call(2**50)
