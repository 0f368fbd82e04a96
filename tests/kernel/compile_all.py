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
from triton.runtime.jit import mangle_type

from gpusample.compute.answers import WrongAnswer
from gpusample.compute.families import FAMILIES
from gpusample.compute.selfcheck import verify_kernel
from gpusample.compute.variants import Layout, Variant
from gpusample_kernels import gpu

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


def compile_instead(function, programs, *arguments, num_warps=4):
    signature, constants, aligned = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = mangle_type(value)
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
    arguments[0].zero_()  # so that the host code goes on


for name, module in list(sys.modules.items()):
    if name.startswith("gpusample_kernels.gpu.") and hasattr(module, "launch"):
        module.launch = compile_instead

# Beside each kernel's usual variant, the others that take different code.
INT32, HALF, FLOAT32, FLOAT64, BYTES = map(
    Layout, (torch.int32, torch.bfloat16, torch.float32, torch.float64, torch.uint8)
)
WEIGHTS = [Variant(source=FLOAT32), Variant(source=FLOAT64)]
IN_STEP = [*WEIGHTS, Variant(source=HALF, counter=Layout())]
ANYWHERE, COUNTED = [Variant(), Variant(positions=Layout())], [Variant(), Variant(counter=Layout())]
VARIANTS = {
    "block": [Variant(Layout(dtype, aligned)) for dtype in (torch.int64, torch.int32) for aligned in (True, False)],
    "lookup": [Variant(), Variant(inverse=True)],
    "shuffle_rows": [Variant(x, x, columns=n) for x in (Layout(), INT32, BYTES) for n in (1, 8, 32, 256)],
    **dict.fromkeys(["summarise", "alias_table", "update_priorities"], WEIGHTS),
    **dict.fromkeys(["few_draws", "race", "row_draws"], IN_STEP),
    **dict.fromkeys(["row_permutations", "sized_permutations"], COUNTED),
    **dict.fromkeys(["strided", "alias_draws", "range_draws", "mixture", "windows"], ANYWHERE),
}
for name in dict.fromkeys(name for family in FAMILIES.values() for name in family.kernels):
    for variant in VARIANTS.get(name, [Variant()]):
        with contextlib.suppress(WrongAnswer):  # nothing runs
            verify_kernel(gpu, torch.device("cpu"), name, variant)
for dtype in (torch.float32, torch.float64):  # a check stops at a wrong answer, before the cases that go other ways
    for size in (9, 600):
        gpu.row_draws(torch.ones(2, size, dtype=dtype), 2, False, 0, 0, 0)
print(json.dumps(reports))
