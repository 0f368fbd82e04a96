"""The command line's files."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gpusample as gs
from gpusample import cli
from gpusample.cli.weights_file import read_weights

from .harness import CPU, Run


def _generate(run: Run, device: object, n: int, path: Path) -> None:
    block = gs.Permutation(n)[: 2**21].numpy()

    def ours() -> int:
        path.unlink(missing_ok=True)
        return cli.main(["generate", str(n), "-o", str(path), "--device", str(device)])

    def ready() -> None:
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            for first in range(0, n, len(block)):
                file.write(block[: n - first].data)
            file.flush()
            os.fsync(file.fileno())

    def check(code: int) -> bool:
        return code == 0 and np.load(path, mmap_mode="r")[-1] == gs.Permutation(n)[-1]

    run.compare("generate a .npy file", n, device, ours, {}, check, {"write and sync a ready buffer": ready})


def files(run: Run) -> None:
    if run.quick and not run.tiny:
        return
    with tempfile.TemporaryDirectory() as folder:
        for device, n in run.cases(10**9):
            _generate(run, device, n, Path(folder, "a.npy"))


def tables(run: Run) -> None:
    if run.quick:
        return
    with tempfile.TemporaryDirectory() as folder:
        path, weights = Path(folder, "w.csv"), np.random.default_rng(0).integers(10**6, size=10**7) / 10**6
        with path.open("w") as file:
            file.write("id,weight\n")
            file.writelines(f"{i},{weight}\n" for i, weight in enumerate(weights.tolist()))
        peers: dict[str, Any] = {"NumPy loadtxt": lambda: np.loadtxt(path, delimiter=",", skiprows=1, usecols=1)}
        run.compare(
            "read a CSV of weights", 10**7, CPU, lambda: read_weights(str(path)), peers, lambda x: (x == weights).all()
        )
