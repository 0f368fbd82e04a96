"""Drop-ins for VideoComposer's samplers."""

from ..basics import checks
from ..basics.distributed import shared_seed
from ..devices.choice import Device
from ..reading.ranks import Ranks, Stride
from ..samplers import batch
from ..samplers.attributes import argument, forwarded
from ._groups import GroupSampler, ImgGroupSampler
from ._slices import SliceSampler

__all__ = ["BatchSampler", "GroupSampler", "ImgGroupSampler"]


class BatchSampler(batch.BatchSampler):
    """Endless full batches of the items rank::num_replicas, which wrap from one pass into the next.

    With `shuffle` and no `seed`, rank 0's random seed is broadcast here, so every rank must construct the sampler.

    Args:
        dataset_size: The size of the dataset.
        batch_size: The samples in each of this rank's batches.
        num_replicas: The number of ranks. By default, the world size.
        rank: This process's rank. By default, its rank in the world.
        shuffle: Shuffle each pass anew.
        seed: An integer from 0 to 2^64 - 1.
        device: Where to compute.

    Example:
        >>> next(iter(videocomposer.BatchSampler(5, 3, num_replicas=2, rank=1)))
        [1, 3, 1]
    """

    dataset_size, shuffle = argument("dataset_size"), argument("shuffle")
    rank, num_replicas = argument("rank"), argument("num_replicas")
    seed = forwarded("sampler", "seed", "The seed.")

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
        self.rank, self.num_replicas = cut = Stride(*Ranks(rank, num_replicas).resolve(iterating=True))
        if seed is None:
            seed = shared_seed(None) if shuffle else 0
        count = len(range(cut.start, size, cut.step))
        super().__init__(SliceSampler(size, cut, count, False, self.shuffle, seed, device), batch_size)
        self.batches_per_rank = -(-size // (cut.step * self.batch_size))
        self.samples_per_rank = self.batches_per_rank * self.batch_size
