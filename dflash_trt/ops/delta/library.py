"""Long steps by `fla-core`, which has no trees. Rounds stay with our kernel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.delta import launches
from dflash_trt.ops.delta.delta import conv_state_update, rates
from dflash_trt.ops.delta.spec import Ancestry, DeltaSpec, DeltaWeights
from dflash_trt.ops.rows import LONGEST_ROUND

FLA = "fla-core"


def delta_step(
    spec: DeltaSpec,
    weights: DeltaWeights,
    inputs: Tensor,
    gates: Tensor,
    state: Sequence[Tensor],
    ancestry: Ancestry,
    place: Tensor | None = None,
) -> Sequence[Tensor]:
    """Run a step as `delta.delta_step` does, with the library if it is longer than a round."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if inputs.shape[1] <= LONGEST_ROUND:
        return launches.delta_step(spec, weights, inputs, gates, state, ancestry, place)
    (ssm_state, conv_state), is_real = state, ancestry.depth >= 0
    by_channel, filters = torch.cat([conv_state.to(inputs.dtype), inputs], dim=1).mT, weights.filters.T[:, None]
    mixed = F.silu(F.conv1d(by_channel, filters.to(inputs.dtype), groups=spec.channels)).mT
    query, key, value = mixed.split(spec.channel_parts, dim=-1)
    # Padding has no strength and no decay, so it leaves the SSM state as it is.
    log_decay, strength = (part * is_real[:, :, None] for part in rates(weights, gates))
    outputs, new_ssm_state = chunk_gated_delta_rule(
        q=query.unflatten(2, (spec.key_heads, -1)),
        k=key.unflatten(2, (spec.key_heads, -1)),
        v=value.unflatten(2, (spec.value_heads, -1)),
        g=log_decay,
        beta=strength.to(inputs.dtype),
        initial_state=ssm_state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    ssm_state.copy_(new_ssm_state)
    return outputs.flatten(2).float(), conv_state_update(spec, inputs, is_real.sum(1))
