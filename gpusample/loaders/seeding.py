"""`seed_samples`: each sample is fetched with the global generators seeded from its position."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..basics import generators, seeds
from ..functions.split import Part
from ..reading.reader import Reader


class Ticket(NamedTuple):
    """What a worker is sent in place of an index or a batch."""

    wanted: Any
    keys: list[int]


def tickets(reader: Reader, items: Iterable[Any], collated: bool) -> Iterator[Ticket]:
    """For the reader's items from the first not yet delivered. It does not keep the reader alive."""
    (seed, epoch, positions), spread = reader.positions(), reader.batched

    def ticket(item: Any) -> Ticket:
        if spread:
            places: Iterable[tuple[int, int]] = [(position, 0) for position in itertools.islice(positions, len(item))]
        else:  # a whole batch has one position
            places = zip(itertools.repeat(next(positions)), range(len(item) if collated else 1))
        return Ticket(item, [seeds.key(b"sample", seed, epoch, *place) for place in places])

    return map(ticket, items)


def _alone(fetch: Callable[[list[Any]], Any], index: Any) -> Any:
    samples = fetch([index])
    if not isinstance(samples, list | tuple) or len(samples) != 1:
        raise TypeError(
            "seed_samples=True asks the dataset's __getitems__ for one index at a time, and needs a list of one "
            f"sample back, but got {samples!r:.60}. Return a list, and let collate_fn join the samples"
        )
    return samples[0]


def unchanged(batch: Any) -> Any:
    return batch


class Seeded:
    """Stands for a loader's dataset and `collate_fn` in torch's iterator. It is asked for tickets."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self._dataset, self._collate, self._start = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._guard = contextlib.nullcontext if loader.num_workers else generators.borrowed

    def start_worker(self, number: int) -> None:
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)  # not the wrapper
        if self._start is not None:
            self._start(number)
        generators.use_numpys_default()

    def __getitem__(self, ticket: Ticket) -> Any:
        with self._guard():
            generators.seed_all(ticket.keys[0])
            return self._collate(self._dataset[ticket.wanted])

    def __getitems__(self, ticket: Ticket) -> Any:
        dataset: Any = self._dataset
        indices, samples = ticket.wanted, []
        while isinstance(dataset, Part):  # whose lookups are quicker together
            dataset, indices = dataset.dataset, dataset.locate(indices)
        fetch = getattr(dataset, "__getitems__", None)
        with self._guard():
            for index, key in zip(indices, ticket.keys, strict=True):
                generators.seed_all(key)
                samples.append(_alone(fetch, index) if fetch else dataset[index])
            return self._collate(samples)
