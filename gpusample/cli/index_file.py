"""A .npy file that is written in blocks, survives interruption, and gets its name only when it is complete."""

import errno
import glob
import hashlib
import io
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

BLOCK = 2**21  # indices in each of two buffers
SYNC_EVERY = 2**27  # the file is synced to the disk after every so many indices


def refuse_target(path: Path, may_exist: bool) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; -o - writes to standard output")
    if path.exists() and not may_exist:
        raise ValueError(f"{path} exists; pass --force to replace it")


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing {file.name}") from None
        except OSError:
            pass  # some network file systems have no locks


class IndexFile:
    """`count` indices that `fill(block, first)` computes.

    The partial file's name holds a hash of `identity`, so only the same arguments ever find it.
    """

    def __init__(self, path: Path, count: int, dtype: str, identity: str, fill: Callable[[np.ndarray, int], None]):
        self.path, self.count, self.dtype, self._fill = path, count, np.dtype(dtype), fill
        tag = hashlib.blake2b(f"{identity} {count} {dtype}".encode(), digest_size=8).hexdigest()
        self.partial = path.with_name(f"{path.name}.{tag}.partial")
        header, fields = io.BytesIO(), {"descr": self.dtype.str, "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(header, fields)
        self._header = header.getvalue()

    def _offset(self, index: int) -> int:
        return len(self._header) + index * self.dtype.itemsize

    def strays(self) -> list[Path]:
        partials = self.path.parent.glob(f"{glob.escape(self.path.name)}.{'[0-9a-f]' * 16}.partial")
        return sorted(path for path in partials if path != self.partial)

    def _good(self, file: BinaryIO, trust_synced: bool) -> int:
        """How many leading indices are right. A crash can damage only what came after the last sync."""
        file.seek(0)
        if file.read(len(self._header)) != self._header:
            return 0
        present = min(self.count, (os.fstat(file.fileno()).st_size - len(self._header)) // self.dtype.itemsize)
        start = max(0, present - 1) // SYNC_EVERY * SYNC_EVERY if trust_synced else 0
        file.seek(self._offset(start))
        for first in range(start, present, BLOCK):
            expected = np.empty(min(BLOCK, present - first), self.dtype)
            self._fill(expected, first)
            if not np.array_equal(expected, np.frombuffer(file.read(expected.nbytes), self.dtype)):
                return first
        return present

    def is_complete(self) -> bool:
        """Whether the final file holds exactly these indices already."""
        with self.path.open("rb") as file:
            return self.path.stat().st_size == self._offset(self.count) and self._good(file, False) == self.count

    def _append(self, file: BinaryIO, block: np.ndarray, end: int) -> None:
        file.write(block.data)
        file.flush()
        if end % SYNC_EVERY == 0 or end == self.count:
            os.fsync(file.fileno())
        elif hasattr(os, "posix_fadvise"):  # starts the disk now, so that a sync has little left to wait for
            os.posix_fadvise(file.fileno(), self._offset(end) - block.nbytes, block.nbytes, os.POSIX_FADV_DONTNEED)

    def _stream(self, file: BinaryIO, first: int, bar: tqdm) -> None:
        """Compute one block while the last is being written."""
        buffers = [np.empty(min(BLOCK, self.count), self.dtype) for _ in range(2)]
        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer:
            while first < self.count:
                buffers.reverse()
                block = buffers[0][: min(BLOCK - first % BLOCK, self.count - first)]
                self._fill(block, first)
                if writing:
                    writing.result()
                first += len(block)
                writing = writer.submit(self._append, file, block, first)
                bar.update(len(block))
            if writing:
                writing.result()

    def _publish(self, replace: bool) -> None:
        if not replace:
            try:
                os.link(self.partial, self.path)  # unlike a rename, this fails if the name was taken meanwhile
            except OSError:
                refuse_target(self.path, may_exist=False)  # else the file system has no links
            else:
                self.partial.unlink()
                return
        self.partial.replace(self.path)

    def write(self, progress: Callable[[int], tqdm], replace: bool) -> None:
        """Write what is missing."""
        needed = self._offset(self.count) - (self.partial.stat().st_size if self.partial.exists() else 0)
        if needed > (free := shutil.disk_usage(self.path.parent).free):
            raise ValueError(f"{self.path.parent} has {free:,} bytes free, and {needed:,} more are needed")
        try:
            with self.partial.open("a+b") as file:
                _lock(file)
                done = self._good(file, trust_synced=True)
                file.truncate(self._offset(done) if done else 0)
                file.seek(0, os.SEEK_END)
                file.write(b"" if done else self._header)
                with progress(done) as bar:
                    self._stream(file, done, bar)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EIO):
                raise
            raise OSError(f"{self.partial}: {error.strerror}; the same command continues from here") from None
        self._publish(replace)
