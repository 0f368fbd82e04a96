"""Jobs that iterate."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

import gpusample as gs

from .bulk import is_permutation
from .harness import CPU, Prefix, Run


def last(iterable: Iterable[Any]) -> Any:
    for item in iterable:  # noqa: B007  a plain loop, as a caller would write
        pass
    return item


def _iteration(run: Run, device: torch.device, n: int) -> None:
    ours, theirs = gs.RandomSampler(n, seed=1, device=device), data.RandomSampler(range(n))
    peers: dict[str, Any] = {"torch RandomSampler": lambda: last(theirs)}
    peers["NumPy permutation and tolist"] = lambda: last(np.random.default_rng(0).permutation(n).tolist())
    if device == CPU and run.has("grain"):
        import grain

        shuffled = grain.MapDataset.range(n).shuffle(seed=1)
        peers["Grain shuffle"] = Prefix(lambda: last(shuffled[i] for i in range(1000)), n / 1000)
    limits = {"range": lambda: last(range(n))}
    if sum(ours) != n * (n - 1) // 2:
        raise AssertionError("an epoch is not every index once")
    run.compare("iterating a sampler", n, device, lambda: last(ours), peers, lambda index: 0 <= index < n, limits)


def iteration(run: Run) -> None:
    for device, n in run.cases(10**3, 10**5, 10**7):
        _iteration(run, device, n)


def epoch(loader: Iterable[Any]) -> Callable[[], list[Any]]:
    """It keeps the batches of ints, and of wider ones the first column."""
    return lambda: [batch if isinstance(batch, torch.Tensor) else batch[0][:, 0].clone() for batch in loader]


def each_once(n: int) -> Callable[[list[Any]], bool]:
    return lambda batches: len(seen := torch.cat(batches)) == n and is_permutation(seen.long())


class _Split:
    """What people write for tensors that fit in memory."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[tuple[torch.Tensor]]:
        for indices in torch.randperm(len(self.rows), device=self.rows.device).split(1024):
            yield (self.rows.index_select(0, indices),)


def _loaders(run: Run, device: torch.device, n: int) -> None:
    items: Any = range(n)
    ours = gs.DataLoader[int](items, 256, sampler=gs.RandomSampler(n, seed=1, device=device))
    peers = {"torch DataLoader": epoch(data.DataLoader(items, 256, shuffle=True))}
    if run.has("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        peers["torchdata StatefulDataLoader"] = epoch(StatefulDataLoader(items, 256, shuffle=True))
    run.compare("DataLoader epoch, batches of 256 ints", n, device, epoch(ours), peers, each_once(n))

    rows = torch.arange(float(n), device=device).repeat_interleave(32).view(n, 32)
    peers = {"torch.randperm, split and index_select": epoch(_Split(rows))}
    if not run.quick:
        peers["torch DataLoader, item by item"] = epoch(data.DataLoader(data.TensorDataset(rows), 1024, shuffle=True))
    resident = epoch(gs.TensorLoader(rows, batch_size=1024, shuffle=True, seed=1))
    run.compare("TensorLoader epoch, batches of 1,024 x 32 floats", n, device, resident, peers, each_once(n))


def _short_epoch(run: Run, device: torch.device) -> None:
    """What it costs to start a loop."""
    x, y = torch.rand(2048, 64, device=device), torch.arange(2048, device=device)
    loader = gs.TensorLoader(x, y, batch_size=256, shuffle=True, seed=1)

    def batches() -> tuple[torch.Tensor, ...]:
        return torch.randperm(2048, device=device).split(256)

    peers = {
        "torch.randperm, split and index_select": lambda: [
            (x.index_select(0, i), y.index_select(0, i)) for i in batches()
        ],
        "torch.randperm, split and x[i]": lambda: [(x[i], y[i]) for i in batches()],
    }
    job, check = "TensorLoader epoch of 8 batches, two tensors", each_once(2048)
    run.compare(job, 2048, device, lambda: list(loader), peers, lambda found: check([rows for _, rows in found]))


def _seeded_samples(run: Run, n: int) -> None:
    items: Any = range(n)
    ours, plain = (gs.DataLoader[int](items, 32, shuffle=True, seed=1, seed_samples=flag) for flag in (True, False))
    job, limits = "DataLoader epoch with seed_samples, batches of 32 ints", {"without seed_samples": epoch(plain)}
    run.compare(job, n, CPU, epoch(ours), {}, each_once(n), limits)


def _custom(run: Run, n: int) -> None:
    theirs = data.RandomSampler(range(n))
    ours, limits = gs.CustomSampler(theirs, seed=1), {"that sampler alone": lambda: last(theirs)}
    run.compare("CustomSampler of torch's RandomSampler", n, CPU, lambda: last(ours), {}, lambda i: 0 <= i < n, limits)


def edges(run: Run) -> None:
    """What exactness costs."""
    _seeded_samples(run, 10**4)
    _custom(run, run.size(10**6))


def loaders(run: Run) -> None:
    for device, n in run.cases(10**5 if run.quick else 10**6):
        _loaders(run, device, n)
        _short_epoch(run, device)


def _first(run: Run, job: str, device: torch.device, n: int, make: Callable[[], Any], peers: dict[str, Any]) -> None:
    def resumed() -> int:
        sampler = make()
        sampler.load_state_dict(state)
        return next(iter(sampler))

    state = make().state_dict() | {"epoch": 3, "position": n - n // 3}
    expected = make().indices(n - n // 3, 1, epoch=3).item()
    run.compare(
        f"first index, in a warm process{job}",
        n,
        device,
        lambda: next(iter(make())),
        peers,
        lambda index: 0 <= index < n,
    )
    run.compare(f"resume{job}", n, device, resumed, {}, expected.__eq__)


def _starts(run: Run, device: torch.device, n: int) -> None:
    peers: dict[str, Any] = {}
    if n <= 10**7:
        peers["torch RandomSampler"] = lambda: next(iter(data.RandomSampler(range(n))))
        peers["torch.randperm"] = lambda: int(torch.randperm(n, device=device)[0])
    if run.has("grain"):
        import grain

        peers["Grain shuffle"] = lambda: grain.MapDataset.range(n).shuffle(seed=1)[0]
    _first(run, "", device, n, lambda: gs.RandomSampler(n, seed=1, device=device), peers)
    if n == 10**12:
        sizes = [n // 10**4 + 2 * i - 9999 for i in range(10**4)]
        mixture = functools.partial(gs.MixtureSampler, sizes, alpha=0.7, seed=1, device=device)
        ranges = functools.partial(
            gs.WeightedRandomSampler.from_ranges, [n // 10] * 10, range(10), seed=1, device=device
        )
        _first(run, ", mixture of 10,000", device, n, mixture, {})
        _first(run, ", 10 weighted ranges", device, n, ranges, {})


def starts(run: Run) -> None:
    for device, n in run.cases(10**3, *(() if run.tiny else (10**5, 10**7, 10**9)), 10**12, stored=False):
        _starts(run, device, n)


def _resume(run: Run, step: int) -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader

    def resumer(make: Callable[[], Any], replay: int) -> Callable[[], Any]:
        def resumed() -> Any:
            loader = make()
            loader.load_state_dict(state)
            return next(iter(loader)).tolist(), expected

        loader = make()
        if not replay:
            loader.sampler.seek(4 * (step - 1))
        last(zip(range(replay or 1), batches := iter(loader), strict=False))
        state = copy.deepcopy(loader.state_dict())
        expected = next(batches).tolist()
        return resumed

    items: Any = range(10**7 if step < 10**7 else 10**12)
    peers = {
        "torchdata with gpusample's sampler": resumer(
            lambda: StatefulDataLoader(items, 4, sampler=gs.RandomSampler(items, seed=1, device=CPU)), 0
        )
    }
    if step < 10**7:  # its sampler lists the epoch
        peers["torchdata with its own"] = resumer(lambda: StatefulDataLoader(items, 4, shuffle=True), step)
    ours = resumer(lambda: gs.DataLoader(items, 4, sampler=gs.RandomSampler(items, seed=1, device=CPU)), 0)
    run.compare("DataLoader resume at step n", step, CPU, ours, peers, lambda pair: pair[0] == pair[1])


def resume(run: Run) -> None:
    if run.has("torchdata"):
        for step in (1, 10**5, 10**9):
            _resume(run, step)
