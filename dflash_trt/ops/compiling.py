"""Compiling a Triton kernel ahead of time, for a GPU that need not be here."""

import re
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*i1",
}


def compile_for(sm: int, kernel: Any, arguments: list[Any], constants: dict[str, Any], options: dict[str, int]) -> Any:
    """Compile a kernel for that GPU. An argument is a tensor's dtype or a size, which never changes if it is an int."""
    kinds = [_POINTERS[argument] if isinstance(argument, torch.dtype) else "i32" for argument in arguments]
    signature = dict(zip(kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
    # Loads are vectorised only where addresses and strides are known to be multiples of 16.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(arguments)
        if isinstance(argument, torch.dtype) or (isinstance(argument, int) and argument % 16 == 0)
    }
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", sm, 32), options)


def without_scratch_parameters(ptx: str, count: int) -> str:
    """Keep only the kernel's own `count` parameters in PTX. Triton adds two for scratch space, which we never use."""

    def drop_if_added(parameter: re.Match[str]) -> str:
        return parameter[0] if int(parameter[1]) < count else ""

    return re.sub(r",\s*\.param [^,()]*_param_(\d+)", drop_if_added, ptx)
