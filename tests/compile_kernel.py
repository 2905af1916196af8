"""Compile every kernel for the compute capabilities given, as the product launches it at Qwen3-8B's size.

It runs in a process of its own, where Triton is not interpreting, and prints a line of JSON for each.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

from dflash_trt.kernels import launches, lookup_triton, packed_triton, routed_launches, sampling_triton, trees_triton
from dflash_trt.kernels.attention import AttentionSpec, Layout, Rows
from dflash_trt.kernels.compiling import compile_for, without_scratch_parameters
from dflash_trt.quant.packed import Packed

VOCAB = 151936


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(size, dtype, spec):
    def rows(heads):
        return Rows(empty(1, 16, heads, size, dtype=dtype), *[empty(1, 16, size // 2, dtype=dtype)] * 2, empty(size))

    one, each = empty(1, dtype=torch.long), empty(1, 16, dtype=torch.long)
    caches, layout = [empty(1, 8, 4224, size, dtype=dtype)] * 2, Layout(one, one, each, each.int(), None)
    launches.kv_inject(spec, caches, rows(8), rows(8).heads, one, rows(32), layout)


def the_others():
    logits, per_row, real = empty(1, 16, VOCAB), empty(1, 16, dtype=torch.long), empty(1)
    whole, flags = real.long(), empty(1, VOCAB, dtype=torch.bool)
    sampling_triton.draw(logits, per_row.float(), per_row, per_row, [whole, real, whole, real, real])
    sampling_triton.penalise(logits, per_row, per_row.bool(), [logits, logits, flags, flags, real, real, real])
    sampling_triton.gumbel(whole, per_row, empty(1, 16, 32, dtype=torch.long))
    trees_triton.best_tree(whole, per_row, empty(1, 15, 1, 32), 32)
    history, pair = empty(1, 32896, dtype=torch.long), empty(1, 2, dtype=torch.long)
    lookup_triton.note_tokens(history, whole, per_row, whole, pair, 16)
    lookup_triton.with_continuation(per_row, empty(1, 15, 1, 31), history, whole, pair, empty(1, 32), 31, -1e30)
    trees_triton.accept_tree(per_row, per_row, per_row, 16)
    for rows, kind, groups, has_zeros in (
        (16, "int4", 64, False),
        (1024, "int4", 32, True),
        (16, "int8", 1, False),
        (16, "fp8", 32, False),
    ):
        packed_triton.product(empty(rows, 4096, dtype=torch.bfloat16), matrix(kind, 4096, 4096, groups, has_zeros))
    for rows, kind, groups in ((16, None, 0), (16, "fp4", 128), (1024, "int4", 32)):  # at Qwen3-Coder's size
        stack = matrix(kind, 128 * 1536, 2048, groups) if kind else empty(128 * 1536, 2048, dtype=torch.bfloat16)
        routed_launches.product(
            empty(rows, 1, 2048, dtype=torch.bfloat16), empty(rows, 8, dtype=torch.long), stack, 128
        )


def matrix(kind, outputs, inputs, groups, has_zeros=False):
    scale = empty(outputs, groups, dtype=torch.bfloat16)
    return Packed(kind, empty(outputs, inputs, dtype=torch.uint8), scale, scale if has_zeros else None)


def report(kernel, arguments, grid, keywords, sm):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    kinds = [part.dtype if torch.is_tensor(part) else part for part in arguments]
    compiled = compile_for(sm, kernel, kinds, keywords, options)
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx := without_scratch_parameters(compiled.asm["ptx"], len(arguments)))
        file.flush()
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(sm).path, "-v", f"--gpu-name={target}", file.name, "-o", "/dev/null"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    facts = {"spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))), "shared": compiled.metadata.shared}
    facts |= {
        "registers": int(re.search(r"Used (\d+) reg", log)[1]),
        "parameters": len(re.findall(r"\.param .*_param_\d+,?\n", ptx)),
    }
    print(
        json.dumps(
            {
                "kernel": kernel.__name__,
                "sm": sm,
                "size": keywords.get("SIZE"),
                "grid": grid,
                "arguments": len(arguments),
                **facts,
            }
        )
    )


if __name__ == "__main__":
    launches.multiprocessors = lambda device: 132  # an H100's
    for sm in map(int, sys.argv[1:]):
        JITFunction.run = lambda kernel, *arguments, grid, warmup, sm=sm, **keywords: report(
            kernel, arguments, grid, keywords, sm
        )
        attention(128, torch.bfloat16, AttentionSpec(1e-6, 0.1))
        attention(64, torch.float16, AttentionSpec(0, 0.1, 128, True))
        attention(256, torch.bfloat16, AttentionSpec(1e-6, 0.1, 1024, True))
        attention(512, torch.bfloat16, AttentionSpec(1e-6, 1.0))
        the_others()
