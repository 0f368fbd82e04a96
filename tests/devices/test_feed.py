"""The feed, the self-check and the fallback, against stand-ins for a GPU."""

import types
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
from gpusample.compute import dispatch, placement, selfcheck, trials
from gpusample.compute.placement import GPU_WORTH
from gpusample.devices import choice, feed, streams
from gpusample_kernels import cpu
from support import python, take

GPU = torch.device("cuda", 0)


class LateLink(streams.Link):
    """A copy spoils its target when it starts, and completes only when awaited, after those before it."""

    error = torch.OutOfMemoryError("CUDA out of memory")

    def __init__(self, pinned=False, fails_at=None):
        self.pinned, self.fails_at, self.queue, self.sent, self.buffers = pinned, fails_at, [], 0, 0

    def buffer(self, count, dtype):
        self.buffers += 1
        return super().buffer(count, dtype)

    def reaches(self, host):
        return self.pinned

    def send(self, compute, host):
        self.sent += 1
        if self.sent == self.fails_at:
            raise self.error
        host.fill_(-1)
        self.queue.append(copy := lambda: compute(host))

        def wait():
            while copy in self.queue:
                self.queue.pop(0)()

        return wait


def count_up(out, first):
    torch.arange(first, first + len(out), out=out)


@pytest.mark.parametrize("total", [0, 1, 1024, 1025, 50_000])
def test_the_ring_waits_for_each_block_and_reuses_none_too_early(total):
    link = LateLink()
    blocks = [block.clone() for block in feed.feed(link, count_up, feed.block_sizes(0, total, 4096))]
    assert [x for block in blocks for x in block.tolist()] == list(range(total))
    assert link.buffers <= 3


def test_the_feed_is_one_block_ahead_and_starts_small():
    link = LateLink()
    blocks = feed.feed(link, count_up, feed.block_sizes(0, None, 2**14))
    assert [(len(next(blocks)), link.sent, len(link.queue)) for _ in range(4)] == [
        (1024, 2, 1),
        (4096, 3, 1),
        (2**14, 4, 1),
        (2**14, 5, 1),
    ]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_host_tensor_is_filled_block_by_block(pinned):
    link, out = LateLink(pinned), torch.empty(1000, dtype=torch.int32)
    feed.drain(link, count_up, out, 64)
    assert out.tolist() == list(range(1000))
    assert link.buffers == (0 if pinned else 2)


@pytest.fixture
def pretend(monkeypatch, unchecked, short_epochs_use_the_gpu):
    """A GPU for "auto" to find, whose kernels are the CPU's twins and whose copies are late."""
    gpu = types.SimpleNamespace(kernels=types.SimpleNamespace(**vars(cpu)), link=LateLink())
    trial = trials.Trial
    monkeypatch.delenv("GPUSAMPLE_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name in ("is_current_stream_capturing", "get_sync_debug_mode", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: False)
    monkeypatch.setattr(choice, "gpu_in_use", lambda: GPU)
    monkeypatch.setattr(selfcheck, "triton_kernels", lambda device: gpu.kernels)
    monkeypatch.setattr(trials, "Trial", lambda kernels, device, *case: trial(kernels, choice.CPU, *case))
    monkeypatch.setattr(streams, "link", lambda device: gpu.link)
    monkeypatch.setattr(streams, "wait_until_writable", lambda *_: None)
    return gpu


N = 2**16
EXPECTED = gs.randperm(N, seed=0).tolist()


def test_a_sampler_reads_a_healthy_gpu_through_the_feed(pretend):
    with warnings.catch_warnings(action="error"):
        assert list(gs.RandomSampler(N, seed=0)) == EXPECTED
        batches = list(gs.BatchSampler(gs.RandomSampler(N, seed=0, block_size=2000), 1000, output="tensor"))
    assert torch.cat(batches).tolist() == EXPECTED
    assert pretend.link.sent > 30


@pytest.mark.parametrize("endless", [False, True])
def test_an_epoch_of_fewer_than_2_to_the_24_samples_stays_on_the_cpu(pretend, monkeypatch, endless):
    monkeypatch.setattr(placement, "GPU_WORTH", GPU_WORTH)
    take(gs.RandomSampler(2**24 - 1, seed=0, endless=endless), 2)
    assert pretend.link.sent == 0
    take(gs.RandomSampler(2**24, seed=0, endless=endless), 2)
    assert pretend.link.sent > 0


def no_triton(gpu, monkeypatch):
    def load(device):
        raise ModuleNotFoundError("No module named 'triton'")

    monkeypatch.setattr(selfcheck, "triton_kernels", load)


def wrong_bits(gpu, monkeypatch):
    gpu.kernels.block = lambda out, net, pass_, start, step: cpu.block(out, net, pass_ + 1, start, step)


def no_compile(gpu, monkeypatch):
    def block(out, net, pass_, start, step):
        raise RuntimeError("ptxas failed")

    gpu.kernels.block = block


def no_wait(gpu, monkeypatch):
    send = gpu.link.send
    gpu.link.send = lambda *arguments: (send(*arguments), lambda: None)[1]


FAULTS = [(no_triton, "No module"), (wrong_bits, "known answer"), (no_compile, "ptxas"), (no_wait, "damaged")]


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_faulty_gpu_gives_one_warning_and_the_same_indices(pretend, monkeypatch, fault, cause):
    fault(pretend, monkeypatch)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert list(gs.RandomSampler(N, seed=0)) == gs.RandomSampler(N, seed=0).indices().tolist() == EXPECTED
    assert len(caught) == 1


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_forced_backend_never_falls_back(pretend, monkeypatch, fault, cause):
    fault(pretend, monkeypatch)
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=cause):
        gs.randperm(5, seed=0)


@pytest.mark.parametrize("read", [list, lambda sampler: sampler.indices().tolist()])
def test_auto_survives_running_out_of_memory(pretend, read):
    take(gs.RandomSampler(N, seed=0), 1)
    pretend.link.fails_at = pretend.link.sent + (4 if read is list else 1)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert read(gs.RandomSampler(N, seed=0)) == EXPECTED


def test_a_named_device_reports_running_out_of_memory(pretend, monkeypatch):
    take(gs.RandomSampler(N, seed=0), 1)
    pretend.link.fails_at = pretend.link.sent + 1
    monkeypatch.setattr(choice, "_named_before", torch.device)
    with pytest.raises(torch.OutOfMemoryError):
        gs.randperm(5, device="cuda:0", out=torch.empty(5, dtype=torch.int64))


@pytest.mark.parametrize("read", [list, lambda sampler: sampler.indices()])
def test_no_other_error_is_taken_for_a_full_gpu(pretend, read):
    take(gs.RandomSampler(N, seed=0), 1)
    pretend.link.fails_at, pretend.link.error = pretend.link.sent + 1, RuntimeError("CUDA error: invalid argument")
    with pytest.raises(RuntimeError, match="invalid argument"):
        read(gs.RandomSampler(N, seed=0))


def test_a_host_tensor_longer_than_a_block_is_filled_from_any_offset(pretend, monkeypatch):
    monkeypatch.setattr(dispatch, "BULK_BLOCK", 1000)
    assert gs.RandomSampler(N, seed=0).indices(777, 2500).tolist() == EXPECTED[777:3277]
    assert pretend.link.sent == 5 + 3  # after the self-check's


@pytest.mark.parametrize("output", ["numpy", "tensor"])
def test_batches_own_their_memory_though_the_ring_is_reused(pretend, output):
    batches = list(gs.BatchSampler(gs.RandomSampler(N, seed=0, block_size=2000), 100, output=output))
    assert np.concatenate(batches).tolist() == EXPECTED
    assert batches[0].base is None if output == "numpy" else batches[0].untyped_storage().nbytes() == 800


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("tried to allocate 2 MiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: operation not permitted when stream is capturing"),
        RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned"
        ),
        MemoryError(),
    ],
)
def test_a_passing_error_in_the_self_check_is_not_remembered(pretend, error):
    pretend.link.fails_at, pretend.link.error = 1, error
    with pytest.warns(RuntimeWarning, match="must wait"):
        assert list(gs.RandomSampler(N, seed=0)) == EXPECTED
    assert pretend.link.sent == 1
    assert list(gs.RandomSampler(N, seed=0)) == EXPECTED
    assert pretend.link.sent == 1 + 5 + 4


def test_a_real_failure_is_remembered(pretend):
    pretend.link.fails_at, pretend.link.error = 1, RuntimeError("CUDA error: invalid argument")
    with pytest.warns(RuntimeWarning, match="invalid argument"):
        assert list(gs.RandomSampler(N, seed=0)) == list(gs.RandomSampler(N, seed=0)) == EXPECTED
    assert pretend.link.sent == 1


@pytest.mark.parametrize("told_by", ["its message", "the next call"])
def test_an_error_that_poisons_the_context_is_raised_and_no_fallback_announced(pretend, monkeypatch, told_by):
    def fail(*_):
        raise RuntimeError("CUDA error: of a kind not yet invented")

    message = "an illegal memory access was encountered" if told_by == "its message" else "unknown error"
    pretend.link.fails_at, pretend.link.error = 1, RuntimeError(f"CUDA error: {message}")
    if told_by == "the next call":
        monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match="CUDA is unusable"):
        list(gs.RandomSampler(N, seed=0))


def test_the_backend_setting_keeps_auto_on_the_cpu_and_is_checked(pretend, monkeypatch):
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    assert list(gs.RandomSampler(N, seed=0)) == gs.randperm(N, seed=0, device="auto").tolist() == EXPECTED
    assert pretend.link.sent == 0
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "gpu")
    with pytest.raises(ValueError, match="GPUSAMPLE_BACKEND"):
        gs.randperm(3)


def test_the_triton_backend_needs_no_other_setting():
    pytest.importorskip("triton", minversion="3.4")
    code = """
import os, sys
os.environ.pop("TRITON_INTERPRET", None)
import gpusample
print(list(gpusample.RandomSampler(9, seed=0)), "numba" in sys.modules)"""
    assert python("-c", code, GPUSAMPLE_BACKEND="triton").stdout.strip() == f"{gs.randperm(9, seed=0).tolist()} False"
