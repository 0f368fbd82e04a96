"""The kernels in Triton. Each is launched on the current stream of its tensors' device."""

from .alias import alias_draws, alias_table, few_draws
from .batches import gatherer, step_positions
from .exclusions import exclude
from .mixture import mixture
from .permutation import block, lookup, strided
from .priorities import priority_draws, update_priorities
from .race import race
from .ragged import ragged_draws
from .ranges import range_draws
from .rows import row_permutations, shuffle_rows, sized_permutations
from .sums import row_draws
from .weights import summarise
from .windows import windows
