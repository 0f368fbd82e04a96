"""Kernels write through addresses, which none of torch's tracers can see."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def _recording() -> bool:
    modes = torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _MODES))
    return bool(modes or torch._C._is_tracing())


def active() -> bool:
    """Whether this runs under `torch.compile`, `make_fx`, fake tensors, `torch.jit.trace` or `torch.func`."""
    return torch.compiler.is_compiling() or bool(torch._C._functorch.peek_interpreter_stack()) or _recording()


def refuse_recording() -> None:
    if not torch.compiler.is_dynamo_compiling() and _recording():
        raise RuntimeError(
            "a gpusample sampler's tensors cannot be traced or fake: draw them outside and pass them in, or call "
            "randperm or multinomial, which can"
        )


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler into programs that have no use for it."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return chosen(*arguments, **keywords)

    return call  # type: ignore[return-value]
