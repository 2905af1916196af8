"""The drafter: DFlash or DFlash2, without the embedding table and head that it shares with the target."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dflash_trt.models import ops
from dflash_trt.models.layers import Caches, Layer, Linear, RMSNorm, Rope, Rotation
from dflash_trt.models.settings import DFlash2Settings, DrafterSettings, LayerMask

# (layer, queries [B, R, heads, d], the block's inputs to K and V [B, R, H]) -> [B, R, heads * d].
# Decoding attends over a cache, and training over many blocks at once.
Attend = Callable[["DrafterLayer", Tensor, Tensor], Tensor]


class DynamicConvolution(nn.Module):
    """DFlash2's pair of causal convolutions along the block, one before a sub-layer and one after."""

    def __init__(self, hidden_size: int, settings: DFlash2Settings) -> None:
        super().__init__()
        self.kernel_size, self.group_size = settings.kernel_size, settings.group_size
        self.groups = hidden_size // settings.group_size
        self.base_kernel = nn.Parameter(torch.empty(2, self.kernel_size, hidden_size))
        self.kernel_projection = Linear(hidden_size, 2 * self.kernel_size * self.groups)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        dynamic = ops.split(self.kernel_projection(x), (self.groups,) * (2 * self.kernel_size))

        def convolve(y: Tensor, stage: int) -> Tensor:
            y = ops.group(y, self.groups, self.group_size)
            terms = []
            for lag in range(self.kernel_size):
                base = ops.group(self.base_kernel[stage : stage + 1, lag : lag + 1], self.groups, self.group_size)
                kernel = base + dynamic[stage * self.kernel_size + lag][:, :, :, None]
                terms.append(kernel * (ops.shift_rows(y, lag) if lag else y))
            return ops.ungroup(sum(terms[1:], terms[0]))

        return convolve(sublayer(convolve(x, 0)), 1)


class DrafterLayer(Layer):
    def __init__(self, settings: DrafterSettings, index: int) -> None:
        super().__init__(settings)
        self.index, self.mask = index, settings.masks[index]
        self.q_proj = Linear(settings.hidden_size, self.query_size, settings.qkv_bias)
        self.kv_proj = Linear(settings.hidden_size, 2 * self.key_size, settings.qkv_bias)
        second = settings.dflash2
        self.attention_conv = DynamicConvolution(settings.hidden_size, second) if second else None
        self.mlp_conv = DynamicConvolution(settings.hidden_size, second) if second else None

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts = ops.split(self.kv_proj(x), (self.key_size, self.key_size))
        return parts[0], parts[1]

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        def attention(x: Tensor) -> Tensor:
            return self.o_proj(attend(self, self.queries(self.q_proj(x), rotation), x))

        x = self.input_layernorm(hidden)
        hidden = hidden + (self.attention_conv(x, attention) if self.attention_conv else attention(x))
        x = self.post_attention_layernorm(hidden)
        return hidden + (self.mlp_conv(x, self.mlp) if self.mlp_conv else self.mlp(x))


class Drafter(nn.Module):
    def __init__(self, settings: DrafterSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.settings, self.dtype = settings, dtype
        self.rope = Rope(settings.head_size)
        self.fc = Linear(settings.tap_width, settings.hidden_size)
        self.hidden_norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)
        self.layers = nn.ModuleList(DrafterLayer(settings, index) for index in range(settings.layers))
        self.norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)

    def fuse(self, taps: Tensor) -> Tensor:
        """taps [B, S, n * H] -> the context [B, S, H] that every layer attends to."""
        wide = ops.cast(taps, weight_dtype("fc.weight", self.dtype))
        return ops.cast(self.hidden_norm(self.fc(wide)), self.dtype)

    def decode(self, block: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Embeddings [B, R, H] at positions [B, R] -> final hidden states [B, R, H]."""
        scale = self.settings.embedding_scale
        hidden = block if scale == 1 else block * scale
        rotation = self.rope(positions, self.dtype)
        for layer in self.layers:
            hidden = layer(hidden, rotation, attend)
        return self.norm(hidden)

    def forward(
        self, taps: Tensor, position: Tensor, count: Tensor, block: Tensor, span: Tensor, caches: Caches
    ) -> Tensor:
        """Add context to the cache and draft one block.

        The first count [B] rows of taps [B, S, n * H] belong at the cache rows from position [B]. The
        embeddings block [B, K, H] follow them. span is arange(W). Gives hidden states [B, depth, H].
        """
        context = self.fuse(taps)
        # A cache takes one write a run, so S + K rows go in together: taps, block, then padding.
        rows = ops.row_numbers(torch.cat([context, block], dim=1))[None, :]
        in_block = torch.clamp(rows - count[:, None], max=self.settings.block_size - 1)
        order = torch.where(in_block < 0, rows, in_block + ops.row_count(context))
        rotation = self.rope(position[:, None] + rows, self.dtype)

        positions = (position + count)[:, None] + ops.row_numbers(block)[None, :]
        masks = {mask: _cache_mask(mask, positions, span) for mask in dict.fromkeys(self.settings.masks)}

        def attend(layer: DrafterLayer, query: Tensor, x: Tensor) -> Tensor:
            key, value = layer.keys_and_values(ops.take_rows(torch.cat([context, x], dim=1), order))
            keys, values = layer.inject(caches[layer.index], key, value, rotation, position)
            return ops.attention(query, keys, values, masks[layer.mask])

        hidden = self.decode(block, positions, attend)
        return hidden if self.settings.drafts_from_anchor else hidden[:, 1:]


def within_reach(mask: LayerMask, visible: Tensor, distance: Tensor) -> Tensor:
    """Narrow `visible` to what a layer sees, given each query's position less each key's."""
    if mask.causal:
        visible = visible & (distance >= 0)
    if mask.window is not None:
        visible = visible & (distance < mask.window) & (distance > -mask.window)
    return visible


def _cache_mask(mask: LayerMask, positions: Tensor, span: Tensor) -> Tensor:
    """[B, 1, K, W]: which cache rows each row of the block at positions [B, K] sees."""
    # An idle slot may lie beyond the span, where a window would leave its rows nothing to see.
    queries = torch.clamp(positions, max=span[-1:])[:, :, None]
    distance = queries - span[None, None, :]
    return within_reach(mask, distance >= queries - queries[:, -1:], distance)[:, None]


def weight_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a weight in a model that computes in `dtype`."""
    # Taps exceed 25,000, so their projection overflows float16.
    needs_range = name == "fc.weight" and dtype == torch.float16
    return torch.float32 if needs_range or name.startswith("rope.") or name.endswith("norm.weight") else dtype
