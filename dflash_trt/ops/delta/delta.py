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
from dflash_trt.ops.delta.spec import UNIT_EPSILON, DeltaSpec, DeltaWeights, Descent
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Path, chain_layout, take_rows

CHUNK_ROWS = 64  # of a long step, that are solved together


def delta_step(
    spec: DeltaSpec,
    weights: DeltaWeights,
    inputs: Tensor,
    gates: Tensor,
    state: Sequence[Tensor],
    descent: Descent,
    place: Tensor | None = None,
) -> Sequence[Tensor]:
    """inputs [B, S, C] and gates [B, S, 2h] follow the state, which is memory [B, h, k, v] and tail [B, tail_rows, C].

    Gives the outputs [B, S, h * v] and an update [B, S, U] for each row. Past `LONGEST_ROUND` rows the memory is
    written in place, and the updates are those of `update_of_the_tail`. A round writes its own into `place`, if given.
    """
    memory, tail = state
    if torch.compiler.is_exporting():
        return _onnx_node(
            spec, [*state, inputs, gates, *vars(weights).values(), descent.depth, descent.bits, descent.ancestors]
        )
    if inputs.shape[1] <= LONGEST_ROUND:
        output, updates = _solved(spec, weights, inputs, gates, memory, tail, descent)
        return output, updates if place is None else place.copy_(updates)

    outputs, tail, count = [], tail.clone(), (descent.depth >= 0).sum(1)
    for start in range(0, inputs.shape[1], CHUNK_ROWS):
        own_inputs, own_gates = inputs[:, start : start + CHUNK_ROWS], gates[:, start : start + CHUNK_ROWS]
        slots, rows, _ = own_inputs.shape
        chain = Descent(*chain_layout(slots, rows, inputs.device))
        output, updates = _solved(spec, weights, own_inputs, own_gates, memory, tail, chain)
        commit(spec, memory[None], tail[None], Path((count - start).clamp(0, rows), rows), updates)
        outputs.append(output)
    return torch.cat(outputs, dim=1), update_of_the_tail(spec, inputs, count)


def update_of_the_tail(spec: DeltaSpec, inputs: Tensor, count: Tensor) -> Tensor:
    """[B, tail_rows, U], from the last of the first count [B] rows. Committing them changes only the tail."""
    rows = (count - spec.tail_rows).clamp(min=0)[:, None] + torch.arange(spec.tail_rows, device=count.device)
    return F.pad(take_rows(inputs, rows).float(), (sum(spec.update_parts[:3]), 0))


def rates(weights: DeltaWeights, gates: Tensor) -> tuple[Tensor, Tensor]:
    """g and β, each [B, S, h]."""
    for_decay, for_strength = gates.chunk(2, dim=-1)
    return -weights.log_rate.exp() * F.softplus(for_decay + weights.rate_bias), for_strength.sigmoid()


def _solved(
    spec: DeltaSpec,
    weights: DeltaWeights,
    inputs: Tensor,
    gates: Tensor,
    memory: Tensor,
    tail: Tensor,
    descent: Descent,
) -> tuple[Tensor, Tensor]:
    inputs, lineage = inputs.float(), _lineage(descent, spec.tail_rows)
    recent = F.embedding(lineage.recent_rows, torch.cat([tail, inputs], dim=1).flatten(0, 1))
    query, key, value = F.silu((recent * weights.filters).sum(2)).split(spec.channel_parts, dim=-1)
    query, key = _unit_heads(spec, query) * spec.key_size**-0.5, _unit_heads(spec, key)
    value = value.unflatten(2, (spec.value_heads, -1)).transpose(1, 2)
    log_decay, strength = rates(weights, gates)

    shared = [x.transpose(1, 2).repeat_interleave(spec.value_heads // spec.key_heads, dim=1) for x in (query, key)]
    output, correction = delta_rule(shared[0], shared[1], value, log_decay.mT, strength.mT, memory, lineage)
    updates = torch.cat([key.flatten(2), correction.transpose(1, 2).flatten(2), log_decay, inputs], dim=-1)
    return output.transpose(1, 2).flatten(2), updates


def _unit_heads(spec: DeltaSpec, x: Tensor) -> Tensor:
    """[B, S, key heads * k] -> [B, S, key heads, k], each head of length 1."""
    heads = x.unflatten(2, (spec.key_heads, spec.key_size))
    return heads * ((heads * heads).sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()


@lru_cache(maxsize=1)  # every layer of a step asks for the same
def _lineage(descent: Descent, tail_rows: int) -> "Lineage":
    return Lineage(descent.depth, descent.ancestors, tail_rows)


class Lineage:
    """A `Descent` in the forms that the solve needs."""

    def __init__(self, depth: Tensor, ancestors: Tensor, tail_rows: int) -> None:
        depth, related = depth.float(), ancestors.float()
        rows = depth.shape[1]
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


def _onnx_node(spec: DeltaSpec, inputs: list[Tensor]) -> Sequence[Tensor]:
    slots, rows, _ = inputs[2].shape
    shapes = [(slots, rows, spec.channel_parts[2]), (slots, rows, sum(spec.update_parts))]
    return torch.onnx.ops.symbolic_multi_out(
        "dflash::Delta", inputs, asdict(spec), dtypes=[torch.float32] * 2, shapes=shapes, version=1
    )
