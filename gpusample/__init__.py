"""A GPU-resident index sampler for PyTorch. Without a GPU, a tuned CPU path gives the same indices."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .functions.draws import AliasTable, multinomial
    from .functions.permutation import Permutation
    from .functions.shuffles import randperm
    from .functions.slices import shuffle_slice
    from .functions.split import random_split
    from .loaders.data import DataLoader
    from .loaders.tensor import TensorLoader
    from .samplers.base import Sampler
    from .samplers.batch import BatchSampler
    from .samplers.chunks import ChunkSampler
    from .samplers.custom import CustomSampler
    from .samplers.grouped import GroupedBatchSampler
    from .samplers.mixture import MixtureSampler
    from .samplers.priority import PrioritySampler
    from .samplers.subset import SubsetRandomSampler
    from .samplers.uniform import DistributedSampler, RandomSampler, SequentialSampler
    from .samplers.weighted import WeightedRandomSampler

__version__ = "0.1.0"

__all__ = [
    "AliasTable",
    "BatchSampler",
    "ChunkSampler",
    "CustomSampler",
    "DataLoader",
    "DistributedSampler",
    "GroupedBatchSampler",
    "MixtureSampler",
    "Permutation",
    "PrioritySampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "TensorLoader",
    "WeightedRandomSampler",
    "multinomial",
    "random_split",
    "randperm",
    "shuffle_slice",
]

# Names load on first use, so that `gpusample --help` does not wait for torch.
_HOMES = {
    "AliasTable": "functions.draws",
    "BatchSampler": "samplers.batch",
    "ChunkSampler": "samplers.chunks",
    "CustomSampler": "samplers.custom",
    "DataLoader": "loaders.data",
    "DistributedSampler": "samplers.uniform",
    "GroupedBatchSampler": "samplers.grouped",
    "MixtureSampler": "samplers.mixture",
    "Permutation": "functions.permutation",
    "PrioritySampler": "samplers.priority",
    "RandomSampler": "samplers.uniform",
    "Sampler": "samplers.base",
    "SequentialSampler": "samplers.uniform",
    "SubsetRandomSampler": "samplers.subset",
    "TensorLoader": "loaders.tensor",
    "WeightedRandomSampler": "samplers.weighted",
    "multinomial": "functions.draws",
    "random_split": "functions.split",
    "randperm": "functions.shuffles",
    "shuffle_slice": "functions.slices",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpusample' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
