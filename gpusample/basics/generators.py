"""The global CPU generators of torch, NumPy and `random`, which other people's samplers and datasets draw from."""

import contextlib
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_NUMPY: Any = np.random  # its stubs lack the bit generator's two functions
_SPARE = np.random.MT19937(0)
_turn = threading.RLock()


def _new_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)  # the thread that held it is not in the child


def seed_all(key: int) -> None:
    """torch and NumPy have the same generator and use 32 bits, so each gets its own half of the key."""
    torch.default_generator.manual_seed(key)  # torch.manual_seed would seed CUDA too
    np.random.seed(key >> 32)
    random.seed(key)


def use_numpys_default() -> None:
    """Leave NumPy's bit generator, which a user may have replaced, untouched from now on."""
    _NUMPY.set_bit_generator(_SPARE)


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Afterwards all three are as they were. Threads take turns."""
    with _turn:
        bits, of_numpy = _NUMPY.get_bit_generator(), np.random.get_state(legacy=False)
        of_torch, of_python = torch.default_generator.get_state(), random.getstate()
        use_numpys_default()
        try:
            yield
        finally:
            torch.default_generator.set_state(of_torch)
            random.setstate(of_python)
            _NUMPY.set_bit_generator(bits)
            if of_numpy["has_gauss"]:  # the one thing that its own bit generator has not kept
                np.random.set_state(of_numpy)
