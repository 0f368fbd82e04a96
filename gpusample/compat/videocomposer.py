"""Drop-ins for VideoComposer's samplers."""

from ..basics import checks, seeds
from ..devices.choice import Device
from ..samplers import batch, ranks
from ._groups import GroupSampler, ImgGroupSampler
from ._slices import SliceSampler, Stride

__all__ = ["BatchSampler", "GroupSampler", "ImgGroupSampler"]


class BatchSampler(batch.BatchSampler):
    """Endless full batches of the items rank::num_replicas, which wrap from one pass into the next.

    With `shuffle` and no `seed`, rank 0's random seed is broadcast here, so every rank must construct the sampler.
    """

    def __init__(
        self,
        dataset_size: int,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        *,
        device: Device | None = "auto",
    ) -> None:
        self.dataset_size = size = checks.integer("dataset_size", dataset_size)
        self.shuffle = checks.flag("shuffle", shuffle)
        self.rank, self.num_replicas = cut = Stride(*ranks.Ranks(rank, num_replicas).resolve(iterating=True))
        if seed is None:
            seed = ranks.shared_seed(seeds.resolve(None, None)) if shuffle else 0
        count = len(range(cut.start, size, cut.step))
        super().__init__(SliceSampler(size, cut, count, False, self.shuffle, seed, device), batch_size)
        self.batches_per_rank = -(-size // (cut.step * self.batch_size))
        self.samples_per_rank = self.batches_per_rank * self.batch_size

    @property
    def seed(self) -> int:
        return self.sampler.seed
