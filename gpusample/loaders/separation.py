"""Measures whether a model keeps packed documents apart."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .boundaries import collate_packed
from .packed import PackedDataset

# Two rows of three documents. Those of odd tokens and those of even ones take turns, also from one row to the next.
# Small tokens are in any vocabulary, and no other input of an embedding consists of just these four.
_ROWS = [[1, 3, 3, 1, 3], [2, 0, 2, 2], [3, 1, 1, 3, 1, 3, 3]], [[2, 2, 0], [1, 3, 1, 1, 3, 3], [2, 0, 0, 2, 0, 2, 2]]
_TOKENS, LENGTH = [0, 1, 2, 3], 16

WAY_OUT = "To train on plainly joined documents, which see each other, give the PackedDataset separate=False"


def probe() -> list[dict[str, torch.Tensor]]:
    """The two samples. Only the even documents have labels."""
    rows = ([{"input_ids": one, "completion_mask": [1 - token % 2 for token in one]} for one in row] for row in _ROWS)
    return [PackedDataset(row, LENGTH)[[(i, 0, len(one["input_ids"])) for i, one in enumerate(row)]] for row in rows]


def _score(output: Any, even: torch.Tensor) -> torch.Tensor:
    """One number that depends on the even documents' outputs. A loss comes last, since experts add to it."""
    output = list(output.values()) if isinstance(output, Mapping) else output
    values = output if isinstance(output, tuple | list) else [output]
    floats = [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    for value in floats:
        if value.ndim > 1 and value.shape[:-1].numel() == even.numel():  # such as the logits
            return value.flatten(0, -2)[even.flatten().to(value.device)].float().logsumexp(1).sum()
    return floats[0].sum()


class _Embeddings:
    """A hook for a model's embeddings. It adds a zero to those of tokens, and notes where the others start."""

    def __init__(self) -> None:
        self.zeros: dict[torch.Tensor, torch.Tensor] = {}  # each with the mask of the odd tokens
        self.starts: dict[torch.nn.Module, set[int]] = collections.defaultdict(set)

    def __call__(self, module: torch.nn.Module, given: tuple[Any, ...], keywords: Any, output: torch.Tensor) -> Any:
        indices = next(iter((*given, *keywords.values())))
        if not isinstance(indices, torch.Tensor) or indices.shape != output.shape[:-1]:
            return None
        if indices.unique().tolist() != _TOKENS:
            return self.starts[module].update(indices.flatten()[:1].tolist())
        self.zeros[zero := torch.zeros_like(output, requires_grad=True)] = indices % 2 == 1
        return output + zero


@contextlib.contextmanager
def _watched(model: torch.nn.Module) -> Iterator[_Embeddings]:
    """Meanwhile the model is in evaluation mode, is not compiled, and has gradients."""
    modes, hook = {module: module.training for module in model.modules()}, _Embeddings()
    gpus = {weights.device.index for weights in model.parameters() if weights.is_cuda}
    with contextlib.ExitStack() as stack, torch.compiler.set_stance("force_eager"), torch.random.fork_rng(gpus):
        for module, mode in modes.items():
            module.training = False
            stack.callback(setattr, module, "training", mode)
            if isinstance(module, torch.nn.Embedding):
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        with torch.inference_mode(False), torch.enable_grad():
            yield hook


def parameters_of(model: torch.nn.Module) -> tuple[set[str], bool]:
    """The names that a model takes, and whether it takes any others."""
    parameters = inspect.signature(model.forward).parameters
    return {"input_ids", *parameters}, any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def measure(model: torch.nn.Module, batch: Callable[[], dict[str, Any]]) -> None:
    """Raise unless the even documents' outputs have no gradient by the odd ones' embeddings. `batch` gives the probe.

    Comparing outputs would not do: experts change those by rounding alone, and bfloat16 hides a small leak.
    """
    with _watched(model) as packed:
        names, takes_any = parameters_of(model)
        inputs = {name: value for name, value in batch().items() if takes_any or name in names}
        score = _score(model(**inputs), inputs["input_ids"] % 2 == 0)
        if not packed.zeros:
            raise ValueError("its tokens go through no torch.nn.Embedding, so nothing can be measured")
        gradients = torch.autograd.grad(score, list(packed.zeros), materialize_grads=True)
    for gradient, odd in zip(gradients, packed.zeros.values(), strict=True):
        if leak := float(gradient[odd].abs().max()):
            raise ValueError(f"a document's outputs depend on the others, by a gradient of {leak:.2g}")
    with _watched(model) as plain, torch.no_grad(), contextlib.suppress(Exception):  # it may need its positions
        if packed.starts:
            model(input_ids=inputs["input_ids"])
    if any(starts != packed.starts.get(module, starts) for module, starts in plain.starts.items()):
        raise ValueError("it does not count positions from 0, as packed ones are")


def check_packing(model: torch.nn.Module) -> None:
    """Raise a `ValueError` unless `model(**batch)` keeps the documents of a packed batch apart.

    It runs two short rows in evaluation mode. The gradient of some documents' outputs with respect to the others'
    embeddings must be exactly zero. The model, its gradients, its mode and torch's generators stay as they were.

    Args:
        model: One that embeds `input_ids` with a `torch.nn.Embedding`, and returns logits or a loss. It gets those
            fields of the batch that it takes by name. If it is sharded, every rank must call this.

    Example:
        >>> class Bigrams(torch.nn.Embedding):
        ...     def forward(self, input_ids, **others):
        ...         return super().forward(input_ids)
        >>> gpusample.check_packing(Bigrams(10, 10))
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    device = next(model.parameters(), torch.empty(0)).device
    try:
        measure(model, lambda: {name: value.to(device) for name, value in collate_packed(probe()).items()})
    except Exception as cause:  # some layers raise at boundaries that they cannot keep
        raise ValueError(
            f"given input_ids= and a batch's other fields, this {type(model).__name__} does not keep packed documents "
            f"apart: {cause!s:.300}. A model of Transformers needs model.config.use_cache = False. {WAY_OUT}"
        ) from cause
