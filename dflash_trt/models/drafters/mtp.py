"""A checkpoint's own multi-token prediction head: one more of the target's layers, which drafts a token a pass.

Its row i joins the target's tap i with the embedding of token i + 1, and predicts token i + 2. It gives a tap of its
own, from which the next pass goes on. So its graph is like a target's.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import SerializeAsAny, field_validator
from torch import Tensor

from dflash_trt.base.errors import SettingError
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.context_attention import LayerMask
from dflash_trt.models.layers.linear import FineLinear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.streams import StreamNorm
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.targets import FAMILIES
from dflash_trt.models.targets.base import Target, TargetSettings
from dflash_trt.models.targets.qwen3_5 import Qwen35
from dflash_trt.models.targets.qwen4 import Qwen4, StreamsTarget
from dflash_trt.ops.streams.streams import Streams

MTP = "mtp"  # its kind, its name for --draft, and the first part of its tensors' names
DEEPEST = 7


class Mtp(DrafterSettings):
    architectures: ClassVar[tuple[str, ...]] = ("MtpModel",)

    like: SerializeAsAny[TargetSettings]  # a target of that one layer

    @field_validator("like", mode="before")
    @classmethod
    def _as_settings_of_its_family(cls, value: Any) -> Any:
        family = FAMILIES.get(str(value.get("family"))) if isinstance(value, dict) else None
        return family.model_validate(value) if family else value

    @classmethod
    def of(cls, target: TargetSettings) -> "Mtp":
        if not isinstance(target, Qwen35):
            raise SettingError("Only Qwen3.5, Qwen3-Next and later Qwens have an MTP head. Give --draft a drafter.")
        changes = {"layers": 1, "recurrent_layers": (), "table": None, "tapped": "streams"}
        like = target.model_copy(update={name: value for name, value in changes.items() if hasattr(target, name)})
        return cls(
            **like.model_dump(include=set(StackSettings.model_fields)),
            kind=MTP,
            like=like,
            block_size=DEEPEST + 1,
            mask_token_id=0,
            taps=(target.layers - 1,),
            masks=(LayerMask(causal=True, window=None),),
        )

    def with_window(self, window: int | None, target_positions: int) -> DrafterSettings:
        if window and isinstance(self.like, Qwen4):
            raise SettingError("Qwen4's MTP head chooses the rows that it reads. Leave out --draft-window.")
        return super().with_window(window, target_positions)

    @property
    def usual_window(self) -> int:
        """None, since it was trained with its target, at every length."""
        return 0

    @property
    def tap_width(self) -> int:
        return self.like.tap_size

    @property
    def input_size(self) -> int:
        return self.hidden_size + self.tap_width

    def model(self) -> Target:
        like = self.like.model_copy(update={"windows": (self.masks[0].window,)})
        return StreamsMtpHead(like) if isinstance(like, Qwen4) else MtpHead(like)

    def stored_name(self, name: str) -> str:
        return f"{MTP}.{self.like.stored_name(name).removeprefix('model.')}"


def _norm(settings: StackSettings) -> RMSNorm:
    return RMSNorm(settings.hidden_size, settings.norm_epsilon, settings.norm_offset)


class MtpHead(Target):
    def __init__(self, settings: TargetSettings) -> None:
        super().__init__(settings, taps=(0,))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = _norm(settings), _norm(settings)
        self.fc = FineLinear(2 * settings.hidden_size, settings.hidden_size)

    def _through_the_layers(
        self, embeddings: Tensor, step: Step, tensors: Iterator[Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        embedding, tap = embeddings.chunk(2, dim=2)
        joined = torch.cat([self.pre_fc_norm_embedding(embedding), self.pre_fc_norm_hidden(tap)], dim=2)
        return super()._through_the_layers(self.fc(joined), step, tensors)


class StreamsMtpHead(StreamsTarget):
    def __init__(self, settings: Qwen4) -> None:
        super().__init__(settings, taps=(0,))
        size = settings.hidden_size
        self.pre_fc_norm_embedding = _norm(settings)
        self.pre_fc_norm_hidden = StreamNorm(settings, settings.stream_sizes)
        self.fc_embedding, self.fc_hidden = FineLinear(size, size), FineLinear(size, size)

    def _first_streams(self, embeddings: Tensor) -> Tensor:
        embedding, taps = embeddings.split([self.settings.hidden_size, self.settings.tap_size], dim=2)
        normalised, _ = self.pre_fc_norm_hidden.of(Streams(taps.unflatten(2, (self.settings.streams, -1))))
        by_stream = self.fc_hidden(normalised.flatten(1, 2)).view_as(normalised)
        return by_stream + self.fc_embedding(self.pre_fc_norm_embedding(embedding))[:, :, None]
