"""Attention's record, and its trial."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.attention import attention, launches, pages
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, tree_layout
from dflash_trt.ops.launch import ceil_div
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Random, Trial, Work, prompt_rows
from dflash_trt.ops.tree.layout import chain_layout, comb_layout

CONTEXT, PAGE_ROWS = 32768, 256


@dataclass(frozen=True)
class AttentionTrial(Trial):
    spec: AttentionSpec
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int

    def __str__(self) -> str:
        window = f" and a window of {self.spec.window}" if self.spec.window else ""
        return f"attention with {self.heads} heads of {self.head_size}{window}" + " in int8" * self.spec.rounded

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        rows = min(prompt_rows(device), 512)  # torch's mask for a whole chunk would take gigabytes
        row_bytes = 4 * pages.row_words(self.head_size, dtype, self.spec.rounded)
        seen_bytes = 2 * min(CONTEXT, self.spec.window or CONTEXT) * self.kv_heads * row_bytes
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
        layout = tree_layout(spec, position, depth, ancestors, torch.arange(CONTEXT + rows, device=device))

        def work(candidate: str) -> list[Tensor]:
            inject = (attention if candidate == TORCH else launches).kv_inject
            return [inject(spec, caches, keys, value, spec.first_row(position), queries, layout).flatten(2)]

        return work


def _in_pages(caches: list[Tensor], rounded: bool) -> list[Tensor]:
    """One slot's keys and values as pools, with the last page first, and their table."""
    by_page = [pages.as_words(cache[0], rounded).unflatten(1, (-1, PAGE_ROWS)).transpose(0, 1) for cache in caches]
    table = torch.arange(len(by_page[0]), dtype=torch.int32, device=caches[0].device).flip(0)[None]
    return [*(pool.flip(0).contiguous() for pool in by_page), table]


ATTENTION = Operation(
    "attention",
    examples=(
        AttentionTrial(AttentionSpec(1e-6, 128**-0.5, paged=True), 32, 8, 128, 128),  # Qwen3-8B
        AttentionTrial(AttentionSpec(1e-6, 128**-0.5, paged=True, rounded=True), 32, 8, 128, 128),
        AttentionTrial(AttentionSpec(1e-6, 256**-0.5, paged=True), 24, 4, 256, 64),  # Qwen3.5-27B
        AttentionTrial(AttentionSpec(1e-6, 256**-0.5, paged=True, rounded=True), 24, 4, 256, 64),
        AttentionTrial(AttentionSpec(0, 64**-0.5, 128, ring=True, sinks=True), 64, 8, 64, 64),  # gpt-oss
        AttentionTrial(AttentionSpec(1e-6, 256**-0.5, 1024, ring=True), 32, 8, 256, 256),
        AttentionTrial(
            AttentionSpec(1e-6, 512**-0.5, paged=True), 32, 8, 512, 512
        ),  # with the one above, Gemma's heads
    ),
    kernels=(launches.WRITE, launches.ATTEND, launches.JOIN, launches.PAGED_WRITE, launches.PAGED_ATTEND),
    has_nodes=True,
)
