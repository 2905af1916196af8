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

from dflash_trt.kernels import launches, packed_triton, routed_triton, sampling_triton, trees_triton
from dflash_trt.kernels.attention import AttentionSpec, Layout, Rows
from dflash_trt.kernels.compiling import compile_for, without_scratch_parameters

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
    sampling_triton.penalise(logits, per_row, per_row.bool(), [logits, flags, flags, real, real, real])
    sampling_triton.gumbel(whole, per_row, empty(1, 16, 32, dtype=torch.long))
    trees_triton.best_tree(whole, per_row, empty(1, 15, 1, 32), 32)
    trees_triton.accept_tree(per_row, per_row, per_row, 16)
    for rows, codes, groups in ((16, torch.uint8, 64), (1024, torch.uint8, 64), (16, torch.int8, 1)):
        x, scale = empty(rows, 4096, dtype=torch.bfloat16), empty(4096, groups, dtype=torch.bfloat16)
        packed_triton.product(x, empty(4096, 4096, dtype=codes), scale)
    for rows, is_packed in ((128, False), (128, True), (8192, True)):  # at Qwen3-Coder's size
        x, scale = empty(rows, 2048, dtype=torch.bfloat16), empty(128 * 1536, 32, dtype=torch.bfloat16)
        stack = empty(128 * 1536, 2048, dtype=torch.uint8 if is_packed else torch.bfloat16)
        routed_triton.product(x, empty(rows, dtype=torch.long), stack, scale if is_packed else None, 128)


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
        the_others()
