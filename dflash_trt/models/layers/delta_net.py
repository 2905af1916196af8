"""Gated DeltaNet: a layer that keeps one matrix for each head in place of a cache.

For each token, with a decay e^g and a strength β: S ← e^g S, u = β (v - Sᵀk), S ← S + k uᵀ, and the output is Sᵀq.
A step solves that for all rows of a tree at once. It only reads S, and hands each row's k, u and g to the commit.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.linear import ExactLinear, FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.weighted import Source, Weighted
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Recurrent, Stateful


class Lineage:
    """How the rows of a step descend from each other, in the forms that all recurrent layers need."""

    def __init__(self, depth: Tensor, ancestors: Tensor, tail_rows: int) -> None:
        depth, related = depth.float(), ancestors.float()
        # An exported graph must serve the longest step. Elsewhere the number of rows is known.
        rows = Recurrent.longest_step if torch.compiler.is_exporting() else depth.shape[1]
        blocks = [(depth / 2**level).floor() for level in range(max(1, (rows - 1).bit_length()) + 1)]
        same_block = [(block[:, None, :, None] == block[:, None, None]).float() for block in blocks]

        # Each is [B, 1, S, S]. Level n marks the pairs whose depths first differ, from the top, in bit n.
        self.ancestors = related[:, None]
        self.identity = self.ancestors * same_block[0]
        self.strict_ancestors = self.ancestors - self.identity
        self.levels = [coarse - fine for fine, coarse in pairwise(same_block)]
        self.recent_rows = _recent_rows(depth, related, tail_rows)


def _recent_rows(depth: Tensor, ancestors: Tensor, tail_rows: int) -> Tensor:
    """[B, S, tail_rows + 1]: each row's last inputs, its own last, as indices into all slots' tails and steps."""
    slots, rows = depth.shape
    lags = torch.arange(-tail_rows, 1, device=depth.device).float()
    wanted_depth = depth[:, :, None] + lags
    is_source = (wanted_depth[..., None] == depth[:, None, None]).float() * ancestors[:, :, None]
    in_step = (is_source * torch.arange(rows, device=depth.device).float()).sum(-1)
    in_slot = torch.where(wanted_depth < 0, wanted_depth, in_step).long() + tail_rows
    return in_slot + torch.arange(slots, device=depth.device)[:, None, None] * (tail_rows + rows)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, memory: Tensor, lineage: Lineage
) -> tuple[Tensor, Tensor]:
    """query and key [B, h, S, k], value [B, h, S, v], log_decay and strength [B, h, S], memory [B, h, k, v].

    Gives the outputs and the corrections u, each [B, h, S, v].
    """
    along_path = lineage.ancestors * log_decay[:, :, None]
    since_commit = along_path.sum(-1, keepdim=True).exp()
    # Summed afresh for each pair, because a difference of running sums loses its digits after one strong decay.
    since_ancestor = lineage.ancestors * (along_path @ lineage.strict_ancestors).exp()

    overlap = strength[..., None] * since_ancestor * (key @ key.mT)
    # Invert I + overlap in blocks that double. The shorter series (I - N)(I + N²)… blows up when keys repeat.
    inverse = lineage.identity - overlap * lineage.levels[0]
    for level in lineage.levels[1:]:
        inverse = inverse - inverse @ (overlap * level) @ inverse

    correction = inverse @ (strength[..., None] * (value - since_commit * (key @ memory)))
    output = since_commit * (query @ memory) + (since_ancestor * (query @ key.mT)) @ correction
    return output, correction


class Convolution(Weighted):
    """Over each channel's last few inputs, which in a tree are those of a row's ancestors."""

    def __init__(self, state: Recurrent) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.empty(state.tail_rows + 1, state.channels))

    def forward(self, inputs: Tensor, tail: Tensor, lineage: Lineage) -> Tensor:
        """inputs [B, S, C] follow the committed tail [B, tail_rows, C]."""
        recent = F.embedding(lineage.recent_rows, torch.cat([tail, inputs], dim=1).flatten(0, 1))
        return F.silu((recent * self.filters).sum(2))

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        rows, channels = shape
        return Source({name.replace("filters", "weight"): (channels, 1, rows)}, lambda stored: stored[:, 0].T)

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


class DeltaNet(Stateful, Weighted):
    """All between the projections is float32: a state in half precision drifts by percents over a long text."""

    state: Recurrent

    def __init__(self, settings: StackSettings, state: Recurrent) -> None:
        super().__init__()
        self.state, hidden, heads = state, settings.hidden_size, state.value_heads
        self.in_proj = FusedLinear(hidden, {"in_proj_qkv": state.channels, "in_proj_z": state.value_width})
        self.in_proj_a, self.in_proj_b = ExactLinear(hidden, heads), ExactLinear(hidden, heads)
        self.conv1d = Convolution(state)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self.norm = RMSNorm(state.value_size, settings.norm_epsilon)
        self.out_proj = Linear(state.value_width, hidden)

    def forward(self, x: Tensor, step: Step, tensors: Iterator[Tensor]) -> Tensor:
        state, memory, tail = self.state, next(tensors), next(tensors)
        lineage = step.shared(state, lambda: Lineage(step.depth, step.ancestors, state.tail_rows))
        inputs, gate = (part.float() for part in self.in_proj.parts(x))
        strength = self.in_proj_b(x).sigmoid()
        log_decay = -self.A_log.exp() * F.softplus(self.in_proj_a(x) + self.dt_bias)

        mixed = self.conv1d(inputs, tail, lineage)
        query, key, value = mixed.split([state.key_width, state.key_width, state.value_width], dim=-1)
        query, key = self._unit_heads(query) * state.key_size**-0.5, self._unit_heads(key)
        value = value.unflatten(2, (state.value_heads, state.value_size)).transpose(1, 2)
        output, correction = delta_rule(
            self._for_value_heads(query),
            self._for_value_heads(key),
            value,
            log_decay.mT,
            strength.mT,
            memory,
            lineage,
        )
        # In the order of `Recurrent.update_parts`.
        step.updates += [key.flatten(2), correction.transpose(1, 2).flatten(2), log_decay, inputs]
        gated = self.norm(output.transpose(1, 2)).flatten(2) * F.silu(gate)
        return self.out_proj(gated.to(x.dtype))

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def _unit_heads(self, x: Tensor) -> Tensor:
        """[B, S, key heads * k] -> [B, S, key heads, k], each head of length 1."""
        heads = x.unflatten(2, (self.state.key_heads, self.state.key_size))
        return heads * ((heads * heads).sum(-1, keepdim=True) + 1e-6).rsqrt()

    def _for_value_heads(self, x: Tensor) -> Tensor:
        """[B, S, key heads, k] -> [B, value heads, S, k]. Neighbouring value heads share a key head."""
        group = self.state.value_heads // self.state.key_heads
        return x.transpose(1, 2)[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)
