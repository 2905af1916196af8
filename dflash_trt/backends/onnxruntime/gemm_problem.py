"""Tuning our GEMM against ONNX Runtime's own, on this processor."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from dflash_trt.backends.onnxruntime.native.library import DOMAIN, Library
from dflash_trt.backends.onnxruntime.native.matrices import Narrow
from dflash_trt.backends.onnxruntime.native.rewriting import Operators
from dflash_trt.backends.onnxruntime.sessions import new_session
from dflash_trt.base.onnx_builder import FLOAT, OPSET, Builder
from dflash_trt.ops.operation import TORCH, Case, Problem, Random
from dflash_trt.quant.kinds import INT8
from dflash_trt.quant.packed import Packed

OURS, THEIRS = "our kernel", "onnxruntime"
ROUND_ROWS, PROMPT_ROWS = 4, 96  # a CPU's trees are small, and so are the prompts that it is given
TRIED_WEIGHTS = 1 << 24  # more than a core's caches hold

INT8_ERROR = 0.04  # in a row of results, relative to its size


@dataclass(frozen=True)
class CpuGemmProblem(Problem):
    dtype: torch.dtype  # that holds the weights
    outputs: int
    inputs: int
    threads: int
    library: Library
    quantizes_activations: bool  # if ONNX Runtime's integer kernels may

    # Ours holds half the bytes of float32, and rounds nothing. So it is taken unless it is clearly slower.
    on_the_host = ((OURS, 1.0), (THEIRS, 1.2))

    def __str__(self) -> str:
        return f"a matrix of {self.outputs} x {self.inputs} in {str(self.dtype).removeprefix('torch.')}"

    def rounding_error(self, candidate: str) -> float:
        return INT8_ERROR if candidate == THEIRS and self.quantizes_activations else 0

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give cases that run the same rows through many such matrices, side by side."""
        random, copies = Random(device), max(1, min(TRIED_WEIGHTS // (self.outputs * self.inputs), 16))
        weights = (random.below(255, copies * self.outputs, self.inputs, dtype=torch.int16) - 127).to(torch.int8)
        operators = Operators(self.library, self.threads)
        session = cache(partial(self._session, operators, weights))

        def work(x: Tensor, candidate: str) -> list[Tensor]:
            if candidate == TORCH:
                return [x @ weights[: self.outputs].T.float()]
            return [torch.from_numpy(session(candidate).run(None, {"x": x.numpy()})[0])]

        few, many = (random.normal(rows, self.inputs) for rows in (ROUND_ROWS, PROMPT_ROWS))
        return [Case.of_a_round(partial(work, few)), Case(partial(work, many), 2)]

    def _session(self, operators: Operators, weights: Tensor, candidate: str) -> Any:
        g, x, stored = Builder(), ir.val("x", FLOAT, ir.Shape(["rows", self.inputs])), list[ir.Value]()

        def initializer(tensor: Tensor) -> ir.Value:
            stored.append(ir.val(f"weight{len(stored)}", const_value=ir.tensor(tensor.contiguous().numpy())))
            return stored[-1]

        def gemm(codes: Tensor) -> ir.Value:
            is_integer, ones = self.dtype == torch.int8, torch.ones(self.outputs)
            if candidate == OURS:
                packed = Narrow.of(Packed(INT8.name, codes.view(torch.uint8), ones[:, None]), 1)
                matrix = operators.held(packed if packed and is_integer else Narrow(codes[None], self.dtype))
                assert matrix is not None
                return operators.gemm(g, matrix, x)
            if is_integer:
                weight = g.op("DequantizeLinear", initializer(codes.T), initializer(ones), dtype=FLOAT, axis=1)
                return g.op("MatMul", x, weight)
            return g.op("MatMul", x, initializer(codes.T.float()))

        outputs = list(map(gemm, weights.split(self.outputs)))
        opsets = {"": OPSET, DOMAIN: 1}
        graph = ir.Graph([x], outputs, nodes=g.nodes, initializers=stored, opset_imports=opsets, name="gemm")
        model = ir.Model(graph, ir_version=10)
        return new_session(model, Path(), self.threads, self.library, self.quantizes_activations)
