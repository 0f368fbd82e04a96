"""The self-check runs every variant that is launched, and no other."""

import sys
import types

import pytest
import torch

import gpusample as gs
from gpusample.compute import dispatch, engines, selfcheck
from gpusample.compute.families import FAMILIES
from gpusample.devices import choice
from gpusample_kernels import cpu
from support import no_sync


def shifted(count, dtype, device):
    """A tensor that is not aligned to 16 bytes."""
    return torch.arange(1, count + 2).to(device, dtype)[1:]


CALLS = {
    "a sampler": lambda d: list(gs.RandomSampler(9, seed=0, rank=1, num_replicas=2)),
    "passes": lambda d: list(gs.RandomSampler(3, num_samples=9)),
    "unaligned int32": lambda d: gs.randperm(9, out=shifted(9, torch.int32, d), device=d),
    "inverse": lambda d: gs.Permutation(11).inverse(shifted(9, torch.int64, d)),
    "narrow rows": lambda d: gs.shuffle_slice(shifted(18, torch.int16, d).view(9, 2)),
    "rows of bytes": lambda d: gs.shuffle_slice(torch.ones(9, 5, dtype=torch.uint8, device=d), 1, 2),
    "wide rows": lambda d: gs.shuffle_slice(torch.ones(3, 40, device=d)),
    "the widest rows": lambda d: gs.shuffle_slice(torch.ones(3, 600, dtype=torch.float64, device=d)),
    "unaligned weights": lambda d: gs.multinomial(shifted(9, torch.float64, d), 9, True, dtype=torch.int32),
    "weights from the host": lambda d: gs.WeightedRandomSampler([1, 2]).indices(device=d),
    "a race": lambda d: gs.multinomial(torch.ones(9, device=d), 9),
    "a few draws": lambda d: gs.multinomial(torch.ones(99, device=d).half(), 2, True, counter=torch.tensor(1).to(d)),
    "a few winners": lambda d: gs.multinomial(torch.ones(999, device=d).bfloat16(), 2),
    "short rows": lambda d: gs.multinomial(shifted(18, torch.float32, d).view(2, 9), 3),
    "long rows": lambda d: gs.multinomial(torch.ones(2, 999, device=d), 3, counter=torch.tensor(1, device=d)),
    "deep rows": lambda d: gs.multinomial(torch.ones(2, 999, device=d), 300, True),
    "a counter": lambda d: gs.randperm(9, device=d, counter=shifted(1, torch.int64, d)[0]),
    "rows and a counter": lambda d: gs.randperm(9, rows=2, device=d, counter=torch.tensor(1, device=d)),
    "sizes": lambda d: gs.randperm(shifted(9, torch.int64, d), count=3),
    "a table": lambda d: gs.AliasTable([1, 2], device=d).sample(3, counter=torch.tensor(1, device=d)),
    "a race from the host": lambda d: gs.WeightedRandomSampler([1, 2], replacement=False).indices(device=d),
}


def test_every_kernel_is_in_a_family():
    assert {name for family in FAMILIES.values() for name in family.kernels} == set(cpu.__all__)


@pytest.mark.parametrize("call", CALLS)
def test_the_variants_checked_are_those_launched(triton_device, unchecked, monkeypatch, call):
    launched, verify = {"check": set(), "work": set()}, selfcheck.verify_kernel
    stage = ["work"]

    def checking(*arguments):
        stage.append("check")
        verify(*arguments)
        stage.pop()

    def recording(launch):
        def record(function, programs, *arguments, **options):
            kinds = function.fn.__annotations__.values()
            known = [
                (value.dtype, value.data_ptr() % 16 == 0) if isinstance(value, torch.Tensor) else value
                for value, kind in zip(arguments, kinds, strict=False)
                if str(kind) != "uint64"
            ]
            launched[stage[-1]].add((function.fn.__name__, *known, *options.values()))
            launch(function, programs, *arguments, **options)

        return record

    engines.triton_kernels(triton_device)
    for name, module in list(sys.modules.items()):
        if name.startswith("gpusample_kernels.gpu.") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", recording(module.launch))
    monkeypatch.setattr(selfcheck, "verify_kernel", checking)
    if triton_device.type == "cuda" and "host" in call:
        monkeypatch.delenv("GPUSAMPLE_BACKEND")  # so that the CPU reads the weights
    CALLS[call](triton_device)
    assert launched["check"] >= launched["work"] != set()
    ways = {"_groups_kernel", "_keys_kernel", "_row_draws_kernel"}  # of functions that choose kernels by the sizes
    assert launched["check"] == launched["work"] or ways & {name for name, *_ in launched["work"]}
    assert call != "a sampler" or len(launched["work"]) == 1


def test_a_fault_in_a_later_column_is_found(triton_device, unchecked, monkeypatch):
    right = engines.triton_kernels(triton_device).shuffle_rows

    def shuffle_rows(out, rows, net, start):
        right(out, rows, net, start)
        out[:, 9:] = 0

    monkeypatch.setattr("gpusample_kernels.gpu.shuffle_rows", shuffle_rows)
    assert gs.shuffle_slice(torch.ones(4, 2, device=triton_device)).all()
    with pytest.raises(RuntimeError, match="known answer 0 of 'rows' is wrong"):
        gs.shuffle_slice(torch.ones(4, 12, device=triton_device))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:gpusample computes")
def test_it_passes_in_sync_debug_mode_and_leaves_that_on(unchecked):
    with no_sync():
        result = gs.randperm(99, seed=1, device="cuda")
        assert torch.cuda.get_sync_debug_mode() == 2
    assert result.tolist() == list(gs.Permutation(99, 1))


@pytest.mark.gpu
def test_it_waits_for_the_end_of_a_graph_capture(unchecked, monkeypatch):
    torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="once before the capture"):
            gs.randperm(99, seed=1, device="cuda")
        with pytest.warns(RuntimeWarning, match="being captured"):
            assert next(iter(gs.RandomSampler(2**20, seed=1))) == gs.Permutation(2**20, 1)[0]
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "triton")
    assert gs.randperm(99, seed=1, device="cuda").tolist() == list(gs.Permutation(99, 1))


def test_a_triton_that_is_too_old_means_a_warning_and_the_cpu(unchecked, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.2.0+git"))
    target = choice.Target(torch.device("cuda", 0))
    with pytest.warns(RuntimeWarning, match=r"3.2.0\+git, and the kernels need 3.4"):
        assert dispatch.run(("permutation",), target, lambda engine: engine) == engines.cpu_engine()
