"""Statistics that tell a Feistel shuffle from a random one. Each is in standard deviations from its expectation.

The tests use them on small samples. `python -m bench.quality` gives the evidence for the number of rounds.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from gpusample.orders.permutation import network
from gpusample_kernels import cpu
from gpusample_kernels.spec import IDENTITY, Slice, Span


def shuffles(n: int, count: int, pairs: int | None = None, seed: int = 0) -> Iterator[np.ndarray]:
    """`count` epochs of a shuffle as the rows of one or more arrays. `pairs` overrides the pairs of rounds."""
    net = network(n, seed)
    net, rows = net._replace(pairs=pairs or net.pairs), max(1, 2**21 // n)
    for epoch in range(0, count, rows):
        out = torch.empty(min(rows, count - epoch) * n, dtype=torch.int64)
        cpu.strided(out, Span(epoch, 0, 1, n), Slice(n, 1, 0, 1, 0), IDENTITY, net)
        yield out.numpy().reshape(-1, n)


def chi_square(counts: np.ndarray, shares: np.ndarray | None = None) -> float:
    """Pearson's statistic, made normal by Wilson and Hilferty's cube root. `shares` are equal by default."""
    expected = counts.sum() * (np.full(len(counts), 1 / len(counts)) if shares is None else shares / shares.sum())
    freedom = len(counts) - 1
    ratio = float(((counts - expected) ** 2 / expected).sum()) / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def binomial(hits: float, trials: float, chance: float) -> float:
    return (hits - trials * chance) / math.sqrt(trials * chance * (1 - chance))


def whole_orders(rows: np.ndarray) -> float:
    """Whether all n! orders are equally likely."""
    n = rows.shape[1]
    counts = np.unique(rows @ n ** np.arange(n), return_counts=True)[1]
    return chi_square(np.pad(counts, (0, math.factorial(n) - len(counts))))


def _alike(labels: np.ndarray) -> float:
    """The chance that two different items have the same label."""
    sizes = np.bincount(labels).astype(float)
    return float((sizes * (sizes - 1)).sum()) / (len(labels) * (len(labels) - 1))


def neighbours(batches: Iterable[np.ndarray], n: int, lag: int) -> float:
    """The worst of three tests on outputs `lag` apart: their difference, and how often they share each half."""
    bits, items = network(n, 0).low_bits, np.arange(n)
    differences, low, high = np.zeros(n, np.int64), 0, 0
    for rows in batches:
        first = np.flatnonzero(items[:-lag] // lag % 2 == 0)  # no position is in two pairs
        a, b = rows[:, first], rows[:, first + lag]
        differences += np.bincount(((b - a) % n).ravel(), minlength=n)
        low, high = low + int(((a ^ b) % 2**bits == 0).sum()), high + int(((a ^ b) >> bits == 0).sum())
    trials = int(differences.sum())
    halves = binomial(low, trials, _alike(items % 2**bits)), binomial(high, trials, _alike(items >> bits))
    return max(chi_square(differences[1:]), *halves, key=abs)


def columns(batches: Iterable[np.ndarray], n: int) -> float:
    """Pairs of positions with equal low halves whose high halves move by the same amount. n is a power of two."""
    _, _, bits, height, _ = network(n, 0)
    items, hits, count = np.arange(n), 0, 0
    for rows in batches:
        for row in rows:
            cells = np.bincount(((row >> bits) - (items >> bits)) % height << bits | items % 2**bits)
            hits, count = hits + int(cells @ cells - n) // 2, count + 1
    return binomial(hits, count * n * (height - 1) / 2, 2**bits / (n - 1))


def main() -> None:
    print("| Test | n | Shuffles | 4 rounds | 6 rounds | 8 rounds | As shipped |\n|---|---|---|---|---|---|---|")
    plans = [("columns", 2**16, 20_000), ("columns", 2**22, 300)]
    plans += [("neighbours", n, 10**8 // n) for n in (16, 100, 1000, 30_000)]
    for name, n, count in plans:
        scores, lags, shipped = list[float](), (1, 2 ** network(n, 0).low_bits), 2 * network(n, 0).pairs
        for pairs in (2, 3, 4, None):
            if name == "columns":
                scores.append(scores[-1] if pairs is None and shipped == 8 else columns(shuffles(n, count, pairs), n))
            else:
                scores.append(max((neighbours(shuffles(n, count, pairs), n, lag) for lag in lags), key=abs))
        cells = " | ".join(f"{score:,.1f}" for score in scores)
        print(f"| {name} | {n:,} | {count:,} | {cells} ({shipped} rounds) |", flush=True)


if __name__ == "__main__":
    main()
