"""Kernels that feed chosen random words to the alias draw, and that find every bucket as a few draws would."""

import torch
import triton.language as tl

from gpusample_kernels.gpu import alias
from gpusample_kernels.gpu._jit import kernel, lanes, launch, share, store, u32, u64
from gpusample_kernels.gpu.alias import _bucket, choose


@kernel
def _probe_kernel(out_ptr, table_ptr, count: tl.uint64, bits: tl.uint64, coin: tl.uint64):
    bucket = tl.umulhi(tl.zeros([2], tl.uint64) + u64(bits), u64(count))
    entry = u64(tl.load(table_ptr + bucket.to(tl.int64)))
    tl.store(out_ptr + tl.arange(0, 2), choose(bucket, entry, coin).to(tl.int64))


def draw_with(table, bits, coin):
    out = torch.empty(2, dtype=torch.int64, device=table.device)
    launch(_probe_kernel, 1, out, table, len(table), bits, coin)
    return out[0].item()


@kernel
def _buckets_kernel(
    out_ptr, state_ptr, weights_ptr, sums_ptr, count: tl.uint64, groups: tl.uint64, GROUP: tl.constexpr
):
    first, mine = share(count, 512)
    entries = _bucket(u32(first + lanes(mine, 512)), state_ptr, weights_ptr, sums_ptr, count, groups, GROUP)
    store(out_ptr, first, mine, entries, 512)


def table_from_groups(weights):
    (known, groups, _), out = alias._running_sums(weights, alias.GROUP), torch.empty_like(weights, dtype=torch.int64)
    launch(_buckets_kernel, -(-len(out) // 512), out, *known, len(out), groups, alias.GROUP)
    return out
