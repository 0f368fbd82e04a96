"""Predict which words of Python's library stand side by side, from the graph of the other such pairs.

A word's vector is its own plus the mean of some neighbours', which are drawn by the weights of their edges. It learns
to score a neighbour above negatives, none of which is a neighbour.
"""

import argparse
import hashlib

import torch
from word_vectors import WORDS, read_words

import gpusample

WIDTH, NEIGHBOURS, NEGATIVES, HELD_OUT = 32, 10, 8, 500


class Graph:
    """Each node's edges are a sorted row of `targets`, and have `weights`."""

    def __init__(self, pairs: torch.Tensor, counts: torch.Tensor, device: torch.device) -> None:
        keys, order = torch.cat([pairs, pairs % WORDS * WORDS + pairs // WORDS]).sort()
        sources, sizes = keys // WORDS, (keys // WORDS).bincount(minlength=WORDS)
        parts = sources, keys % WORDS, counts.repeat(2)[order].float(), sizes.cumsum(0) - sizes, sizes
        self.sources, self.targets, self.weights, self.starts, self.sizes = (part.to(device) for part in parts)
        self.by_degree = gpusample.AliasTable(self.sizes)  # so that a common word alone earns no score

    def neighbours(self, nodes: torch.Tensor, step: int) -> torch.Tensor:
        """A node has the same ones wherever it comes in a step. One with too few stands in for the rest itself."""
        rows = {"starts": self.starts[nodes], "sizes": self.sizes[nodes], "counter": nodes + step * 2**32}
        picks = gpusample.multinomial(self.weights, NEIGHBOURS, seed=1, non_blocking=True, **rows)
        return self.targets[(rows["starts"][:, None] + picks) * (picks >= 0)].where(picks >= 0, nodes[:, None])

    def negatives(self, nodes: torch.Tensor, step: int) -> torch.Tensor:
        edges = self.targets, self.starts[nodes], self.sizes[nodes]
        return self.by_degree.sample((len(nodes), NEGATIVES), exclude=edges, seed=2, counter=step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--held-out", type=int, default=HELD_OUT)
    options = parser.parse_args()
    low, high = read_words()[1].unfold(0, 2, 1).aminmax(dim=1)
    pairs, counts = (low * WORDS + high)[low < high].unique(return_counts=True)
    pairs, counts = pairs[counts > 2], counts[counts > 2]
    held_out, kept = gpusample.randperm(len(pairs), seed=0).tensor_split([options.held_out])
    graph, indices = Graph(pairs[kept], counts[kept], options.device), hashlib.sha256()
    start = torch.randn(2, WORDS, WIDTH, generator=torch.Generator().manual_seed(0)) / 8
    own, given = (one.to(options.device).requires_grad_() for one in start)
    optimizer = torch.optim.Adam([own, given], 0.02)

    def scores(sources: torch.Tensor, targets: torch.Tensor, step: int) -> torch.Tensor:
        """For each edge, the score of its target and then those of its negatives."""
        nodes = torch.cat([sources[:, None], targets[:, None], graph.negatives(sources, step)], 1)
        distinct, places = nodes.unique(return_inverse=True)
        neighbours = graph.neighbours(distinct, step)
        indices.update(nodes.cpu().numpy().tobytes() + neighbours.cpu().numpy().tobytes())
        vectors = (own[distinct] + given[neighbours].mean(1))[places]
        return (vectors[:, :1] * vectors[:, 1:]).sum(2)

    def evaluate() -> float:
        found = scores((pairs[held_out] // WORDS).to(options.device), (pairs[held_out] % WORDS).to(options.device), 0)
        return (found[:, :1] > found[:, 1:]).float().mean().item()

    before = evaluate()
    for step in range(1, options.steps + 1):
        edges = gpusample.randperm(len(graph.targets), count=options.batch, seed=3, counter=step, device=options.device)
        loss = -scores(graph.sources[edges], graph.targets[edges], step).log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(
        f"on {options.device}, a held-out edge beats {before:.3f} of its negatives before, and {evaluate():.3f} after"
    )
    print(f"the hash of all indices is {indices.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
