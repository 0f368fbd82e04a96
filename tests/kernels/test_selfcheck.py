"""The self-check tries each kernel once, and the tests try every variant."""

import re
import sys
import types

import pytest
import torch

import gpusample as gs
from gpusample.compute import dispatch, engines, selfcheck, trials
from gpusample.devices import choice
from gpusample_kernels import cpu
from support import ROOT, no_sync


def test_every_kernel_has_a_trial(triton_device):
    kernels = vars(selfcheck.triton_kernels(triton_device))
    assert {name for name, one in kernels.items() if isinstance(one, types.FunctionType)} == set(trials.TRIALS)


# A loader's kernels have no twins on the CPU.
PLAIN = types.SimpleNamespace(
    **vars(cpu),
    gatherer=lambda tensors: lambda indices, first, count: [one[indices[first : first + count]] for one in tensors],
    step_positions=lambda step, count, most, steps, length, rank, world: (
        step // steps * length + (rank + world * (step % steps * count + torch.arange(count))) % length
    ),
)


@pytest.mark.parametrize("name", trials.TRIALS)
def test_a_trials_hash_is_what_the_cpu_gives_for_good_input(name):
    for variant in trials.VARIANTS:
        trials.verify(PLAIN, choice.CPU, name, variant)
    results = trials.TRIALS[name](trials.Trial(getattr(PLAIN, name), choice.CPU, trials.Variant()))
    assert all(len(result.unique()) > 1 for result in results if result.shape != (4,))


@pytest.mark.parametrize("variant", [pytest.param(0, marks=pytest.mark.brief), *range(1, len(trials.VARIANTS))])
@pytest.mark.parametrize("name", trials.TRIALS)
def test_every_variant_gives_the_known_answer(triton_device, name, variant):
    trials.verify(selfcheck.triton_kernels(triton_device), triton_device, name, trials.VARIANTS[variant])


@pytest.mark.gpu
def test_the_self_checks_launch_every_kernel_that_there_is(unchecked, monkeypatch):
    launched, kernels = set(), engines.triton_engine(torch.device("cuda", 0)).kernels

    def recording(launch):
        return lambda function, *rest, **options: (launched.add(function.__name__), launch(function, *rest, **options))

    for name, module in list(sys.modules.items()):
        if name.startswith("gpusample_kernels.gpu.") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", recording(module.launch))
    for name in trials.TRIALS:
        getattr(kernels, name)
    source = "".join(path.read_text() for path in (ROOT / "kernels/gpusample_kernels/gpu").glob("*.py"))
    assert launched == set(re.findall(r"@kernel\ndef (\w+)", source))


def test_a_kernel_is_checked_once_and_is_then_called_directly(triton_device, unchecked, monkeypatch):
    checked = []
    monkeypatch.setattr(trials, "verify", lambda kernels, device, name: checked.append(name))
    for dtype in (torch.int64, torch.int32, torch.int64):
        gs.randperm(9, seed=1, dtype=dtype, device=triton_device)
    assert checked == ["block"]
    assert engines.triton_engine(triton_device).kernels.block is selfcheck.triton_kernels(triton_device).block


def test_a_fault_in_a_later_column_is_found(triton_device, unchecked, monkeypatch):
    right = selfcheck.triton_kernels(triton_device).shuffle_rows

    def shuffle_rows(out, rows, net, start):
        right(out, rows, net, start)
        out[:, 1:] = 0

    monkeypatch.setattr("gpusample_kernels.gpu.shuffle_rows", shuffle_rows)
    with pytest.raises(RuntimeError, match="known answer of 'shuffle_rows'"):
        gs.shuffle_slice(torch.ones(4, 12, device=triton_device))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:gpusample computes")
def test_it_passes_in_sync_debug_mode_and_leaves_that_on(unchecked):
    with no_sync():
        result = gs.randperm(99, seed=1, device="cuda")
        assert torch.cuda.get_sync_debug_mode() == 2
    assert result.tolist() == list(gs.Permutation(99, 1))


@pytest.mark.gpu
def test_it_waits_for_the_end_of_a_graph_capture(unchecked, short_epochs_use_the_gpu, monkeypatch):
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
        assert dispatch.run(target, lambda engine: engine.kernels.block) is cpu.block
