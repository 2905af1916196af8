"""Gemma 4's vision tower, and the 12B's plain projection. In the target, a picture's rows see each other."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor, nn

from dflash_trt.base.validation import Foreign, checked
from dflash_trt.models.layers.decoder import RepeatedLayer
from dflash_trt.models.layers.norm import FixedNorm, RMSNorm
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.layers.vision import AxialRope, Dense, FusedDense, PositionTable, renamed, turned
from dflash_trt.models.layers.weighted import InFloat32
from dflash_trt.models.settings import HeadCount, HeadSize, LayerCount, Width
from dflash_trt.models.tower import Patches, TowerSettings, by_square, places_in
from dflash_trt.ops.attention.attention import all_to_all
from dflash_trt.text.chat.sight import Written
from dflash_trt.text.pictures import Grid, Tile

SMALLEST_BUDGET = 70  # of rows, that the processor takes
_PATHS = {"layers": "encoder.layers", "input_proj": "patch_embedder.input_proj", "table": ""}
_PATHS |= {"positions": "patch_embedder.position_embedding_table", "pooler": ""}
_PATHS |= {f"{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_PATHS |= {f"{name}_proj": f"self_attn.{name}_proj.linear" for name in "qkvo"}
_PATHS |= {f"{name}_proj": f"mlp.{name}_proj.linear" for name in ("gate", "up", "down")}


class _Rope(Foreign):
    rope_theta: PositiveFloat = 100.0


class _Vision(Foreign):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: LayerCount = 16
    num_attention_heads: HeadCount = 12
    num_key_value_heads: HeadCount = 12
    head_dim: HeadSize = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _Rope = _Rope()
    patch_size: Width = 16
    pooling_kernel_size: Width = 3
    position_embedding_size: Width = 10240
    use_clipped_linears: Literal[False] = False
    standardize: bool = False
    # Of the 12B.
    mm_embed_dim: Width = 3840
    mm_posemb_size: Width = 1120

    @model_validator(mode="after")
    def _shares_no_keys(self) -> "_Vision":
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("`num_key_value_heads` should be the same as `num_attention_heads`")
        return self


class _Text(Foreign):
    use_bidirectional_attention: str | None = None


class _Config(Foreign):
    vision_config: _Vision
    text_config: _Text
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882


class _Processor(Foreign):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class GemmaTower(TowerSettings):
    processor_class = "gemma4.Gemma4ImageProcessor"
    prefixes: ClassVar[tuple[str, ...]] = ("model.vision_tower.", "model.embed_vision.")
    placement_width = 2
    is_seen_whole: ClassVar[bool] = False  # in full layers too, and however short the window is

    markers: tuple[int, int]
    budget: Width  # of rows
    is_bidirectional: bool
    epsilon: float
    table_rows: Width  # for each axis
    rope_base: float
    standardizes: bool

    @classmethod
    def fields_from(cls, config: dict[str, Any], processor: dict[str, Any], source: str) -> dict[str, Any]:
        parsed = checked(_Config, config, source)
        vision = parsed.vision_config
        return {
            "image_token": parsed.image_token_id,
            "markers": (parsed.boi_token_id, parsed.eoi_token_id),
            "budget": checked(_Processor, processor, source).max_soft_tokens,
            "is_bidirectional": parsed.text_config.use_bidirectional_attention == "vision",
            "hidden_size": vision.hidden_size,
            "intermediate_size": vision.intermediate_size,
            "layers": vision.num_hidden_layers,
            "heads": vision.num_attention_heads,
            "head_size": vision.head_dim,
            "patch_size": vision.patch_size,
            "merge": vision.pooling_kernel_size,
            "epsilon": vision.rms_norm_eps,
            "table_rows": vision.position_embedding_size,
            "rope_base": vision.rope_parameters.rope_theta,
            "standardizes": vision.standardize,
        }

    def model(self) -> nn.Module:
        return GemmaVision(self)

    def stored_name(self, name: str) -> str:
        return self.prefixes[name.startswith("embedding_projection")] + renamed(name, _PATHS)

    @property
    def most_rows(self) -> int:
        return self.budget

    @property
    def rows_read_together(self) -> int:
        return self.budget if self.is_bidirectional else 0

    def written(self, width: int, height: int) -> Written:
        resize = sys.modules[self.image_processor.__module__].get_aspect_ratio_preserving_size
        sides = resize(height, width, self.patch_size, self.budget * self.merge**2, self.merge)
        return [self.markers[0], Grid(*(side // (self.patch_size * self.merge) for side in sides)), self.markers[1]]

    def probe(self, image: Any) -> Any:
        return self.processed(image, max_soft_tokens=SMALLEST_BUDGET)

    def patches(self, processed: Any) -> list[Patches]:
        places = processed["image_position_ids"][0]  # as x and y, and -1 in the padding
        grid = Grid(*((places.amax(0).flip(0) + 1) // self.merge).tolist())
        values = by_square(processed["pixel_values"][0, places[:, 0] >= 0], grid, self.merge)
        return [(values, places_in(grid, self.merge))]

    def placement(self, tiles: Sequence[Tile], rows: Tensor) -> Tensor:
        """Give how many rows before and after each row it sees, whatever else it would."""
        reach = rows.new_zeros(len(rows), 2)
        for tile in tiles:
            inside = (rows >= tile.start) & (rows < tile.end)
            reach[inside] = torch.stack([(rows - tile.start) * self.is_seen_whole, tile.end - 1 - rows], dim=1)[inside]
        return reach


class GemmaVisionLayer(RepeatedLayer):
    def __init__(self, settings: GemmaTower) -> None:
        super().__init__()
        size, inner, epsilon = settings.hidden_size, settings.intermediate_size, settings.epsilon
        self.heads, width = settings.heads, settings.heads * settings.head_size
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(size, epsilon), RMSNorm(size, epsilon)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(size, epsilon), RMSNorm(size, epsilon)
        self.qkv, self.o_proj = (
            FusedDense(size, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)),
            Dense(width, size),
        )
        self.q_norm, self.k_norm = RMSNorm(settings.head_size, epsilon), RMSNorm(settings.head_size, epsilon)
        self.v_norm = FixedNorm(settings.head_size, epsilon)
        self.gate_up, self.down_proj = FusedDense(size, {"gate_proj": inner, "up_proj": inner}), Dense(inner, size)

    def forward(self, hidden: Tensor, rotation: Rotation) -> Tensor:
        query, key, value = self.qkv(self.input_layernorm(hidden)).unflatten(2, (3 * self.heads, -1)).chunk(3, dim=2)
        query, key = (_turned_by_axis(heads, rotation) for heads in (self.q_norm(query), self.k_norm(key)))
        attended = self.o_proj(all_to_all(query, key, self.v_norm(value), 1.0).flatten(2))
        hidden = hidden + self.post_attention_layernorm(attended)
        gate, up = self.gate_up.parts(self.pre_feedforward_layernorm(hidden))
        return hidden + self.post_feedforward_layernorm(self.down_proj(F.gelu(gate, approximate="tanh") * up))


def _turned_by_axis(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each half of a head by one axis."""
    halves = zip(*(tensor.chunk(2, dim=-1) for tensor in (heads, *rotation)), strict=True)
    return torch.cat([turned(*half) for half in halves], dim=-1)


class Pooler(InFloat32):
    """The mean of each row's patches, in float32 since it overflows float16."""

    def __init__(self, settings: GemmaTower) -> None:
        super().__init__()
        self.standardizes = settings.standardizes
        if settings.standardizes:
            self.std_bias, self.std_scale = (nn.Parameter(torch.empty(settings.hidden_size)) for _ in range(2))

    def forward(self, hidden: Tensor) -> Tensor:
        pooled = hidden.float().mean(1) * hidden.shape[2] ** 0.5
        return (pooled - self.std_bias) * self.std_scale if self.standardizes else pooled


class GemmaVision(nn.Module):
    def __init__(self, settings: GemmaTower) -> None:
        super().__init__()
        size, self.table_rows = settings.hidden_size, settings.table_rows
        self.input_proj, self.positions = Dense(settings.patch_values, size), PositionTable(2, self.table_rows, size)
        self.rope = AxialRope(settings.head_size, settings.rope_base)
        self.layers = nn.ModuleList(GemmaVisionLayer(settings) for _ in range(settings.layers))
        self.pooler, self.norm = Pooler(settings), FixedNorm(size, settings.epsilon)
        self.embedding_projection = Dense(size, settings.output_size)

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        y, x = places.flatten(0, 1)[None, :, :2].unbind(2)
        hidden = self.input_proj(2 * patches.flatten(0, 1)[None] - 1)
        hidden = hidden + self.positions(x) + self.positions(y + self.table_rows)
        rotation = self.rope(torch.stack([x, y], dim=2))
        for layer in self.layers:
            hidden = layer(hidden, rotation)
        pooled = self.pooler(hidden.view(-1, patches.shape[1], hidden.shape[2]))
        return self.embedding_projection(self.norm(pooled).to(patches.dtype))


class UnifiedTower(GemmaTower):
    """The 12B's, which has no layers. Its own processor needs torchvision, and makes the same pixels as this one."""

    prefixes = ("model.embed_vision.",)
    is_seen_whole = True

    @classmethod
    def fields_from(cls, config: dict[str, Any], processor: dict[str, Any], source: str) -> dict[str, Any]:
        parsed = checked(_Config, config, source)
        sizes = {"hidden_size": parsed.vision_config.mm_embed_dim, "table_rows": parsed.vision_config.mm_posemb_size}
        is_causal = config["text_config"].get("use_bidirectional_attention", "vision") is None
        return super().fields_from(config, processor, source) | sizes | {"layers": 0, "is_bidirectional": not is_causal}

    def model(self) -> nn.Module:
        return UnifiedVision(self)

    def stored_name(self, name: str) -> str:
        paths = {"table": "", "embedding_projection": "multimodal_embedder.embedding_projection"}
        return self.prefixes[0] + renamed(name, paths)

    def for_transformers(self, processed: Any) -> dict[str, Tensor]:
        ((patches, places),) = self.patches(processed)
        squares = places[:, 0, :2].flip(1) // self.merge
        return {"pixel_values": self.whole_squares(patches)[None], "image_position_ids": squares[None]}

    def whole_squares(self, patches: Tensor) -> Tensor:
        """Join each row's patches [N, m, D] into one square of pixels in reading order, [N, m * D]."""
        by_line = patches.view(-1, self.merge, self.merge, self.patch_size, 3 * self.patch_size)
        return by_line.transpose(2, 3).flatten(1)


class UnifiedVision(nn.Module):
    def __init__(self, settings: UnifiedTower) -> None:
        super().__init__()
        self._settings, size, values = settings, settings.hidden_size, settings.merge**2 * settings.patch_values
        self.patch_ln1, self.patch_dense = nn.LayerNorm(values), Dense(values, size, bias=True)
        self.patch_ln2, self.pos_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.pos_embedding = PositionTable(settings.table_rows, 2, size)
        self.norm, self.embedding_projection = FixedNorm(size, settings.epsilon), Dense(size, settings.output_size)

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        y, x = places[:, 0, :2].div(self._settings.merge, rounding_mode="trunc").unbind(1)
        hidden = self.patch_ln2(self.patch_dense(self.patch_ln1(self._settings.whole_squares(patches))))
        hidden = self.pos_norm(hidden + self.pos_embedding(2 * x) + self.pos_embedding(2 * y + 1))
        return self.embedding_projection(self.norm(hidden))
