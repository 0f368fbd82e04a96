"""Q-learning from a prioritised replay buffer that stays on the device: no step waits for the GPU.

The task is to walk a corridor whose far end gives the only reward. Transitions are replayed by their last error.
"""

import argparse

import torch

import gpusample

CELLS, AGENTS, BATCH, CAPACITY, DISCOUNT = 20, 64, 64, 2**14, 0.9


class ReplayBuffer:
    """A ring of transitions: rows of (cell, action, next cell)."""

    def __init__(self, alpha: float, device: torch.device) -> None:
        self.rows, self.added, self.alpha = torch.zeros(CAPACITY, 3, dtype=torch.int64, device=device), 0, alpha
        self.sampler = gpusample.PrioritySampler(CAPACITY, seed=7, device=device)
        self.highest = torch.ones((), device=device)

    def add(self, rows: torch.Tensor) -> None:
        slots = torch.arange(self.added, self.added + len(rows), device=rows.device) % CAPACITY
        self.rows[slots], self.added = rows, self.added + len(rows)
        self.sampler.update(slots, self.highest)  # so that each is soon seen once

    def sample(self, beta: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Slots, their rows, and the importance weights that undo `beta` of the bias towards high priorities."""
        slots, probabilities = self.sampler.sample(BATCH)
        rarest = self.sampler.smallest / self.sampler.total  # of the whole buffer, so that no weight is above 1
        return slots, self.rows[slots], (rarest / probabilities).pow(beta).float()

    def learned(self, slots: torch.Tensor, errors: torch.Tensor) -> None:
        priorities = (errors.abs() + 1e-2) ** self.alpha
        self.sampler.update(slots, priorities)
        self.highest = self.highest.maximum(priorities.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--alpha", type=float, default=0.7)
    parser.add_argument("--steps", type=int, default=250)
    options = parser.parse_args()
    device, buffer = options.device, ReplayBuffer(options.alpha, options.device)
    values = torch.zeros(CELLS, 2, device=device)  # of going left and right. The last cell ends the walk

    for step in range(options.steps):
        moves = gpusample.randperm(2 * CELLS - 2, rows=AGENTS, count=1, seed=step, device=device)[:, 0]
        cells, actions = moves // 2, moves % 2
        buffer.add(torch.stack([cells, actions, (cells + 2 * actions - 1).clamp(min=0)], 1))

        slots, rows, weights = buffer.sample(beta=0.4 + 0.6 * step / options.steps)
        cells, actions, after = rows.T
        errors = (after == CELLS - 1) + DISCOUNT * values[after].amax(1) - values[cells, actions]
        visits = torch.zeros_like(values).index_put_((cells, actions), weights, accumulate=True).clamp(min=1)
        values.index_put_((cells, actions), 0.5 * weights * errors / visits[cells, actions], accumulate=True)
        buffer.learned(slots, errors)

    buffer.sampler.check()  # on a GPU, this is where a bad priority would be reported
    exact = DISCOUNT ** torch.arange(CELLS - 2, -1, -1, device=device)
    print(f"on {device}, the values of going right are within {(values[:-1, 1] - exact).abs().max():.3f} of the truth")


if __name__ == "__main__":
    main()
