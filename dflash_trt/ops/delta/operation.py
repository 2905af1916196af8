"""The delta rule's record, and its tuning problem."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.delta import commit, delta, launches, library
from dflash_trt.ops.delta.spec import Ancestry, DeltaSpec, DeltaWeights
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, TRITON, Case, Operation, Problem, Random, Work, prompt_rows
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Path, chain_layout, comb_layout

STEPS = {TORCH: delta.delta_step, TRITON: launches.delta_step, library.FLA: library.delta_step}


@dataclass(frozen=True)
class DeltaProblem(Problem):
    spec: DeltaSpec

    def __str__(self) -> str:
        return f"the delta rule with {self.spec.value_heads} heads of {self.spec.key_size} x {self.spec.value_size}"

    def libraries(self, dtype: torch.dtype, quantize_activations: bool) -> Mapping[str, str]:
        return {library.FLA: "fla"}

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give a tree, and a chunk of a prompt that ends in padding."""
        depth, ancestors = chain_layout(1, rows := prompt_rows(device), device)
        padded = Ancestry(torch.where(depth < rows - 5, depth, -1), ancestors)
        state_bytes = 4 * self.spec.key_size * self.spec.channel_parts[2]
        return [
            Case.of_a_round(self._step(Ancestry(*comb_layout(ROUND_ROWS, device)), ROUND_ROWS, dtype), state_bytes),
            Case.of_a_prompt(self._step(padded, rows - 5, dtype), rows),
        ]

    def _step(self, ancestry: Ancestry, real_rows: int, dtype: torch.dtype) -> Work:
        spec, rows, random = self.spec, ancestry.depth.shape[1], Random(ancestry.depth.device)
        filters = random.normal(spec.tail_rows + 1, spec.channels)
        weights = DeltaWeights(filters, *random.normal(2, spec.value_heads) - 1)
        inputs, gates = random.normal(1, rows, spec.channels, dtype=dtype), random.normal(1, rows, 2 * spec.value_heads)
        start = random.normal(1, spec.value_heads, spec.key_size, spec.value_size)
        conv_state = random.normal(1, spec.tail_rows, spec.channels)

        def work(candidate: str) -> list[Tensor]:
            ssm_state = start if rows <= LONGEST_ROUND else start.clone()
            outputs, updates = STEPS[candidate](spec, weights, inputs, gates, (ssm_state, conv_state), ancestry)
            # In the model's type, whose tolerance then holds.
            return [part.to(dtype) for part in (outputs[:, :real_rows], updates, ssm_state.flatten(2))]

        return work


@dataclass(frozen=True)
class CommitProblem(Problem):
    spec: DeltaSpec

    def __str__(self) -> str:
        return "the delta rule's commit"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        spec, layers, random = self.spec, 4, Random(device)
        shapes = [(spec.value_heads, spec.key_size, spec.value_size), (spec.tail_rows, spec.channels)]
        start = [random.normal(layers, 2, *shape) for shape in shapes]
        updates = -random.uniform(2, ROUND_ROWS, layers * sum(spec.update_parts))
        path = Path(torch.arange(1, 6, 4, device=device), 8, torch.arange(0, 16, 2, device=device).expand(2, -1))

        def work(candidate: str) -> list[Tensor]:
            ssm_state, conv_state = (tensor.clone() for tensor in start)
            (commit if candidate == TORCH else launches).commit(spec, ssm_state, conv_state, path, updates)
            return [ssm_state, conv_state]

        return [Case.of_a_round(work)]


_QWEN_27B = DeltaSpec(16, 128, 48, 128, 3)
DELTA = Operation(
    "delta",
    examples=(DeltaProblem(_QWEN_27B), CommitProblem(_QWEN_27B)),
    in_a_round=lambda sizes: CommitProblem(sizes.recurrent) if sizes.recurrent else None,
    kernels=(launches.STEP,),
    has_nodes=True,
)
