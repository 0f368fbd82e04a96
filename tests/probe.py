"""A kernel that feeds chosen random words to the alias draw."""

import torch
import triton.language as tl

from gpusample_kernels.gpu._jit import kernel, launch, u64
from gpusample_kernels.gpu.alias import choose


@kernel
def _probe_kernel(out_ptr, table_ptr, count: tl.uint64, bits: tl.uint64, coin: tl.uint64):
    zeros = tl.zeros([2], tl.uint64)
    tl.store(out_ptr + tl.arange(0, 2), choose(table_ptr, count, zeros + u64(bits), zeros + u64(coin)).to(tl.int64))


def draw_with(table, bits, coin):
    out = torch.empty(2, dtype=torch.int64, device=table.device)
    launch(_probe_kernel, 1, out, table, len(table), bits, coin)
    return out[0].item()
