"""Functions that return a whole result as one tensor."""
