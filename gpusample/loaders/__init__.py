"""Loaders whose state counts the batches that they have delivered."""
