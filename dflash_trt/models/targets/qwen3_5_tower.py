"""The vision tower of Qwen3.5 and all later Qwens, and the three axes of RoPE that a picture gives the target."""

import math
import sys
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from dflash_trt.base.validation import Foreign, checked
from dflash_trt.models.layers.vision import AxialRope, Dense, EncoderLayer, PatchProjection, PositionTable, renamed
from dflash_trt.models.settings import HeadCount, LayerCount, Width
from dflash_trt.models.tower import Patches, TowerSettings, places_in
from dflash_trt.text.chat.sight import Written
from dflash_trt.text.pictures import Grid, Tile

MOST_ROWS = 2560  # of a picture. 1080p takes 2,040, and the tower's time grows with their square
_PATHS = {"layers": "blocks", "qkv": "attn.qkv", "proj": "attn.proj", "fc1": "mlp.linear_fc1", "fc2": "mlp.linear_fc2"}
_PATHS |= {"patch_embed": "patch_embed.proj", "table": "weight", "norm": "merger.norm"}
_PATHS |= {"merge1": "merger.linear_fc1", "merge2": "merger.linear_fc2"}


class _Rope(Foreign):
    rope_theta: PositiveFloat = 10000.0


class _Vision(Foreign):
    depth: LayerCount = 27
    hidden_size: Width = 1152
    intermediate_size: Width = 4304
    num_heads: HeadCount = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Width = 16
    spatial_merge_size: Width = 2
    temporal_patch_size: Width = 2
    num_position_embeddings: Width = 2304
    deepstack_visual_indexes: list[int] = Field(default_factory=list, max_length=0)
    rope_parameters: _Rope = _Rope()


class _Config(Foreign):
    vision_config: _Vision
    image_token_id: NonNegativeInt = 248056
    vision_start_token_id: NonNegativeInt = 248053
    vision_end_token_id: NonNegativeInt = 248054


class QwenTower(TowerSettings):
    processor_class = "qwen2_vl.Qwen2VLImageProcessor"
    prefixes = ("model.visual.",)
    placement_width = 3

    markers: tuple[int, int]
    frames: Width  # that a patch has. A picture is the same in each
    table_side: Width
    rope_base: float

    @classmethod
    def fields_from(cls, config: dict[str, Any], processor: dict[str, Any], source: str) -> dict[str, Any]:
        parsed = checked(_Config, config, source)
        vision = parsed.vision_config
        return {
            "image_token": parsed.image_token_id,
            "markers": (parsed.vision_start_token_id, parsed.vision_end_token_id),
            "hidden_size": vision.hidden_size,
            "intermediate_size": vision.intermediate_size,
            "layers": vision.depth,
            "heads": vision.num_heads,
            "head_size": vision.hidden_size // vision.num_heads,
            "patch_size": vision.patch_size,
            "merge": vision.spatial_merge_size,
            "frames": vision.temporal_patch_size,
            "table_side": math.isqrt(vision.num_position_embeddings),
            "rope_base": vision.rope_parameters.rope_theta,
        }

    def model(self) -> nn.Module:
        return QwenVision(self)

    def stored_name(self, name: str) -> str:
        return self.prefixes[0] + renamed(name, _PATHS)

    @property
    def most_rows(self) -> int:
        return MOST_ROWS

    @property
    def patch_values(self) -> int:
        return self.frames * super().patch_values

    @property
    def template_markers(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.markers[:1], self.markers[1:]

    @property
    def _areas(self) -> dict[str, int]:
        """The fewest and the most pixels, which the processor calls edges."""
        size, most = self.image_processor.size, MOST_ROWS * (self.patch_size * self.merge) ** 2
        return {"shortest_edge": min(size["shortest_edge"], most // 2), "longest_edge": min(size["longest_edge"], most)}

    def written(self, width: int, height: int) -> Written:
        side, resize = self.patch_size * self.merge, sys.modules[self.image_processor.__module__].smart_resize
        height, width = resize(height, width, side, *self._areas.values())
        return [Grid(height // side, width // side)]

    def processed(self, image: Any, **changes: Any) -> Any:
        return super().processed(image, size=self._areas)

    def patches(self, processed: Any) -> list[Patches]:
        grid = Grid(*(processed["image_grid_thw"][0, 1:] // self.merge).tolist())
        return [(processed["pixel_values"].unflatten(0, (-1, self.merge**2)), places_in(grid, self.merge))]

    def placement(self, tiles: Sequence[Tile], rows: Tensor) -> Tensor:
        """Give each row's positions in time, height and width, less the row's own number."""
        shifts, offset = rows.new_zeros(len(rows), 3), 0
        for tile in tiles:
            number, inside = rows - tile.start, (rows >= tile.start) & (rows < tile.end)
            axes = torch.stack([0 * number, number // tile.grid.width, number % tile.grid.width], dim=1)
            shifts[inside] = (offset + axes - number[:, None])[inside]
            offset += self.offset([tile])
            shifts[rows >= tile.end] = offset
        return shifts

    def offset(self, tiles: Sequence[Tile]) -> int:
        """Text goes on after a picture's longer side, and not after all its rows."""
        return sum(max(tile.grid) - (tile.end - tile.start) for tile in tiles)


class QwenVision(nn.Module):
    def __init__(self, settings: QwenTower) -> None:
        super().__init__()
        size, side, merged = settings.hidden_size, settings.patch_size, settings.hidden_size * settings.merge**2
        self.table_side, self.merged_size = settings.table_side, merged
        self.patch_embed = PatchProjection((3, settings.frames, side, side), size)
        self.pos_embed = PositionTable(settings.table_side**2, size)
        self.rope = AxialRope(settings.head_size, settings.rope_base)
        self.layers = nn.ModuleList(EncoderLayer(settings, 1e-6, ("qkv",)) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(size, 1e-6)
        self.merge1, self.merge2 = Dense(merged, merged, bias=True), Dense(merged, settings.output_size, bias=True)

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        places, sides = places.flatten(0, 1)[None].chunk(2, dim=2)
        hidden = self.patch_embed(patches.flatten(0, 1)[None])
        hidden, rotation = hidden + self._interpolated(places, sides).to(hidden.dtype), self.rope(places)
        for layer in self.layers:
            hidden = layer(hidden, rotation)
        return self.merge2(F.gelu(self.merge1(self.norm(hidden).view(-1, self.merged_size))))

    def _interpolated(self, places: Tensor, sides: Tensor) -> Tensor:
        """Stretch the square table over the picture, corner to corner, and read it at places [1, P, 2]."""
        last = self.table_side - 1
        exact = places.float() * last / (sides - 1).clamp(min=1).float()
        beyond = exact - exact.floor()
        neighbours = [(exact.long(), 1 - beyond), ((exact.long() + 1).clamp(max=last), beyond)]
        corners = [
            self.pos_embed(rows[..., 0] * self.table_side + columns[..., 1]) * (down[..., :1] * across[..., 1:])
            for (rows, down), (columns, across) in product(neighbours, neighbours)
        ]
        return corners[0] + corners[1] + corners[2] + corners[3]
