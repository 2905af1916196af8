"""What a round reads and changes about each slot's request, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.base.device import upload
from dflash_trt.base.options import Options
from dflash_trt.ops.rows import LONGEST_ROUND

LONGEST_MATCH = 16  # tokens. For lookup, a longer one counts as no better
_COPIED_FROM_OPTIONS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def mask_bytes(vocab_size: int) -> int:
    """Give the size of a mask, which has a bit for each token, the lowest first, and fills whole 32-bit words."""
    return -(-vocab_size // 32) * 4


@dataclass
class Slots:
    """The settings and progress of every slot's request. The first axis of every tensor is the slot."""

    allowance: Tensor  # how many more tokens the slot may emit, which is 0 unless it is decoding
    length: Tensor  # the tokens that the target has committed, which is also the anchor's position
    anchor: Tensor  # the newest token, which the target has not seen yet
    placement: Tensor  # [B, 1, 1], of every row after the prompt's pictures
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
    suppressed: Tensor  # [B, n], the tokens that are never chosen
    allowed: Tensor  # uint8 [B, rows, bytes]: in a round with a grammar, the tokens that may follow each row
    reached: Tensor  # [B, rows]: the rows whose masks were worked out. No other row can be accepted
    history: Tensor  # [B, L], the prompt and the generated tokens, for lookup
    match: Tensor  # [B, 2]: where in the history the latest match goes on, and the length of that match
    match_chances: Tensor  # [B, LONGEST_MATCH + 1]: that the next token is right, after a match of each length

    @classmethod
    def empty(
        cls, slots: int, vocab_size: int, device: torch.device, length: int = 0, suppressed: Sequence[int] = ()
    ) -> "Slots":
        def zeros(names: tuple[str, ...], dtype: torch.dtype, *shape: int) -> dict[str, Tensor]:
            return {name: torch.zeros(slots, *shape, dtype=dtype, device=device) for name in names}

        empty = cls(
            **zeros(("allowance", "length", "anchor", "finite", "top_k", "min_length"), torch.long),
            **zeros(("seed", "match"), torch.long, 2),
            **zeros(("placement",), torch.long, 1, 1),
            **zeros(("history",), torch.long, length),
            **zeros(("match_chances",), torch.float32, LONGEST_MATCH + 1),
            **zeros(_COPIED_FROM_OPTIONS, torch.float32),
            **zeros(("is_stop", "in_prompt"), torch.bool, vocab_size),
            **zeros(("allowed",), torch.uint8, LONGEST_ROUND, mask_bytes(vocab_size)),
            **zeros(("reached",), torch.bool, LONGEST_ROUND),
            **zeros(("counts", "bias"), torch.float32, vocab_size),
            suppressed=torch.tensor([suppressed] * slots, dtype=torch.long, device=device),
        )
        empty.repetition_penalty.fill_(1)
        return empty

    @property
    def keeps_history(self) -> bool:
        return self.history.shape[1] > 0

    def view(self, slots: slice) -> "Slots":
        return Slots(*(tensor[slots] for tensor in vars(self).values()))

    def take(self, index: Tensor) -> "Slots":
        """Copy the slots at index [n]."""
        return Slots(*(tensor.index_select(0, index) for tensor in vars(self).values()))

    def put(self, index: Tensor, taken: "Slots") -> None:
        for tensor, values in zip(vars(self).values(), vars(taken).values(), strict=True):
            tensor.index_copy_(0, index, values)

    def wanted(self, tokens: Tensor, count: Tensor) -> Tensor:
        """Give how many of the first count [B] of tokens [B, n] to keep: none past a stop token or the limit."""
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
        # The host may launch the next round before it has seen a stop token.
        self.allowance.masked_fill_(self.is_stop.gather(1, anchor)[:, 0], 0)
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
        placement: int = 0,
    ) -> None:
        """Set a slot up for a request, which has `generated` some tokens already if it was preempted."""
        self.set(slot, **{name: getattr(options, name) for name in _COPIED_FROM_OPTIONS})
        top_k, halves = min(options.top_k, self.counts.shape[1]), [seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF]
        min_length = len(prompt) + options.min_tokens
        self.set(slot, top_k=top_k, min_length=min_length, seed=halves, match=[0, 0], placement=placement)

        device, known = self.length.device, len(prompt) + len(generated)
        tokens = upload([*prompt, *generated, *stop_ids], device, torch.long)
        torch._foreach_zero_([self.counts[slot], self.bias[slot]])
        torch._foreach_zero_([self.is_stop[slot], self.in_prompt[slot]])
        self.in_prompt[slot].index_fill_(0, tokens[: len(prompt)], True)
        self.is_stop[slot].index_fill_(0, tokens[known:], True)
        if self.keeps_history:
            self.history[slot, :known] = tokens[:known]
        if generated:
            self.counts[slot].index_add_(0, tokens[len(prompt) : known], self.counts.new_ones(len(generated)))
        if bias := options.logit_bias:
            self.bias[slot, upload(list(bias), device)] = upload(list(bias.values()), device, self.bias.dtype)

    def set(self, slot: int, **values: float | list[int]) -> None:
        """Set some small fields of one type, in two launches."""
        fields = [getattr(self, name)[slot].view(-1) for name in values]
        flat = [part for value in values.values() for part in (value if isinstance(value, list) else [value])]
        torch._foreach_copy_(fields, upload(flat, fields[0].device, fields[0].dtype).split(list(map(len, fields))))
