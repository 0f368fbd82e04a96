"""Holds each variant of a Triton kernel to the known answers just before its first launch, and compiles no other."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..basics import tracers
from ..devices import errors, streams
from ..devices.choice import CPU
from ..devices.errors import Unusable
from ..devices.feed import feed
from ..orders.base import Kernels
from . import answers
from .families import FAMILIES
from .variants import PARAMETERS, Variant

_SECTIONS = {kernel: section for family in FAMILIES.values() for kernel, section in family.kernels.items()}


class _OneKernel:
    """Passes over the known answers that would launch any other kernel."""

    def __init__(self, kernels: Kernels, name: str) -> None:
        setattr(self, name, getattr(kernels, name))

    def __getattr__(self, name: str) -> Any:
        raise answers.Unsuited


def verify_kernel(kernels: Kernels, device: torch.device, name: str, variant: Variant) -> None:
    answers.verify(_OneKernel(kernels, name), device, _SECTIONS[name], variant)


def verify_feed(device: torch.device) -> None:
    def count_up(out: torch.Tensor, first: int) -> None:
        torch.arange(first, first + len(out), out=out, device=out.device)

    size, turns = 2**14, 5
    blocks = feed(streams.link(device), count_up, ((i * size, size) for i in range(turns)))
    if not torch.cat([block.clone() for block in blocks]).equal(torch.arange(size * turns, device=CPU)):
        raise answers.WrongAnswer("blocks reached the host damaged")


class CheckedKernels:
    """One device's Triton kernels, with the same functions. One that cannot be trusted raises `Unusable`."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self._passed: set[tuple[str, Variant | None]] = set()
        self.faults: dict[str, str] = {}  # each kernel's lasting fault; one that may pass is not kept
        for name in _SECTIONS:
            setattr(self, name, self._checked(name))

    def _checked(self, name: str) -> Callable[..., Any]:
        function, passed = getattr(self._kernels, name), set()
        parameters = list(inspect.signature(function).parameters)
        places = [place for place, parameter in enumerate(parameters) if parameter in PARAMETERS]

        def call(*arguments: Any) -> Any:
            seen: tuple[Any, ...] = ()  # all that a `Variant` is made from, and much quicker to make
            for place in places:
                value = arguments[place] if place < len(arguments) else None
                if isinstance(value, torch.Tensor):
                    seen += value.dtype, value.data_ptr() % 16, parameters[place] == "rows" and value.shape[1]
                else:
                    seen += (value is True,)
            if seen not in passed or name in self.faults:
                self._require(name, Variant.of(dict(zip(parameters, arguments, strict=False))))
                passed.add(seen)
            return function(*arguments)

        return call

    def _require(self, name: str, variant: Variant | None) -> None:
        if name in self.faults:
            raise Unusable(self.faults[name])
        if (name, variant) in self._passed:
            return
        if tracers.capturing():
            raise Unusable(f"the self-check of {name!r} cannot run while a CUDA graph is being captured")
        try:
            with streams.syncs_allowed(self._device):
                if variant is None:
                    verify_feed(self._device)
                else:
                    verify_kernel(self._kernels, self._device, name, variant)
        except Exception as error:
            if errors.is_passing(error):
                cause = "it is out of memory" if errors.is_out_of_memory(error) else str(error) or repr(error)
                raise Unusable(f"the self-check must wait for the next call on {self._device}: {cause}") from None
            errors.raise_if_poisoned(error, self._device)
            self.faults[name] = f"the self-check of {name!r} failed on {self._device}: {type(error).__name__}: {error}"
            raise Unusable(self.faults[name]) from None
        self._passed.add((name, variant))

    def refuse_known_faults(self, families: Iterable[str]) -> None:
        """Of families or single kernels. It spares copying a table to a GPU that is known to be unable to read it."""
        for family in families:
            for name in self.faults.keys() & (FAMILIES[family].kernels if family in FAMILIES else {family}):
                raise Unusable(self.faults[name])

    def link(self) -> streams.Link:
        """The way to the host."""
        if tracers.capturing():
            raise Unusable("the host cannot wait for indices while a CUDA graph is being captured")
        self._require("feed", None)
        return streams.link(self._device)
