"""Timing, and the rows that a run produces."""

import importlib.util
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

OURS = "gpusample"
CPU = torch.device("cpu")
TINY = 2 * 10**4
ROUNDS = 7

Work = Callable[[], Any]


class Prefix(NamedTuple):
    """A slow peer doing one `times`-th of the job. Its time is scaled up."""

    work: Work
    times: float


class Figure(NamedTuple):
    median: float
    low: float
    high: float
    runs: int


class _Timing(NamedTuple):
    work: Work
    calls: int  # in a run
    times: float
    rounds: Sequence[int]  # those in which it has a run
    samples: list[float]


@dataclass
class Row:
    job: str
    size: int
    device: str
    threads: int
    unit: str
    figures: dict[str, Figure]  # gpusample's, and each peer's


def figure(samples: list[float]) -> Figure:
    return Figure(statistics.median(samples), min(samples), max(samples), len(samples))


def _once(work: Work, calls: int = 1) -> tuple[float, Any]:
    if gpu := torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        result = work()
    if gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls, result


@dataclass
class Run:
    quick: bool
    tiny: bool = False
    only_device: str | None = None
    rows: list[Row] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)

    @property
    def devices(self) -> list[torch.device]:
        found = [CPU, torch.device("cuda", 0)] if torch.cuda.is_available() else [CPU]
        return [device for device in found if self.only_device in (None, device.type)]

    def size(self, size: int) -> int:
        return min(size, TINY) if self.tiny else size

    def cases(self, *sizes: int, stored: bool = True) -> Iterator[tuple[torch.device, int]]:
        """Each device with each size. A tiny run keeps the sizes that are not `stored`, since they cost nothing."""
        return itertools.product(self.devices, dict.fromkeys(map(self.size, sizes) if stored else sizes))

    def has(self, package: str) -> bool:
        if importlib.util.find_spec(package) is None:
            self.missing.add(package)
        return package not in self.missing

    def _plan(self, work: Work | Prefix, check: Callable[[Any], Any] | None) -> _Timing:
        """Warm up, check the result, and choose how many calls make a run of about 20 ms."""
        work, times = work if isinstance(work, Prefix) else (work, 1)
        seconds, result = _once(work)
        if check is not None and not check(result):
            raise AssertionError(f"a wrong result: {result!r:.300}")
        del result
        if self.tiny:
            return _Timing(work, 1, times, (), [seconds * times])
        if seconds > 8:  # too long for warming up to matter
            return _Timing(work, 1, times, () if self.quick else (2, 5), [seconds * times])
        seconds = _once(work)[0] if seconds < 4 else seconds
        rounds = ((3,) if self.quick else (0, 3, 6)) if seconds > 1.5 else range(0, ROUNDS, 3 if self.quick else 1)
        return _Timing(work, math.ceil(0.02 / seconds), times, rounds, [])

    def record(self, job: str, size: int, device: object, unit: str, figures: dict[str, Figure]) -> None:
        self.rows.append(Row(job, size, str(device), torch.get_num_threads(), unit, figures))
        print(
            f"{job}, {size:.0e}, {device}:",
            *(f"{name} {f.median:.3g} {unit};" for name, f in figures.items()),
            flush=True,
        )

    def compare(
        self,
        job: str,
        size: int,
        device: object,
        ours: Work,
        peers: dict[str, Any],
        check: Callable[[Any], Any],
        limits: dict[str, Any] | None = None,
        parts: int = 1,
    ) -> None:
        """Time gpusample and its peers, whose results must pass `check`, and limits that do less than the job.

        If a call does several `parts`, such as an epoch's batches, the time of one part is recorded.
        """
        works = {OURS: ours, **peers, **(limits or {})}
        timings = {name: self._plan(work, None if name in (limits or ()) else check) for name, work in works.items()}
        for round_ in range(ROUNDS):  # in turn, so that a busy spell on the host falls on all
            for timing in (timing for timing in timings.values() if round_ in timing.rounds):
                timing.samples.append(_once(timing.work, timing.calls)[0] * timing.times)
        figures = {
            name + f" (scaled from 1/{timing.times:,.0f} of the job)" * (timing.times > 1): figure(
                [seconds / parts for seconds in timing.samples]
            )
            for name, timing in timings.items()
        }
        self.record(job, size, device, "s", figures)
