"""The layers that vision towers share. Their hidden states are [1, P, W], for the P patches of one tile."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models.layers.decoder import RepeatedLayer
from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.layers.weighted import InFloat32, Source, Weighted
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.attention.attention import all_to_all


class Dense(Linear):
    """A tower's matrix. Quantised releases leave these as they are, and so do we."""

    may_be_quantised = False


class FusedDense(FusedLinear, Dense):
    pass


class PatchProjection(Dense):
    """A convolution whose stride is its kernel, which is one matrix on each patch."""

    def __init__(self, kernel: tuple[int, ...], outputs: int) -> None:
        super().__init__(torch.Size(kernel).numel(), outputs, bias=True)
        self._kernel = kernel

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({name: (shape[0], *self._kernel) if len(shape) > 1 else shape}, lambda stored: stored.view(shape))


class PositionTable(Weighted):
    """Learned embeddings of places, which the checkpoint holds in that shape."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.table, self._shape = nn.Parameter(torch.empty(torch.Size(shape[:-1]).numel(), shape[-1])), shape

    def forward(self, numbers: Tensor) -> Tensor:
        return F.embedding(numbers, self.table)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({name: self._shape}, lambda stored: stored.view(shape))


class AxialRope(InFloat32):
    """RoPE in which each of a picture's two axes turns half of a head's values."""

    def __init__(self, head_size: int, base: float) -> None:
        super().__init__()
        self.frequencies, self._base = nn.Parameter(torch.empty(head_size // 4)), base

    def forward(self, places: Tensor) -> Rotation:
        """Give cos and sin [1, P, 1, 2 * frequencies] for places [1, P, 2], the first axis's angles first."""
        angles = (places.float()[..., None] * self.frequencies).flatten(2)[:, :, None]
        return angles.cos(), angles.sin()

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({}, lambda: 1.0 / self._base ** (torch.arange(shape[0]).float() / shape[0]))


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to whole heads [1, P, heads, d] in float32. Value j is paired with value j + d / 2."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class EncoderLayer(RepeatedLayer):
    """The layer of SigLIP and of Qwen's tower. `projections` name the checkpoint's queries, keys and values."""

    def __init__(self, settings: TowerSettings, epsilon: float, projections: tuple[str, ...]) -> None:
        super().__init__()
        size, inner, self.heads = settings.hidden_size, settings.intermediate_size, settings.heads
        self.norm1, self.norm2 = nn.LayerNorm(size, epsilon), nn.LayerNorm(size, epsilon)
        self.qkv = FusedDense(size, dict.fromkeys(projections, 3 * size // len(projections)), bias=True)
        self.proj = Dense(size, size, bias=True)
        self.fc1, self.fc2 = Dense(size, inner, bias=True), Dense(inner, size, bias=True)

    def forward(self, hidden: Tensor, rotation: Rotation | None = None) -> Tensor:
        query, key, value = self.qkv(self.norm1(hidden)).unflatten(2, (3 * self.heads, -1)).chunk(3, dim=2)
        if rotation:
            query, key = turned(query, *rotation), turned(key, *rotation)
        hidden = hidden + self.proj(all_to_all(query, key, value, query.shape[3] ** -0.5).flatten(2))
        return hidden + self.fc2(F.gelu(self.fc1(self.norm2(hidden)), approximate="tanh"))


def renamed(name: str, paths: dict[str, str]) -> str:
    """Replace each part of a weight's path by the checkpoint's."""
    return ".".join(filter(None, (paths.get(part, part) for part in name.split("."))))
