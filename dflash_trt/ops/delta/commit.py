"""Applying the updates of the accepted rows to every recurrent layer, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.tree.layout import Path


def commit(spec: DeltaSpec, ssm_state: Tensor, conv_state: Tensor, path: Path, updates: Tensor) -> None:
    """Apply updates [B, S, layers * U] to ssm_state [layers, B, h, k, v] and conv_state [layers, B, tail_rows, C]."""
    is_padding = torch.arange(path.longest, device=updates.device) >= path.count[:, None]
    # A row of zeros neither decays the SSM state nor adds to it.
    accepted = path.take(updates).masked_fill_(is_padding[:, :, None], 0)
    by_layer = accepted.unflatten(2, (len(ssm_state), -1)).permute(2, 0, 1, 3)
    keys, corrections, log_decay, inputs = by_layer.split(spec.update_parts, dim=-1)
    _write_ssm_state(spec, ssm_state, keys, corrections, log_decay)
    _write_conv_state(spec, conv_state, inputs, path.count)


def _write_ssm_state(spec: DeltaSpec, ssm_state: Tensor, keys: Tensor, corrections: Tensor, log_decay: Tensor) -> None:
    """Decay the SSM state and add the rows' corrections. All tensors but the state are [layers, B, n, width]."""
    # Entry j is the decay over the rows from j on. So the old SSM state takes the first, and row j takes entry j + 1.
    decay = F.pad(log_decay, (0, 0, 0, 1)).flip(2).cumsum(2).flip(2).exp().mT
    ssm_state.mul_(decay[..., :1, None])
    weights = decay[..., 1:, None].unflatten(2, (spec.key_heads, -1))
    keys = keys.unflatten(3, (spec.key_heads, 1, -1)).permute(0, 1, 3, 4, 2, 5)
    corrections = corrections.unflatten(3, (spec.value_heads, -1)).transpose(2, 3)
    for layer in range(len(ssm_state)):  # one at a time, so that the products are added in place
        decayed_keys = (keys[layer] * weights[layer]).flatten(0, 2)
        ssm_state[layer].flatten(0, 1).baddbmm_(decayed_keys.mT, corrections[layer].flatten(0, 1))


def _write_conv_state(spec: DeltaSpec, conv_state: Tensor, inputs: Tensor, count: Tensor) -> None:
    """Keep the last rows of the conv state followed by the first count [B] of inputs [layers, B, n, C]."""
    kept = spec.tail_rows
    rows = (count[:, None] + torch.arange(kept, device=count.device))[None, :, :, None]
    from_state = conv_state.gather(2, rows.clamp(max=kept - 1).expand_as(conv_state))
    from_inputs = inputs.gather(2, (rows - kept).clamp(min=0).expand_as(conv_state))
    conv_state.copy_(torch.where(rows < kept, from_state, from_inputs))
