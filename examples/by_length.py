"""Train a small transformer for one epoch on the functions of Python's library, with three kinds of batches."""

import argparse
import ast
import os
import time
from pathlib import Path

import torch
from language_model import PADDING, LanguageModel

import gpusample

LONGEST, BATCH = 1024, 16  # bytes; functions


def functions(count: int) -> list[torch.Tensor]:
    texts = []
    for path in sorted(Path(os.__file__).parent.glob("*.py")):
        lines = path.read_bytes().splitlines(keepends=True)
        nodes = [node for node in ast.walk(ast.parse(b"".join(lines))) if isinstance(node, ast.FunctionDef)]
        texts += [b"".join(lines[node.lineno - 1 : node.end_lineno])[:LONGEST] for node in nodes]
    return [torch.tensor(list(texts[i])) for i in gpusample.Permutation(len(texts), 0)[:count]]


def padded(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def train(name: str, loader: gpusample.DataLoader[torch.Tensor], held_out: torch.Tensor) -> None:
    torch.manual_seed(0)
    model = LanguageModel(LONGEST).to(held_out.device)
    optimizer, start, real, total = torch.optim.AdamW(model.parameters(), lr=3e-3), time.perf_counter(), 0, 0
    for batch in loader:
        real, total = real + int((batch != PADDING).sum()), total + batch.numel()
        model(batch.to(held_out.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bytes.weight.sum().item()  # waits for a GPU
    seconds = time.perf_counter() - start
    with torch.no_grad():
        loss = model(held_out)
    print(f"{name}: {len(loader)} steps, {seconds:.1f} s, padded / real {total / real:.2f}, held-out loss {loss:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=500, help="to train on")
    texts = functions(parser.parse_args().functions + 64)
    held_out, texts = padded(texts[:64]).to("cuda" if torch.cuda.is_available() else "cpu"), texts[64:]
    lengths = [len(text) for text in texts]
    budget = BATCH * sum(lengths) // len(lengths)  # as many real tokens as a random batch has
    samplers = {
        "random": gpusample.BatchSampler(gpusample.RandomSampler(texts, seed=7), BATCH),
        "by length": gpusample.GroupedBatchSampler.by_length(lengths, BATCH, seed=7),
        "by budget": gpusample.GroupedBatchSampler.by_length(lengths, max_tokens=budget, seed=7),
    }
    for name, sampler in samplers.items():
        train(name, gpusample.DataLoader(texts, batch_sampler=sampler, collate_fn=padded), held_out)


if __name__ == "__main__":
    main()
