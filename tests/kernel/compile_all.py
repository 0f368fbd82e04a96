"""Compile every Triton kernel for one target, as it is really launched, and print what each uses as JSON."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpusample.compute.answers import WrongAnswer
from gpusample.compute.families import FAMILIES
from gpusample.compute.selfcheck import verify_kernel
from gpusample.compute.variants import Layout, Variant
from gpusample_kernels import gpu

TARGETS = {"80": ("cuda", 80, 32), "90": ("cuda", 90, 32), "100": ("cuda", 100, 32), "gfx942": ("hip", "gfx942", 64)}
POINTERS = {
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
target, reports = GPUTarget(*TARGETS[sys.argv[1]]), []


def spills(binary):
    if target.backend == "hip":
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_instead(function, programs, *arguments, num_warps=4):
    signature, constants, aligned = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTERS[value.dtype]
            aligned[(number,)] = [] if value.data_ptr() % 16 else [["tt.divisibility", 16]]
        else:
            assert parameter.do_not_specialize and parameter.annotation_type == "u64", parameter.name
            signature[parameter.name] = "u64"
    options = {"num_warps": num_warps, "enable_fp_fusion": False}
    binary = triton.compile(ASTSource(function, signature, constants, aligned), target=target, options=options)
    ptx = binary.asm.get("ptx", "")
    wide = bool(re.search(r"st\.global\S*\.(v2\.[bu]64|v4\.[bu]32)", ptx))
    inexact = re.findall(r"\b(?:fma|mad)\.\w*\.?f64|\w+\.(?:approx|full|ftz)\S*", ptx)
    wide = wide or arguments[0].data_ptr() % 16 > 0  # only an aligned tensor allows them
    reports.append({"kernel": function.__name__, "spills": spills(binary), "wide_stores": wide, "inexact": inexact})
    arguments[0].fill_(2**33 if arguments[0].dtype is torch.int64 else 0)  # any sum that lets the host code go on


for name, module in list(sys.modules.items()):
    if name.startswith("gpusample_kernels.gpu.") and hasattr(module, "launch"):
        module.launch = compile_instead

# Beside each kernel's usual variant, the others that take different code.
INT32, FLOAT32, FLOAT64, BYTES = map(Layout, (torch.int32, torch.float32, torch.float64, torch.uint8))
WEIGHTS, ANYWHERE = [Variant(source=FLOAT32), Variant(source=FLOAT64)], [Variant(), Variant(positions=Layout())]
VARIANTS = {
    "block": [Variant(Layout(dtype, aligned)) for dtype in (torch.int64, torch.int32) for aligned in (True, False)],
    "lookup": [Variant(), Variant(inverse=True)],
    "shuffle_rows": [Variant(x, x, columns=n) for x, n in [(Layout(), 1), (INT32, 8), (Layout(), 32), (BYTES, 512)]],
    **dict.fromkeys(["summarise", "alias_table", "race", "row_draws", "update_priorities"], WEIGHTS),
    **dict.fromkeys(["strided", "alias_draws", "range_draws", "mixture", "windows"], ANYWHERE),
}
for name in dict.fromkeys(name for family in FAMILIES.values() for name in family.kernels):
    for variant in VARIANTS.get(name, [Variant()]):
        with contextlib.suppress(WrongAnswer):  # nothing runs
            verify_kernel(gpu, torch.device("cpu"), name, variant)
for dtype in (torch.float32, torch.float64):  # its check stops at a wrong answer, before the cases that race
    gpu.row_draws(torch.ones(2, 9, dtype=dtype), 2, False, 0, 0)
print(json.dumps(reports))
