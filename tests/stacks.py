"""Every way to loop over a sampler, behind one face: each step is a list of indices."""

import torch

import gpusample as gs
from gpusample.reading.schedule import schedule_of

WORKERS = {"num_workers": 2, "prefetch_factor": 2}


def bound_of(sampler):
    """The size of the dataset that the sampler was built for."""
    order = schedule_of(sampler).order
    return order.dataset_size or order.bound or order.length + 7


class Items:
    """Item i is i, unless it is bad."""

    def __init__(self, size, bad=(), error=OSError):
        self.size, self.bad, self.error = size, bad, error

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error(f"item {index} is corrupt")
        return index


def _loader(**options):
    return lambda sampler, size, bad=(): gs.DataLoader(
        Items(bound_of(sampler), bad), size, sampler=sampler, collate_fn=list, **options
    )


def _around_batches(kind, **options):
    return lambda sampler, size, bad=(): gs.DataLoader(
        Items(bound_of(sampler), bad), batch_sampler=kind(sampler, size, False), collate_fn=list, **options
    )


# Each takes a sampler, a batch size, and perhaps the indices that fail to load.
DATA_LOADERS = {
    "loader": _loader(),
    "workers": _loader(**WORKERS),
    "persistent": _loader(**WORKERS, persistent_workers=True),
    "batch_sampler": _around_batches(gs.BatchSampler),
    "torch_batch_sampler": _around_batches(torch.utils.data.BatchSampler, num_workers=1),
}
BATCHED = DATA_LOADERS | {
    "lists": lambda sampler, size: gs.BatchSampler(sampler, size),
    "arrays": lambda sampler, size: gs.BatchSampler(sampler, size, output="numpy"),
    "tensors": lambda sampler, size: gs.TensorLoader(torch.arange(bound_of(sampler)), batch_size=size, sampler=sampler),
}
STACKS = BATCHED | {"sampler": lambda sampler, size: sampler}
FORKING = ("workers", "persistent", "torch_batch_sampler")


def listed(step):
    step = step[0] if isinstance(step, tuple) else step
    return [step] if isinstance(step, int) else [int(index) for index in step]


def flat(steps):
    return [index for step in steps for index in listed(step)]


def point(thing):
    state = thing.state_dict()
    return state["epoch"], state["position"]
