"""Drop-ins for DINOv3's samplers. Yielded indices are Python ints."""

import warnings

from ..basics import checks
from ..devices.choice import Device
from ..orders.permutation import SliceOrder
from ..reading.schedule import Schedule
from ..samplers.base import Sampler
from ._slices import SliceSampler, stride

__all__ = ["EpochSampler", "InfiniteSampler", "ShardedInfiniteSampler"]


class EpochSampler(Sampler):
    """The slice start::step of `size` draws, without replacement, from enough copies of `sample_count` items.

    Only `set_epoch` changes the order.

    Args:
        size: The draws in an epoch, counting all ranks.
        sample_count: The size of the dataset.
        shuffle: If False, the items come in order.
        seed: An integer from 0 to 2^64 - 1.
        start: The first of the slice. By default, this process's rank.
        step: The slice's step. By default, the world size.
        device: Where to compute.

    Example:
        >>> list(dinov3.EpochSampler(size=7, sample_count=4, start=0, step=2))
        [0, 2, 0, 2]
    """

    def __init__(
        self,
        *,
        size: int,
        sample_count: int,
        shuffle: bool = False,
        seed: int = 0,
        start: int | None = None,
        step: int | None = None,
        device: Device | None = "auto",
    ) -> None:
        size, items = checks.integer("size", size), checks.integer("sample_count", sample_count, 1)
        pool = checks.integer("size, rounded up to whole copies,", -(-size // items) * items)
        shuffle = checks.flag("shuffle", shuffle)
        description = f"copies size={items} num_samples={size} shuffle={shuffle}"
        outer, modulus = pool if shuffle else 0, items if pool > items else 0
        order = SliceOrder(description, size, size, outer, modulus=modulus, dataset_size=items)
        ranks = stride(start, step).as_ranks()
        super().__init__(Schedule(order, ranks, seed=seed, pad=False, device=device, succession="same_epoch"))


class InfiniteSampler(SliceSampler):
    """The slice start::step of a new shuffle each pass, which all ranks share.

    Args:
        sample_count: The size of the dataset.
        shuffle: If False, the items come in order.
        seed: An integer from 0 to 2^64 - 1.
        start: The first of the slice. By default, this process's rank.
        step: The slice's step. By default, the world size.
        advance: How many of this rank's samples to skip.
        device: Where to compute.

    Example:
        >>> next(iter(dinov3.InfiniteSampler(sample_count=10, start=1, step=4, advance=5)))
        9
    """

    def __init__(
        self,
        *,
        sample_count: int,
        shuffle: bool = False,
        seed: int = 0,
        start: int | None = None,
        step: int | None = None,
        advance: int = 0,
        device: Device | None = "auto",
    ) -> None:
        size, cut = checks.integer("sample_count", sample_count), stride(start, step)
        count = len(range(cut.start, size, cut.step))
        super().__init__(size, cut, count, checks.flag("shuffle", shuffle), False, seed, device)
        self.seek(checks.integer("advance", advance))


class ShardedInfiniteSampler(SliceSampler):
    """Shuffled, a rank keeps the same sample_count // step items for ever, in a new order each pass.

    Unshuffled, it is `InfiniteSampler`.

    Args:
        sample_count: The size of the dataset.
        shuffle: If False, the items come in order.
        seed: An integer from 0 to 2^64 - 1.
        start: The first of the slice. By default, this process's rank.
        step: The slice's step. By default, the world size.
        advance: How many of this rank's samples to skip.
        use_new_shuffle_tensor_slice: Accepted, and makes no difference.
        device: Where to compute.

    Example:
        >>> sampler = dinov3.ShardedInfiniteSampler(sample_count=100, shuffle=True, start=1, step=4)
        >>> len({index for index, _ in zip(sampler, range(1000))})
        25
    """

    def __init__(
        self,
        *,
        sample_count: int,
        shuffle: bool = False,
        seed: int = 0,
        start: int | None = None,
        step: int | None = None,
        advance: int = 0,
        use_new_shuffle_tensor_slice: bool = False,
        device: Device | None = "auto",
    ) -> None:
        size, cut = checks.integer("sample_count", sample_count), stride(start, step)
        count, shuffle = len(range(cut.start, size, cut.step)), checks.flag("shuffle", shuffle)
        if shuffle:
            if count < size // cut.step:
                raise ValueError(f"start is {cut.start}, which leaves fewer than sample_count // step items")
            count = size // cut.step
        super().__init__(size, cut, count, shuffle, shuffle, seed, device)
        self.seek(checks.integer("advance", advance))
        if shuffle and size % cut.step:
            warnings.warn(
                f"{size % cut.step} of {size} items are dropped, to give {cut.step} equal parts", stacklevel=2
            )
