"""Makes custom operators, which stand for the functions while a tracer is active. Eager calls do not use them."""

from collections.abc import Callable
from operator import index
from typing import Any

import torch

from ..basics import seeds, tracers
from ..devices import choice
from ..devices.choice import Device

_library = torch.library.Library("gpusample", "FRAGMENT")

# Inductor would capture an operator in a CUDA graph unless it has this tag. Like `_changes`, it needs torch 2.8.
_UNSAFE = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def operator(name: str, arguments: str, real: Callable[..., torch.Tensor], shape: Callable[..., Any]) -> Any:
    """A function of a seed, a generator, a counter, whether the call waits, the arguments, their `placing`, and `out`.

    `real` gets the arguments, and `seed`, `counter`, `dtype` and `device` by name. `shape` gives that of its result.
    A call that draws its seed or waits goes to the default overload, which is kept out of CUDA graphs. So does one
    whose seed or counter is an int that changes, since Inductor would record a graph for each value.
    """

    def run(drawn: torch.Tensor | None, upper: int, lower: int, held: Any, counter: int, *rest: Any) -> torch.Tensor:
        seed = (upper << 32) + lower if drawn is None else int(drawn) + 2**63
        counter = counter if held is None else held
        tracers.operator.running = True
        try:
            result = real(*rest[:-2], seed=seed, counter=counter, dtype=rest[-2], device=rest[-1])
        finally:
            tracers.operator.running = False
        if drawn is not None and result.is_cuda:
            seeds.refuse_frozen()
        return result

    def fake(*given: Any) -> torch.Tensor:
        return torch.empty(shape(*given[5:-2]), dtype=given[-2], device=given[-1])

    common = "Tensor? drawn, SymInt upper, SymInt lower, Tensor? held, SymInt counter"
    for overload, tags in ((name, _UNSAFE), (f"{name}.capturable", ())):
        _library.define(f"{overload}({common}, {arguments}, ScalarType dtype, str device) -> Tensor", tags=tags)
        _library.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gpusample::{overload}", fake, lib=_library)
    overloads = getattr(torch.ops.gpusample, name)
    unsafe, capturable = overloads.default, overloads.capturable

    def call(seed: Any, generator: Any, counter: Any, waits: bool, *rest: Any, out: Any = None) -> torch.Tensor:
        counter = torch.as_tensor(counter, device=rest[-1]) if isinstance(counter, (list, tuple)) else counter
        parts = (counter, 0) if isinstance(counter, torch.Tensor) else (None, whole(counter))
        kept_out = not _UNSAFE or waits or seed is None or _changes(whole(seed)) or _changes(parts[1])
        result = (unsafe if kept_out else capturable)(*_seed_of(seed, generator), *parts, *rest)
        if out is None:
            return result
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return call


_library.define("seed(Generator? generator) -> Tensor", tags=(*_UNSAFE, torch.Tag.nondeterministic_seeded))
_library.impl(
    "seed",
    lambda generator: torch.tensor(seeds.resolve(None, generator) - 2**63, device="cpu"),
    "CompositeExplicitAutograd",
)
torch.library.register_fake("gpusample::seed", lambda _: torch.empty((), dtype=torch.int64, device="cpu"), lib=_library)


def whole(number: Any) -> Any:
    """A NumPy integer or a tensor as an int, which breaks a compiled graph. A symbolic size stays as it is."""
    return number if number is None or isinstance(number, (int, torch.SymInt)) else index(number)


def tensors(*given: Any) -> list[torch.Tensor | None]:
    return [one if one is None else torch.as_tensor(one) for one in given]


def _changes(number: Any) -> bool:
    """Whether it is symbolic. The compiler shows that as an int, but then cannot tell if it is even."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return not (statically_known_true(number % 2 == 0) or statically_known_true(number % 2 == 1))


def _seed_of(seed: int | None, generator: torch.Generator | None) -> tuple[torch.Tensor | None, int, int]:
    """A seed's two halves, or else a word that the graph draws anew in each run, as an eager call would."""
    if seed is not None and generator is None:
        seed = whole(seed)
        return None, seed // 2**32, seed % 2**32
    if generator is None:
        return torch.randint(-(2**63), 2**63 - 1, (), device="cpu"), 0, 0
    seeds.check(seed, generator)
    if generator.device.type == "cuda":
        return torch.ops.gpusample.seed.default(generator), 0, 0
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
