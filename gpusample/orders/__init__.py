"""Orders: pure functions from a seed, an epoch and a position to an index. They know nothing of ranks."""
