"""The feed, the self-check and the fallback, against stand-ins for a GPU."""

import contextlib
import types
import warnings

import pytest
import torch

import gpusample as gs
from gpusample.compute import dispatch, selfcheck
from gpusample.devices import choice, feed, streams
from gpusample_kernels import cpu
from support import python, take

GPU = torch.device("cuda", 0)


class LateLink(streams.Link):
    """A copy spoils its target when it starts, and completes only when awaited, after those before it."""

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
            raise torch.OutOfMemoryError("CUDA out of memory")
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
    blocks = [block.clone() for block in feed.feed(link, count_up, feed.schedule(0, total, 4096))]
    assert [x for block in blocks for x in block.tolist()] == list(range(total))
    assert link.buffers <= 3


def test_the_feed_is_one_block_ahead_and_starts_small():
    link = LateLink()
    blocks = feed.feed(link, count_up, feed.schedule(0, None, 2**14))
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


def test_the_cuda_link_works_on_its_own_stream_and_restores_the_callers(monkeypatch):
    log = []

    @contextlib.contextmanager
    def scope(what):
        log.append(f"enter {what}")
        yield
        log.append(f"leave {what}")

    class Stream:
        def __init__(self, device, priority):
            pass

        def __str__(self):
            return "side"

        def record_event(self):
            log.append("record")
            return types.SimpleNamespace(synchronize=lambda: log.append("wait"))

    class Host:
        dtype = torch.int64

        def __len__(self):
            return 4

        def copy_(self, block, non_blocking):
            log.append(f"copy {len(block)} non_blocking={non_blocking}")

    for name, value in {"Stream": Stream, "device": scope, "stream": scope}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    streams.CudaLink(torch.device("meta")).send(lambda block: log.append(f"launch on {block.device}"), Host())()
    expected = "enter meta, enter side, launch on meta, copy 4 non_blocking=True, record, leave side, leave meta, wait"
    assert ", ".join(log) == expected


@pytest.fixture
def pretend(monkeypatch):
    """ "auto" finds a GPU, whose kernels are the CPU's twins and whose copies are late."""
    gpu = types.SimpleNamespace(kernels=types.SimpleNamespace(**vars(cpu)), link=LateLink())
    compute = selfcheck.compute
    monkeypatch.delenv("GPUSAMPLE_BACKEND", raising=False)
    monkeypatch.setattr(choice, "automatic", lambda: GPU)
    monkeypatch.setattr(choice, "triton_kernels", lambda device: gpu.kernels)
    monkeypatch.setattr(selfcheck, "compute", lambda kernels, device, *case: compute(kernels, choice.CPU, *case))
    monkeypatch.setattr(dispatch, "_warned", set())
    for module in (dispatch, selfcheck):
        monkeypatch.setattr(module, "link", lambda device: gpu.link)
    dispatch._fault.cache_clear()
    yield gpu
    dispatch._fault.cache_clear()


N = 2**16
EXPECTED = gs.randperm(N, seed=0).tolist()


def test_a_sampler_reads_a_healthy_gpu_through_the_feed(pretend):
    with warnings.catch_warnings(action="error"):
        assert list(gs.RandomSampler(N, seed=0)) == EXPECTED
        batches = list(gs.BatchSampler(gs.RandomSampler(N, seed=0, block_size=2000), 1000, output="tensor"))
    assert torch.cat(batches).tolist() == EXPECTED
    assert pretend.link.sent > 30


def test_a_short_epoch_stays_on_the_cpu(pretend):
    assert len(list(gs.RandomSampler(N - 1, seed=0))) == N - 1
    assert pretend.link.sent == 0


def no_triton(gpu, monkeypatch):
    def load(device):
        raise ModuleNotFoundError("No module named 'triton'")

    monkeypatch.setattr(choice, "triton_kernels", load)


def wrong_bits(gpu, monkeypatch):
    gpu.kernels.block = lambda out, net, pass_, start, step: cpu.block(out, net, pass_ + 1, start, step)


def no_compile(gpu, monkeypatch):
    def block(*arguments):
        raise RuntimeError("ptxas failed")

    gpu.kernels.block = block


def no_wait(gpu, monkeypatch):
    send = gpu.link.send
    gpu.link.send = lambda *arguments: (send(*arguments), lambda: None)[1]


FAULTS = [(no_triton, "No module"), (wrong_bits, "known answer 0"), (no_compile, "ptxas"), (no_wait, "damaged")]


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
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(torch.OutOfMemoryError):
        gs.randperm(5, device="cuda:0", out=torch.empty(5, dtype=torch.int64))


def test_auto_honours_local_rank_the_cpu_setting_and_forks(monkeypatch):
    monkeypatch.delenv("GPUSAMPLE_BACKEND", raising=False)
    for name, value in {"is_available": True, "is_initialized": False, "device_count": 4, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert choice.automatic() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert choice.automatic() == torch.device("cuda", 3)
    monkeypatch.setattr(choice, "_forked", True)
    assert choice.automatic() == choice.CPU
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert choice.automatic() == torch.device("cuda", 1)
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    assert choice.automatic() == choice.CPU
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "gpu")
    with pytest.raises(ValueError, match="GPUSAMPLE_BACKEND"):
        gs.randperm(3)


def test_the_triton_backend_needs_no_other_setting():
    pytest.importorskip("triton")
    code = """
import os, sys
os.environ.pop("TRITON_INTERPRET", None)
import gpusample
print(list(gpusample.RandomSampler(9, seed=0)), "numba" in sys.modules)"""
    assert python("-c", code, GPUSAMPLE_BACKEND="triton").stdout.strip() == f"{gs.randperm(9, seed=0).tolist()} False"
