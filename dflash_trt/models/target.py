"""The target: Qwen3, Qwen2 or Llama, without its embedding table and head."""

import torch
from torch import Tensor, nn

from dflash_trt.models import ops
from dflash_trt.models.layers import Caches, Layer, Linear, RMSNorm, Rope, Rotation
from dflash_trt.models.settings import TargetSettings


class TargetLayer(Layer):
    """Two halves around attention. They touch no cache, so each compiles on its own."""

    def __init__(self, settings: TargetSettings) -> None:
        super().__init__(settings)
        self.qkv_proj = Linear(settings.hidden_size, self.query_size + 2 * self.key_size, settings.qkv_bias)

    def project(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        sizes = (self.query_size, self.key_size, self.key_size)
        parts = ops.split(self.qkv_proj(self.input_layernorm(hidden)), sizes)
        return self.queries(parts[0], rotation), parts[1], parts[2]

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.o_proj(attended)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def forward(
        self, hidden: Tensor, rotation: Rotation, position: Tensor, mask: Tensor, cache: tuple[Tensor, Tensor]
    ) -> Tensor:
        query, key, value = self.project(hidden, rotation)
        keys, values = self.inject(cache, key, value, rotation, position)
        return self.finish(hidden, ops.attention(query, keys, values, mask))


class Target(nn.Module):
    def __init__(self, settings: TargetSettings, taps: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.settings, self.taps, self.dtype = settings, taps, dtype
        self.rope = Rope(settings.head_size)
        self.layers = nn.ModuleList(TargetLayer(settings) for _ in range(settings.layers))
        self.norm = RMSNorm(settings.hidden_size, settings.norm_epsilon)

    def forward(
        self, embeddings: Tensor, position: Tensor, depth: Tensor, ancestors: Tensor, span: Tensor, caches: Caches
    ) -> tuple[Tensor, Tensor]:
        """One step over a prefill chunk, a chain or a tree.

        embeddings [B, S, H] are written to the cache rows from position [B]. A row stands at position +
        depth [B, S], and sees the cache and the rows that ancestors [B, S, S] marks, itself included.
        span is arange(W). Gives the final hidden states [B, S, H] and the taps [B, S, n * H].
        """
        rotation = self.rope(position[:, None] + depth, self.dtype)
        mask = _tree_mask(position, ancestors, span)
        hidden, outputs = embeddings, []
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, rotation, position, mask, caches[index])
            outputs.append(hidden)
        outputs[-1] = self.norm(hidden)  # drafters are trained on Transformers' normed last entry
        return outputs[-1], torch.cat([outputs[tap] for tap in self.taps], dim=-1)


def _tree_mask(position: Tensor, ancestors: Tensor, span: Tensor) -> Tensor:
    """[B, 1, S, W]: which cache rows each row of the step sees."""
    rows = ops.row_count(ancestors)
    offset = span[None, :] - position[:, None]
    related = ops.take_columns(ancestors, torch.clamp(torch.clamp(offset, min=0), max=rows - 1))
    return ((offset < 0)[:, None, :] | (related & (offset < rows)[:, None, :]))[:, None]
