"""What the code that called gpusample is doing."""

import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

import torch

LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))


def users_frames() -> Iterator[FrameType]:
    """The callers that are neither gpusample's nor torch's, from the nearest on."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            yield frame
        frame = frame.f_back


def warn(message: str) -> None:
    """A warning that points to the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def frame_of(package: str, *prefixes: str) -> FrameType | None:
    """The nearest caller in that package whose qualified name starts so. Lightning has three names."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_qualname.startswith(prefixes):
            top = frame.f_globals.get("__name__", "").partition(".")[0]
            if top == package or (package == "lightning" and top in ("pytorch_lightning", "lightning_fabric")):
                break
        frame = frame.f_back
    return frame
