"""Compile every Triton kernel with no GPU, and read its registers and spills from the binary.

python -m benchmarks.gpu.resources 75 80 90 100    # for sm_75, sm_80, sm_90 and sm_100
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mpd.encoders.cuda import operators
from mpd.kernels.sinkhorn_numpy import RELAXED
from mpd.kernels.sinkhorn_triton import Variant, choose_variant


def kernels(architecture: int) -> Iterator[tuple[str, Variant, list[str]]]:
    """A name, a kernel, and the types of its arguments that are not constants."""
    sinkhorn = ["*fp32"] * 4 + ["i32", "i32", "fp32"]
    yield "sinkhorn, default", choose_variant(3, 3, 128, False, 20), sinkhorn
    yield "sinkhorn, 16 by 16", choose_variant(16, 16, 1000, False, 20), sinkhorn
    yield "sinkhorn, small reg", choose_variant(3, 5, 1, True, 20), sinkhorn
    yield "sinkhorn, relaxed", choose_variant(4, 32, 128, True, RELAXED), sinkhorn
    queries, keys = operators.attention_blocks(architecture)
    sizes = {"HEADS": 16, "D": 64, "REACH": 128, "BLOCK_D": 64, "QUERIES": queries, "KEYS": keys}
    options = operators.ATTENTION_OPTIONS
    plain = Variant(operators._attend, sizes | {"relative": None}, options)
    yield "attention", plain, ["*fp16", "*i32", "*fp16", "i32"]
    yield (
        "attention, MPNet",
        Variant(operators._attend, sizes, options),
        ["*fp16", "*i32", "*fp32", "*fp16", "i32"],
    )
    fused = {"enable_fp_fusion": True}
    overflow = Variant(operators._confine_overflow, {"H": 768, "BLOCK": operators.OVERFLOW_BLOCK}, fused)
    yield "confine overflow", overflow, ["*fp16", "i32"]
    norm = Variant(operators._add_and_norm, {"H": 768, "BLOCK_H": 1024, "ROWS": 2}, fused)
    yield "add and norm", norm, ["*fp16"] * 5 + ["i32", "fp32"]


def resources(variant: Variant, types: list[str], architecture: int) -> dict[str, int]:
    """Registers a thread, and bytes of stack (where spills go) and of shared memory."""
    names, remaining = variant.kernel.arg_names, iter(types)
    signature = {name: "constexpr" if name in variant.constants else next(remaining) for name in names}
    pointers = [index for index, name in enumerate(names) if signature[name].startswith("*")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}  # as torch allocates
    source = ASTSource(variant.kernel, signature, variant.constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), variant.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {"registers": int(usage["REG"]), "stack": int(usage["STACK"]), "shared": compiled.metadata.shared}


if __name__ == "__main__":
    for architecture in map(int, sys.argv[1:]):
        for name, variant, types in kernels(architecture):
            print(json.dumps({"kernel": name, "sm": architecture} | resources(variant, types, architecture)))
