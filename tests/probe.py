"""Kernels that feed chosen random words to the alias draw, and that find every bucket as a few draws would."""

import torch
import triton.language as tl

from gpusample_kernels.gpu import alias
from gpusample_kernels.gpu._jit import kernel, launch, u64
from gpusample_kernels.gpu.alias import choose
from gpusample_kernels.gpu.verdicts import Verdict


@kernel
def _probe_kernel(out_ptr, table_ptr, count: tl.uint64, bits: tl.uint64, coin: tl.uint64):
    bucket = tl.umulhi(tl.zeros([2], tl.uint64) + u64(bits), u64(count))
    entry = u64(tl.load(table_ptr + bucket.to(tl.int64)))
    tl.store(out_ptr + tl.arange(0, 2), choose(bucket, entry, coin).to(tl.int64))


def draw_with(table, bits, coin):
    out = torch.empty(2, dtype=torch.int64, device=table.device)
    launch(_probe_kernel, 1, out, table, len(table), bits, coin)
    return out[0].item()


def table_from_groups(weights):
    verdict = Verdict(out := torch.empty_like(weights, dtype=torch.int64), True)
    known = alias._running_sums(weights, alias.GROUP, verdict)
    launch(alias._table_kernel, -(-len(out) // 512), out, *known, alias.GROUP, 512)
    assert verdict.good()
    return out
