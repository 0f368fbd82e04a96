"""Makes custom operators, which stand for the functions while a tracer is active. Eager calls do not use them."""

from collections.abc import Callable
from operator import index
from typing import Any

import torch

from ..basics import seeds
from ..devices import choice
from ..devices.choice import Device

_library = torch.library.Library("gpusample", "FRAGMENT")

Seed = tuple[torch.Tensor | None, int, int]  # a word drawn in the graph, or else a seed's upper and lower halves


def operator(name: str, arguments: str, real: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]) -> Any:
    """It takes the three parts of a `Seed`, and then the arguments. `real` gets the seed as one int."""

    def run(drawn: torch.Tensor | None, upper: int, lower: int, *rest: Any) -> torch.Tensor:
        return real((upper << 32) + lower if drawn is None else int(drawn) + 2**63, *rest)

    _library.define(f"{name}(Tensor? drawn, SymInt upper, SymInt lower, {arguments}) -> Tensor")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gpusample::{name}", lambda _, __, ___, *rest: fake(*rest), lib=_library)
    return getattr(torch.ops.gpusample, name).default


def whole(number: Any) -> Any:
    """A NumPy integer or a tensor as an int, which breaks a compiled graph. A symbolic size stays as it is."""
    return number if isinstance(number, (int, torch.SymInt)) else index(number)  # torch 2.6 traces no union


def seed_of(seed: int | None, generator: torch.Generator | None) -> Seed:
    """With no seed, the graph draws a new one in each run, from the same bits that an eager call would take."""
    if seed is not None and generator is None:
        seed = whole(seed)
        return None, seed // 2**32, seed % 2**32
    if generator is None:
        return torch.randint(-(2**63), 2**63 - 1, (), device="cpu"), 0, 0
    seeds.check(seed, generator)
    return torch.randint(-(2**63), 2**63 - 1, (), device=generator.device, generator=generator), 0, 0


def _automatic() -> str:
    return str(choice.best_device())


_automatic._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as assume_constant_result, without its import


def placing(
    device: Device | None, dtype: torch.dtype | None, out: torch.Tensor | None, hint: torch.device | None = None
) -> tuple[torch.dtype, str]:
    """An operator's last two arguments."""
    if out is not None:
        return out.dtype, str(out.device)
    chosen = _automatic() if isinstance(device, str) and device == "auto" else hint if device is None else device
    return dtype or torch.int64, str(torch.empty(0, device=chosen).device)


def delivered(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
