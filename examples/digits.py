"""Train a classifier of scikit-learn's handwritten digits, on the GPU if there is one.

    python examples/digits.py runs/digits --sampler balanced

Kill it at any moment and run it again: it resumes, and FOLDER/indices.txt ends up as an unbroken CPU run's does.
"""

import argparse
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


def main() -> None:
    arguments = options()
    device, folder = arguments.device, arguments.folder
    images, labels, test_images, test_labels = digits()
    if arguments.sampler == "balanced":
        sampler = gpusample.WeightedRandomSampler.balanced(labels.to(device), seed=7, device=device)
    else:
        sampler = gpusample.RandomSampler(labels, seed=7, device=device)  # "auto" leaves so short an epoch to the CPU
    rows = torch.utils.data.TensorDataset(images, labels, torch.arange(len(labels)))
    loader = gpusample.DataLoader(rows, batch_size=32, sampler=sampler)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8, foreach=False)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, seen = folder / "checkpoint.pt", []
    folder.mkdir(parents=True, exist_ok=True)
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        seen = saved["seen"]
        print(f"resuming after step {len(seen)}")

    for epoch in range(loader.state_dict()["epoch"], arguments.epochs):
        loader.set_epoch(epoch)
        for x, y, indices in loader:
            torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(indices.tolist())
            if len(seen) % SAVE_EVERY == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()} | {"seen": seen}, folder / "new")
                (folder / "new").replace(path)

    (folder / "indices.txt").write_text("".join(" ".join(map(str, step)) + "\n" for step in seen))
    accuracy = (model(test_images.to(device)).argmax(1).cpu() == test_labels).float().mean()
    print(f"{len(seen)} steps on {device}; accuracy on held-out digits: {accuracy:.3f}")


if __name__ == "__main__":
    main()
