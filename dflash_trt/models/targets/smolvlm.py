"""SmolVLM: a Llama behind SigLIP. A picture is cut into square tiles, and a last tile shows all of it."""

from itertools import product
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from dflash_trt.base.validation import Foreign, checked
from dflash_trt.models.layers.vision import Dense, EncoderLayer, PatchProjection, PositionTable, renamed
from dflash_trt.models.settings import HeadCount, LayerCount, Width
from dflash_trt.models.targets.llama import Llama, LlamaConfig
from dflash_trt.models.tower import Patches, TowerSettings, by_square, places_in
from dflash_trt.text.chat.sight import Written
from dflash_trt.text.pictures import Grid

_AROUND = "<fake_token_around_image>"
_PATHS = {"layers": "encoder.layers", "norm1": "layer_norm1", "norm2": "layer_norm2", "proj": "self_attn.out_proj"}
_PATHS |= {f"{name}_proj": f"self_attn.{name}_proj" for name in "qkv"} | {"fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_PATHS |= {f"{name}_embedding": f"embeddings.{name}_embedding" for name in ("patch", "position")}
_PATHS |= {"table": "weight", "connector": "modality_projection.proj"}


class _Vision(Foreign):
    hidden_size: Width = 1152
    intermediate_size: Width = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: HeadCount = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    image_size: Width = 224
    patch_size: Width = 32


class _Config(Foreign):
    vision_config: _Vision
    image_token_id: NonNegativeInt = 128257
    scale_factor: Width = 2


class SiglipTower(TowerSettings):
    processor_class = "idefics3.Idefics3ImageProcessor"
    prefixes = ("model.vision_model.", "model.connector.")

    tile_side: Width  # in patches
    epsilon: float

    @classmethod
    def fields_from(cls, config: dict[str, Any], processor: dict[str, Any], source: str) -> dict[str, Any]:
        parsed = checked(_Config, config, source)
        vision = parsed.vision_config
        return {
            "image_token": parsed.image_token_id,
            "hidden_size": vision.hidden_size,
            "intermediate_size": vision.intermediate_size,
            "layers": vision.num_hidden_layers,
            "heads": vision.num_attention_heads,
            "head_size": vision.hidden_size // vision.num_attention_heads,
            "patch_size": vision.patch_size,
            "merge": parsed.scale_factor,
            "tile_side": vision.image_size // vision.patch_size,
            "epsilon": vision.layer_norm_eps,
        }

    def model(self) -> nn.Module:
        return Siglip(self)

    def stored_name(self, name: str) -> str:
        return self.prefixes[name.startswith("connector")] + renamed(name, _PATHS)

    @property
    def _grid(self) -> Grid:
        return Grid(self.tile_side // self.merge, self.tile_side // self.merge)

    @property
    def most_rows(self) -> int:
        return self._grid.height * self._grid.width

    def written(self, width: int, height: int) -> Written:
        _, rows, columns = self.image_processor.get_number_of_image_patches(height, width, {})
        parts: list[str | Grid] = []
        for row, column in product(range(1, rows + 1), range(1, columns + 1)):
            parts += ["\n" * (column == 1 < row) + f"{_AROUND}<row_{row}_col_{column}>", self._grid]
        return [*parts, "\n\n" * bool(parts) + f"{_AROUND}<global-img>", self._grid, _AROUND]

    def probe(self, image: Any) -> Any:
        return self.processed(image, do_image_splitting=False)

    def patches(self, processed: Any) -> list[Patches]:
        side, size = self.tile_side, self.patch_size
        tiles = processed["pixel_values"][0].view(-1, 3, side, size, side, size).permute(0, 2, 4, 1, 3, 5)
        places = places_in(self._grid, self.merge)
        return [(by_square(tile.reshape(side * side, -1), self._grid, self.merge), places) for tile in tiles]


class Siglip(nn.Module):
    def __init__(self, settings: SiglipTower) -> None:
        super().__init__()
        size, side, self.tile_side = settings.hidden_size, settings.patch_size, settings.tile_side
        self.patch_embedding = PatchProjection((3, side, side), size)
        self.position_embedding = PositionTable(settings.tile_side**2, size)
        projections = ("q_proj", "k_proj", "v_proj")
        self.layers = nn.ModuleList(
            EncoderLayer(settings, settings.epsilon, projections) for _ in range(settings.layers)
        )
        self.post_layernorm = nn.LayerNorm(size, settings.epsilon)
        self.connector = Dense(size * settings.merge**2, settings.output_size)

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        positions = self.position_embedding(places[..., 0] * self.tile_side + places[..., 1])
        hidden = (self.patch_embedding(patches) + positions).flatten(0, 1)[None]
        for layer in self.layers:
            hidden = layer(hidden)
        return self.connector(self.post_layernorm(hidden).view(-1, self.connector.in_features))


class SmolVlmConfig(LlamaConfig):
    ignored = (*LlamaConfig.ignored, "_flash_attn_2_enabled")


class SmolVlm(Llama):
    architectures: ClassVar[dict[str, str]] = {"idefics3": "Idefics3ForConditionalGeneration"}
    config_class = SmolVlmConfig
    tower_class = SiglipTower
    unused_prefixes = SiglipTower.prefixes

    tower: SiglipTower | None = None
