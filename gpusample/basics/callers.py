"""What the code that called gpusample is doing."""

import dis
import functools
import inspect
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
_PEEKS = (("next", "iter"), ("next", "enumerate"))


def _frames() -> Iterator[FrameType]:
    """From the caller of this module's function outwards."""
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def warn(message: str) -> None:
    """A warning that points to the user's line."""
    level = 2
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def frame_of(*prefixes: str) -> FrameType | None:
    """The nearest caller whose qualified name starts so. Use this only to raise or to warn."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_qualname.startswith(prefixes):
        frame = frame.f_back
    return frame


def site() -> tuple[Any, ...]:
    """The user's two nearest functions and lines, which are the same on every rank."""
    found: tuple[Any, ...] = ()
    frame: FrameType | None = sys._getframe(2)
    while frame and len(found) < 4:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            found += frame.f_code.co_qualname, frame.f_lineno
        frame = frame.f_back
    return found


class _Calls(NamedTuple):
    """Offsets of the instructions that make certain calls."""

    peeks: frozenset[int]  # the outer call of `next(iter(...))` or `next(enumerate(...))`
    inner: frozenset[int]  # its inner call
    cycles: frozenset[int]  # `cycle(...)` or `itertools.cycle(...)`


@functools.lru_cache(256)
def _calls_of(code: CodeType) -> _Calls:
    instructions = [(one, one.positions) for one in dis.get_instructions(code)]
    starts = [(one, (place.lineno, place.col_offset)) for one, place in instructions if place and place.end_col_offset]
    names = [(one.argval, start) for one, start in starts if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    peeks = [(outer, inner) for (a, outer), (b, inner) in itertools.pairwise(names) if (a, b) in _PEEKS]

    def calls(wanted: set[Any]) -> frozenset[int]:
        return frozenset(one.offset for one, start in starts if "CALL" in one.opname and start in wanted)

    cycles = {start for one, start in starts if one.argval == "cycle" and one.opname != "LOAD_CONST"}
    return _Calls(calls({outer for outer, _ in peeks}), calls({inner for _, inner in peeks}), calls(cycles))


def _is_peeking(frame: FrameType) -> bool:
    return "next" in frame.f_code.co_names and frame.f_lasti in _calls_of(frame.f_code).peeks


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def prefetching_for_a_peek() -> bool:
    """Whether the `iter` of a peek is drawing already, as that of torch's loader with workers does."""
    frame = _users_frame()
    return bool(frame and "next" in frame.f_code.co_names and frame.f_lasti in _calls_of(frame.f_code).inner)


def called_by_cycle() -> bool:
    """In an `__iter__`: whether the user's line is calling `itertools.cycle`."""
    frame = _users_frame()
    return bool(frame and "cycle" in frame.f_code.co_names and frame.f_lasti in _calls_of(frame.f_code).cycles)


def inside_a_peek() -> bool:
    """Whether any caller is evaluating `next(iter(...))`."""
    return any(map(_is_peeking, _frames()))


def dropped_by_a_peek() -> bool:
    """In a `__del__`: whether the object dies because `next(iter(...))` is done with it.

    A peek and a loop that breaks after one step make the same calls, and only the second has trained on its batch.
    The expression that lets go of the iterator is all that tells them apart.
    """
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and not _is_peeking(frame):  # a wrapper, closing
        frame = frame.f_back
    return frame is not None and _is_peeking(frame)
