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


def called_from(*prefixes: str) -> bool:
    """Whether a function whose qualified name starts so is on the call stack. Use this only to raise an error."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_qualname.startswith(prefixes):
        frame = frame.f_back
    return frame is not None


@functools.lru_cache(256)
def _peeks_of(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that make the outer call of `next(iter(...))` or `next(enumerate(...))`."""
    instructions = [(one, one.positions) for one in dis.get_instructions(code)]
    starts = [(one, (place.lineno, place.col_offset)) for one, place in instructions if place and place.end_col_offset]
    names = [(one.argval, start) for one, start in starts if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    peeks = {start for (a, start), (b, _) in itertools.pairwise(names) if (a, b) in _PEEKS}
    return frozenset(one.offset for one, start in starts if "CALL" in one.opname and start in peeks)


def _is_peeking(frame: FrameType) -> bool:
    return "next" in frame.f_code.co_names and frame.f_lasti in _peeks_of(frame.f_code)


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
