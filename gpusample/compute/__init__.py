"""Runs orders on kernels that have passed their self-check, and on the CPU where they cannot."""
