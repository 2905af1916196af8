"""The frozen target as a source of training data: its greedy answers, its choices and its features."""

from dataclasses import dataclass
from os.path import commonprefix

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_trt.backends.caches import empty_caches
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.decode import ranking
from dflash_trt.models.layers.weighted import fill, without_weights
from dflash_trt.models.targets.base import Target, TargetSettings
from dflash_trt.models.tree import chain_layout

CHOICES = 8
PREFILL_ROWS = 768


@dataclass
class Example:
    """A prompt of P tokens with its answer of A tokens."""

    tokens: Tensor  # [P + A]
    choices: Tensor  # [A, CHOICES], the target's likeliest tokens at each position of the answer
    probabilities: Tensor  # [A, CHOICES], among those choices
    features: Tensor | None  # [P + A - 1, n * H]: the last token was never fed to the target

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.choices)


class Teacher:
    def __init__(
        self,
        weights: TargetWeights,
        settings: TargetSettings,
        taps: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.settings, self.dtype, self.device = settings, dtype, device
        self.model = fill(without_weights(lambda: Target(settings, taps), dtype), weights, device)
        self.embedding = weights.embedding().to(device, dtype)
        self.head = weights.head().to(device, dtype)

    @torch.no_grad()
    def features(self, tokens: Tensor) -> Tensor:
        """tokens [B, S] -> taps [B, S, n * H], rounded as the cache on disk rounds them."""
        caches = empty_caches(self.settings, len(tokens), tokens.shape[1], self.dtype, self.device)
        return self._step(tokens, torch.zeros(len(tokens), dtype=torch.long), caches)[1]

    @torch.no_grad()
    def answer(
        self, prompts: list[list[int]], limit: int, stop_ids: tuple[int, ...], keep_features: bool
    ) -> list[Example]:
        """Answer greedily, all prompts at once. Similar lengths waste the least."""
        count, lengths = len(prompts), torch.tensor([len(prompt) for prompt in prompts])
        caches = empty_caches(self.settings, count, int(lengths.max()) + limit, self.dtype, self.device)
        width = len(self.model.taps) * self.settings.hidden_size if keep_features else 0
        features = torch.zeros(count, caches.shape[4], width, dtype=torch.bfloat16)
        choices = torch.zeros(count, limit, CHOICES, dtype=torch.long)
        probabilities = torch.zeros(count, limit, CHOICES)
        answered = torch.zeros(count, dtype=torch.long)

        hidden = self._prefill(prompts, caches, features)
        live = torch.arange(count)  # the prompt in each slot of the caches
        for step in range(limit):
            logits, tokens = (part.cpu() for part in ranking.top_k((hidden @ self.head.T).float(), CHOICES))
            choices[live, step], probabilities[live, step] = tokens, logits.softmax(-1)
            answered[live] += 1
            going = ~torch.isin(tokens[:, 0], torch.tensor(stop_ids, dtype=torch.long))
            if step + 1 == limit or not going.any():
                break
            live = _close_gaps(live, going, caches)
            position = lengths[live] + step
            hidden, taps = self._step(choices[live, step, :1], position, caches[:, :, : len(live)])
            hidden, features[live, position] = hidden[:, 0], taps[:, 0, :width].cpu()

        return [
            Example(
                torch.cat([torch.tensor(prompt), choices[i, :size, 0]]),
                choices[i, :size],
                probabilities[i, :size],
                features[i, : len(prompt) + size - 1] if keep_features else None,
            )
            for i, (prompt, size) in enumerate(zip(prompts, answered.tolist(), strict=True))
        ]

    def _prefill(self, prompts: list[list[int]], caches: Tensor, features: Tensor) -> Tensor:
        """Fill caches and features, and give the hidden state [B, H] of each prompt's last token."""
        # The chat template's opening is computed once.
        shared = len(commonprefix([prompt[:-1] for prompt in prompts]))
        if shared:
            _, taps = self._step(torch.tensor([prompts[0][:shared]]), torch.tensor([0]), caches[:, :, :1])
            caches[:, :, 1:, :, :shared] = caches[:, :, :1, :, :shared].clone()
            features[:, :shared] = taps[:, :, : features.shape[2]].cpu()
        group = max(1, PREFILL_ROWS // (max(map(len, prompts)) - shared))
        last = []
        for start in range(0, len(prompts), group):
            rests = [torch.tensor(prompt[shared:]) for prompt in prompts[start : start + group]]
            slots, tokens = slice(start, start + group), pad_sequence(rests, batch_first=True)
            hidden, taps = self._step(tokens, torch.full((len(rests),), shared), caches[:, :, slots])
            features[slots, shared : shared + tokens.shape[1]] = taps[:, :, : features.shape[2]].cpu()
            last += [hidden[i, len(rest) - 1] for i, rest in enumerate(rests)]
        return torch.stack(last)

    def _step(self, tokens: Tensor, position: Tensor, caches: Tensor) -> tuple[Tensor, Tensor]:
        slots, rows = tokens.shape
        span = torch.arange(int(position.max()) + rows, device=self.device)
        layout = chain_layout(slots, rows, self.device)
        embeddings = self.embedding[tokens.to(self.device)]
        hidden, taps = self.model(
            embeddings, position.to(self.device), *layout, span, [cache for layer in caches for cache in layer]
        )
        return hidden, taps.bfloat16()


def _close_gaps(live: Tensor, going: Tensor, caches: Tensor) -> Tensor:
    """Move the last slots into those that have finished, so that the batch shrinks."""
    size = int(going.sum())
    gaps, movers = (~going[:size]).nonzero()[:, 0], going[size:].nonzero()[:, 0] + size
    for gap, mover in zip(gaps.tolist(), movers.tolist(), strict=True):
        caches[:, :, gap], live[gap] = caches[:, :, mover], live[mover]
    return live[:size]
