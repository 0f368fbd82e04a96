"""Draws inside the training step."""

from typing import Any

import numpy as np
import torch

import gpusample as gs

from .harness import CPU, Run


def _permutations(run: Run, device: torch.device, rows: int, n: int) -> None:
    peers: dict[str, Any] = {"torch.rand and argsort": lambda: torch.rand(rows, n, device=device).argsort()}
    if device == CPU:
        generator, table = np.random.default_rng(0), np.broadcast_to(np.arange(n), (rows, n))
        peers["NumPy permuted"] = lambda: generator.permuted(table, axis=1)

    def check(result: Any) -> bool:
        found = torch.as_tensor(result).cpu()
        return bool((found.sort().values == torch.arange(n)).all()) and len(found.unique(dim=0)) == rows

    job = f"{rows:,} permutations of {n:,}"
    run.compare(job, rows * n, device, lambda: gs.randperm(n, rows=rows, seed=1, device=device), peers, check)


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
        for rows, n in ((256, 196),) if run.tiny else ((4096, 1024), (256, 196)):
            _permutations(run, device, rows, n)
        for count in (1, 50):
            _tokens(run, device, 4 if run.tiny else 256, count)
    for device, n in run.cases(10**6):
        _priorities(run, device, n)
