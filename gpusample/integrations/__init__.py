"""Glue for trainers that would shard or resume a gpusample loader wrongly. Each module imports its trainer."""
