"""A forked child cannot use its parent's CUDA, and torch aborts it if it frees the parent's events or shared blocks."""

import ctypes
import os
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

depth = 0  # the forks between the process that imported this and the present one

_protected: dict[int, StorageWeakRef] = {}
_prune_at = 64
_marks: "weakref.WeakSet[Mark]" = weakref.WeakSet()


def protect(tensor: torch.Tensor) -> torch.Tensor:
    """No child will free this tensor's memory. This process frees it as usual."""
    global _prune_at
    reference = StorageWeakRef(tensor.untyped_storage())
    _protected[reference.cdata] = reference
    if len(_protected) >= _prune_at:
        for address, old in _protected.copy().items():
            if old.expired():
                _protected.pop(address, None)
        _prune_at = 2 * len(_protected) + 64
    return tensor


def refuse_parents_weights() -> None:
    """Call before reading weights that are on a GPU."""
    if not torch.cuda.is_initialized():
        raise RuntimeError("a forked process cannot read weights that are on a GPU: use spawn, or CPU weights")


class Mark:
    """The work that a stream has been given so far. No child will free its event."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        _marks.add(self)  # before the event exists, since another thread may fork at any moment
        self.event = torch.cuda.Event()
        self.event.record(stream)

    def wait(self) -> None:
        self.event.synchronize()


def _enter_child() -> None:
    global depth
    depth += 1
    if _protected or _marks:
        storages = [torch.UntypedStorage._new_with_weak_ptr(address) for address in _protected]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*storages, *_marks]))  # a global would still be freed at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)
