"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention and n-grams."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from dflash_trt.models.config import ROPE_FIELDS, ExpertsConfig, StackConfig
from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.delta_net import DeltaNet
from dflash_trt.models.layers.indexer import Indexer
from dflash_trt.models.layers.streams import Mixer, NgramLayer
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.models.settings import HeadCount, HeadSize, Width
from dflash_trt.models.state import GroupKeys
from dflash_trt.models.targets.base import Target
from dflash_trt.models.targets.qwen3_5 import GatedAttention, MultimodalRopeConfig, Qwen35, Qwen35Config
from dflash_trt.models.targets.qwen3_5_moe import Qwen35Moe, WithSharedExpert
from dflash_trt.ops.all_reduce.all_reduce import AllReduce
from dflash_trt.ops.attention.layout import Layout, sparse_layout
from dflash_trt.ops.streams.operation import StreamsProblem
from dflash_trt.ops.streams.streams import Streams
from dflash_trt.text.pictures import Tile

LayerType = Literal["linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"]


class TolerantRopeConfig(MultimodalRopeConfig):
    """It passes over unknown keys, and over numbers that its type does not use, as Transformers does."""

    model_config = ConfigDict(extra="ignore")

    def numbers(self) -> dict[str, float]:
        needed, optional = ROPE_FIELDS[self.rope_type]
        return {name: number for name, number in super().numbers().items() if name in (*needed, *optional)}


class Qwen4Config(Qwen35Config):
    """The defaults are those of Transformers, and not the released sizes."""

    refuses_unknown_fields = False  # no released config has been seen, and export checks against Transformers

    intermediate_size: Width = 12288
    num_key_value_heads: HeadCount = 2
    rope_scaling: TolerantRopeConfig | None = None
    rope_parameters: TolerantRopeConfig = TolerantRopeConfig.model_validate({})
    layer_types: list[LayerType] | None = None  # type: ignore[assignment]
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"  # type: ignore[assignment]
    hc_count: int = Field(4, ge=2, le=16)
    hc_lowrank: Width = 320
    indexer_n_heads: HeadCount = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: HeadSize = 256
    indexer_budget: PositiveInt = 2048
    indexer_compress_ratio: int = Field(4, ge=2, le=64)

    @model_validator(mode="after")
    def _indexer_fits(self) -> "Qwen4Config":
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("`indexer_compress_ratio` should divide `indexer_budget`")
        if int(self.head_dim * self.rotary_share()) > self.indexer_head_dim:
            raise ValueError("`indexer_head_dim` should be at least the part of a head that RoPE turns")
        return self


class Qwen4MoeConfig(ExpertsConfig, Qwen4Config):
    num_experts_per_tok: int = Field(10, ge=1)
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: bool = True
    indexer_n_heads: HeadCount = 4
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    ple_layer_ids: list[PositiveInt] = Field(default_factory=list, max_length=1)  # counted from 1
    ple_embed_dim: Width | None = None
    ple_conv_kernel_size: int = 4
    ple_embedding_dtype: str | None = None
    ngram_size: int = 3
    heads_per_ngram: int = 8
    ngram_vocab_size_base: int = 20_000_000
    make_ngram_vocab_size_divisible_by: int = 128

    @model_validator(mode="after")
    def _table_fits(self) -> "Qwen4MoeConfig":
        if self.ple_layer_ids and self.eos_token_id in (None, []):
            raise ValueError("`eos_token_id` should be given, since n-grams end at it")
        if max(self.ple_layer_ids, default=0) > self.num_hidden_layers:
            raise ValueError(f"`ple_layer_ids` should be within the {self.num_hidden_layers} layers")
        return self

    def table(self) -> dict[str, Any] | None:
        if not self.ple_layer_ids:
            return None
        return {
            "layer": self.ple_layer_ids[0] - 1,
            "longest": self.ngram_size,
            "heads_each": self.heads_per_ngram,
            "size": self.ple_embed_dim or self.hidden_size,
            "fewest_rows": self.ngram_vocab_size_base,
            "rows_multiple": self.make_ngram_vocab_size_divisible_by,
            "boundary_token": self.eos_token_id[0] if isinstance(self.eos_token_id, list) else self.eos_token_id,
            "filter_size": self.ple_conv_kernel_size,
            "stated_type": self.ple_embedding_dtype,
        }


class SparseAttention(GatedAttention):
    def __init__(self, settings: "Qwen4") -> None:
        super().__init__(settings, None)
        self.indexer = Indexer(settings, settings.index_heads, settings.groups)
        self.chosen_rows = self.indexer.spec.chosen_rows

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor], layout: Layout | None = None) -> Tensor:
        caches = self._caches(state)  # which come before the indexer's state
        layout = sparse_layout(step.layout(self.spec), self.indexer(x, step, state), step.span)
        return super().forward(x, step, iter(caches), layout)


class StreamsLayer(nn.Module):
    def __init__(self, settings: "Qwen4", index: int) -> None:
        super().__init__()
        sizes, ngrams = settings.stream_sizes, settings.ngrams
        self.ple = NgramLayer(settings, sizes, ngrams) if ngrams and ngrams.layer == index else None
        self.attn_hyper_connection, self.mlp_hyper_connection = Mixer(settings, sizes), Mixer(settings, sizes)
        self.self_attn: nn.Module = (
            DeltaNet(settings, settings.recurrent_state, settings.gates_by_sigmoid)
            if index in settings.recurrent_layers
            else SparseAttention(settings)
        )
        self.mlp, self.summed = settings.feed_forward(), AllReduce(settings.ranks)

    def forward(
        self, streams: Streams, looked_up: Tensor, step: Step, tensors: Iterator[Tensor]
    ) -> tuple[Tensor, Streams]:
        """Give attention's input [B, S, H], and the streams after the layer."""
        if self.ple:
            streams = self.ple(streams, looked_up, step, tensors)
        read, values, gates = self.attn_hyper_connection(streams)
        x, values, gates = self.mlp_hyper_connection(
            Streams(values, self.summed(self.self_attn(read, step, tensors)), gates)
        )
        return read, Streams(values, self.summed(self.mlp(x)), gates)


class StreamsTarget(Target):
    settings: "Qwen4"

    def _through_the_layers(
        self, embeddings: Tensor, step: Step, tensors: Iterator[Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        settings, size, tapped = self.settings, self.settings.hidden_size, dict[int, Tensor]()
        first_of_group = step.position[:, None] + step.depth - (settings.groups.ratio - 1)
        if step.placement is not None:
            first_of_group = first_of_group[:, :, None] + step.placement[:, :, 3:]
        step.group_rotation = self.rope(first_of_group, embeddings.dtype)
        streams = Streams(self._first_streams(embeddings))
        for index, layer in enumerate(self.layers):
            read, streams = layer(streams, embeddings[:, :, size:], step, tensors)
            if settings.tapped == "streams" and index in self.taps:
                tapped[index] = streams.settled().flatten(2)
            elif settings.tapped == "mean" and index in self.taps:
                tapped[index] = streams.settled().float().mean(2).to(embeddings.dtype)
            elif settings.tapped == "input" and index - 1 in self.taps:
                tapped[index - 1] = read
        hidden = self.norm(streams)[0]
        return hidden, {len(self.layers) - 1: hidden} | tapped

    def _first_streams(self, embeddings: Tensor) -> Tensor:
        return embeddings[:, :, None, : self.settings.hidden_size].expand(-1, -1, self.settings.streams, -1)


class Qwen4(Qwen35):
    architectures: ClassVar[dict[str, str]] = {
        "qwen4": "Qwen4ForConditionalGeneration",
        "qwen4_text": "Qwen4ForCausalLM",
    }
    config_class: ClassVar[type[StackConfig]] = Qwen4Config

    streams: int = Field(ge=2, le=16)
    mixing_rank: Width
    index_heads: HeadCount
    groups: GroupKeys
    gates_by_sigmoid: bool
    # A layer's tap is the input of the next layer's attention, or the streams' mean, or for the MTP head all of them.
    tapped: Literal["input", "mean", "streams"] = "input"

    @classmethod
    def fields_from(cls, config: Any) -> dict[str, Any]:
        ratio = config.indexer_compress_ratio
        return super().fields_from(config) | {
            "streams": config.hc_count,
            "mixing_rank": config.hc_lowrank,
            "index_heads": config.indexer_n_heads,
            "groups": {"ratio": ratio, "width": config.indexer_head_dim, "chosen": config.indexer_budget // ratio},
            "gates_by_sigmoid": config.output_gate_type == "sigmoid",
        }

    @property
    def stream_sizes(self) -> StreamsProblem:
        return StreamsProblem(self.streams, self.hidden_size, self.mixing_rank)

    @property
    def tap_size(self) -> int:
        return self.hidden_size * (self.streams if self.tapped == "streams" else 1)

    @property
    def placement_width(self) -> int:
        return 2 * super().placement_width

    def placement(self, tiles: Sequence[Tile], rows: Tensor) -> Tensor:
        """Give each row's own, and then that of the first row of the group that it would end."""
        return torch.cat(
            [super().placement(tiles, rows), super().placement(tiles, rows - self.groups.ratio + 1)], dim=1
        )

    def model(self, taps: tuple[int, ...]) -> Target:
        return StreamsTarget(self, taps)

    def layer(self, index: int) -> nn.Module:
        return StreamsLayer(self, index)

    def final_norm(self) -> nn.Module:
        return Mixer(self, self.stream_sizes, injects=False)

    def stored_name(self, name: str) -> str:
        is_final = name.startswith("norm.")
        return super().stored_name(name.replace("norm.", "hyper_connection_mixer.", 1) if is_final else name)


class Qwen4Moe(Qwen4, Qwen35Moe):
    architectures: ClassVar[dict[str, str]] = {
        "qwen4_moe": "Qwen4MoeForConditionalGeneration",
        "qwen4_moe_text": "Qwen4MoeForCausalLM",
        "qwen4_exp": "Qwen4ExpForConditionalGeneration",
        "qwen4_exp_text": "Qwen4ExpForCausalLM",
    }
    config_class: ClassVar[type[StackConfig]] = Qwen4MoeConfig

    table: NgramSettings | None
    shares_add_up: bool

    @classmethod
    def fields_from(cls, config: Any) -> dict[str, Any]:
        return super().fields_from(config) | {"table": config.table(), "shares_add_up": config.norm_topk_prob}

    @property
    def ngrams(self) -> NgramSettings | None:
        return self.table

    def feed_forward(self) -> nn.Module:
        mlp = WithSharedExpert(self)
        mlp.shares_add_up = self.shares_add_up
        return mlp
