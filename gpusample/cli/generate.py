"""gpusample generate."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ..basics import checks
from ..compute import dispatch
from ..compute.engines import allow_fallback
from ..compute.placement import GPU_WORTH
from ..devices import choice
from ..reading.plan import Point
from ..reading.schedule import schedule_of
from ..samplers.base import Sampler
from ..samplers.uniform import RandomSampler
from ..samplers.weighted import WeightedRandomSampler
from . import say
from .index_file import IndexFile, refuse_target
from .table import Options
from .weights_file import read_weights


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdigit():
        raise ValueError(f"${name} must be a whole number, got {text!r}")
    return int(text)


def _ranks(arguments: argparse.Namespace) -> tuple[int, int, bool]:
    """The rank, the world size, and whether a launcher started this process with others."""
    rank, world = arguments.rank, arguments.world_size
    if world is None:
        world = _from_environment("WORLD_SIZE", 1)
    checks.integer("--world-size", world, 1, checks.MAX_RANKS)
    launched = rank is None and world > 1
    if launched:
        if "RANK" not in os.environ:
            raise ValueError(f"the world size is {world}, so --rank is needed")
        if "{rank}" not in arguments.output:
            raise ValueError(f"{world} ranks would all write to {arguments.output}: put {{rank}} in the name")
        rank = _from_environment("RANK", 0)
    return checks.integer(f"--rank, with a world size of {world},", rank or 0, 0, world - 1), world, launched


def _sampler(arguments: argparse.Namespace, rank: int, world: int) -> Sampler:
    if (arguments.n is None) == (arguments.weights is None):
        raise ValueError("give either a number of items or --weights")
    common = {"seed": arguments.seed, "rank": rank, "num_replicas": world, "pad": False, "device": arguments.device}
    flags = {name: getattr(arguments, name) for name in Options._fields}
    if arguments.weights is not None:
        weights = read_weights(arguments.weights, **flags)
        return WeightedRandomSampler(weights, arguments.num_samples, arguments.replacement is not False, **common)
    if any(value is not None for value in flags.values()):
        raise ValueError(
            "--column, --delimiter, --decimal, --skip-lines and --rows describe a file: they need --weights"
        )
    return RandomSampler(checks.integer("N", arguments.n), bool(arguments.replacement), arguments.num_samples, **common)


def _start_gpu() -> None:
    """A sampler's "auto" uses only a GPU that the process already does."""
    target = choice.target_for("auto")
    try:
        torch.empty(1, device=target.device)
    except RuntimeError as error:
        allow_fallback(error, target)


def _print(fill: Callable[[np.ndarray, int], None], count: int, bar: tqdm) -> None:
    for first in range(0, count, 2**16):
        block = np.empty(min(2**16, count - first), np.int64)
        fill(block, first)
        sys.stdout.write("\n".join(map(str, block.tolist())) + "\n")
        bar.update(len(block))
    sys.stdout.flush()


def run(arguments: argparse.Namespace) -> int:
    rank, world, launched = _ranks(arguments)
    printing, path = arguments.output == "-", Path(arguments.output.replace("{rank}", str(rank))).resolve()
    if not printing:
        refuse_target(path, may_exist=arguments.force or launched)
    sampler = _sampler(arguments, rank, world)
    schedule, count = schedule_of(sampler), len(sampler)
    checks.index_dtype(getattr(torch, arguments.dtype), None, schedule.order.bound)
    sampler.set_epoch(arguments.epoch)
    if arguments.device == "auto" and count * world >= GPU_WORTH:
        _start_gpu()

    def fill(block: np.ndarray, first: int) -> None:
        shard = schedule.shard(Point(arguments.epoch, 0))
        dispatch.fill(shard.job, torch.from_numpy(block), schedule.target(shard.order), first)

    def progress(done: int) -> tqdm:
        others_draw = launched and _from_environment("LOCAL_RANK", 0) > 0
        hidden = not sys.stderr.isatty() or others_draw or (printing and sys.stdout.isatty())
        return tqdm(total=count, initial=done, unit=" indices", unit_scale=True, disable=hidden)

    if printing:
        with progress(0) as bar:
            _print(fill, count, bar)
        return 0
    file = IndexFile(path, count, arguments.dtype, repr((sampler.state_dict(), rank, world)), fill)
    if launched and not arguments.force and path.exists() and file.is_complete():
        say(f"{path} is already complete")  # failing here would make the launcher stop the ranks that are not
        return 0
    refuse_target(path, may_exist=arguments.force)
    for stray in file.strays():
        if arguments.force:
            stray.unlink()
        else:
            say(f"ignoring {stray}, which other arguments left; --force deletes it")
    file.write(progress, arguments.force)
    return 0
