"""What records a program: torch's tracers, which cannot see a kernel write, and CUDA graphs, which cannot wait."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


class _Operator(threading.local):
    running = False


operator = _Operator()  # a traced call comes back through its operator, and must then do its work


def active(transforms: bool = True) -> bool:
    """Whether `make_fx`, fake tensors or `torch.jit.trace` run this, or the `transforms` of compile and func."""
    traced = (
        (transforms and (torch.compiler.is_compiling() or torch._C._functorch.peek_interpreter_stack()))
        or torch._C._is_tracing()
        or (torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _MODES)))
    )
    return bool(traced) and (torch.compiler.is_dynamo_compiling() or not operator.running)


def refuse_recording() -> None:
    if not torch.compiler.is_dynamo_compiling() and active(transforms=False):
        raise RuntimeError(
            "a gpusample sampler's tensors cannot be traced or fake: draw them outside and pass them in, or call "
            "randperm or multinomial, which can"
        )


def capturing() -> bool:
    """Whether the caller is recording a CUDA graph, during which nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(cause: str, remedy: str = "Do that outside the capture") -> None:
    """Raise before anything is done that would spoil a capture, or that its replays would get wrong."""
    if capturing():
        raise RuntimeError(f"gpusample cannot be captured in this CUDA graph, because {cause}. {remedy}") from None


def refuse_reading(tensor: torch.Tensor) -> None:
    """Call it before the host reads a tensor."""
    if tensor.is_cuda:
        refuse_capture("the host must read from the GPU")


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler into programs that have no use for it."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return chosen(*arguments, **keywords)

    return call  # type: ignore[return-value]
