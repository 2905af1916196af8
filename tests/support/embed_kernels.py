"""Register the plugins that are stored in an engine with NVIDIA's own `tensorrt.plugin`, and ask what a builder would.

It runs in a process of its own, where Triton is not interpreting, and prints a line of JSON for each kernel.
"""

import json
import re
import sys
from importlib import import_module

import tensorrt_lean as lean
import torch

from dflash_trt.engines import embedded_plugin
from dflash_trt.ops.attention.launches import ATTEND, JOIN, WRITE
from dflash_trt.ops.experts.launches import LIST, ROUTED
from tests.support.stand_ins import tensorrt

ATTENTION, STACK = (1e-6, 0.1, 0.0, 0.0, 0.0, 132.0, 2.0), (128.0, 1536.0, 8.0, 1.0, 32.0, 0.0, 132.0, 2.0)


def describe(api, shape, dtype, placeholders=False):
    description = api.TensorDesc()
    description.dtype = getattr(lean.DataType, tensorrt.TYPE_NAMES[dtype or torch.bfloat16])
    sizes = tensorrt.open_shape(torch.empty(shape, device="meta"), has_rows=shape != (16, 1, 2048))
    description.shape_expr = api.ShapeExprs(len(shape), True) if placeholders else api.ShapeExprs.from_tuple(sizes)
    return description


def main():
    # The lean runtime has the whole module, but not the builder's classes.
    vars(tensorrt.MODULE).update(IDimensionExpr=tensorrt.Size, ITensor=object, Logger=lean.Logger)
    sys.modules["tensorrt"] = tensorrt.MODULE
    api = sys.modules["tensorrt.plugin"] = import_module("tensorrt_lean_bindings.plugin")
    embedded_plugin.register(tensorrt.MODULE, 90)
    symbols = import_module("tensorrt_lean_bindings.plugin._tensor").SymIntExpr
    cache, angles, keys, queries = (2, 8, 4224, 128), (2, 16, 64), (2, 16, 8, 128), (2, 16, 32, 128)
    for kind, shapes in (
        (WRITE, [cache, cache, keys, keys, angles, angles, (2,), (128,)]),
        (ATTEND, [cache, cache, queries, angles, angles, (2,), (2,), (2, 16), (2, 16), (128,)]),
        (JOIN, [(2, 16, 32, 17, 128), (2, 16, 32, 17), queries, (1,)]),
        (LIST, [(16, 8)]),
        (ROUTED, [(128, 128), (128,), (16, 1, 2048), (128 * 1536 * 256,), (128 * 1536, 32), (1,)]),
    ):
        fields = STACK if kind in (LIST, ROUTED) else ATTENTION
        definition, typed = getattr(api.op.dflash, kind.name), list(zip(shapes, kind.inputs.values(), strict=True))
        symbols._exprBuilder = None
        types = [out.dtype.name for out in definition.register_func(*(describe(api, *t, True) for t in typed), *fields)]
        symbols._exprBuilder = tensorrt.IExprBuilder()
        inputs = [describe(api, *each) for each in typed]
        outputs = definition.register_func(*inputs, *fields)
        name, ptx, launch, sizes = definition.aot_impl_func(*inputs, *fields, outputs, 0)
        facts = {
            "name": name,
            "types": types,
            "shapes": [[size._expr.value for size in output.shape_expr] for output in outputs],
            "grid": [size._expr.value for size in (launch.grid_x, launch.grid_y, launch.grid_z)],
            "sizes": [size._expr.value for size in sizes],
            "parameters": len(re.findall(r"\.param .*_param_\d+,?\n", ptx)),
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main()
