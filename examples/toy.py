"""The data, model and options that the training examples share."""

import argparse
from pathlib import Path

import torch

EPOCHS = 3
SAVE_EVERY = 2  # steps


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train, or resume from the newest checkpoint in the folder.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--workers", type=int, default=0)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    return arguments


def dataset() -> list[dict[str, torch.Tensor]]:
    rows = torch.randn(64, 5, generator=torch.Generator().manual_seed(0))
    return [{"x": row[:4], "labels": row[4:]} for row in rows]


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4, 1))

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (x @ self.weight - labels).square().mean()}

    def report(self) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            print("\nweights:", self.weight.flatten().tolist(), flush=True)
