"""Compiles CPU kernels, and passes tensors to them.

A kernel has exactly one signature, read from its annotations, and takes tensors as addresses. One signature means
one compilation and no dispatch.
"""

from collections.abc import Callable
from typing import Any, NewType

import numba
import torch
from numba import types, uint32, uint64

from .. import loaded_once
from ..spec import MASK64, Counter
from . import _cache
from ._vectors import Vector, element, extend, gather, minimum, read, truncate, write

if numba.config.DISABLE_JIT:
    raise RuntimeError("NUMBA_DISABLE_JIT is set, and gpusample's CPU kernels cannot run uncompiled: unset it")

# A contiguous tensor: its address, its number of elements and their size in bytes.
Buffer = NewType("Buffer", tuple[int, int, int])
NO_BUFFER = Buffer((0, 0, 8))

# A function of other kernels. Numba makes a float of uint64 + int64, so scalar constants in them are `uint64(...)`.
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def buffer(tensor: torch.Tensor | None) -> Buffer:
    if tensor is None:
        return NO_BUFFER
    address, count = tensor.data_ptr(), tensor.numel()
    if count and not address:  # one of gpusample's own, made under a mode that is in force
        raise RuntimeError("gpusample's samplers cannot run while tensors are fake or functionalised")
    return Buffer((address, count, tensor.itemsize))


def counter_parts(counter: Counter, shift: int = 32) -> tuple[Buffer, int]:
    """A vector of epochs, or else the first row's epoch."""
    if isinstance(counter, torch.Tensor) and counter.ndim:
        return buffer(counter), 0
    return NO_BUFFER, int(counter) << shift & MASK64


def _numba_type(annotation: Any) -> Any:
    if annotation is int:
        return uint64
    if annotation is Buffer:
        return types.UniTuple(uint64, 3)
    return types.NamedUniTuple(uint64, len(annotation._fields), annotation)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call. Every `int` argument, in a tuple too, is a uint64."""

    @loaded_once
    def compiled() -> Any:
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy")(function)
        signature = tuple(_numba_type(kind) for name, kind in function.__annotations__.items() if name != "return")
        try:
            _cache.enable(dispatcher)
            dispatcher.compile(signature)
        except (RuntimeError, OSError):  # there can be no cache
            dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy")(function)
            dispatcher.compile(signature)
        return dispatcher.overloads[signature].entry_point, dispatcher  # the dispatcher owns the code

    return lambda *arguments: compiled()[0](*arguments)


@helper
def put(out: Buffer, i: int, value: int) -> None:
    """Write one element of an int32 or int64 buffer."""
    address, _, size = out
    if size == 8:
        write(address + uint64(i) * size, uint64(value))
    else:
        write(address + uint64(i) * size, uint32(value))


@helper
def store(out: Buffer, first: int, values: Vector, width: int) -> None:
    """Write `width` elements to an int32 or int64 buffer from element `first`, or as many as fit."""
    address, count, size = out
    if first + uint64(width) > count:
        for i in range(count - first):
            put(out, first + i, element(values, i))
    elif size == 8:
        write(address + first * size, values)
    else:
        write(address + first * size, truncate(values))


@helper
def load(values: Buffer, first: int, offsets: Vector, width: int) -> Vector:
    """The bits of `width` elements of 4 or 8 bytes from `first`. Elements past the end repeat the last element."""
    address, count, size = values
    if first + uint64(width) > count:
        return take(values, minimum(first + offsets, count - uint64(1)))
    if size == 8:
        return read(address + first * size, offsets)
    return extend(read(address + first * size, truncate(offsets)))


@helper
def take(values: Buffer, indices: Vector) -> Vector:
    """The bits of the given elements, of 4 or 8 bytes."""
    address, _, size = values
    if size == 8:
        return gather(address + (indices << 3), uint64(0))
    return extend(gather(address + (indices << 2), uint32(0)))


@helper
def field(table: Buffer, rows: Vector, columns: int, column: int) -> Vector:
    """table[rows, column] of an int64 table."""
    return gather(table[0] + ((rows * uint64(columns) + uint64(column)) << uint64(3)), uint64(0))


@helper
def after(table: Buffer, words: int) -> Buffer:
    """What follows the first words of an int64 buffer."""
    return (table[0] + (uint64(words) << uint64(3)), table[1] - uint64(words), table[2])  # type: ignore[return-value]


@helper
def get(values: Buffer, i: int) -> int:
    """One element of an int64 buffer, as uint64."""
    return read(values[0] + uint64(i) * uint64(8), uint64(0))


@helper
def epoch_of_row(epochs: Buffer, first: int, row: Vector) -> Vector:
    """From the two `counter_parts`."""
    return gather(epochs[0] + row * uint64(8), uint64(0)) if epochs[1] else first + row
