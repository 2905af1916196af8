"""Attention's record, and its tuning problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_trt.ops.attention import attention, launches, library, pages
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, sparse_layout, tree_layout
from dflash_trt.ops.launch import ceil_div
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, TRITON, Case, Operation, Problem, Random, Work, prompt_rows
from dflash_trt.ops.tree.layout import chain_layout, comb_layout

PICTURE_ROWS = 40
CONTEXT, PAGE_ROWS = 32768, 256


def kv_inject_by(candidate: str) -> Callable[..., Tensor]:
    if candidate in (TORCH, TRITON):
        return attention.kv_inject if candidate == TORCH else launches.kv_inject
    return partial(library.kv_inject, candidate)


@dataclass(frozen=True)
class AttentionProblem(Problem):
    spec: AttentionSpec
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int

    def __str__(self) -> str:
        window = f" and a window of {self.spec.window}" if self.spec.window else ""
        sparse = f" over {self.spec.chosen} chosen rows" if self.spec.chosen else ""
        return f"attention with {self.heads} heads of {self.head_size}{window}{sparse}" + " in int8" * self.spec.rounded

    def libraries(self, dtype: torch.dtype, quantize_activations: bool) -> Mapping[str, str]:
        return library.candidates(self.spec, self.head_size, dtype)

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        rows = prompt_rows(device)
        if library.CUDNN not in self.libraries(dtype, False):  # which takes only whole chunks
            rows = min(rows, 512)  # torch's mask for a whole one takes over a gigabyte
        row_bytes = 4 * pages.row_words(self.head_size, dtype, self.spec.rounded)
        seen_bytes = 2 * min(CONTEXT, self.spec.window or self.spec.chosen or CONTEXT) * self.kv_heads * row_bytes
        return [
            Case.of_a_round(self._case(*comb_layout(ROUND_ROWS, device), dtype), seen_bytes),
            Case.of_a_prompt(self._case(*chain_layout(1, rows, device), dtype), rows),
        ]

    def _case(self, depth: Tensor, ancestors: Tensor, dtype: torch.dtype) -> Work:
        spec, device, rows = self.spec, depth.device, depth.shape[1]
        random = Random(device)
        projected = random.normal(1, rows, self.heads + 2 * self.kv_heads, self.head_size, dtype=dtype)
        query, key, value = projected.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        angles = random.normal(1, rows, self.rotary_size // 2, dtype=dtype)
        norm_weight = random.uniform(self.head_size) + 0.5 if spec.epsilon else None
        keys = Rows(key, angles.cos(), angles.sin(), norm_weight)
        queries = Rows(query, keys.cos, keys.sin, norm_weight, random.normal(self.heads) if spec.sinks else None)

        cache_rows = ceil_div((min(CONTEXT, spec.window) if spec.ring else CONTEXT) + rows, PAGE_ROWS) * PAGE_ROWS
        caches = list(random.normal(2, 1, self.kv_heads, cache_rows, self.head_size, dtype=dtype))
        if spec.paged:
            caches = _in_pages(caches, spec.rounded)
        position = torch.full((1,), CONTEXT - 3, device=device)
        span = torch.arange(CONTEXT + rows, device=device)
        in_picture = (depth % PICTURE_ROWS) * (rows > ROUND_ROWS)
        ahead = torch.minimum(PICTURE_ROWS - 1 - in_picture, rows - 1 - depth) * (rows > ROUND_ROWS)
        layout = tree_layout(spec, position, depth, ancestors, span, torch.stack([in_picture, ahead], dim=2))
        layout.committed = None if spec.looks_ahead else CONTEXT - 3
        if spec.chosen:
            chosen = random.uniform(1, rows, max(CONTEXT, spec.chosen)).topk(spec.chosen).indices.int()
            layout = sparse_layout(layout, torch.where(chosen < CONTEXT - 3, chosen, -1), span)

        def work(candidate: str) -> list[Tensor]:
            inject = kv_inject_by(candidate)
            return [inject(spec, caches, keys, value, spec.first_row(position), queries, layout).flatten(2)]

        return work


def _in_pages(caches: list[Tensor], rounded: bool) -> list[Tensor]:
    """Turn one slot's keys and values into pools, with the last page first, and add their table."""
    by_page = [pages.as_words(cache[0], rounded).unflatten(1, (-1, PAGE_ROWS)).transpose(0, 1) for cache in caches]
    table = torch.arange(len(by_page[0]), dtype=torch.int32, device=caches[0].device).flip(0)[None]
    return [*(pool.flip(0).contiguous() for pool in by_page), table]


ATTENTION = Operation(
    "attention",
    examples=(
        AttentionProblem(AttentionSpec(1e-6, 128**-0.5, paged=True), 32, 8, 128, 128),  # Qwen3-8B
        AttentionProblem(AttentionSpec(1e-6, 128**-0.5, paged=True, rounded=True), 32, 8, 128, 128),
        AttentionProblem(AttentionSpec(1e-6, 256**-0.5, paged=True), 24, 4, 256, 64),  # Qwen3.5-27B
        AttentionProblem(AttentionSpec(1e-6, 256**-0.5, paged=True, rounded=True), 24, 4, 256, 64),
        AttentionProblem(AttentionSpec(1e-6, 256**-0.5, paged=True, chosen=2051), 16, 2, 256, 64),  # Qwen4-35B-A3B
        AttentionProblem(AttentionSpec(1e-6, 256**-0.5, paged=True, rounded=True, chosen=2051), 16, 2, 256, 64),
        AttentionProblem(AttentionSpec(0, 64**-0.5, 128, ring=True, sinks=True), 64, 8, 64, 64),  # gpt-oss
        AttentionProblem(
            AttentionSpec(1e-6, 256**-0.5, 1024, ring=True, looks_ahead=True), 32, 8, 256, 256
        ),  # Gemma, with a window
        AttentionProblem(AttentionSpec(1e-6, 512**-0.5, paged=True), 32, 8, 512, 512),  # Gemma, without one
    ),
    kernels=(
        launches.WRITE,
        launches.ATTEND,
        launches.JOIN,
        launches.PAGED_WRITE,
        launches.PAGED_ATTEND,
        launches.SPARSE,
        launches.PAGED_SPARSE,
    ),
    has_nodes=True,
)
