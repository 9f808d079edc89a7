"""Compile the Sinkhorn kernel with no GPU, and read its registers and spills from the binary.

python -m benchmarks.gpu.resources 80,3,3,128,0.1 90,16,16,128,0.1    # architecture, P, Q, D, reg
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mpd.kernels.sinkhorn_numpy import LOG_DOMAIN_BELOW
from mpd.kernels.sinkhorn_triton import Variant, choose_variant


def resources(variant: Variant, architecture: int) -> dict[str, int]:
    """Registers a thread, bytes of stack (where spills go) and of shared memory, on sm_`architecture`."""
    pointers = dict.fromkeys(["views", "prototypes", "extra", "scores"], "*fp32")
    signature = pointers | {"texts": "i32", "classes": "i32", "sharpness": "fp32"}
    signature |= dict.fromkeys(variant.constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}  # as torch allocates
    source = ASTSource(variant.kernel, signature, variant.constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), variant.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {"registers": int(usage["REG"]), "stack": int(usage["STACK"]), "shared": compiled.metadata.shared}


if __name__ == "__main__":
    for case in sys.argv[1:]:
        architecture, p, q, width, reg = json.loads(f"[{case}]")
        variant = choose_variant(p, q, width, reg < LOG_DOMAIN_BELOW, 20)
        print(json.dumps({"case": case} | resources(variant, architecture)), flush=True)
