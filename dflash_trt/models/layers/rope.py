"""Rotary position embeddings."""

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import InFloat32, Source
from dflash_trt.models.settings import StackSettings

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [B, S, rotary size / 2]


class Rope(InFloat32):
    """The rotation of each position. Its weights follow from the config, and no checkpoint holds them."""

    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        self._settings = settings
        axes = (3,) if settings.rope_axes else ()  # each has the frequencies that it turns, and zeros for the others
        self.frequencies = nn.Parameter(torch.empty(*axes, settings.rotary_size // 2), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        """Give the rotation at positions [B, S], or [B, S, 3] if they have axes."""
        angles = positions.float()[..., None] * self.frequencies
        angles = angles.sum(2) if positions.dim() == 3 else angles
        if self._settings.rope["rope_type"] == "default" and not torch.compiler.is_exporting():  # whose scale is 1
            return angles.cos().to(dtype), angles.sin().to(dtype)
        return (angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({}, lambda: rope_weights(self._settings)[name.rpartition(".")[2]])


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
    if axes := settings.rope_axes:
        frequencies = frequencies * (torch.tensor(axes) == torch.arange(3)[:, None])
    return {"frequencies": frequencies.float(), "scale": torch.tensor([float(scale)])}
