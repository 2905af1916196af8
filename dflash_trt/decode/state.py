"""Everything about the slots that a round reads or changes, on the device."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from dflash_trt.options import Options


@dataclass
class State:
    """The first axis of every tensor is the slot."""

    active: Tensor  # 1 while the slot is decoding, else 0
    length: Tensor  # rows in the target's cache, which is also the anchor's position
    anchor: Tensor  # the newest token, which the target has not seen yet
    pending: Tensor  # [B, rows, n * H]: taps of the newest positions, not yet in the drafter's cache
    pending_count: Tensor
    seed: Tensor  # [B, 2], in halves of 32 bits
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    repetition_penalty: Tensor
    min_length: Tensor  # no stop token may stand before this position
    is_stop: Tensor  # [B, V]
    in_prompt: Tensor  # [B, V]
    counts: Tensor  # [B, V], of the generated tokens

    @classmethod
    def empty(
        cls, slots: int, vocab_size: int, pending: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> "State":
        whole, real = torch.long, torch.float32
        layouts: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            **dict.fromkeys(("active", "length", "anchor", "pending_count", "top_k", "min_length"), ((), whole)),
            **dict.fromkeys(("is_stop", "in_prompt"), ((vocab_size,), torch.bool)),
            **dict.fromkeys(_COPIED_FROM_OPTIONS, ((), real)),
            "counts": ((vocab_size,), real),
            "seed": ((2,), whole),
            "pending": (pending, dtype),
        }
        state = cls(
            **{name: torch.zeros(slots, *shape, dtype=kind, device=device) for name, (shape, kind) in layouts.items()}
        )
        state.repetition_penalty.fill_(1)
        return state

    def view(self, slots: slice) -> "State":
        return State(*(getattr(self, field.name)[slots] for field in fields(self)))

    def swap(self, first: int, second: int) -> None:
        for field in fields(self):
            tensor = getattr(self, field.name)
            tensor[[first, second]] = tensor[[second, first]]

    def emit(self, tokens: Tensor, count: Tensor, counted: bool) -> None:
        """Take the first count [B] of tokens [B, n] as generated. Only penalties need them `counted`."""
        anchor, count = self.anchor[:, None], count[:, None]
        anchor.copy_(torch.cat([anchor, tokens], dim=1).gather(1, count))
        if counted:
            self.counts.scatter_add_(1, tokens, (torch.arange(tokens.shape[1], device=tokens.device) < count).float())

    def queue_taps(self, taps: Tensor, count: Tensor, replace: bool) -> None:
        """Keep the first count [B] of taps [B, n, width] for the drafter. `replace` those that it has just taken."""
        if replace:
            self.pending[:, : taps.shape[1]] = taps
            self.pending_count.copy_(count)
        else:
            rows = self.pending_count[:, None] + torch.arange(taps.shape[1], device=taps.device)
            self.pending.scatter_(1, rows[:, :, None].expand_as(taps), taps)
            self.pending_count.add_(count)

    def configure(self, slot: int, options: Options, seed: int, prompt: list[int], stop_ids: list[int]) -> None:
        for name in _COPIED_FROM_OPTIONS:
            getattr(self, name)[slot] = getattr(options, name)
        self.top_k[slot] = min(options.top_k, self.counts.shape[1])
        self.seed[slot, 0], self.seed[slot, 1] = seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF
        self.min_length[slot] = len(prompt) + options.min_tokens
        self.counts[slot] = 0
        for flags, tokens in ((self.is_stop, stop_ids), (self.in_prompt, prompt)):
            flags[slot] = False
            flags[slot, torch.tensor(tokens, dtype=torch.long)] = True


_COPIED_FROM_OPTIONS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
