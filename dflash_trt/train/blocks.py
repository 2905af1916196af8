"""Every block of a sequence in one pass: what the drafter would compute at each anchor while decoding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.context_attention import ContextAttention, LayerMask
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.ops.attention.attention import Rows, normed_and_rotated


@dataclass
class Blocks:
    """The blocks at A anchors of one sequence."""

    features: Tensor  # [T, n * H]
    anchors: Tensor  # [A], the position of each block's first row
    anchor_tokens: Tensor  # [A]


def visibility(mask: LayerMask, anchors: Tensor, context: int, block_size: int) -> Callable[..., Tensor]:
    """Make the block mask, in FlexAttention's form. Keys are `context` rows, then the blocks' own rows."""
    last = len(anchors) - 1

    def visible(_batch: object, _head: object, query: Tensor, key: Tensor) -> Tensor:
        block = query // block_size
        anchor = anchors[block.clamp(max=last)]  # FlexAttention asks about padding rows too
        in_context = key < context
        block_row = key - context - block * block_size
        seen = torch.where(in_context, key < anchor, (block_row >= 0) & (block_row < block_size))
        return mask.narrow(seen, anchor + query % block_size - torch.where(in_context, key, anchor + block_row))

    return visible


def draft_blocks(drafter: Drafter, embedding: Tensor, batch: list[Blocks], *, flex: bool = False) -> Tensor:
    """Give the final hidden states [blocks, depth, H] of all the batch's blocks, in order."""
    size, device = drafter.settings.block_size, embedding.device
    context_sizes = [len(blocks.features) for blocks in batch]
    row_counts = [len(blocks.anchors) * size for blocks in batch]
    anchors = torch.cat([blocks.anchors for blocks in batch])
    tokens = torch.full((len(anchors), size), drafter.settings.mask_token_id, device=device)
    tokens[:, 0] = torch.cat([blocks.anchor_tokens for blocks in batch])
    positions = anchors[:, None] + torch.arange(size, device=device)

    # Projections run over all sequences packed end to end, and attention over each on its own.
    context = drafter.fuse(torch.cat([blocks.features for blocks in batch])[None])
    context_positions = torch.cat([torch.arange(rows, device=device) for rows in context_sizes])[None]
    context_rotation, block_rotation = (drafter.rope(p, torch.float32) for p in (context_positions, positions))
    attention = {
        mask: [_attention(mask, blocks, size, flex) for blocks in batch] for mask in set(drafter.settings.masks)
    }

    def attend(layer: ContextAttention, block_queries: Rows, x: Tensor) -> Tensor:
        contexts = _keys_and_values(layer, context, context_rotation).split(context_sizes, dim=3)
        in_blocks = _keys_and_values(layer, x, block_rotation).split(row_counts, dim=3)
        rotated = normed_and_rotated(block_queries, layer.spec.epsilon)
        queries = rotated.flatten(0, 1)[None].transpose(1, 2).split(row_counts, dim=2)
        parts = zip(attention[layer.mask], queries, contexts, in_blocks, strict=True)
        mixed = [run(rows, *torch.cat([before, block], dim=3)) for run, rows, before, block in parts]
        return torch.cat(mixed, dim=2).transpose(1, 2).reshape(*x.shape[:2], -1)

    hidden = drafter.decode(embedding[tokens].float(), positions, attend)
    return hidden if drafter.settings.drafts_from_anchor else hidden[:, 1:]


def _keys_and_values(layer: ContextAttention, x: Tensor, rotation: Rotation) -> Tensor:
    """Project x [n, R, H] to its rotated keys and its values, stacked as [2, 1, kv heads, n * R, d]."""
    key, value = layer.kv_proj.parts(x)
    key = normed_and_rotated(layer.keys(key, rotation), layer.spec.epsilon)
    return torch.stack([key, layer.by_head(value)]).flatten(1, 2)[:, None].transpose(2, 3)


def _attention(mask: LayerMask, blocks: Blocks, size: int, flex: bool) -> Callable[..., Tensor]:
    context, rows, device = len(blocks.features), len(blocks.anchors) * size, blocks.anchors.device
    visible = visibility(mask, blocks.anchors, context, size)
    if flex:
        from torch.nn.attention.flex_attention import create_block_mask

        sparse = create_block_mask(visible, None, None, rows, context + rows, device=device)
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        run = _flex_attention(compiled=is_gpu(device))
        # Few rows would get the decoding kernel, which has no configuration for most of their counts.
        options = {"block_mask": sparse, "enable_gqa": True, "kernel_options": {"FORCE_USE_FLEX_ATTENTION": True}}
        return lambda q, k, v: run(*(part.to(dtype) for part in (q, k, v)), **options)
    dense = visible(None, None, torch.arange(rows, device=device)[:, None], torch.arange(context + rows, device=device))
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)


@cache
def _flex_attention(*, compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    run: Callable[..., Tensor] = flex_attention
    return torch.compile(run, dynamic=True) if compiled else run
