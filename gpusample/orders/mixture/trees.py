"""The trees that deal a mixture's draws to its sources. docs/format.md defines them."""

import numpy as np

from gpusample_kernels.spec import MASK32, word

_LARGEST_TOTAL = 2**63  # the kernels add two remainders of a node's total in 64 bits


def _node(left: int, right: int, left_child: int) -> tuple[int, int, int, int]:
    light, total = (right if right < left else left), left + right
    if total > _LARGEST_TOTAL:
        light, total = (2 * light * _LARGEST_TOTAL + total) // (2 * total), _LARGEST_TOTAL
    return light, total, (light << 64) // total, left_child + (right < left)


def tree(weights: list[int]) -> np.ndarray:
    """A heap of 2m rows for m positive weights, as the mixture kernel takes it. A leaf holds its source's number."""
    used = [source for source, weight in enumerate(weights) if weight]
    sums, nodes = [0] * len(used) + [weights[source] for source in used], [(0, 0, 0, 0)] * len(used)
    for node in range(len(used) - 1, 0, -1):
        left, right = sums[2 * node], sums[2 * node + 1]
        sums[node], nodes[node] = left + right, _node(left, right, 2 * node)
    heap = np.zeros((len(sums), 4), np.uint64)
    heap[: len(used)], heap[len(used) :, 0] = np.array(nodes, np.uint64), used
    return heap


def sources_of(heap: np.ndarray) -> np.ndarray:
    return heap[len(heap) // 2 :, 0]


def _mulhi(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a_low, a_high, b_low, b_high = a & MASK32, a >> 32, b & MASK32, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & MASK32) >> 32)


def deal(heaps: np.ndarray, tops: np.ndarray, leaves: np.ndarray, key: int, draws: np.ndarray) -> np.ndarray:
    """How many of its tree's first draws reach each row. Tree i starts at row tops[i], and has leaves[i] leaves."""
    counts, node = np.zeros(len(heaps), np.uint64), np.ones_like(tops)
    counts[tops + node] = draws
    while (inner := node < leaves).any():
        tops, node, leaves = tops[inner], node[inner], leaves[inner]
        (light, total, ratio, child), draws = heaps[tops + node].T, counts[tops + node]
        due = _mulhi(draws, ratio)
        due += draws * light - due * total >= total
        rest = draws * light - due * total
        due += (rest >= light) & (rest > _mulhi(word(word(key, node), due), total))
        counts[tops + child], counts[tops + (child ^ 1)] = due, draws - due
        tops, node, leaves = np.tile(tops, 2), np.concatenate([child, child ^ 1]), np.tile(leaves, 2)
    return counts
