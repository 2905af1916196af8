"""The usual decoder layer: a norm and attention, then a norm and a feed-forward block, each added to the stream."""

from typing import Any

from torch import Tensor, nn

from dflash_trt.models.layers.experts import RoutedMlp
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.settings import StackSettings
from dflash_trt.ops.all_reduce.all_reduce import AllReduce


class RepeatedLayer(nn.Module):
    """A layer that takes hidden states first and gives new ones. Export traces only one of those that are alike."""


class DecoderLayer(RepeatedLayer):
    def __init__(self, settings: StackSettings, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(settings.hidden_size, settings.norm_epsilon, settings.norm_offset)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(settings.hidden_size, settings.norm_epsilon, settings.norm_offset)
        self.mlp = mlp
        self.summed = AllReduce(settings.ranks)

    def forward(self, hidden: Tensor, *context: Any) -> Tensor:
        """Run the layer on hidden [B, S, H]. The `context` is for the attention."""
        return self.finish(hidden, self.summed(self.self_attn(self.input_layernorm(hidden), *context)))

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        normed, hidden = self.post_attention_layernorm.of_sum(hidden, attended)
        if isinstance(self.mlp, Mlp | RoutedMlp) and self.summed.ranks == 1:
            return self.mlp.added_to(hidden, normed)
        return hidden + self.summed(self.mlp(normed))


class SandwichLayer(DecoderLayer):
    """A decoder layer with a norm after attention and after the feed-forward block too, as in Gemma."""

    def __init__(self, settings: StackSettings, attention: nn.Module, mlp: nn.Module, later_epsilon: float) -> None:
        super().__init__(settings, attention, mlp)
        size, offset = settings.hidden_size, settings.norm_offset
        self.post_attention_layernorm = RMSNorm(size, later_epsilon, offset)
        self.pre_feedforward_layernorm = RMSNorm(size, settings.norm_epsilon, offset)
        self.post_feedforward_layernorm = RMSNorm(size, later_epsilon, offset)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.post_attention_layernorm(attended)
        return hidden + self.post_feedforward_layernorm(self.feed_forward(hidden))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.summed(self.mlp(self.pre_feedforward_layernorm(hidden)))
