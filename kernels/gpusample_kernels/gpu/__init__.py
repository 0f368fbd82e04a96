"""The kernels in Triton. Each is launched on the current stream of its tensors' device."""

from .alias import alias_draws, alias_table
from .mixture import mixture
from .permutation import block, lookup, shuffle_rows, strided
from .race import race
from .ranges import range_draws
from .weights import summarise
from .windows import windows

__all__ = [
    "alias_draws",
    "alias_table",
    "block",
    "lookup",
    "mixture",
    "race",
    "range_draws",
    "shuffle_rows",
    "strided",
    "summarise",
    "windows",
]
