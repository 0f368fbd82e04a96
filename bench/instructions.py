"""What each Triton kernel executes for an index. It needs a PTX simulator that is importable as `ptxsim`."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gpusample as gs

COUNT = 2**15


def _updated(priorities: gs.PrioritySampler) -> gs.PrioritySampler:
    priorities.update(gs.randperm(10**6, count=COUNT, seed=0), torch.ones(COUNT))
    return priorities


def jobs() -> dict[str, Callable[[], Any]]:
    """Each gives, or works on, COUNT indices."""
    weights, big = torch.rand(COUNT, generator=torch.Generator().manual_seed(0)), gs.Permutation(10**9)
    positions, priorities = torch.arange(COUNT) * 30_011, _updated(gs.PrioritySampler(10**6, seed=0))
    loader = gs.TensorLoader(weights.view(-1, 64), batch_size=COUNT // 64, shuffle=True, seed=0)

    rows: Any = {"starts": [0, *range(COUNT // 2, COUNT, 64)], "sizes": [COUNT // 2] + [64] * (COUNT // 128)}
    table, some = gs.AliasTable(weights), positions[: COUNT // 4].view(-1, 16) % COUNT

    def epoch(sampler: gs.Sampler) -> Callable[[], Any]:
        return lambda: sampler.indices(0, COUNT)

    return {
        "a block of a permutation of 10^9": lambda: big.block(5 * 10**8, COUNT),
        "the same at given positions": lambda: big.take(positions),
        "`shuffle_slice` of int64": lambda: gs.shuffle_slice(positions, seed=0),
        "rows of permutations of 1,024": lambda: gs.randperm(1024, rows=COUNT // 1024, seed=0),
        "rows of 16 with sizes of their own": lambda: gs.randperm(positions[: COUNT // 16], count=16, seed=0),
        "draws with replacement, and their table": lambda: gs.multinomial(weights, COUNT, True, seed=0),
        "64 of those with no table, for each weight": lambda: gs.multinomial(weights, 64, True, seed=0),
        "64 draws without, for each weight": lambda: gs.multinomial(weights, 64, seed=0),
        "draws without: the keys, before torch's sort": lambda: gs.multinomial(weights, COUNT, seed=0),
        "10 weighted ranges": epoch(gs.WeightedRandomSampler.from_ranges([10**9] * 10, range(10), seed=0)),
        "a mixture of 1,000 sources": epoch(gs.MixtureSampler([10**6] * 1000, np.linspace(1, 3, 1000), seed=0)),
        "10,000 chunks in 8 lanes": epoch(gs.ChunkSampler([10**4] * 10**4, lanes=8, seed=0)),
        "one draw a row, for each weight": lambda: gs.multinomial(weights.view(8, -1), 1, seed=0),
        "5 draws a row, for each weight": lambda: gs.multinomial(weights.view(8, -1), 5, seed=0),
        "15 from rows of any length, for each weight": lambda: gs.multinomial(weights, 15, seed=0, **rows),
        "the same with replacement": lambda: gs.multinomial(weights, 15, True, seed=0, **rows),
        "draws in rows of 64 with 16 exclusions": lambda: table.sample((len(some), 64), exclude=some, seed=0),
        "a `TensorLoader`'s rows of 64 floats, for each float": lambda: loader.batch(0),
        "draws by 10^6 priorities": lambda: priorities.sample(COUNT),
        "updates of them": lambda: priorities.update(positions % 10**6, weights),
    }


def measure(job: Callable[[], Any]) -> dict[str, tuple[float, float]]:
    """Each kernel's executed instructions and bytes of global memory for an index, after its self-check."""

    def totals() -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for row in importlib.import_module("ptxsim").statistics():
            name = row["kernel"].rpartition("gpu.")[2].replace("._", ": ").removesuffix("_kernel")
            found[name] = found.get(name, 0) + np.array(
                [row["thread_instructions"], row["global_bytes_read"] + row["global_bytes_written"]]
            )
        return found

    job()
    before = totals()
    job()
    return {name: tuple((now - before[name]) / COUNT) for name, now in totals().items() if now[0] > before[name][0]}


if __name__ == "__main__":
    os.environ["GPUSAMPLE_BACKEND"] = "triton"
    print("| Job | File: kernel | Instructions | Bytes |\n|---|---|---|---|")
    for title, job in jobs().items():
        for number, (kernel, (instructions, size)) in enumerate(measure(job).items()):
            print(f"| {'' if number else title} | {kernel} | {instructions:,.1f} | {size:,.1f} |")
