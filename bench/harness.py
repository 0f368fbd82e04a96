"""Timing, and the rows that a run produces."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

OURS = "gpusample"
CPU = torch.device("cpu")
TINY = 2 * 10**4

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

    def cases(self, *sizes: int, gpu: tuple[int, ...] = (), stored: bool = True) -> Iterator[tuple[torch.device, int]]:
        """Each device with each size. A GPU with the memory for them also gets the sizes in `gpu`.

        A tiny run keeps the sizes that are not `stored`, since they cost nothing.
        """
        for device in self.devices:
            room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
            fitting = (*sizes, *(size for size in gpu if 64 * size < room))
            yield from ((device, size) for size in dict.fromkeys(map(self.size, fitting) if stored else fitting))

    def has(self, package: str) -> bool:
        if importlib.util.find_spec(package) is None:
            self.missing.add(package)
        return package not in self.missing

    def time(self, work: Work | Prefix, check: Callable[[Any], Any] | None = None) -> Figure:
        """Warm up and check the result, then time runs that each last at least 20 ms."""
        work, times = work if isinstance(work, Prefix) else (work, 1)
        seconds, result = _once(work)
        if check is not None and not check(result):
            raise AssertionError(f"a wrong result: {result}")
        del result
        if self.tiny:
            return figure([seconds * times])
        seconds = _once(work)[0] if seconds < 1.5 else seconds
        runs = (1 if self.quick else 3) if seconds > 1.5 else 3 if self.quick else 7
        return figure([_once(work, max(1, int(0.02 / seconds)))[0] * times for _ in range(runs)])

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
    ) -> None:
        """Time gpusample and its peers, whose results must pass `check`, and limits that do less than the job."""
        figures = {name: self.time(work, check) for name, work in {OURS: ours, **peers}.items()}
        self.record(job, size, device, "s", figures | {name: self.time(work) for name, work in (limits or {}).items()})
