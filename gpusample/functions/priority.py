"""Draws by priorities that change at every step."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gpusample_kernels import fork_safe_lock, spec

from ..basics import arrays, callers, checks, distributed, seeds, tracers
from ..compute import dispatch
from ..compute.engines import Engine
from ..devices import choice, streams
from ..devices.choice import CPU, Device, Target

# torch reads uint8 as a mask, so that is left out.
_SLOTS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16
_RULE = "a priority must be from 0 to 2^990"

_turn = fork_safe_lock()  # so that no thread reads a tree while another is halfway through an update


def _tree_of(priorities: np.ndarray) -> torch.Tensor:
    """The leaves and their sums."""
    levels = [priorities]
    for count in spec.level_sizes(len(priorities)):
        levels.append(sums := np.zeros(count))
        for number in range(spec.FANOUT):
            children = levels[-2][number :: spec.FANOUT]
            sums[: len(children)] += children
    return torch.from_numpy(np.concatenate(levels))


def _moved(values: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Without a wait, if they go to a GPU."""
    if values.device == device:
        return (values if values.dtype is dtype else values.to(dtype)).contiguous()
    return streams.moved(values.to(dtype).contiguous(), device, staged=True)


class PrioritySampler:
    """Draws slots in proportion to priorities that change, for replay buffers and sampling by loss.

    All priorities start at 0. On a GPU, `update` and `sample` run on the current stream and never wait for it. It is no
    torch `Sampler`: it has no epochs, and each rank has one of its own.

    Args:
        capacity: The number of slots, up to 2^31 - 1. Each takes a little over 9 bytes.
        seed: An integer from 0 to 2^64 - 1. The same calls then give the same draws on every device.
        generator: Gives the seed, once. With neither, torch's global generator does.
        device: Where the priorities are kept and the draws land. By default that of `generator`, else torch's default.

    Example:
        >>> sampler = gpusample.PrioritySampler(1000, seed=7)
        >>> sampler.update([4, 9], [1.0, 3.0])
        >>> sampler.sample(3)
        (tensor([9, 9, 9]), tensor([0.7500, 0.7500, 0.7500], dtype=torch.float64))
    """

    def __init__(
        self,
        capacity: int,
        *,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        device: Device | None = None,
    ) -> None:
        self._capacity = checks.integer("capacity", capacity, 1, 2**31 - 1)
        self.seed = seeds.resolve(seed, generator)
        self._seeded = seed is not None or generator is not None
        chosen = getattr(generator, "device", torch.get_default_device()) if device is None else device
        self._target, self._process = Target(choice.target_for(chosen).device), os.getpid()
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be the CPU or a CUDA device, got {self.device}")
        if self.device.type == "cuda":
            tracers.refuse_capture("every replay would make the PrioritySampler anew")
        self._status = torch.zeros(4, dtype=torch.int64, device=self.device)
        self._tree = self._status.new_zeros(self._capacity + spec.tree_size(self._capacity), dtype=torch.float64)

    @property
    def seed(self) -> int:
        """The seed. A new one applies from the next draw, but a CUDA graph keeps the one that it was captured with."""
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = checks.integer("seed", seed, 0, checks.MAX_SEED)
        self._key = seeds.key(b"priorities", self._seed)

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._capacity

    @property
    def device(self) -> torch.device:
        """Where the draws land."""
        return self._target.device

    @property
    def largest(self) -> torch.Tensor:
        """The highest priority now, as a float64 tensor with no dimensions. It reads every slot, and never waits."""
        with _turn:
            return self._tree[: self._capacity].max().to(self.device)

    @property
    def smallest(self) -> torch.Tensor:
        """Likewise the least positive priority, or infinity while all are 0."""
        with _turn:
            return (priorities := self._tree[: self._capacity]).where(priorities > 0, torch.inf).min().to(self.device)

    @property
    def total(self) -> torch.Tensor:
        """Likewise the sum of the priorities, by which `sample` divides them. It reads only one number."""
        with _turn:
            return self._tree[-1].to(self.device, copy=True)

    def __repr__(self) -> str:
        return f"PrioritySampler({self._capacity}, seed={self._seed}, device='{self.device}')"

    def __copy__(self) -> "PrioritySampler":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tree=self._tree.clone(), _status=self._status.clone())
        return twin

    def _run(self, work: Callable[[Engine], Any]) -> Any:
        def where_the_kernels_are(engine: Engine) -> Any:
            if self._tree.device != engine.device:  # after a fallback. It returns to a GPU only if both kernels work
                _ = engine.kernels.update_priorities, engine.kernels.priority_draws
                self._tree, self._status = self._tree.to(engine.device), self._status.to(engine.device)
            return work(engine)

        tracers.refuse_recording()
        if os.getpid() != self._process and torch.utils.data.get_worker_info() is not None:
            self._process = os.getpid()
            callers.warn(
                "this PrioritySampler is a copy in a DataLoader's worker: it sees no later update, and every worker "
                "draws alike. Call sample in the training loop, and fetch those items there"
            )
        with _turn:
            result = dispatch.run(self._target, where_the_kernels_are)
            if self._target.device == CPU:
                self.check()
        return result

    @tracers.uncompiled
    def update(self, indices: Any, priorities: Any) -> None:
        """Set some priorities. If any index or priority is bad, none is set, and that is an error: see `check`.

        Args:
            indices: Slots, from 0 to capacity - 1. Of a repeated one, the last wins.
            priorities: One for each index, or one number for all: from 0 to 2^990. A slot with 0 is never drawn.
        """
        slots, values = arrays.as_tensor("indices", indices), arrays.as_tensor("priorities", priorities)
        if slots.dtype not in _SLOTS and slots.numel():
            raise TypeError(
                f"indices must be integers other than uint8, got {slots.dtype}. For a mask, pass mask.nonzero()"
            )
        if values.dtype.is_complex:
            raise TypeError(f"priorities must be real numbers, got {values.dtype}")
        if slots.ndim != 1 or values.shape != slots.shape:
            if values.ndim and values.squeeze().shape != slots.squeeze().shape:
                shapes = f"got shape {tuple(values.shape)} for indices of {tuple(slots.shape)}"
                raise ValueError(f"priorities must be one number or one for each index, {shapes}")
            if not values.ndim and not isinstance(priorities, torch.Tensor):  # a graph can hold a number
                values = torch.full((), values.item(), dtype=torch.float64, device=self._tree.device)
            slots, values = slots.reshape(-1), values.reshape(-1).expand(slots.numel())
        dtype = torch.float32 if values.dtype is torch.float32 or values.element_size() < 4 else torch.float64

        def work(engine: Engine) -> None:
            moved = _moved(slots, engine.device, torch.int64), _moved(values, engine.device, dtype)
            engine.kernels.update_priorities(self._tree, self._status, self._capacity, *moved)

        if slots.numel():
            self._run(work)

    @tracers.uncompiled
    def sample(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw slots independently, with replacement. It is an error if all priorities are 0: see `check`.

        Args:
            count: How many. Two calls give what one of their total would.

        Returns:
            The int64 indices, and the float64 probability of each: its priority over the sum of all.
        """
        count = checks.integer("count", count)

        def work(engine: Engine) -> tuple[torch.Tensor, torch.Tensor]:
            indices = torch.empty(count, dtype=torch.int64, device=engine.device)
            shares = torch.empty(count, dtype=torch.float64, device=engine.device)
            if count:
                engine.kernels.priority_draws(indices, shares, self._tree, self._status, self._capacity, self._key)
            return indices, shares

        indices, shares = self._run(work)
        return (indices, shares) if indices.device == self.device else (indices.to(self.device), shares.to(self.device))

    def check(self) -> None:
        """Raise the first error of `update` or `sample` since the last check, and forget it.

        On the CPU those calls raise at once. On a GPU they cannot without waiting, so call this now and then. It waits.
        """
        tracers.refuse_reading(self._status)
        _, fault, place, value = self._status.tolist()
        if not fault:
            return
        self._status[1:] = 0
        when = "" if self.device.type == "cpu" else " (in an earlier call on the GPU)"
        if fault == spec.NO_PRIORITY:
            raise RuntimeError(f"sample was called while all priorities were 0{when}: call update first")
        if fault == spec.BAD_INDEX:
            cause = f"indices[{place}] is {value}, and the slots are 0 to {self._capacity - 1}"
            raise IndexError(f"{cause}. That update changed nothing{when}")
        priority = np.int64(value).view(np.float64)
        raise ValueError(f"priorities[{place}] is {priority}: {_RULE}. That update changed nothing{when}")

    def state_dict(self) -> dict[str, Any]:
        """Call `check`, and save all that later draws depend on.

        Returns:
            The format, the seed, the number of draws so far, and a copy of the priorities as a float64 CPU tensor.
        """
        with _turn:
            self.check()
            priorities, draws = self._tree[: self._capacity].to(CPU, copy=True), int(self._status[0])
        return {"format": checks.FORMAT, "seed": self._seed, "draws": draws, "priorities": priorities}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state that was saved on any device.

        Args:
            state_dict: What `state_dict` returned. One that is damaged, or of another capacity, changes nothing.
        """
        tracers.refuse_reading(self._status)
        checks.state_keys(state_dict, ("format", "seed", "draws", "priorities"))
        seed = checks.integer("state['seed']", state_dict["seed"], 0, checks.MAX_SEED)
        if self._seeded:
            distributed.refuse_other_ranks_state("PrioritySampler", self._seed, seed)
        draws = checks.integer("state['draws']", state_dict["draws"])
        priorities = arrays.as_tensor("state['priorities']", state_dict["priorities"]).to(CPU, torch.float64).numpy()
        if priorities.shape != (self._capacity,):
            raise ValueError(f"state['priorities'] has shape {priorities.shape}, and capacity is {self._capacity} here")
        if not (good := (priorities >= 0) & (priorities <= 2.0**990)).all():
            raise ValueError(f"state['priorities'][{good.argmin()}] is {priorities[good.argmin()]}: {_RULE}")
        with _turn:
            self._tree.copy_(_tree_of(np.abs(priorities)))
            self._status[0] = draws  # an error that has not been reported still will be
            self.seed = seed
