"""Gated residual streams, which replace the one stream and its norms, and the n-grams that are added to them."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.delta_net import Convolution
from dflash_trt.models.layers.linear import FineLinear, FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import History, Stateful
from dflash_trt.ops.operation import TORCH, TunedLayer
from dflash_trt.ops.streams import streams as operations
from dflash_trt.ops.streams.operation import StreamsProblem
from dflash_trt.ops.streams.streams import Streams
from dflash_trt.ops.tree.layout import take_recent


class StreamNorm(RMSNorm):
    """A norm for each stream."""

    def __init__(self, settings: StackSettings, sizes: StreamsProblem) -> None:
        super().__init__(sizes.count * sizes.size, settings.norm_epsilon, settings.norm_offset)
        self._sizes = sizes

    @property
    def problem(self) -> StreamsProblem:  # type: ignore[override]
        return self._sizes

    def of(self, streams: Streams) -> tuple[Tensor, Tensor]:
        """Give the normalised streams [B, S, n, H], and the streams with all that has been added to them."""
        return operations.normed(streams, self.weight, self.epsilon, self.candidate != TORCH)


class DownProjection(FusedLinear, FineLinear):
    pass


class UpProjection(FineLinear):
    @property
    def problem(self) -> None:
        """The mixer's kernel reads it as it is stored, so no library may reorder it."""


class Mixer(TunedLayer):
    """What a block reads of the streams. If it `injects`, it also says how much each of them gains of the result."""

    def __init__(self, settings: StackSettings, sizes: StreamsProblem, injects: bool = True) -> None:
        super().__init__()
        self._sizes, width = sizes, sizes.count * sizes.size
        self.hc_norm = StreamNorm(settings, sizes)
        outputs = {"input_mix_weight_down": sizes.rank} | ({"block_inject_weight": sizes.count} if injects else {})
        self.down_proj, self.input_mix_weight_up = DownProjection(width, outputs), UpProjection(sizes.rank, width)

    @property
    def problem(self) -> StreamsProblem:
        return self._sizes

    def forward(self, streams: Streams) -> tuple[Tensor, Tensor, Tensor]:
        """Give the block's input [B, S, H], the settled streams, and their gates [B, S, n] for the block's result."""
        normalised, values = self.hc_norm.of(streams)
        projected, *gates = self.down_proj.parts(normalised.flatten(2))
        up: Any = self.input_mix_weight_up
        x = operations.mix(normalised, projected, up.packed or up.weight, self.candidate != TORCH)
        return x, values, next(iter(gates), projected)


class NgramLayer(Stateful):
    """Adds a token's rows of the table to each stream as far as they suit it, and a convolution over those."""

    state: History

    def __init__(self, settings: StackSettings, sizes: StreamsProblem, ngrams: NgramSettings) -> None:
        super().__init__()
        width, self._stride = sizes.count * sizes.size, ngrams.longest
        self.state = History(length=(ngrams.filter_size - 1) * self._stride, width=width)
        self.key_proj, self.value_proj = Linear(ngrams.size, width), Linear(ngrams.size, sizes.size)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(settings, sizes) for _ in range(3))
        self.conv1d = Convolution(ngrams.filter_size, [width])

    def forward(self, streams: Streams, looked_up: Tensor, step: Step, tensors: Iterator[Tensor]) -> Streams:
        query, values = self.norm_query.of(streams)
        key, _ = self.norm_key.of(Streams(self.key_proj(looked_up).view_as(values)))
        fit = (key.float() * query).sum(3, keepdim=True) * values.shape[3] ** -0.5
        share = (fit.abs().clamp(min=1e-6).sqrt() * fit.sign()).sigmoid()
        added = (share * self.value_proj(looked_up)[:, :, None]).to(values.dtype)

        inputs, filters = self.norm_conv.of(Streams(added))[0].flatten(2), self.conv1d.filters
        step.note(self.state, inputs)
        recent = take_recent(next(tensors), inputs, step.lineage.rows_back(len(filters), self._stride))
        convolved = F.silu((recent * filters).sum(2)).view_as(values)
        return Streams((values + added + convolved).to(values.dtype))
