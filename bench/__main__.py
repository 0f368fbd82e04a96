"""Time each job on every device beside its peers, and write results.json, results.md and results.png."""

import argparse
import os
from pathlib import Path

import torch

from . import bulk, files, loading, processes, report
from .harness import Run

JOBS = {
    job.__name__: job
    for job in (
        *(bulk.permutation, bulk.threads, bulk.slices, bulk.weighted, bulk.mixture),
        *(loading.iteration, loading.loaders, loading.starts, loading.resume),
        *(processes.cold, processes.memory, files.files),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="the jobs to run")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the results")
    parser.add_argument("--quick", action="store_true", help="fewer runs, and none of the slowest CPU rows")
    arguments = parser.parse_args()
    if os.environ.get("GPUSAMPLE_BACKEND") == "triton":
        parser.error("unset GPUSAMPLE_BACKEND: it would put Triton's time in the CPU's rows")
    torch.set_num_threads(1)
    run = Run(arguments.quick)
    for name in arguments.only:
        JOBS[name](run)
        report.write(run, arguments.out, with_plot=name == arguments.only[-1])  # a run cut short keeps its rows
    print(f"The results are in {arguments.out}")


main()
