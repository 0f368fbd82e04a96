"""Jobs that make one tensor."""

import functools
import os
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .harness import CPU, Prefix, Run

SAME_ON_CPU = "gpusample on the CPU"


def is_permutation(result: Any) -> bool:
    indices = torch.as_tensor(result)
    seen = torch.zeros(len(indices), dtype=torch.bool, device=indices.device)
    seen[indices] = True
    return bool(seen.all()) and bool((indices[1:] < indices[:-1]).any())


def _permutation(run: Run, n: int) -> None:
    out = torch.zeros(n, dtype=torch.int64)
    peers: dict[str, Any] = {"torch.randperm": lambda: torch.randperm(n, out=out)}
    if not run.quick:
        peers["NumPy permutation"] = lambda: np.random.default_rng(0).permutation(n)
    ours = functools.partial(gs.randperm, n, seed=1, out=out)
    run.compare("permutation into a buffer", n, CPU, ours, peers, is_permutation, {"fill": lambda: out.fill_(1)})


def permutation(run: Run) -> None:
    for device, n in run.cases(10**3, 10**5, 10**7, 10**8):
        if device == CPU:  # calls.py has the GPU's rows
            _permutation(run, n)
    for device, n in run.cases(10**3, 10**7):
        ours, theirs = functools.partial(gs.randperm, seed=1), torch.randperm
        calls = [functools.partial(function, n, device=device) for function in (ours, theirs)]
        run.compare("permutation, allocated", n, device, calls[0], {"torch.randperm": calls[1]}, is_permutation)
    for device, n in run.cases(10**3):
        calls = [functools.partial(function, n, device=device) for function in (gs.randperm, torch.randperm)]
        job = "permutation, allocated, with no seed"
        run.compare(job, n, device, calls[0], {"torch.randperm": calls[1]}, is_permutation)
    for device, n in run.cases(10**12, stored=False):
        _block(run, device, n)


def _block(run: Run, device: torch.device, n: int) -> None:
    order, out = gs.Permutation(n), torch.zeros(run.size(10**7), dtype=torch.int64, device=device)
    ours, limits = functools.partial(order.block, n // 2, len(out), out=out), {"fill": lambda: out.fill_(1)}
    run.compare(
        "10^7 indices of a permutation",
        n,
        device,
        ours,
        {},
        lambda x: order.inverse(x)[-1] == n // 2 + len(out) - 1,
        limits,
    )


def threads(run: Run) -> None:
    n = run.size(10**7 if run.quick else 10**8)
    out = torch.zeros(n, dtype=torch.int64)
    torch.set_num_threads(min(os.cpu_count() or 1, 16))
    peers, limits = {"torch.randperm": lambda: torch.randperm(n, out=out)}, {"fill": lambda: out.fill_(1)}
    run.compare(
        "permutation into a buffer", n, CPU, lambda: gs.randperm(n, seed=1, out=out), peers, is_permutation, limits
    )
    torch.set_num_threads(1)


def _slice(run: Run, job: str, tensor: torch.Tensor) -> None:
    def theirs() -> torch.Tensor:
        return tensor[3::8][torch.randperm(len(tensor) // 8, device=tensor.device)]

    def check(rows: torch.Tensor) -> bool:
        firsts = rows.view(len(rows), -1)[:, 0].long()
        return len(rows) == len(tensor) // 8 and bool((firsts % 8 == 3).all()) and is_permutation(firsts // 8)

    peers: dict[str, Any] = {"torch": theirs}
    limits = {}
    if tensor.is_cpu:
        array, ready = tensor.numpy(), 3 + 8 * gs.randperm(len(tensor) // 8).numpy()
        peers["NumPy permutation"] = lambda: torch.from_numpy(np.random.default_rng(0).permutation(array[3::8]))
        limits["np.take of ready indices"] = lambda: array.take(ready, 0)
    run.compare(job, len(tensor), tensor.device, lambda: gs.shuffle_slice(tensor, 3, 8, seed=1), peers, check, limits)


def slices(run: Run) -> None:
    for device, n in run.cases(10**3, 10**8):
        _slice(run, "shuffle of [3::8], int64", torch.arange(n, device=device))
    for device, n in run.cases(10**7):
        _slice(
            run,
            "shuffle of [3::8], 32 floats a row",
            torch.arange(float(n), device=device).repeat_interleave(32).view(n, 32),
        )


def _weighted(run: Run, device: torch.device, n: int, count: int, replacement: bool) -> None:
    host = torch.rand(n, generator=torch.Generator().manual_seed(0)) + 1e-6
    weights, array = host.to(device), host.double().numpy()
    peers: dict[str, Any] = {"torch.multinomial": lambda: torch.multinomial(weights, count, replacement)}
    if device != CPU:
        peers[SAME_ON_CPU] = lambda: gs.multinomial(host, count, replacement, seed=1)
    elif not run.quick:
        if n <= 10**5 or count < n:  # beyond that it takes minutes, and is the slowest by far
            peers["NumPy choice"] = lambda: np.random.default_rng(0).choice(n, count, replacement, array / array.sum())
        if replacement and run.has("scipy"):
            from scipy.stats.sampling import DiscreteAliasUrn

            peers["SciPy DiscreteAliasUrn"] = lambda: DiscreteAliasUrn(
                array, random_state=np.random.default_rng(0)
            ).rvs(count)

    def check(result: Any) -> bool:
        drawn = torch.as_tensor(result).cpu().long()
        mean = float(host[drawn[: count if replacement else n // 10]].mean())  # 2/3, where uniform draws give 1/2
        return (
            len(drawn) == count
            and (count < 100 or 0.58 < mean < 0.75)
            and (replacement or len(drawn.unique()) == count)
        )

    draws = "n" if count == n else f"n/{n // count}"
    job = f"weighted, {'with' if replacement else 'without'} replacement, {draws} draws"
    run.compare(job, n, device, lambda: gs.multinomial(weights, count, replacement, seed=1), peers, check)


def weighted(run: Run) -> None:
    for replacement in (True, False):
        for device, n in run.cases(10**3, 10**5, 10**7):
            _weighted(run, device, n, n, replacement)
    for device, n in run.cases(10**3, 10**7):
        _weighted(run, device, n, n // 100, False)


def _mixture(run: Run, device: torch.device, count: int) -> None:
    sizes, shares = [10**6] * 1000, np.linspace(1, 3, 1000)
    weights = torch.tensor(shares, device=device)

    def inexact() -> torch.Tensor:
        return torch.multinomial(weights, count, True) * 10**6 + torch.randint(10**6, (count,), device=device)

    peers: dict[str, Any] = {"torch.multinomial and randint (inexact)": inexact}
    if device == CPU and not run.quick and run.has("scipy"):
        from scipy.stats.sampling import DiscreteAliasUrn

        generator = np.random.default_rng(0)
        peers["SciPy DiscreteAliasUrn and NumPy integers (inexact)"] = lambda: (
            DiscreteAliasUrn(shares, random_state=generator).rvs(count) * 10**6 + generator.integers(10**6, size=count)
        )
    if device == CPU and run.has("grain"):
        import grain

        sources = [grain.MapDataset.range(i * 10**6, (i + 1) * 10**6).shuffle(seed=i).repeat() for i in range(1000)]
        mixed = grain.MapDataset.mix(sources, shares.tolist())
        peers["Grain MapDataset.mix"] = Prefix(lambda: [mixed[i] for i in range(3000)], count / 3000)

    def ours() -> torch.Tensor:
        return gs.MixtureSampler(sizes, shares, seed=1).indices(0, count, device=device)

    run.compare(
        "mixture of 1,000 sources",
        count,
        device,
        ours,
        peers,
        lambda x: abs(torch.as_tensor(x).double().mean() / 5.83e8 - 1) < 0.1,
    )


def mixture(run: Run) -> None:
    for device, count in run.cases(10**7):
        _mixture(run, device, count)
