"""Keeps compiled kernels in Numba's cache folder, in files that can be trusted.

Numba's own entries are numbered through an index, so processors of two kinds that fill one folder at once can get each
other's machine code. It checks an entry neither for damage nor against the helpers in other files.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.serialize import dumps


@functools.cache
def _sources() -> bytes:
    here = Path(__file__).parent
    texts = [path.read_bytes() for path in sorted([*here.glob("*.py"), here.parent / "spec.py"])]
    return hashlib.sha256(b"".join([*texts, f"{numba.__version__} {llvmlite.__version__}".encode()])).digest()


class _Entries:
    """One kernel's. A file is named by all that its code depends on, and begins with a hash of that and the rest."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem, self._sources = Path(folder), stem, _sources()

    def _place(self, key: Any) -> tuple[Path, bytes]:
        name = hashlib.sha256(self._sources + repr(key).encode())  # Numba's key has the processor and its features
        return self._folder / f"{self._stem}.{name.hexdigest()[:20]}.nbc", name.digest()

    def load(self, key: Any) -> Any:
        path, name = self._place(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        return pickle.loads(stored[32:]) if hashlib.sha256(name + stored[32:]).digest() == stored[:32] else None

    def save(self, key: Any, compiled: Any) -> None:
        (path, name), contents = self._place(key), dumps(compiled)
        partial = path.with_suffix(f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):
            try:
                partial.write_bytes(hashlib.sha256(name + contents).digest() + contents)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def enable(dispatcher: Any) -> None:
    """Raises RuntimeError or OSError if there is nowhere to write, or no sources to read."""
    dispatcher.enable_caching()
    cache = dispatcher._cache
    cache._cache_file = _Entries(cache.cache_path, cache._impl.filename_base)
