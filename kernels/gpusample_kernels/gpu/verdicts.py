"""How a call learns that its input was bad, with no copy and no launch of its own."""

import collections

import numpy as np
import torch
import triton
import triton.language as tl

Word = tuple[torch.Tensor, np.ndarray]  # the same eight bytes, for a kernel and for the host

_idle: dict[int, list[Word]] = collections.defaultdict(list)  # for each GPU, those that no call is using
_made: list[Word] = []  # none is freed: after Ctrl-C, a kernel may still write to it


@triton.jit
def reject(verdict: tl.tuple, bad: tl.tensor, MESSAGE: tl.constexpr) -> None:
    """If the scalar `bad` is true, set a `Verdict`'s word. If the host will not wait for that, fail an assertion."""
    word_ptr, waits = verdict
    tl.device_assert(~bad | (waits != 0), MESSAGE)
    tl.store(word_ptr, 1, bad)


def _new_word(device: int) -> Word:
    with torch.cuda.device(device):  # pinning makes a context on the current device
        word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device >= 0)
    _made.append(pair := (word, word.numpy()))
    return pair


class Verdict:
    """A word of pinned memory, which kernels set if the input is bad and the host reads in place.

    A call has its word to itself until its stream has finished, so no other thread or stream can set it. A call that
    does not wait needs none. Its int64 result stands in, and is written only after an assertion has failed.
    """

    def __init__(self, result: torch.Tensor, waits: bool) -> None:
        self.word, self.waits = result, int(waits or not result.is_cuda)
        if self.waits:
            self._device = result.get_device()
            try:
                self.word, self._value = _idle[self._device].pop()
            except IndexError:
                self.word, self._value = _new_word(self._device)

    def good(self) -> bool:
        """Call it once, after the last launch."""
        if not self.waits:
            return True
        if self._device >= 0:
            torch.cuda.current_stream(self._device).synchronize()
        bad, self._value[0] = self._value[0], 0
        _idle[self._device].append((self.word, self._value))
        return not bad
