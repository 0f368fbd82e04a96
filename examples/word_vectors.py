"""Train word vectors on the text of Python's own library. On a GPU, the whole step is one CUDA graph.

A counter on the device chooses each step's pairs of words and its negatives, so a replay needs nothing from the host.
"""

import argparse
import collections
import hashlib
import re
import sysconfig
from pathlib import Path

import torch
from torch.nn.functional import logsigmoid

import gpusample

WORDS, WIDTH, WINDOW, NEGATIVES, RATE = 2000, 32, 4, 5, 0.05


def read_words() -> tuple[list[str], torch.Tensor]:
    """The commonest words, and the text as their numbers."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in files for word in re.findall(r"[a-z]{3,}", file.read_text("utf-8").lower())]
    numbers = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(WORDS))}
    return list(numbers), torch.tensor([numbers[word] for word in words if word in numbers])


class SkipGram:
    def __init__(self, text: torch.Tensor, batch: int, device: torch.device) -> None:
        self.text, self.batch, self.counter = text.to(device), batch, torch.tensor(0, device=device)
        self.noise = gpusample.AliasTable(text.bincount().double().sqrt(), device=device)
        self.centres = (torch.randn(WORDS, WIDTH, generator=torch.Generator().manual_seed(0)) / 4).to(device)
        self.contexts = torch.zeros_like(self.centres)

    def step(self) -> tuple[torch.Tensor, torch.Tensor]:
        """One step of SGD. It returns the loss and the indices that it drew."""
        pairs, device = (len(self.text) - WINDOW) * WINDOW, self.text.device
        chosen = gpusample.randperm(pairs, count=self.batch, seed=1, counter=self.counter, device=device)
        negatives = self.noise.sample((self.batch, NEGATIVES), seed=2, counter=self.counter)
        self.counter += 1

        places = chosen // WINDOW
        words, others = self.text[places], torch.column_stack([self.text[places + chosen % WINDOW + 1], negatives])
        centres, contexts = self.centres[words].requires_grad_(), self.contexts[others].requires_grad_()
        scores = (contexts * centres[:, None]).sum(2)
        loss = -logsigmoid(scores[:, 0]).sum() - logsigmoid(-scores[:, 1:]).sum()
        of_centres, of_contexts = torch.autograd.grad(loss, [centres, contexts])
        self.centres.index_add_(0, words, of_centres, alpha=-RATE)
        self.contexts.index_add_(0, others.flatten(), of_contexts.flatten(0, 1), alpha=-RATE)
        return loss.detach() / self.batch, torch.column_stack([chosen, negatives])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=512)
    options = parser.parse_args()
    words, text = read_words()
    model = SkipGram(text, options.batch, options.device)

    first, drawn = model.step()  # a call must run once before it is captured
    seen, losses, graph = [drawn], [], None
    if options.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss, drawn = model.step()
    for _ in range(1, options.steps):
        if graph:
            graph.replay()
        else:
            loss, drawn = model.step()
        losses.append(loss.clone())  # the next replay writes the same tensors
        seen.append(drawn.clone())

    print(f"on {options.device}, the loss went from {first:.2f} to {torch.stack(losses[-20:]).mean():.2f}")
    print("the indices hash to", hashlib.sha256(torch.stack(seen).cpu().numpy()).hexdigest()[:16])
    vectors = torch.nn.functional.normalize(model.centres.cpu())
    for word in ("socket", "year", "error"):
        nearest = (vectors @ vectors[words.index(word)]).topk(6).indices[1:]
        print(f"near {word}:", *(words[i] for i in nearest))


if __name__ == "__main__":
    main()
