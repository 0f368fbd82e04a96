"""Sources mixed in exact shares."""
