"""DFlash2: convolutions along the block in every layer, and a selector that scores a candidate given its parent."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from dflash_trt.base.validation import Record
from dflash_trt.models.drafters.base import CandidateHead, DrafterSettings, Tables, parents_of, token_codes
from dflash_trt.models.drafters.config import DrafterConfig
from dflash_trt.models.layers.context_attention import ContextAttention
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.mlp import Mlp
from dflash_trt.ops.rows import DECODE_ROWS


class DFlash2Config(DrafterConfig):
    projector_type: Literal["dflash2", "dflash"] = "dflash2"
    conv_kernel_size: int = Field(ge=1, le=DECODE_ROWS)
    conv_group_size: int = Field(ge=1)
    selector_rank: int = Field(ge=1, le=1 << 14)
    selector_top_k: int = Field(ge=1, le=256)

    @model_validator(mode="after")
    def _sizes_fit(self) -> "DFlash2Config":
        if self.hidden_size % self.conv_group_size:
            raise ValueError(f"`conv_group_size` should divide the hidden size, {self.hidden_size}")
        if self.selector_top_k > self.vocab_size:
            raise ValueError("`selector_top_k` should be within the vocabulary's size")
        return self

    def drafter_fields(self) -> dict[str, Any]:
        sizes = {"kernel_size": self.conv_kernel_size, "group_size": self.conv_group_size}
        selector = self.model_dump(include={"selector_rank", "selector_top_k"})
        return super().drafter_fields() | {"dflash2": sizes | selector}


class Sizes(Record):
    kernel_size: int
    group_size: int
    selector_rank: int
    selector_top_k: int


class DFlash2(DrafterSettings):
    architectures = ("DFlash2DraftModel", "Qwen3DFlash2DraftModel")
    labels = ("dflash2",)
    config_class = DFlash2Config
    rank_key = "selector_rank"

    dflash2: Sizes

    @classmethod
    def new_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Add the released drafters' sizes to DFlash's config, with a smaller rank for a small target."""
        hidden = config["hidden_size"]
        sizes = {"conv_kernel_size": 2, "conv_group_size": math.gcd(hidden, 16), "selector_top_k": 16}
        sizes["selector_rank"] = min(256, hidden // 8)
        return config | {"architectures": [cls.architectures[0]], "dflash_config": config["dflash_config"] | sizes}

    def layer(self, index: int) -> nn.Module:
        return ConvolvedLayer(self, index)

    def candidate_head(self) -> CandidateHead:
        return Selector(self)


class DynamicConvolution(nn.Module):
    """A pair of causal convolutions along the block, one before a sub-layer and one after it."""

    def __init__(self, hidden_size: int, sizes: Sizes) -> None:
        super().__init__()
        self.kernel_size, self.groups = sizes.kernel_size, hidden_size // sizes.group_size
        self.base_kernel = nn.Parameter(torch.empty(2, self.kernel_size, hidden_size))
        self.kernel_projection = Linear(hidden_size, 2 * self.kernel_size * self.groups)

    def pass_through(self) -> None:
        """Set the weights so that the convolutions change nothing, which is where training starts."""
        self.kernel_projection.weight.zero_()
        self.base_kernel.zero_()[:, 0] = 1

    def forward(self, total: Tensor, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Convolve x [B, K, H] around `sublayer`, and add `total`. Each row shifts the kernels by group of channels."""
        base = self.base_kernel.view(2 * self.kernel_size, self.groups, -1)
        kernels = base + self.kernel_projection(x).unflatten(2, (-1, self.groups, 1))
        before, after = kernels.flatten(3).split([self.kernel_size] * 2, dim=2)
        return self._convolve(sublayer(self._convolve(x, before)), after, total)

    def _convolve(self, x: Tensor, kernel: Tensor, added: Tensor | None = None) -> Tensor:
        """Convolve x [B, K, H] with kernel [B, K, lags, H]."""
        total = kernel[:, :, 0] * x if added is None else added.addcmul(kernel[:, :, 0], x)
        for lag in range(1, self.kernel_size):
            if torch.compiler.is_exporting():
                earlier = F.pad(x.float(), (0, 0, lag, 0))[:, :-lag]  # not every backend pads half precision
                total = total + kernel[:, :, lag] * earlier.to(x.dtype)
            else:  # in one launch
                total[:, lag:].addcmul_(kernel[:, lag:, lag], x[:, :-lag])
        return total


class ConvolvedLayer(DecoderLayer):
    def __init__(self, settings: DFlash2, index: int) -> None:
        super().__init__(settings, ContextAttention(settings, settings.masks[index]), Mlp(settings))
        self.attention_conv = DynamicConvolution(settings.hidden_size, settings.dflash2)
        self.mlp_conv = DynamicConvolution(settings.hidden_size, settings.dflash2)

    def forward(self, hidden: Tensor, *context: Any) -> Tensor:
        hidden = self.attention_conv(hidden, self.input_layernorm(hidden), lambda x: self.self_attn(x, *context))
        return self.mlp_conv(hidden, self.post_attention_layernorm(hidden), self.mlp)


class Selector(CandidateHead):
    trains_body_alone = True  # since only what the body ranks high gets into the pool

    def __init__(self, settings: DFlash2) -> None:
        self._settings, self.pool_size = settings, settings.dflash2.selector_top_k

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        rank = self._settings.dflash2.selector_rank
        shapes = {
            "predecessor_codebook": (self._settings.vocab_size, rank),
            "successor_codebook": (self._settings.vocab_size, rank),
            "hidden_projection": (rank, self._settings.hidden_size),
        }
        return {name: (f"candidate_selector.{name}.weight", shape) for name, shape in shapes.items()}

    def scores(self, tables: Tables, hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor) -> Tensor:
        gate = hidden.float() @ tables["hidden_projection"].float().T
        gated = tables["predecessor_codebook"][parents_of(tokens, anchor)].float() * gate[:, :, None]
        affinity = gated @ tables["successor_codebook"][tokens].float().transpose(2, 3)
        return logits[:, :, None] + affinity

    def first_tables(self, embedding: Tensor, rng: torch.Generator) -> dict[str, Tensor]:
        rank, size = self._settings.dflash2.selector_rank, self._settings.hidden_size
        return {
            "predecessor_codebook": token_codes(embedding, rank, rng),
            "successor_codebook": torch.zeros(len(embedding), rank),
            "hidden_projection": torch.randn(rank, size, generator=rng) / size**0.5,
        }

    def bias(self, tables: Tables, hidden: Tensor, previous: Tensor, vocabulary: Tensor | slice) -> Tensor:
        gated = tables["predecessor_codebook"][previous] * (hidden.float() @ tables["hidden_projection"].T)
        return gated @ tables["successor_codebook"][vocabulary].T
