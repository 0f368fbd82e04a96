"""Shuffle a billion indices, then read and resume a dataset of a trillion items."""

import itertools
import time
from collections.abc import Callable

import torch

import gpusample


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def shuffle(n: int, block: int) -> None:
    device = gpusample.randperm(1000, seed=0, device="auto").device  # this also compiles the kernel
    print(
        "Device:",
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
    )
    order, out, total, ours = (
        gpusample.Permutation(n, seed=7),
        torch.zeros(block, dtype=torch.int64, device=device),
        0,
        0.0,
    )
    for start in range(0, n, block):
        ours += seconds(lambda start=start: order.block(start, block, out=out))
        total += int(out.sum())
    assert total == n * (n - 1) // 2
    torch.randperm(1000, device=device)
    theirs = seconds(lambda: torch.randperm(block, out=out))
    print(f"gpusample shuffled {n:,} indices in {ours:.2f} s: {ours / n * 1e9:.2f} ns each")
    print(f"torch shuffled {block:,} in {theirs:.2f} s: {theirs / block * 1e9:.2f} ns each")
    print(f"gpusample was {theirs / block * n / ours:.0f} times as fast")


def resume(dataset: range) -> None:
    def loader() -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(dataset, batch_size=4, sampler=gpusample.RandomSampler(dataset, seed=7))

    first, second = loader(), loader()
    first.sampler.seek(len(dataset) // 2)
    batches = iter(first)
    print(f"\nHalfway through an epoch of {len(dataset):,} items:")
    for batch in itertools.islice(batches, 2):
        print(" ", batch.tolist())
    state = first.sampler.state_dict()
    print("Saved:", state)
    second.sampler.load_state_dict(state)
    resumed = iter(second)
    found = []
    took = seconds(lambda: found.append(next(resumed)))
    assert found[0].equal(next(batches))
    print(f"A new sampler resumed in {took * 1e3:.1f} ms, with the same next batch:\n ", found[0].tolist())


if __name__ == "__main__":
    shuffle(10**9, 10**8)
    resume(range(10**12))
