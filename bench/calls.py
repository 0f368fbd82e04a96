"""The rows of docs/results/h100.md, which compares calls on a GPU with torch's quickest ways."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

import gpusample as gs

from .bulk import SAME_ON_CPU, is_permutation
from .harness import CPU, Run
from .loading import last

GPU = torch.device("cuda", 0)


def _named(number: int) -> str:
    digits = str(number)
    return f"10^{len(digits) - 1}" if number >= 10**4 and digits.rstrip("0") == "1" else f"{number:,}"


def _uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device=GPU, generator=torch.Generator(GPU).manual_seed(0))


def _permutation(run: Run, size: int) -> None:
    out = torch.empty(n := run.size(size), dtype=torch.int64, device=GPU)
    ours, job = functools.partial(gs.randperm, n, seed=1, out=out), f"`randperm` of {_named(size)} into"
    peers: dict[str, Any] = {"torch.randperm": lambda: torch.randperm(n, out=out)}
    run.compare(f"{job} a buffer", n, GPU, ours, peers, is_permutation, {"fill": lambda: out.fill_(1)})
    if size == 10**8:
        pinned = torch.empty(n, dtype=torch.int64, pin_memory=True)
        peers = {
            SAME_ON_CPU: lambda: ours(out=pinned),
            "torch.randperm and a copy": lambda: pinned.copy_(torch.randperm(n, out=out)),
        }
        delivered, limits = functools.partial(ours, out=pinned, device=GPU), {"copy": lambda: pinned.copy_(out)}
        run.compare(f"{job} pinned memory", n, GPU, delivered, peers, is_permutation, limits)


def _slice(run: Run, size: int, width: int) -> None:
    x = _uniform(n := run.size(size * width) // width, width).squeeze(1)

    def check(rows: torch.Tensor) -> bool:
        return not rows.equal(x) and rows.view(n, -1)[:, 0].sort().values.equal(x.view(n, -1)[:, 0].sort().values)

    job = f"`shuffle_slice` of {_named(size)} x {width} floats"
    peers = {"x[torch.randperm]": lambda: x[torch.randperm(n, device=GPU)]}
    run.compare(job, n, GPU, lambda: gs.shuffle_slice(x, seed=1), peers, check)


def _permutations(run: Run, rows: int, n: int) -> None:
    job, rows = f"{rows:,} permutations of {n:,}", 4 if run.tiny else rows
    ours = functools.partial(gs.randperm, n, rows=rows, seed=1, device=GPU)
    peers = {"torch.rand and argsort": lambda: torch.rand(rows, n, device=GPU).argsort()}
    run.compare(job, rows * n, GPU, ours, peers, lambda found: is_permutation(found[-1]))


def _searched(weights: torch.Tensor, count: int) -> torch.Tensor:
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, torch.rand(*weights.shape[:-1], count, device=GPU) * sums[..., -1:])


def _raced(weights: torch.Tensor, count: int) -> torch.Tensor:
    return (weights / torch.empty_like(weights).exponential_()).topk(count).indices


def _by_weight(weights: torch.Tensor, count: int) -> Callable[[torch.Tensor], bool]:
    """A uniform weight that is drawn is 2/3 on average, and 1/2 if the draw ignores the weights."""

    def check(drawn: torch.Tensor) -> bool:
        early = weights.gather(-1, drawn[..., : weights.shape[-1] // 4])
        return drawn.shape[-1] == count and (early.numel() < 100 or bool(0.58 < early.mean() < 0.75))

    return check


def _draws(run: Run, count: int, shape: tuple[int, ...], replacement: bool) -> None:
    *rows, size = shape
    job = f"{_named(count)}{' a row' * len(rows)} of {' x '.join(map(_named, shape))} weights"
    weights, count = _uniform(*(min(n, 4) if run.tiny else n for n in rows), run.size(size)), run.size(count)
    peers: dict[str, Any] = {"torch.multinomial": lambda: torch.multinomial(weights, count, replacement)}
    if replacement or count == 1:
        peers["torch cumsum and searchsorted"] = lambda: _searched(weights, count)
    if not replacement:
        peers["torch exponential_ and topk"] = lambda: _raced(weights, count)
    ours, limits = functools.partial(gs.multinomial, weights, count, replacement, seed=1), {"sum": weights.sum}
    job += f", {'with' if replacement else 'without'} replacement"
    run.compare(job, weights.numel(), GPU, ours, peers, _by_weight(weights, count), limits)


def _priorities(run: Run) -> None:
    weights, sampler = _uniform(n := run.size(10**6)), gs.PrioritySampler(n, seed=1, device=GPU)
    sampler.update(torch.arange(n, device=GPU), weights)
    peers = {"torch cumsum and searchsorted": lambda: _searched(weights, 256)}
    run.compare("256 draws by 10^6 priorities", n, GPU, lambda: sampler.sample(256)[0], peers, _by_weight(weights, 256))


def _batches(run: Run) -> None:
    x, y = _uniform(n := run.size(10**6), 64), torch.arange(n, device=GPU)
    loader = gs.TensorLoader(x, y, batch_size=256, shuffle=True, seed=1)

    def indices() -> tuple[torch.Tensor, ...]:
        return torch.randperm(n, device=GPU).split(256)

    peers = {
        "x[i], y[i]": lambda: last((x[i], y[i]) for i in indices()),
        "index_select": lambda: last((x.index_select(0, i), y.index_select(0, i)) for i in indices()),
    }
    job, ours = "A `TensorLoader` batch of 256, from two tensors", functools.partial(last, loader)
    run.compare(job, n, GPU, ours, peers, lambda batch: x[batch[1]].equal(batch[0]), parts=len(loader))


def _beside_the_cpu(run: Run, job: str, size: int, make: Callable[..., gs.Sampler], read: Callable[..., Any]) -> None:
    ours, on_cpu = (functools.partial(read, make(seed=1, device=device)) for device in (GPU, CPU))
    expected = torch.as_tensor(on_cpu())
    run.compare(job, size, GPU, ours, {SAME_ON_CPU: on_cpu}, lambda x: torch.as_tensor(x).cpu().equal(expected))


def _samplers(run: Run) -> None:
    count = run.size(10**7)
    makers: dict[str, Callable[..., gs.Sampler]] = {
        "a mixture of 1,000": functools.partial(gs.MixtureSampler, [10**6] * 1000),
        "chunks": functools.partial(gs.ChunkSampler, [10**4] * 10**4, window=8),
    }
    for name, make in makers.items():
        _beside_the_cpu(run, f"10^7 indices of {name}", count, make, lambda sampler: sampler.indices(0, count))
    for size in (10**4, 10**5, 10**7):
        shuffle = functools.partial(gs.RandomSampler, n := run.size(size))
        _beside_the_cpu(run, f"Iterating a sampler of {_named(size)}", n, shuffle, sum)


def calls(run: Run) -> None:
    if GPU not in run.devices:
        return
    torch.set_num_threads(min(os.cpu_count() or 1, 16))  # for the peers on the CPU
    for size in (10**9, 10**8, 10**7, 10**5, 1000):
        if 64 * run.size(size) < torch.cuda.mem_get_info(GPU)[0]:  # torch sorts them
            _permutation(run, size)
    for size, width in ((10**8, 1), (10**7, 16), (10**6, 768)):
        _slice(run, size, width)
    for rows, size in ((4096, 1024), (256, 196)):
        _permutations(run, rows, size)
    for replacement in (True, False):
        for count, size in ((10**7, 10**7), (1000, 10**7), (256, 10**6), (256, 1000)):
            _draws(run, count, (size,), replacement)
    for count, shape in ((1, (256, 128_256)), (1, (1, 128_256)), (64, (256, 50_257)), (64, (4096, 128))):
        _draws(run, count, shape, False)
    _draws(run, 16, (4096, 1000), True)
    _priorities(run)
    _batches(run)
    _samplers(run)
    torch.set_num_threads(1)
