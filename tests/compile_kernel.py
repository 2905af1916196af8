"""Compile the kernel for the compute capabilities given. In a process of its own, where Triton is not interpreting."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dflash_trt.kernels.kv_inject import kv_inject_kernel

CONSTANTS = {"HEADS": 8, "HALF": 64, "WIDTH": 64, "NORM": True}

if __name__ == "__main__":
    for sm in sys.argv[1:]:
        for dtype in ("fp32", "fp16", "bf16"):
            kinds = [f"*{dtype}"] * 6 + ["*i64", "*fp32"] + ["i32"] * 4 + ["fp32"] + ["constexpr"] * 4
            source = ASTSource(kv_inject_kernel, dict(zip(kv_inject_kernel.arg_names, kinds, strict=True)), CONSTANTS)
            kernel = triton.compile(source, GPUTarget("cuda", int(sm), 32), {"num_warps": 1})
            assert f".target sm_{sm}" in kernel.asm["ptx"] and kernel.asm["cubin"]
            print("compiled", sm, dtype)
