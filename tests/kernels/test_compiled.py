"""What only the compiler shows."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import gpusample as gs
from gpusample.orders.permutation import network
from gpusample_kernels import cpu
from support import ROOT, python

triton = pytest.importorskip("triton", minversion="3.4")

simulated = pytest.mark.skipif(os.environ.get("PTXSIM") != "1", reason="needs a PTX simulator to count instructions")


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["90", *(pytest.param(t, marks=pytest.mark.release) for t in ("80", "100", "gfx942"))]
)
def test_every_kernel_compiles_without_spills_or_inexact_arithmetic(target):
    reports = json.loads(python(Path(__file__).with_name("compile_all.py"), target, TRITON_INTERPRET=0).stdout)
    source = "".join(path.read_text() for path in (ROOT / "kernels/gpusample_kernels/gpu").glob("*.py"))
    assert {report["kernel"] for report in reports} == set(re.findall(r"@kernel\ndef (\w+)", source))
    assert [report for report in reports if report["spills"] or report["inexact"]] == []
    wide = [report["wide_stores"] for report in reports if report["kernel"] in ("_block_kernel", "_gather_kernel")]
    assert target == "gfx942" or all(wide)


def block_rows():
    import ptxsim

    return [row for row in ptxsim.statistics() if row["kernel"].endswith("._block_kernel")]


def _on_the_cpu(p, start, count):
    cpu.block(out := torch.empty(count, dtype=torch.int64), network(p.n, p.seed), 0, start, 1)
    return out.tolist()


@simulated
@pytest.mark.parametrize("bulk", [1, 2**23])
def test_a_permutation_takes_at_most_76_instructions_an_index(triton_device, monkeypatch, bulk):
    monkeypatch.setattr("gpusample_kernels.gpu.permutation.BULK", bulk)
    p, count = gs.Permutation(10**9), 2**19
    p.block(0, 1)
    before = sum(row["thread_instructions"] for row in block_rows())
    assert p.block(5 * 10**8, count).tolist() == _on_the_cpu(p, 5 * 10**8, count)
    each = (sum(row["thread_instructions"] for row in block_rows()) - before) / count
    print(f"{each:.1f} executed instructions an index")
    assert 60 < each <= 76
    assert not any(row["stack_bytes"] for row in block_rows())


@simulated
def test_no_size_seed_or_position_recompiles(triton_device):
    gs.Permutation(100).block(0, 3)
    before = len(block_rows())
    for n, seed, start, count, step in [(1, 1, 0, 1, 1), (2**31, 2**63, 16, 16, 16), (2**62, 0, 2**32, 1025, -1)]:
        gs.Permutation(n, seed).block(start, count, step, out=torch.empty(count, dtype=torch.int64))
    assert len(block_rows()) == before


@simulated
def test_the_manual_has_each_kernels_instructions_and_bytes(triton_device):
    from bench import instructions

    table = (ROOT / "docs/results/instructions.md").read_text()
    stated = [
        tuple(float(cell.replace(",", "")) for cell in row)
        for row in re.findall(r"\| ([\d,.]+) \| ([\d,.]+) \|\n", table)
    ]
    measured = [figures for job in instructions.jobs().values() for figures in instructions.measure(job).values()]
    assert np.array(measured) == pytest.approx(np.array(stated), rel=0.15, abs=0.1)
