"""Arithmetic on tensors, twice: `gpu` in Triton and `cpu` in Numba, with the same signatures and the same bits.

`spec` holds what both share. docs/format.md defines the results. Nothing here is public.
"""
