"""Ask each plugin that is stored in an engine what a builder would, with Triton's real compiler, and assemble its PTX.

It runs in a process of its own, where Triton is not interpreting, and prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import replace

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas

from dflash_trt.base.device import Gpu
from dflash_trt.engines import embedded_plugin
from dflash_trt.ops.attention.launches import ATTEND, JOIN, PAGED_ATTEND, WRITE
from dflash_trt.ops.attention.layout import AttentionSpec
from dflash_trt.ops.delta.launches import STEP
from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.experts.launches import LIST, ROUTED, StackSpec
from dflash_trt.ops.launch import Machine
from tests.support.stand_ins import plugins, tensorrt

SM = 90
ATTENTION, STACK = AttentionSpec(1e-6, 0.1), StackSpec(128, 1536, 8, storage=1, groups=32)
CACHE, ANGLES, KEYS, QUERIES = (2, 8, 4224, 128), (2, 16, 64), (2, 16, 8, 128), (2, 16, 32, 128)
POOL = (40, 8, 256, 36)
CASES = (
    (WRITE, ATTENTION, [CACHE, CACHE, KEYS, KEYS, ANGLES, ANGLES, (2,), (128,), (1,)]),
    (ATTEND, ATTENTION, [CACHE, CACHE, QUERIES, ANGLES, ANGLES, (2,), (2,), (2, 16), (2, 16), (128,), (1,)]),
    (JOIN, ATTENTION, [(2, 16, 32, 17, 128), (2, 16, 32, 17), QUERIES, (1,)]),
    (LIST, STACK, [(16, 8)]),
    (ROUTED, STACK, [(128, 128), (128,), (16, 1, 2048), (128 * 1536 * 256,), (128 * 1536, 32), (1,)]),
    (
        PAGED_ATTEND,
        replace(ATTENTION, paged=True, rounded=True),
        [POOL, POOL, QUERIES, ANGLES, ANGLES, (2,), (2,), (2, 16), (2, 16), (128,), (2, 64)],
    ),
    (
        STEP,
        DeltaSpec(16, 128, 48, 128, 3),
        [(2, 48, 128, 128), (2, 3, 10240), (2, 16, 10240), (2, 16, 96), (4, 10240), (48,), (48,), (2, 16), (2, 16)],
    ),
)


def assemble(ptx):
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        target = re.search(r"\.target (\w+)", ptx)[1]
        subprocess.run([get_ptxas(SM).path, f"--gpu-name={target}", file.name, "-o", "/dev/null"], check=True)


def main():
    tensorrt.as_tensorrt(pytest.MonkeyPatch())
    embedded_plugin.find_gpu = lambda: Gpu(torch.device("meta"), SM)
    embedded_plugin.register(tensorrt.MODULE)
    for kernel, spec, shapes in CASES:
        typed = zip(shapes, kernel.inputs.values(), strict=True)
        inputs = [torch.empty(shape, dtype=dtype or torch.bfloat16, device="meta") for shape, dtype in typed]
        attributes = {"plugin_namespace": "dflash", "plugin_version": "1", **kernel.fields(spec, Machine(132))}
        launch = plugins.stored_launch(kernel.name, attributes, inputs)
        assemble(launch.ptx)
        facts = {
            "name": launch.kernel,
            "types": [plugins.TYPE_NAMES[output.dtype] for output in launch.outputs],
            "shapes": [list(output.shape) for output in launch.outputs],
            "grid": launch.grid,
            "sizes": launch.sizes,
            "parameters": len(re.findall(r"\.param .*_param_\d+,?\n", launch.ptx)),
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main()
