"""Time each job on every device beside its peers, and write results.json, results.md and results.png."""

import argparse
import compileall
import os
import warnings
from pathlib import Path

import torch

import gpusample
from gpusample.compute.engines import FALLBACK_WARNING
from gpusample_kernels import plain

from . import batches, bulk, calls, files, graphs, loading, packing, processes, report, steps, storage
from .harness import CPU, Run

JOBS = {
    job.__name__: job
    for job in (
        *(calls.calls, bulk.permutation, bulk.threads, bulk.slices, bulk.weighted, bulk.mixture),
        *(loading.iteration, loading.loaders, loading.edges, loading.starts, loading.resume),
        *(storage.chunks, storage.stages, storage.steering, batches.lengths, packing.packing, steps.steps),
        *(graphs.graphs, processes.cold, processes.fresh, processes.memory, files.files, files.tables),
    )
}
CPU_ONLY = ("threads", "edges", "resume", "fresh", "memory", "tables")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="the jobs to run")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the results")
    parser.add_argument("--quick", action="store_true", help="fewer runs, and none of the slowest CPU rows")
    parser.add_argument("--tiny", action="store_true", help="only show that the rows run: the figures mean nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="only this device's rows")
    arguments = parser.parse_args()
    if os.environ.get("GPUSAMPLE_BACKEND", "auto") not in ("auto", ""):
        parser.error("unset GPUSAMPLE_BACKEND: it would put one device's time in the other's rows")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no CUDA device")
    warnings.filterwarnings("error", FALLBACK_WARNING)  # or the CPU's time would be recorded as the GPU's
    torch.set_num_threads(1)
    for module in (gpusample, plain):  # as an install does, or every fresh process might compile the sources
        compileall.compile_dir(Path(module.__file__ or "").parent, quiet=2)
    plain.compiled()  # only the rows of fresh processes start on NumPy
    run = Run(arguments.quick or arguments.tiny, arguments.tiny, arguments.device)
    for name in arguments.only:
        if CPU in run.devices or name not in CPU_ONLY:
            JOBS[name](run)
        report.write(run, arguments.out, with_plot=name == arguments.only[-1])  # a run cut short keeps its rows
    print(f"The results are in {arguments.out}")


main()
