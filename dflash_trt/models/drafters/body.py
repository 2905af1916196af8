"""A drafter's body, without the embedding table and head that it shares with the target."""

import torch
from torch import Tensor, nn

from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.layers.attention import is_unread
from dflash_trt.models.layers.context_attention import Attend, ContextAttention, LayerMask
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rope
from dflash_trt.models.tree import take_rows


class TapProjection(Linear):
    """Taps exceed 25,000 in some channels. Their sums overflow float16, and the small weights on them matter."""

    may_be_quantised = False

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float16 else dtype


class Drafter(nn.Module):
    def __init__(self, settings: DrafterSettings) -> None:
        super().__init__()
        self.settings = settings
        self.rope = Rope(settings)
        self.fc = TapProjection(settings.tap_width, settings.hidden_size)
        self.hidden_norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)
        self.layers = nn.ModuleList(settings.layer(index) for index in range(settings.layers))
        self.norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)

    def fuse(self, taps: Tensor) -> Tensor:
        """taps [B, S, n * H] -> the context [B, S, H] that every layer attends to."""
        return self.hidden_norm(self.fc(taps.to(self.fc.weight.dtype))).to(taps.dtype)

    def decode(self, block: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Embeddings [B, R, H] at positions [B, R] -> final hidden states [B, R, H]."""
        scale = self.settings.embedding_scale
        hidden = block if scale == 1 else block * scale
        rotation = self.rope(positions, block.dtype)
        for layer in self.layers:
            hidden = layer(hidden, rotation, attend)
        return self.norm(hidden)

    def forward(
        self, taps: Tensor, position: Tensor, count: Tensor, block: Tensor, span: Tensor, state: list[Tensor]
    ) -> Tensor:
        """Add context to the cache and draft one block.

        The first count [B] rows of taps [B, S, n * H] follow the position [B] tokens in the caches, and the
        embeddings block [B, K, H] follow them. span is arange(W). Gives hidden states [B, depth, H].
        """
        context, size = self.fuse(taps), self.settings.block_size
        # TensorRT allows one write to a cache in a run, so S + K rows go in together: taps, block, then padding.
        rows = torch.arange(taps.shape[1] + size, device=taps.device)[None]
        row_in_block = (rows - count[:, None]).clamp(max=size - 1)
        order = torch.where(row_in_block < 0, rows, row_in_block + taps.shape[1])
        rotation = self.rope(position[:, None] + rows, block.dtype)

        queries = count[:, None] + rows[:, :size]  # the block's offsets from `position`
        masks: dict[object, Tensor] = {}
        tensors = iter(state)  # each layer takes its own

        def attend(attention: ContextAttention, query: Tensor, x: Tensor) -> Tensor:
            key, value = attention.kv_proj.parts(take_rows(torch.cat([context, x], dim=1), order))
            if (kind := (attention.state, attention.mask)) not in masks:
                offsets = attention.state.offsets(position, span, rows.shape[1])
                masks[kind] = _cache_mask(attention.mask, queries, offsets)
            return attention.through_cache(query, key, value, rotation, position, masks[kind], tensors)

        hidden = self.decode(block, position[:, None] + queries, attend)
        return hidden if self.settings.drafts_from_anchor else hidden[:, 1:]


def _cache_mask(mask: LayerMask, queries: Tensor, offsets: Tensor) -> Tensor:
    """[B, 1, K, W]: which cache rows each row of the block sees, given the offsets of both, [B, K] and [B, W]."""
    queries, offsets = queries[:, :, None], offsets[:, None]
    last = queries[:, -1:]
    distance = queries - offsets
    before_padding = distance >= queries - last
    return (mask.narrow(before_padding, distance) | is_unread(offsets, last))[:, None]
