"""The streams' work in torch. Streams are [B, S, n, H]."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import kernels_of
from dflash_trt.quant.packed import Packed


@dataclass(frozen=True)
class Streams:
    """The streams, with a block's result that is still to be added to them. The next norm does that on its way."""

    values: Tensor
    result: Tensor | None = None  # [B, S, H]
    gates: Tensor | None = None  # [B, S, n]. Stream j gains 2 sigmoid(gate j / n) times the result

    def settled(self) -> Tensor:
        if self.result is None or self.gates is None:
            return self.values
        gains = 2 * (self.gates.float() / self.gates.shape[2]).sigmoid()
        return (self.values + gains[..., None] * self.result[:, :, None]).to(self.values.dtype)


def normed(streams: Streams, weight: Tensor, epsilon: float, fused: bool) -> tuple[Tensor, Tensor]:
    """Give each stream normalised by itself, with its part of weight [n * H], and the streams as they are by then."""
    if fused:
        return kernels_of("streams").normed(streams, weight, epsilon)
    values = streams.settled()
    wide = values.float()
    unit = wide * torch.rsqrt((wide * wide).mean(3, keepdim=True) + epsilon)
    return (unit * weight.view(values.shape[2], -1)).to(values.dtype), values


def mix(normalised: Tensor, projected: Tensor, up: Tensor | Packed, fused: bool) -> Tensor:
    """Give the streams' gated mean [B, S, H]. The gates follow from projected [B, S, rank] through up [n * H, rank]."""
    if fused:
        return kernels_of("streams").mix(normalised, projected, up)
    weight = up.expanded(projected.dtype) if isinstance(up, Packed) else up
    gates = F.linear(F.silu(projected / normalised.shape[2]), weight).sigmoid()
    return (gates.view_as(normalised).float() * normalised).mean(2).to(normalised.dtype)
