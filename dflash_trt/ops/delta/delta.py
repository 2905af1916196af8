"""The gated delta rule in torch. All of it is float32: a state in half precision drifts by percents over a long text.

For each token, with a decay e^g and a strength β: S ← e^g S, u = β (v - Sᵀk), S ← S + k uᵀ, and the output is Sᵀq.
A round solves that for all rows of a tree at once. It only reads S, and hands each row's k, u and g to the commit.
A longer step is a part of a prompt, in which every row is accepted, so it writes S itself.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.delta.commit import commit
from dflash_trt.ops.delta.spec import UNIT_EPSILON, Ancestry, DeltaSpec, DeltaWeights
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Path, chain_layout, take_rows

CHUNK_ROWS = 64  # of a long step, that are solved together


def delta_step(
    spec: DeltaSpec,
    weights: DeltaWeights,
    inputs: Tensor,
    gates: Tensor,
    state: Sequence[Tensor],
    ancestry: Ancestry,
    place: Tensor | None = None,
) -> Sequence[Tensor]:
    """Run inputs [B, S, C] and gates [B, S, 2h] after ssm_state [B, h, k, v] and conv_state [B, tail_rows, C].

    Gives the outputs [B, S, h * v] and an update [B, S, U] for each row. Past `LONGEST_ROUND` rows the SSM state is
    written in place, and the updates are those of `conv_state_update`. A round writes its own into `place`, if given.
    """
    ssm_state, conv_state = state
    if torch.compiler.is_exporting():
        layout = ancestry.depth, ancestry.bits, ancestry.ancestors
        return _onnx_node(spec, [*state, inputs, gates, *vars(weights).values(), *layout])
    if inputs.shape[1] <= LONGEST_ROUND:
        output, updates = _solved(spec, weights, inputs, gates, state, ancestry)
        return output, updates if place is None else place.copy_(updates)

    outputs, conv_state, count = [], conv_state.clone(), (ancestry.depth >= 0).sum(1)
    for start in range(0, inputs.shape[1], CHUNK_ROWS):
        chunk_inputs, chunk_gates = inputs[:, start : start + CHUNK_ROWS], gates[:, start : start + CHUNK_ROWS]
        slots, rows, _ = chunk_inputs.shape
        chain = Ancestry(*chain_layout(slots, rows, inputs.device))
        output, updates = _solved(spec, weights, chunk_inputs, chunk_gates, (ssm_state, conv_state), chain)
        commit(spec, ssm_state[None], conv_state[None], Path((count - start).clamp(0, rows), rows), updates)
        outputs.append(output)
    return torch.cat(outputs, dim=1), conv_state_update(spec, inputs, count)


def conv_state_update(spec: DeltaSpec, inputs: Tensor, count: Tensor) -> Tensor:
    """Give updates [B, tail_rows, U] that change only the conv state, from the last of the first count [B] rows."""
    rows = (count - spec.tail_rows).clamp(min=0)[:, None] + torch.arange(spec.tail_rows, device=count.device)
    return F.pad(take_rows(inputs, rows).float(), (sum(spec.update_parts[:3]), 0))


def rates(weights: DeltaWeights, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Give the logarithm of the decay, g, and the strength, β, each [B, S, h]."""
    for_decay, for_strength = gates.chunk(2, dim=-1)
    return -weights.log_rate.exp() * F.softplus(for_decay + weights.rate_bias), for_strength.sigmoid()


def _solved(
    spec: DeltaSpec, weights: DeltaWeights, inputs: Tensor, gates: Tensor, state: Sequence[Tensor], ancestry: Ancestry
) -> tuple[Tensor, Tensor]:
    ssm_state, conv_state = state
    inputs, lineage = inputs.float(), _lineage(ancestry, spec.tail_rows)
    recent = F.embedding(lineage.recent_rows, torch.cat([conv_state, inputs], dim=1).flatten(0, 1))
    query, key, value = F.silu((recent * weights.filters).sum(2)).split(spec.channel_parts, dim=-1)
    query, key = _unit_heads(spec, query) * spec.key_size**-0.5, _unit_heads(spec, key)
    value = value.unflatten(2, (spec.value_heads, -1)).transpose(1, 2)
    log_decay, strength = rates(weights, gates)

    shared = [x.transpose(1, 2).repeat_interleave(spec.value_heads // spec.key_heads, dim=1) for x in (query, key)]
    output, correction = delta_rule(shared[0], shared[1], value, log_decay.mT, strength.mT, ssm_state, lineage)
    updates = torch.cat([key.flatten(2), correction.transpose(1, 2).flatten(2), log_decay, inputs], dim=-1)
    return output.transpose(1, 2).flatten(2), updates


def _unit_heads(spec: DeltaSpec, x: Tensor) -> Tensor:
    """Split [B, S, key heads * k] into heads [B, S, key heads, k], each scaled to length 1."""
    heads = x.unflatten(2, (spec.key_heads, spec.key_size))
    return heads * ((heads * heads).sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()


class Lineage:
    """An `Ancestry` in the forms that the solve needs."""

    def __init__(self, ancestry: Ancestry, tail_rows: int) -> None:
        depth, related = ancestry.depth.float(), ancestry.ancestors.float()
        rows = depth.shape[1]
        blocks = [(depth / 2**level).floor() for level in range(max(1, (rows - 1).bit_length()) + 1)]
        same_block = [(block[:, None, :, None] == block[:, None, None]).float() for block in blocks]

        # Each is [B, 1, S, S]. Level n marks the pairs whose depths first differ, from the top, in bit n.
        self.ancestors = related[:, None]
        self.identity = self.ancestors * same_block[0]
        self.strict_ancestors = self.ancestors - self.identity
        self.levels = [coarse - fine for fine, coarse in pairwise(same_block)]
        self.recent_rows = _recent_rows(depth, related, tail_rows)


_lineage = lru_cache(maxsize=1)(Lineage)  # every layer of a step asks for the same


def _recent_rows(depth: Tensor, ancestors: Tensor, tail_rows: int) -> Tensor:
    """Index each row's last inputs, its own last, among all slots' tails and steps, as [B, S, tail_rows + 1]."""
    slots, rows = depth.shape
    lags = torch.arange(-tail_rows, 1, device=depth.device).float()
    wanted_depth = depth[:, :, None] + lags
    is_source = (wanted_depth[..., None] == depth[:, None, None]).float() * ancestors[:, :, None]
    in_step = (is_source * torch.arange(rows, device=depth.device).float()).sum(-1)
    in_slot = torch.where(wanted_depth < 0, wanted_depth, in_step).long() + tail_rows
    return in_slot + torch.arange(slots, device=depth.device)[:, None, None] * (tail_rows + rows)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, ssm_state: Tensor, lineage: Lineage
) -> tuple[Tensor, Tensor]:
    """Solve the rule for all of a step's rows, and give the outputs and the corrections u, each [B, h, S, v].

    query and key are [B, h, S, k], value [B, h, S, v], log_decay and strength [B, h, S], and ssm_state [B, h, k, v].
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

    correction = inverse @ (strength[..., None] * (value - since_commit * (key @ ssm_state)))
    output = since_commit * (query @ ssm_state) + (since_ancestor * (query @ key.mT)) @ correction
    return output, correction


def _onnx_node(spec: DeltaSpec, inputs: list[Tensor]) -> Sequence[Tensor]:
    slots, rows, _ = inputs[2].shape
    shapes = [(slots, rows, spec.channel_parts[2]), (slots, rows, sum(spec.update_parts))]
    return torch.onnx.ops.symbolic_multi_out(
        "dflash::Delta", inputs, asdict(spec), dtypes=[torch.float32] * 2, shapes=shapes, version=1
    )
