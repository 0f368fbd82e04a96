"""Compile every Triton kernel for one target, as it is really launched, and print what each uses as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from gpusample.compute import trials
from gpusample_kernels import gpu, spec
from gpusample_kernels.gpu._jit import OPTIONS

TARGETS = {"80": ("cuda", 80, 32), "90": ("cuda", 90, 32), "100": ("cuda", 100, 32), "gfx942": ("hip", "gfx942", 64)}
target, reports = GPUTarget(*TARGETS[sys.argv[1]]), []


def spills(binary):
    if target.backend == "hip":
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def described(value, path, aligned):
    """The type of a tensor, a number or a tuple of those."""
    if isinstance(value, tuple):
        return tuple(described(one, (*path, i), aligned) for i, one in enumerate(value))
    if isinstance(value, torch.Tensor):
        aligned[path] = [] if value.data_ptr() % 16 else [["tt.divisibility", 16]]
    return mangle_type(value) if isinstance(value, torch.Tensor) else "i64"


def compile_instead(function, programs, *arguments, num_warps=4, variant=None):
    signature, constants, aligned = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor | tuple):
            signature[parameter.name] = described(value, (number,), aligned)
        else:
            assert parameter.do_not_specialize and parameter.annotation_type == "u64", parameter.name
            signature[parameter.name] = "u64"
    options = {"num_warps": num_warps, **OPTIONS}
    binary = triton.compile(ASTSource(function, signature, constants, aligned), target=target, options=options)
    ptx = binary.asm.get("ptx", "")
    wide = bool(re.search(r"st\.global\S*\.(v2\.[bu]64|v4\.[bu]32)", ptx))
    inexact = re.findall(r"\b(?:fma|mad)\.\w*\.?f64|\w+\.(?:approx|full|ftz)\S*", ptx)
    wide = wide or arguments[0].data_ptr() % 16 > 0  # only an aligned tensor allows them
    reports.append({"kernel": function.__name__, "spills": spills(binary), "wide_stores": wide, "inexact": inexact})


for name, module in list(sys.modules.items()):
    if name.startswith("gpusample_kernels.gpu.") and hasattr(module, "launch"):
        module.launch = compile_instead

for name in trials.TRIALS:
    for variant in trials.VARIANTS:
        trials.fingerprint(gpu, torch.device("cpu"), name, variant)  # nothing runs
for dtype in (torch.float32, torch.float64):  # sizes that take other constants
    for shape, count in (((9000, 9), 1), ((2, 600), 2), ((2, 9000), 2), ((2, 9000), 900)):
        gpu.row_draws(torch.ones(shape, dtype=dtype), count, False, 0, 0, 0)
    gpu.few_draws(torch.ones(2000, dtype=dtype), 2, 0, 0)
    gpu.race(torch.ones(2**16, dtype=dtype), 2000, 0, 0)
gpu.block(torch.empty(2**23, dtype=torch.int64), spec.network(2**23, 0), 0, 0, 1)
print(json.dumps(reports))
