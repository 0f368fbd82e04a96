"""A GPU-resident index sampler for PyTorch. Without a GPU, a tuned CPU path gives the same indices."""

import ast
import importlib
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# __init__.pyi lists the public names. They load on first use, so that `gpusample --help` does not wait for torch.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_HOMES = {line.names[0].name: f".{line.module}" for line in _STUB.body if isinstance(line, ast.ImportFrom)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpusample' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
