"""Rotary position embeddings."""

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import Source, Weighted
from dflash_trt.models.settings import StackSettings

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [B, S, rotary size / 2]


class Rope(Weighted):
    """Its weights follow from the config, and no checkpoint holds them."""

    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        self._settings = settings
        self.frequencies = nn.Parameter(torch.empty(settings.rotary_size // 2), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions.float()[:, :, None] * self.frequencies
        return (angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({}, lambda: rope_weights(self._settings)[name.rpartition(".")[2]])

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


def rope_weights(settings: StackSettings) -> dict[str, Tensor]:
    size, scaling = settings.rotary_size, dict(settings.rope)
    scaling.pop("partial_rotary_factor", None)
    base, turning_share = scaling.pop("rope_theta"), scaling.pop("turning_share", 1)
    frequencies, scale = 1.0 / base ** (torch.arange(0, size, 2).float() / size), 1.0
    if scaling["rope_type"] != "default":
        from transformers import Qwen3Config
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        # In the older spelling, which Transformers 4 and 5 both read.
        positions = settings.max_positions
        config = Qwen3Config(head_dim=size, max_position_embeddings=positions, rope_theta=base, rope_scaling=scaling)
        frequencies, scale = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, device=torch.device("cpu"))
    frequencies[int(turning_share * size) // 2 :] = 0  # those pairs of values stand still
    return {"frequencies": frequencies.float(), "scale": torch.tensor([float(scale)])}
