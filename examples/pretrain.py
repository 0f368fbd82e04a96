"""Pre-train a tiny language model on the bytes of real text: Python's library and manual, and later torch's C++.

    torchrun --nproc-per-node 2 examples/pretrain.py runs/lm             # kill it at any moment
    torchrun --nproc-per-node 4 examples/pretrain.py runs/lm --anneal    # goes on, with a new source and new weights

Each paragraph is a document, and they are packed into sequences. FOLDER/indices.txt has the document and the byte at
which each sequence that the final weights were trained on begins. None is there twice.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from language_model import LanguageModel

import gpusample

CONTEXT, GLOBAL_BATCH, SAVE_EVERY = 64, 64, 10
SOURCES = {
    "Python": lambda: [path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py"))],
    "manual": lambda: [text.encode() for text in pydoc_data.topics.topics.values()],
    "C++": lambda: [path.read_bytes() for path in sorted(Path(torch.__file__).parent.glob("include/c10/*/*.h"))],
}


class Documents(torch.utils.data.Dataset[np.ndarray]):
    """A memory-mapped file of bytes, and the offsets at which its documents start."""

    def __init__(self, path: Path) -> None:
        self.bytes, self.offsets = np.memmap(path, mode="r"), np.load(path.with_suffix(".npy"))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> np.ndarray:
        return self.bytes[self.offsets[number] : self.offsets[number + 1]]

    def packed(self, seed: int | None = None, **ranks: int) -> gpusample.PackingSampler:
        return gpusample.PackingSampler(np.diff(self.offsets), CONTEXT + 1, overlap=1, seed=seed, **ranks)


class Traced(gpusample.PackedDataset):
    """Also says where each sequence begins."""

    def __getitem__(self, spans: np.ndarray) -> dict[str, torch.Tensor]:
        return super().__getitem__(spans) | {"begins": torch.tensor(spans[0, :2])}


def documents_of(name: str, folder: Path) -> list[Documents]:
    """A source's documents to train on, and those that are held out."""
    paths = [folder / f"{name}-{part}.bin" for part in ("train", "held-out")]
    if dist.get_rank() == 0:
        for path, texts in zip(paths, gpusample.random_split(SOURCES[name](), [0.9, 0.1], seed=0), strict=True):
            paragraphs = [paragraph for text in texts for paragraph in text.split(b"\n\n")]
            path.write_bytes(b"".join(paragraphs))
            np.save(path.with_suffix(".npy"), np.cumsum([0, *map(len, paragraphs)]))
    dist.barrier()
    return list(map(Documents, paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--anneal", action="store_true", help="from here on, shift to the manual and to C++")
    options, device = parser.parse_args(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "checkpoint.pt"
    saved = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {"seen": [], "names": []}

    seen, names = saved["seen"], list(SOURCES) if options.anneal else saved["names"] or ["Python", "manual"]
    train, held_out = zip(*(documents_of(name, options.folder) for name in names), strict=True)
    sources = {name: documents.packed() for name, documents in zip(names, train, strict=True)}
    weights = {"Python": 0.9, "manual": 0.1}  # those that the run began with. The state has any later ones
    sampler = gpusample.MixtureSampler(sources, weights, num_samples=options.steps * GLOBAL_BATCH, seed=7)
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    dataset = Traced(torch.utils.data.ConcatDataset(train), CONTEXT + 1)
    loader = gpusample.DataLoader(dataset, batch_size, sampler=sampler)

    torch.manual_seed(0)
    model = LanguageModel(CONTEXT).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, part in parts.items() if seen else ():
        part.load_state_dict(saved[name])
    if options.anneal:
        sampler.reweight({"Python": 0.4, "manual": 0.2, "C++": 0.4})
    if dist.get_rank() == 0:
        print(f"from sample {sampler.consumed}, on {dist.get_world_size()} ranks\n\n{sampler.summary()}\n", flush=True)

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    loader.set_epoch(0)  # a run that has finished stays so
    for step, batch in enumerate(loader, 1):
        parallel(batch["input_ids"].to(device), batch["position_ids"].to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        everyone = torch.empty(GLOBAL_BATCH, 2, dtype=torch.int64, device=device)
        dist.all_gather(list(everyone.split(batch_size)), batch["begins"].to(device))  # only to write indices.txt
        seen += everyone.tolist()
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            state = {name: part.state_dict() for name, part in parts.items()} | {"seen": seen, "names": names}
            torch.save(state, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

    if dist.get_rank() == 0:
        (options.folder / "indices.txt").write_text("".join(f"{document}:{start}\n" for document, start in seen))
        for (name, count), unseen in zip(sampler.counts().items(), held_out, strict=True):
            alone = unseen.packed(seed=0, num_replicas=1)
            batch = next(iter(gpusample.DataLoader(Traced(unseen, CONTEXT + 1), 256, sampler=alone)))
            with torch.no_grad():
                loss = model(batch["input_ids"].to(device), batch["position_ids"].to(device))
            print(f"{name}: {count} samples, held-out loss {loss:.2f} nats a byte")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
