"""The gate in torch."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import kernels_of


@dataclass(frozen=True)
class GateSpec:
    """An activation. With gate a up to `limit` and value b within ±`limit`, "clamped" is a·sigmoid(alpha·a)·(b + 1)."""

    activation: Literal["silu", "gelu", "sigmoid", "clamped"]
    alpha: float = 1.0
    limit: float = 0.0


def gated(spec: GateSpec, gate: Tensor, value: Tensor, fused: bool) -> Tensor:
    """Multiply the activated gate by the value. Both have one shape, of three or four axes, and any strides."""
    if fused:
        return kernels_of("gate").gated(spec, gate, value)
    if spec.activation == "clamped":
        gate = gate.clamp(max=spec.limit)
        return gate * (spec.alpha * gate).sigmoid() * (value.clamp(-spec.limit, spec.limit) + 1)
    if spec.activation == "gelu":
        return F.gelu(gate, approximate="tanh") * value
    return (F.silu(gate) if spec.activation == "silu" else gate.sigmoid()) * value
