"""The kernels in Numba. Each runs on the calling thread and releases the GIL."""

from .alias import alias_draws, alias_table
from .exclusions import exclude
from .few import few_draws
from .mixture import mixture
from .permutation import block, lookup, strided
from .race import race
from .ragged import ragged_draws
from .ranges import range_draws
from .rows import row_permutations, scatter_rows, shuffle_rows, sized_permutations
from .sums import priority_draws, row_draws, update_priorities
from .weights import summarise
from .windows import windows
