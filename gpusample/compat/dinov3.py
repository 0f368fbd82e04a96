"""Drop-ins for DINOv3's samplers. Yielded indices are Python ints."""

import warnings

from ..basics import checks
from ..devices.choice import Device
from ..orders.permutation import SliceOrder
from ..samplers.base import Sampler
from ..samplers.progress import Progress
from ._slices import SliceSampler, stride

__all__ = ["EpochSampler", "InfiniteSampler", "ShardedInfiniteSampler"]


class EpochSampler(Sampler):
    """The slice start::step of `size` draws, without replacement, from enough copies of `sample_count` items.

    Only `set_epoch` changes the order.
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
        order = SliceOrder(description, size, size, pool if shuffle else 0, modulus=items if pool > items else 0)
        super().__init__(order, seed=seed, pad=False, device=device)
        self._ranks, self._progress = stride(start, step), Progress(advance=0)  # type: ignore[assignment]


class InfiniteSampler(SliceSampler):
    """The slice start::step of a new shuffle each pass, which all ranks share. `advance` skips this rank's samples."""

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

    Unshuffled, it is `InfiniteSampler`. `use_new_shuffle_tensor_slice` is accepted and makes no difference.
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
