"""What a round reads and changes about each slot's request, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from dflash_trt.base.options import Options
from dflash_trt.ops.rows import DECODE_ROWS

_COPIED_FROM_OPTIONS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def mask_bytes(vocab_size: int) -> int:
    """A mask has a bit for each token, the lowest first, and fills whole 32-bit words."""
    return -(-vocab_size // 32) * 4


@dataclass
class Slots:
    """The first axis of every tensor is the slot."""

    allowance: Tensor  # how many more tokens the slot may emit, which is 0 unless it is decoding
    length: Tensor  # the tokens that the target has committed, which is also the anchor's position
    anchor: Tensor  # the newest token, which the target has not seen yet
    finite: Tensor  # whether the last chunk of the prompt gave finite values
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
    bias: Tensor  # [B, V], added to the logits
    allowed: Tensor  # uint8 [B, rows, bytes]: in a round with a grammar, the tokens that may follow each row
    reached: Tensor  # [B, rows]: the rows whose masks were worked out. No other row can be accepted
    history: Tensor  # [B, L], the prompt and the generated tokens, for lookup
    match: Tensor  # [B, 2]: where in the history the latest match goes on, and the length of that match
    match_chances: Tensor  # [B, DECODE_ROWS]: that each token of its continuation is right, if those before it are

    @classmethod
    def empty(cls, slots: int, vocab_size: int, device: torch.device, length: int = 0) -> "Slots":
        def zeros(names: tuple[str, ...], dtype: torch.dtype, *shape: int) -> dict[str, Tensor]:
            return {name: torch.zeros(slots, *shape, dtype=dtype, device=device) for name in names}

        empty = cls(
            **zeros(("allowance", "length", "anchor", "finite", "top_k", "min_length"), torch.long),
            **zeros(("seed", "match"), torch.long, 2),
            **zeros(("history",), torch.long, length),
            **zeros(("match_chances",), torch.float32, DECODE_ROWS),
            **zeros(_COPIED_FROM_OPTIONS, torch.float32),
            **zeros(("is_stop", "in_prompt"), torch.bool, vocab_size),
            **zeros(("allowed",), torch.uint8, DECODE_ROWS + 1, mask_bytes(vocab_size)),
            **zeros(("reached",), torch.bool, DECODE_ROWS + 1),
            **zeros(("counts", "bias"), torch.float32, vocab_size),
        )
        empty.repetition_penalty.fill_(1)
        return empty

    @property
    def keeps_history(self) -> bool:
        return self.history.shape[1] > 0

    def view(self, slots: slice) -> "Slots":
        return Slots(*(getattr(self, field.name)[slots] for field in fields(self)))

    def swap(self, first: int, second: int) -> None:
        for field in fields(self):
            tensor = getattr(self, field.name)
            tensor[[first, second]] = tensor[[second, first]]

    def wanted(self, tokens: Tensor, count: Tensor) -> Tensor:
        """How many of the first count [B] of tokens [B, n] to keep: none past a stop token or the limit."""
        if tokens.shape[1] > 1:
            before_stop = (self.is_stop.gather(1, tokens).cumsum(1) == 0).sum(1)
            count = torch.minimum(count, before_stop + 1)
        return torch.minimum(count, self.allowance)

    def emit(self, tokens: Tensor, count: Tensor, counted: bool) -> None:
        """Take the first count [B] of tokens [B, n] as generated. Only penalties need them `counted`."""
        self.length.add_(count)
        self.allowance.sub_(count)
        anchor, count = self.anchor[:, None], count[:, None]
        anchor.copy_(torch.cat([anchor, tokens], dim=1).gather(1, count))
        if counted:
            self.counts.scatter_add_(1, tokens, (torch.arange(tokens.shape[1], device=tokens.device) < count).float())

    def configure(
        self,
        slot: int,
        options: Options,
        seed: int,
        prompt: list[int],
        stop_ids: list[int],
        generated: Sequence[int] = (),
    ) -> None:
        """Some tokens are `generated` already if the request was set aside."""
        for name in _COPIED_FROM_OPTIONS:
            getattr(self, name)[slot] = getattr(options, name)
        self.top_k[slot] = min(options.top_k, self.counts.shape[1])
        self.seed[slot, 0], self.seed[slot, 1] = seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF
        self.min_length[slot] = len(prompt) + options.min_tokens
        self.counts[slot] = self.bias[slot] = self.match[slot] = 0
        if bias := options.logit_bias:
            self.bias[slot, list(bias)] = self.bias.new_tensor(list(bias.values()))
        if generated:
            self.counts[slot] = torch.tensor(generated).bincount(minlength=self.counts.shape[1])
        if self.keeps_history:
            self.history[slot, : len(prompt) + len(generated)] = torch.tensor([*prompt, *generated])
        for flags, tokens in ((self.is_stop, stop_ids), (self.in_prompt, prompt)):
            flags[slot] = False
            flags[slot, torch.tensor(tokens, dtype=torch.long)] = True
