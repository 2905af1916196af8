"""Applying the updates of the accepted rows to every recurrent layer, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.tree.layout import Path


def commit(spec: DeltaSpec, memory: Tensor, tail: Tensor, path: Path, updates: Tensor) -> None:
    """To memory [layers, B, h, k, v] and tail [layers, B, tail_rows, C], from updates [B, S, layers * U]."""
    is_padding = torch.arange(path.longest, device=updates.device) >= path.count[:, None]
    # A row of zeros neither decays the memory nor adds to it.
    accepted = path.take(updates).masked_fill_(is_padding[:, :, None], 0)
    by_layer = accepted.unflatten(2, (len(memory), -1)).permute(2, 0, 1, 3)
    keys, corrections, log_decay, inputs = by_layer.split(spec.update_parts, dim=-1)
    _write_memory(spec, memory, keys, corrections, log_decay)
    _write_tail(spec, tail, inputs, path.count)


def _write_memory(spec: DeltaSpec, memory: Tensor, keys: Tensor, corrections: Tensor, log_decay: Tensor) -> None:
    """All but the first are [layers, B, n, width]."""
    # Entry j is the decay over the rows from j on. So the old memory takes the first, and row j takes entry j + 1.
    decay = F.pad(log_decay, (0, 0, 0, 1)).flip(2).cumsum(2).flip(2).exp().mT
    memory.mul_(decay[..., :1, None])
    weights = decay[..., 1:, None].unflatten(2, (spec.key_heads, -1))
    keys = keys.unflatten(3, (spec.key_heads, 1, -1)).permute(0, 1, 3, 4, 2, 5)
    corrections = corrections.unflatten(3, (spec.value_heads, -1)).transpose(2, 3)
    for layer in range(len(memory)):  # one at a time, so that the products are added in place
        decayed_keys = (keys[layer] * weights[layer]).flatten(0, 2)
        memory[layer].flatten(0, 1).baddbmm_(decayed_keys.mT, corrections[layer].flatten(0, 1))


def _write_tail(spec: DeltaSpec, tail: Tensor, inputs: Tensor, count: Tensor) -> None:
    """Keep the last rows of the tail followed by the first count [B] of inputs [layers, B, n, C]."""
    kept = spec.tail_rows
    rows = (count[:, None] + torch.arange(kept, device=count.device))[None, :, :, None]
    from_tail = tail.gather(2, rows.clamp(max=kept - 1).expand_as(tail))
    from_inputs = inputs.gather(2, (rows - kept).clamp(min=0).expand_as(tail))
    tail.copy_(torch.where(rows < kept, from_tail, from_inputs))
