"""Compile every operation's kernels for the compute capability given, as its examples launch them.

It runs in a process of its own, where Triton is not interpreting, and prints a line of JSON for each.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
from triton import knobs
from triton.runtime.jit import JITFunction

from dflash_trt.ops import launch
from dflash_trt.ops.compiling import compile_for
from dflash_trt.ops.launch import Machine
from dflash_trt.ops.operation import TRITON
from dflash_trt.ops.registry import OPERATIONS


def launches_of(problem, as_plugins=False):
    """Each different launch in a trial: the kernel, its arguments' types or values, its grid and its constants."""
    found = {}

    def note(kernel, *arguments, grid, warmup, **keywords):
        kinds = [part.dtype if torch.is_tensor(part) else part for part in arguments]
        found.setdefault((kernel, str(keywords)), (kernel, kinds, grid, keywords))

    JITFunction.run = note
    launch.Machine = lambda *sizes, is_plugin: Machine(*sizes, as_plugins)
    for case in problem.cases(torch.bfloat16, torch.device("meta")):
        case.work(TRITON)
    return found.values()


def inner_loop(listing):
    """Counts in the shortest loop that uses tensor cores."""
    instructions, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            instructions.append(line)
            if (jump := re.search(r"BRA .*(\.L_x_\d+)", line)) and jump[1] in labels:
                loops.append(instructions[labels[jump[1]] :])
    loop = min((loop for loop in loops if any("MMA" in line for line in loop)), key=len, default=[])
    text = "\n".join(loop)
    return {
        "instructions": len(loop),
        "tensor_instructions": text.count("MMA"),
        "wide_copies": len(re.findall(r"LDGSTS\S*\.128", text)),
        "byte_loads": text.count("LDS.U8"),
        # How many groups of copies each wait leaves in flight.
        "left_in_flight": [int(count, 16) for count in re.findall(r"DEPBAR\.LE SB0, (0x\w+)", text)],
    }


def facts_about(kernel, kinds, grid, keywords, sm):
    options = {name: keywords[name] for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    constants = {name: value for name, value in keywords.items() if name not in options}
    compiled = compile_for(sm, kernel, kinds, constants, options)
    facts = {"kernel": kernel.__name__, "sm": sm, "grid": grid, "constants": constants}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        if constants.get("ROWS") == 16 or constants.get("MANY_ROWS") == 0 or "KEYS" in constants:
            listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
            facts["loop"] = inner_loop(listing)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    return facts | {"threads": threads, "shared": shared, "registers": registers, "spilled": spilled}


if __name__ == "__main__":
    h100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=228 << 10)
    torch.cuda.get_device_properties = lambda device: h100
    sm = int(sys.argv[1])
    for operation in OPERATIONS:
        stored, compiled = [kernel.function for kernel in operation.kernels], {}
        for problem, as_plugin in product(operation.examples, (False, True)):
            for kernel, kinds, grid, keywords in launches_of(problem, as_plugin):
                if not as_plugin or kernel in stored:
                    if (key := (kernel, str(kinds), str(keywords))) not in compiled:
                        compiled[key] = facts_about(kernel, kinds, grid, keywords, sm)
                    which = {"operation": operation.name, "trial": str(problem), "as_plugin": as_plugin}
                    print(json.dumps(which | compiled[key], default=str), flush=True)
