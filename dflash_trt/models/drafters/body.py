"""A drafter's body, without the embedding table and head that it shares with the target."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.layers.context_attention import Attend, ContextAttention, LayerMask
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rope, Rotation
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import Layout, as_bits, is_unread
from dflash_trt.ops.tree.layout import take_rows


class TapProjection(Linear):
    """The taps' projection. Some exceed 25,000, so sums overflow float16, and the small weights on them matter."""

    may_be_quantised = False

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float16 else dtype


class Drafter(nn.Module):
    def __init__(self, settings: DrafterSettings) -> None:
        super().__init__()
        self.settings = settings
        self.rope = Rope(settings)
        self.sharpness, self.sharp_from = settings.sharpness, settings.window or 0
        self.fc = TapProjection(settings.tap_width, settings.hidden_size)
        self.hidden_norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)
        self.layers = nn.ModuleList(settings.layer(index) for index in range(settings.layers))
        self.norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)
        self.bridge = settings.bridge()

    def fuse(self, taps: Tensor) -> Tensor:
        """Fuse taps [B, S, n * H] into the context [B, S, H] that every layer attends to."""
        return self.hidden_norm(self.fc(taps.to(self.fc.weight.dtype))).to(taps.dtype)

    def decode(self, block: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the layers on embeddings [B, R, H] at positions [B, R], and give the final hidden states [B, R, H]."""
        scale, rotation = self.settings.embedding_scale, self._query_rotation(positions, block.dtype)
        if self.bridge:
            return self.bridge(block, [partial(_run, layer, rotation, attend) for layer in self.layers], self.norm)
        hidden = block if scale == 1 else block * scale
        for layer in self.layers:
            hidden = layer(hidden, rotation, attend)
        return self.norm(hidden)

    def _query_rotation(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        """RoPE is linear and follows the norm, so scaling it sharpens the queries with no change to any kernel."""
        cos, sin = self.rope(positions, dtype)
        if self.sharpness == 1:
            return cos, sin
        gain = torch.where(positions[:, :1, None] >= self.sharp_from, self.sharpness, 1.0).to(dtype)
        return cos * gain, sin * gain

    def inject(self, taps: Tensor, position: Tensor, state: list[Tensor]) -> list[Tensor]:
        """Add context without drafting: write taps [B, S, n * H] after position [B] tokens, and give the caches."""
        context, tensors, caches = self.fuse(taps), iter(state), []
        rotation = self.rope(position[:, None] + torch.arange(taps.shape[1], device=taps.device), taps.dtype)
        for attention in self.modules():
            if isinstance(attention, ContextAttention):
                key, value = attention.kv_proj.parts(context)
                caches += attention.write(attention.keys(key, rotation), value, position, tensors)
        return caches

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

        layouts: dict[object, Layout] = {}
        tensors = iter(state)  # each layer takes its own

        def attend(attention: ContextAttention, block_queries: Rows, x: Tensor) -> Tensor:
            if (kind := (attention.state, attention.mask)) not in layouts:
                offsets = partial(attention.spec.offsets, position, span, rows.shape[1])
                layouts[kind] = _layout(attention.mask, position, count, rows[:, :size], offsets)
            key, value = attention.kv_proj.parts(take_rows(torch.cat([context, x], dim=1), order))
            keys = attention.keys(key, rotation)
            return attention.write_and_attend(block_queries, keys, value, layouts[kind], tensors)

        hidden = self.decode(block, (position + count)[:, None] + rows[:, :size], attend)
        return hidden if self.settings.drafts_from_anchor else hidden[:, 1:]


class ContextOnly(Drafter):
    """The part of a drafter that a prompt needs, which is a small share of its weights."""

    forward = Drafter.inject  # type: ignore[assignment]

    def __init__(self, settings: DrafterSettings) -> None:
        super().__init__(settings)
        del self.norm, self.bridge
        for index, layer in enumerate(self.layers):
            attention = layer.get_submodule("self_attn")
            del attention.q_proj, attention.q_norm, attention.o_proj
            self.layers[index] = nn.ModuleDict({"self_attn": attention})


def _run(layer: nn.Module, rotation: Rotation, attend: Attend, hidden: Tensor) -> Tensor:
    return layer(hidden, rotation, attend)


def _layout(mask: LayerMask, position: Tensor, count: Tensor, depth: Tensor, offsets: Callable[[], Tensor]) -> Layout:
    """Lay out a block with depth [1, K] after count [B] rows of taps. `offsets` gives those of the cache's rows."""

    def cache_mask() -> Tensor:
        queries, keys = (count[:, None] + depth)[:, :, None], offsets()[:, None]
        last, distance = queries[:, -1:], queries - keys
        before_padding = distance >= queries - last
        return (mask.narrow(before_padding, distance) | is_unread(keys, last))[:, None]

    depths = depth.expand(position.shape[0], -1).contiguous()
    within_block = depths[:, :, None] - depths[:, None]
    sees = mask.narrow(within_block < depth.shape[1], within_block)
    return Layout(position, count, depths, as_bits(sees), cache(cache_mask))
