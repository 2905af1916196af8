"""DSpine: a causal block, in which after every layer each row gets a gated message from the row before it.

A row's code is a projection of its hidden state, and the anchor's comes from a codebook. Candidates are scored as if
the last message had come from the code of their parent's token.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from dflash_trt.base.validation import Foreign, Record
from dflash_trt.models.drafters.base import CandidateHead, DrafterSettings, Tables, parents_of
from dflash_trt.models.drafters.config import DrafterConfig
from dflash_trt.models.layers.linear import FineLinear
from dflash_trt.models.layers.weighted import Source

_STEM = "selected_prefix_bridge."
ROWS_AT_ONCE = 8192  # of the vocabulary, as the tables are worked out


class _Bridge(Foreign):
    code_size: int = Field(ge=1, le=1 << 14)
    rank: int = Field(ge=1, le=1 << 14)
    eps: PositiveFloat = 1e-6


class _Candidates(Foreign):
    head_topk: int | None = Field(default=None, ge=1, le=256)


class DSpineConfig(DrafterConfig):
    selected_prefix_code_bridge: _Bridge
    code_bridge_second_pass: _Candidates = _Candidates()
    selected_prefix_last_write_refine: _Candidates = _Candidates()
    selected_prefix_feature_layers: list[int] | None = None
    selected_prefix_decode_mode: Any = None
    # No released drafter has other values, each of which changes the computation.
    is_causal: Literal[True] | None = True
    causal: Literal[True] | None = None
    draft_block_causal: Literal[True] = True
    selected_prefix_terminal: Literal[False]
    selected_prefix_terminal_residual_rank: Literal[0] = 0
    selected_prefix_feature_writes: Literal[True] = True
    selected_prefix_feature_write_mode: Literal["independent"]
    selected_prefix_feature_next_token_rows: Literal[False] = False
    selected_prefix_feature_reliability: Literal[False] = False

    @model_validator(mode="after")
    def _is_as_released(self) -> "DSpineConfig":
        every_layer = list(range(1, self.num_hidden_layers + 1))
        if sorted(self.selected_prefix_feature_layers or every_layer) != every_layer:
            raise ValueError("`selected_prefix_feature_layers` should list every layer")
        if len(self._candidates) != 1 or max(self._candidates) > self.vocab_size:
            raise ValueError("`head_topk` should be stated, within the vocabulary, and the same in both places")
        scales = self.input_embedding_scale, self.output_multiplier, self.final_logit_softcapping
        if scales != (1, 1, 0) or self.drafts_from_anchor():
            raise ValueError("DSpine should neither scale its embeddings or logits, nor draft from the anchor's row")
        return self

    @property
    def _candidates(self) -> set[int]:
        places = self.code_bridge_second_pass, self.selected_prefix_last_write_refine
        return {place.head_topk for place in places if place.head_topk}

    def drafter_fields(self) -> dict[str, Any]:
        bridge = self.selected_prefix_code_bridge
        sizes = {"code_size": bridge.code_size, "rank": bridge.rank, "epsilon": bridge.eps}
        return super().drafter_fields() | {"dspine": sizes | {"candidates": max(self._candidates)}}


class Sizes(Record):
    code_size: int
    rank: int  # of a message
    epsilon: float
    candidates: int


class DSpine(DrafterSettings):
    architectures = ("DSpineDraftModel",)
    config_class = DSpineConfig

    dspine: Sizes

    @classmethod
    def claims(cls, values: dict[str, Any]) -> bool:
        return super().claims(values) or "selected_prefix_code_bridge" in values

    @property
    def input_size(self) -> int:
        return self.hidden_size + 2 * self.dspine.rank

    @property
    def output_size(self) -> int:
        return 2 * self.hidden_size + 2 * self.dspine.rank + 1

    def constants(self) -> dict[str, tuple[tuple[int, ...], int]]:
        versions = ["draft_block_causal", "last_write_refine", f"{_STEM}independent_write", f"{_STEM}terminal_disabled"]
        ones: dict[str, tuple[tuple[int, ...], int]] = {f"{name}_version": ((), 1) for name in versions}
        return ones | {f"{_STEM}out.weight": ((self.dspine.code_size, self.dspine.rank), 0)}

    def bridge(self) -> nn.Module:
        return Bridge(self)

    def candidate_head(self) -> CandidateHead:
        return Transitions(self)


class _Stored(FineLinear):
    """A matrix of the bridge. With `layers`, the checkpoint has it as one of a stack of so many."""

    def __init__(self, inputs: int, outputs: int, name: str, layer: int = 0, layers: int = 0) -> None:
        super().__init__(inputs, outputs)
        self._name, self._layer, self._layers = _STEM + name, layer, layers

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        if not self._layers:
            return Source({self._name: shape})
        return Source({self._name: (self._layers, *shape)}, lambda stack: stack[self._layer])


class _Projections(FineLinear):
    """What a code adds to its own row's gate and to the next row's, and the message that it sends."""

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        rank = shape[0] // 3
        if name.endswith("bias"):
            return Source({f"{_STEM}gate.bias": (rank,)}, lambda bias: torch.cat([bias, bias.new_zeros(2 * rank)]))
        return Source({f"{_STEM}{part}.weight": (rank, shape[1]) for part in ("gate", "predecessor_gate", "prev")})


def _message(own_gate: Tensor, sent: Tensor) -> Tensor:
    """Give the message [..., r] from a row's own part of its gate, and what the row before has sent [..., 2r]."""
    gate, content = sent.chunk(2, dim=-1)
    return (own_gate + gate).sigmoid() * content


def _mean_square(x: Tensor) -> Tensor:
    return (x * x).mean(-1, keepdim=True)


class Bridge(nn.Module):
    def __init__(self, settings: DSpine) -> None:
        super().__init__()
        size, sizes, layers = settings.hidden_size, settings.dspine, settings.layers
        self._sizes, self._hidden_size, self._norm_epsilon = sizes, size, settings.norm_epsilon
        early = [_Stored(size, sizes.code_size, "early_read_weights", index, layers - 1) for index in range(layers - 1)]
        self.reads = nn.ModuleList([*early, _Stored(size, sizes.code_size, "read_weight")])
        self.writes = nn.ModuleList(
            _Stored(sizes.rank, size, "feature_write_weights", index, layers) for index in range(layers)
        )
        self.projections = _Projections(sizes.code_size, 3 * sizes.rank, bias=True)

    def forward(self, block: Tensor, layers: Sequence[Callable[[Tensor], Tensor]], norm: nn.Module) -> Tensor:
        """Run the layers on a block [B, K, H + 2r], whose rows end with what the anchor sends.

        Each row's final hidden state is followed by what `Transitions` needs to replace its last message.
        """
        size, rank, epsilon, dtype = self._hidden_size, self._sizes.rank, self._sizes.epsilon, block.dtype
        hidden, from_the_anchor = block[:, :, :size], block[:, :1, size:]
        is_drafted = (torch.arange(block.shape[1], device=block.device) > 0).float()[:, None]
        for layer, read, write in zip(layers, self.reads, self.writes, strict=True):
            stream = layer(hidden).float()
            scale = _mean_square(stream).sqrt()
            code = read((stream / (scale + epsilon)).to(dtype)).float()
            code = code / (_mean_square(code).sqrt() + epsilon * self._sizes.code_size**-0.5)
            own_gate, sent = self.projections(code.to(dtype)).split([rank, 2 * rank], dim=2)
            message = _message(own_gate, torch.cat([from_the_anchor, from_the_anchor, sent[:, 1:-1]], dim=1))
            hidden = (stream + scale * is_drafted * write(message)).to(dtype)
        divisor = (_mean_square(hidden.float()) + self._norm_epsilon).sqrt()
        unit, gain = (hidden / divisor).to(dtype), (scale / divisor).to(dtype)
        return torch.cat([norm(hidden), unit, own_gate, message, gain], dim=2)


class Transitions(CandidateHead):
    """Another last message changes a logit by a product of rank r, so the output head is not read again."""

    def __init__(self, settings: DSpine) -> None:
        self._settings, self.pool_size = settings, settings.dspine.candidates

    def stored_tables(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        settings, size, rank = self._settings, self._settings.dspine.code_size, self._settings.dspine.rank
        return {
            "codebook": (f"{_STEM}codebook", (settings.vocab_size, size)),
            "gate": (f"{_STEM}predecessor_gate.weight", (rank, size)),
            "content": (f"{_STEM}prev.weight", (rank, size)),
            "writes": (f"{_STEM}feature_write_weights", (settings.layers, settings.hidden_size, rank)),
            "norm": ("norm.weight", (settings.hidden_size,)),
        }

    def tables_from(self, stored: dict[str, Tensor], head: Callable[[], Tensor]) -> dict[str, Tensor]:
        def product(rows: Tensor, matrix: Tensor) -> Tensor:
            return torch.cat([part.float() @ matrix for part in rows.split(ROWS_AT_ONCE)])

        sending = torch.cat([stored["gate"], stored["content"]]).float().T * self._settings.dspine.code_size**0.5
        write = stored["writes"][-1].float()
        return {
            "sent": product(stored["codebook"], sending),
            "received": product(head(), stored["norm"].float()[:, None] * write),
            "last_write": write.T.contiguous(),
        }

    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        vocab_size, size, rank = self._settings.vocab_size, self._settings.hidden_size, self._settings.dspine.rank
        return {"sent": (vocab_size, 2 * rank), "received": (vocab_size, rank), "last_write": (rank, size)}

    def for_the_anchor(self, tables: Tables, anchor: Tensor) -> Tensor:
        return tables["sent"][anchor]

    def scores(self, tables: Tables, hidden: Tensor, logits: Tensor, tokens: Tensor, anchor: Tensor) -> Tensor:
        size, rank = self._settings.hidden_size, self._settings.dspine.rank
        _, unit, own_gate, message, gain = hidden.float()[:, :, None].split([size, size, rank, rank, 1], dim=3)
        change = gain * (_message(own_gate, tables["sent"][parents_of(tokens, anchor)]) - message)  # [B, D, P, r]
        changed = logits[:, :, None] + change @ tables["received"][tokens].float().mT
        growth = _mean_square(unit + change @ tables["last_write"].float()) - _mean_square(unit)
        return changed * (1 + growth).rsqrt()
