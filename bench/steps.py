"""Draws inside the training step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .harness import CPU, Run


def _permutations(run: Run, rows: int, n: int) -> None:
    generator, table = np.random.default_rng(0), np.broadcast_to(np.arange(n), (rows, n))
    peers: dict[str, Any] = {"torch.rand and argsort": lambda: torch.rand(rows, n).argsort()}
    peers["NumPy permuted"] = lambda: generator.permuted(table, axis=1)

    def check(result: Any) -> bool:
        found = torch.as_tensor(result).cpu()
        return bool((found.sort().values == torch.arange(n)).all()) and len(found.unique(dim=0)) == rows

    job = f"{rows:,} permutations of {n:,}"
    run.compare(job, rows * n, CPU, lambda: gs.randperm(n, rows=rows, seed=1), peers, check)


def _tokens(run: Run, device: torch.device, rows: int, count: int) -> None:
    logits = 3 * torch.randn(rows, run.size(50_257), generator=torch.Generator().manual_seed(0))
    weights = logits.softmax(1).to(device)
    peers: dict[str, Any] = {"torch.multinomial": lambda: torch.multinomial(weights, count)}
    if count == 1:
        peers["torch cumsum and searchsorted"] = lambda: torch.searchsorted(
            sums := weights.cumsum(1), torch.rand(rows, 1, device=device) * sums[:, -1:]
        )

    def check(drawn: torch.Tensor) -> bool:  # a drawn logit is about 9, where a uniform draw's is 0
        return drawn.shape == (rows, count) and bool(logits.gather(1, drawn.cpu()).mean() > 5)

    job = f"{count} without replacement from each of {rows} rows of {logits.shape[1]:,}"
    run.compare(job, logits.numel(), device, lambda: gs.multinomial(weights, count, seed=1), peers, check)


def _replayed(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def _calls(run: Run, device: torch.device) -> None:
    """Each beside torch's quickest way, eager and on a GPU also in a CUDA graph. Neither side waits for the GPU."""
    n, rows, words = run.size(10**6), 4 if run.tiny else 256, run.size(128_256)
    generator = torch.Generator().manual_seed(0)
    weights = (torch.rand(n, generator=generator) * (torch.arange(n) % 2)).to(device)
    matrix = (torch.rand(rows, words, generator=generator) * (torch.arange(words) % 2)).to(device, torch.bfloat16)
    sizes, table, sums = torch.arange(4096, device=device) % 50 + 10, gs.AliasTable(weights), weights.double().cumsum(0)
    step: dict[str, Any] = {"seed": 1, "counter": torch.tensor(1, device=device) if device != CPU else 1}

    def draws(source: torch.Tensor, count: int, replacement: bool) -> tuple[Any, ...]:
        peers = {"torch.multinomial": lambda: torch.multinomial(source, count, replacement)}
        if replacement:
            peers["torch cumsum and searchsorted"] = lambda: searched(source.cumsum(0), count)
        return source.numel(), lambda: gs.multinomial(source, count, replacement, non_blocking=True, **step), peers, odd

    def searched(sums: torch.Tensor, count: int) -> torch.Tensor:
        return torch.searchsorted(sums, torch.rand(count, dtype=sums.dtype, device=device) * sums[-1])

    def odd(drawn: torch.Tensor) -> bool:
        return bool((drawn % 2).all())

    def masked_keys() -> torch.Tensor:
        keys = torch.rand(len(sizes), 60, device=device).masked_fill_(
            torch.arange(60, device=device) >= sizes[:, None], 2
        )
        return keys.topk(10, largest=False).indices

    jobs = {
        "`randperm`": (
            1000,
            lambda: gs.randperm(1000, device=device, **step),
            {"torch.randperm": lambda: torch.randperm(1000, device=device)},
            lambda found: len(found.unique()) == 1000,
        ),
        "10 neighbours for each of 4,096 nodes": (
            10 * len(sizes),
            lambda: gs.randperm(sizes, count=10, non_blocking=True, **step),
            {"torch.rand and topk": masked_keys},
            lambda found: (found < sizes[:, None]).all() and (found.sort().values.diff() > 0).all(),
        ),
        "4,096 draws from a ready table": (
            n,
            lambda: table.sample(4096, **step),
            {"torch.searchsorted in ready sums": lambda: searched(sums, 4096)},
            odd,
        ),
        "4,096 draws with replacement": draws(weights, 4096, True),
        "256 draws without replacement": draws(weights, 256, False),
        f"a draw from each of {rows} rows of {words:,} in bfloat16": draws(matrix, 1, False),
    }
    for job, (size, ours, peers, check) in jobs.items():
        run.compare(f"in a step: {job}", size, device, ours, peers, check)
        if device != CPU:
            replayed = {name: _replayed(peer) for name, peer in peers.items()}
            run.compare(f"in a CUDA graph: {job}", size, device, _replayed(ours), replayed, check)


def _priorities(run: Run, device: torch.device, n: int) -> None:
    start = torch.rand(n, generator=torch.Generator().manual_seed(0)) * (torch.arange(n) % 2) + 1e-12
    weights, new, sampler = start.to(device), torch.rand(256, device=device), gs.PrioritySampler(n, device=device)
    sampler.update(torch.arange(n), start)

    def ours() -> torch.Tensor:
        sampler.update(indices := sampler.sample(256)[0], new)
        return indices

    def flat() -> torch.Tensor:
        weights[indices := torch.multinomial(weights, 256, True)] = new
        return indices

    peers: dict[str, Any] = {"torch.multinomial": flat}
    if device == CPU and run.has("cpprb"):
        import cpprb

        buffer, values = cpprb.PrioritizedReplayBuffer(n, {"x": {"dtype": np.int8}}, alpha=1, eps=0), new.numpy()
        buffer.add(x=np.zeros(n), priorities=start.numpy())

        def theirs() -> np.ndarray:
            buffer.update_priorities(indices := buffer.sample(256)["indexes"], values)
            return indices

        peers["cpprb"] = theirs
    run.compare("256 draws and updates of priorities", n, device, ours, peers, lambda found: sum(found % 2) == 256)


def steps(run: Run) -> None:
    for device in run.devices:
        if device == CPU:  # calls.py has the GPU's rows
            for rows, n in ((256, 196),) if run.tiny else ((4096, 1024), (256, 196)):
                _permutations(run, rows, n)
        for count in (1, 50):
            _tokens(run, device, 4 if run.tiny else 256, count)
        _calls(run, device)
    for device, n in run.cases(10**6):
        _priorities(run, device, n)
