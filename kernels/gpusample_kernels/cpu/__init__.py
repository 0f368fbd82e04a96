"""The kernels in Numba. Each runs on the calling thread and releases the GIL."""

from .alias import alias_draws, alias_table
from .mixture import mixture
from .permutation import block, lookup, strided
from .race import race
from .ranges import range_draws
from .rows import scatter_rows as scatter_rows  # the CPU's alone
from .rows import shuffle_rows
from .sums import priority_draws, row_draws, update_priorities
from .weights import summarise
from .windows import windows

__all__ = [
    "alias_draws",
    "alias_table",
    "block",
    "lookup",
    "mixture",
    "priority_draws",
    "race",
    "range_draws",
    "row_draws",
    "shuffle_rows",
    "strided",
    "summarise",
    "update_priorities",
    "windows",
]
