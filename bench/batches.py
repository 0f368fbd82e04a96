"""Batches by length, beside Transformers' LengthGroupedSampler."""

import itertools
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .harness import CPU, OURS, Run, figure

THEIRS = "Transformers LengthGroupedSampler"
by_length = gs.GroupedBatchSampler.by_length


def log_normal(n: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5, 1, n).clip(1, 4096).astype(np.int64)


def _theirs(lengths: list[int]) -> Any:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    sampler = LengthGroupedSampler(32, lengths=lengths, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.BatchSampler(sampler, 32, False)


def _padding(run: Run) -> None:
    lengths = log_normal(200_000)

    def waste(batches: Any, world: int) -> Any:
        costs = np.array([len(batch) * lengths[batch].max() for batch in batches])
        steps = np.resize(costs, (-(-len(costs) // world), world))
        return figure([steps.max(1).sum() * world / lengths.sum()])

    for job, world in (("padding, 32 a batch", 1), ("padding, by each step's slowest of 8 ranks", 8)):
        figures = {OURS: waste(by_length(lengths, 32, together=world, seed=1), world)}
        figures |= {THEIRS: waste(_theirs(lengths.tolist()), world)} if run.has("transformers") else {}
        figures["random batches"] = waste(gs.BatchSampler(gs.RandomSampler(lengths, seed=1), 32), world)
        run.record(job, len(lengths), CPU, "padded/real", figures)
    use = lengths.sum() / len(by_length(lengths, max_tokens=16_384)) / 16_384
    run.record("use of max_tokens=16,384", len(lengths), CPU, "real/budget", {OURS: figure([use])})


def _starts(run: Run, device: torch.device, n: int) -> None:
    lengths, epochs = log_normal(n).tolist(), itertools.count(1)
    sampler = by_length(lengths, 32, seed=1, device=device)
    state = sampler.state_dict() | {"epoch": 3, "position": len(sampler) // 2}
    expected = sampler.indices(state["position"], 1, epoch=3).tolist()

    def alike(batch: list[int]) -> bool:
        return len(set(batch)) == 32 and np.median(own := [lengths[i] for i in batch]) < 2 * min(own)

    def later() -> list[int]:
        sampler.set_epoch(next(epochs))
        return next(iter(sampler))

    def resumed() -> list[int]:
        sampler.set_epoch(3)
        sampler.load_state_dict(state)
        return next(iter(sampler))

    slow = device == CPU and not run.quick and run.has("transformers")
    peers = {THEIRS: lambda: next(iter(_theirs(lengths)))} if slow else {}
    job = "lengths in a list: construction and first batch"
    run.compare(job, n, device, lambda: next(iter(by_length(lengths, 32, seed=1, device=device))), peers, alike)
    run.compare("lengths: a later epoch's first batch", n, device, later, {}, alike)
    run.compare("lengths: resume", n, device, resumed, {}, expected.__eq__)


def lengths(run: Run) -> None:
    if CPU in run.devices and not run.quick:
        _padding(run)
    for device, n in run.cases(10**7):
        _starts(run, device, n)
