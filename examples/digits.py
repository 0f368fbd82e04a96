"""Train a classifier of scikit-learn's handwritten digits, on the GPU if there is one.

    python examples/digits.py runs/digits --sampler balanced

On a GPU a whole step is one CUDA graph, which loads its own batch, so the step's number is all that the data needs.
Kill it at any moment and run it again: it resumes, and FOLDER/indices.txt ends up as an unbroken CPU run's does.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import gpusample

SAVE_EVERY = 5  # steps


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sampler", choices=["shuffle", "balanced"], default="shuffle")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=4)
    return parser.parse_args()


def digits() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Images and labels to train on, in which the digits 5 to 9 are rare, and others to test on."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes)
    kept = (labels[:1400] < 5) | (torch.arange(1400) % 7 == 0)
    return images[:1400][kept], labels[:1400][kept], images[1400:], labels[1400:]


def captured(step: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
    """Take one step as usual, on a side stream as a capture needs, and all the others by replaying a graph."""
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first = step()
    side.synchronize()
    yield first
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    while True:
        graph.replay()
        yield result


def main() -> None:
    arguments = options()
    device, folder = arguments.device, arguments.folder
    images, labels, test_images, test_labels = (tensor.to(device) for tensor in digits())
    if arguments.sampler == "balanced":
        sampler = gpusample.WeightedRandomSampler.balanced(labels, seed=7)
    else:
        sampler = gpusample.RandomSampler(labels, seed=7)
    rows = images, labels, torch.arange(len(labels), device=device)
    loader = gpusample.TensorLoader(*rows, batch_size=32, sampler=sampler, drop_last=True)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8, foreach=False)
    parts, path, seen = {"model": model, "optimizer": optimizer}, folder / "checkpoint.pt", []
    folder.mkdir(parents=True, exist_ok=True)
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        seen = saved["seen"]
        print(f"resuming after step {len(seen)}")
    number = torch.tensor(len(seen), device=device)

    def step() -> torch.Tensor:
        x, y, indices = loader.batch(number)
        number.add_(1)
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        return indices

    steps = captured(step) if images.is_cuda else (step() for _ in itertools.count())
    while len(seen) < arguments.epochs * len(loader):
        seen.append(next(steps).tolist())  # only this record of the indices makes the host wait
        if len(seen) % SAVE_EVERY == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"seen": seen}, folder / "new")
            (folder / "new").replace(path)

    (folder / "indices.txt").write_text("".join(" ".join(map(str, batch)) + "\n" for batch in seen))
    accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
    print(f"{len(seen)} steps on {device}; accuracy on held-out digits: {accuracy:.3f}")


if __name__ == "__main__":
    main()
