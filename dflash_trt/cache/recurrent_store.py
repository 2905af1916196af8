"""The memory behind recurrent layers. A commit replays the accepted rows, so no row needs a state of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.models.state import Recurrent
from dflash_trt.ops.tree.layout import Path


class RecurrentStore:
    """All of a model's recurrent layers: memory [layers, slots, h, k, v] and tail [layers, slots, rows, C]."""

    def __init__(self, state: Recurrent, layers: int, slots: int, device: torch.device) -> None:
        self.state = state
        self.memory = torch.zeros(layers, slots, state.value_heads, state.key_size, state.value_size, device=device)
        self.tail = torch.zeros(layers, slots, state.tail_rows, state.channels, device=device)
        self.by_layer = list(zip(self.memory, self.tail, strict=True))

    def commit(self, slots: slice, path: Path, updates: Tensor) -> None:
        """updates [B, S, U] are those of the last step, and are used up."""
        is_padding = torch.arange(path.longest, device=updates.device) >= path.count[:, None]
        # A row of zeros neither decays the memory nor adds to it.
        accepted = path.take(updates).masked_fill_(is_padding[:, :, None], 0)
        by_layer = accepted.unflatten(2, (len(self.memory), -1)).permute(2, 0, 1, 3)
        keys, corrections, log_decay, inputs = by_layer.split(self.state.update_parts, dim=-1)
        self._write_memory(self.memory[:, slots], keys, corrections, log_decay)
        self._write_tail(self.tail[:, slots], inputs, path.count)

    def _write_memory(self, memory: Tensor, keys: Tensor, corrections: Tensor, log_decay: Tensor) -> None:
        """All but the first are [layers, B, n, width]."""
        state = self.state
        # Entry j is the decay over the rows from j on. So the old memory takes the first, and row j takes entry j + 1.
        decay = F.pad(log_decay, (0, 0, 0, 1)).flip(2).cumsum(2).flip(2).exp().mT
        memory.mul_(decay[..., :1, None])
        weights = decay[..., 1:, None].unflatten(2, (state.key_heads, -1))
        keys = keys.unflatten(3, (state.key_heads, 1, -1)).permute(0, 1, 3, 4, 2, 5)
        corrections = corrections.unflatten(3, (state.value_heads, -1)).transpose(2, 3)
        for layer in range(len(memory)):  # one at a time, so that the products are added in place
            decayed_keys = (keys[layer] * weights[layer]).flatten(0, 2)
            memory[layer].flatten(0, 1).baddbmm_(decayed_keys.mT, corrections[layer].flatten(0, 1))

    def _write_tail(self, tail: Tensor, inputs: Tensor, count: Tensor) -> None:
        """Keep the last rows of the tail followed by the first count [B] of inputs [layers, B, n, C]."""
        kept = self.state.tail_rows
        rows = (count[:, None] + torch.arange(kept, device=count.device))[None, :, :, None]
        from_tail = tail.gather(2, rows.clamp(max=kept - 1).expand_as(tail))
        from_inputs = inputs.gather(2, (rows - kept).clamp(min=0).expand_as(tail))
        tail.copy_(torch.where(rows < kept, from_tail, from_inputs))

    def can_rewind(self, held: int, length: int) -> bool:
        return length in (0, held)

    def save(self, slot: int, held: int) -> Tensor:
        return torch.cat([tensor[:, slot].flatten(1).cpu() for tensor in (self.memory, self.tail)], dim=1)

    def restart(self, slot: int, held: int, source: int, length: int, saved: Tensor | None) -> None:
        start = 0
        for tensor in (self.memory, self.tail):
            own, size = tensor[:, slot], tensor[0, 0].numel()
            if length == 0:
                own.zero_()
            elif saved is not None:
                own.copy_(saved[:, start : start + size].reshape(own.shape))
            elif source != slot:
                own.copy_(tensor[:, source])
            start += size

    def swap(self, first: int, second: int, held: int) -> None:
        for layer in (*self.memory, *self.tail):
            layer[[first, second]] = layer[[second, first]]
