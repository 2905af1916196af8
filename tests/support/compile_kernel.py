"""Compile every operation's kernels for the compute capabilities given, as its examples launch them.

It runs in a process of its own, where Triton is not interpreting, and prints a line of JSON for each.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from triton import knobs
from triton.runtime.jit import JITFunction

from dflash_trt.ops import launch
from dflash_trt.ops.compiling import compile_for
from dflash_trt.ops.operation import TRITON
from dflash_trt.ops.registry import OPERATIONS


def launches_of(trial):
    """Each different launch in a trial: the kernel, its arguments' types or values, its grid and its constants."""
    found = {}

    def note(kernel, *arguments, grid, warmup, **keywords):
        kinds = [part.dtype if torch.is_tensor(part) else part for part in arguments]
        found.setdefault((kernel, str(keywords)), (kernel, kinds, grid, keywords))

    JITFunction.run = note
    for case in trial.cases(torch.bfloat16, torch.device("meta")):
        case.work(TRITON)
    return found.values()


def loop_instructions(listing):
    """Of the shortest loop that uses tensor cores."""
    instructions, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            instructions.append(line)
            if (jump := re.search(r"BRA .*(\.L_x_\d+)", line)) and jump[1] in labels:
                loops.append(instructions[labels[jump[1]] :])
    return min((len(loop) for loop in loops if any("MMA" in line for line in loop)), default=0)


def facts_about(kernel, kinds, grid, keywords, sm):
    options = {name: keywords[name] for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    constants = {name: value for name, value in keywords.items() if name not in options}
    compiled = compile_for(sm, kernel, kinds, constants, options)
    facts = {"kernel": kernel.__name__, "sm": sm, "grid": grid, "constants": constants}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        if constants.get("ROWS") == 16 and kernel.__name__ == "product_kernel":
            listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
            facts["loop_instructions"] = loop_instructions(listing)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    return facts | {"threads": threads, "shared": shared, "registers": registers, "spilled": spilled}


if __name__ == "__main__":
    launch.multiprocessors = lambda device: 132  # an H100's
    for operation in OPERATIONS:
        for trial in operation.examples:
            for each in launches_of(trial):
                for sm in map(int, sys.argv[1:]):
                    print(
                        json.dumps(
                            {"operation": operation.name, "trial": str(trial), **facts_about(*each, sm)}, default=str
                        ),
                        flush=True,
                    )
