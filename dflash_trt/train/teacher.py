"""The frozen target as a source of training data: its greedy answers, its choices and its features."""

from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_trt.bundle.limits import PREFILL_ROWS, Limits
from dflash_trt.cache.state import ModelState
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.models.layers.weighted import fill, without_weights
from dflash_trt.models.state import declared_state
from dflash_trt.models.targets.base import Target, TargetSettings
from dflash_trt.ops.sampling import ranking
from dflash_trt.ops.tree.layout import Path, chain_layout

CHOICES = 8
SHORTEST_ANSWER = 16  # tokens. However little time there is, no answer is cut shorter
ROWS_AT_ONCE = 768  # over all the prompts that are prefilled together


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
        state = self._new_state(*tokens.shape)
        return self._run(tokens, 0, torch.full((len(tokens),), tokens.shape[1]), state, slice(len(tokens)))[1]

    def state_bytes(self, length: int) -> int:
        """What answering one prompt takes, up to that length."""
        return Limits(length, 1).state_bytes(declared_state(self.model), self.dtype)

    @torch.no_grad()
    def answer(
        self,
        prompts: list[list[int]],
        limit: int,
        stop_ids: tuple[int, ...],
        keep_features: bool,
        goes_on: Callable[[], bool] = lambda: True,
    ) -> list[Example]:
        """Answer greedily, all prompts at once, for as long as it `goes_on`. Similar lengths waste the least."""
        count, lengths = len(prompts), torch.tensor([len(prompt) for prompt in prompts])
        longest = int(lengths.max()) + limit
        state = self._new_state(count, longest)
        width = len(self.model.taps) * self.settings.hidden_size if keep_features else 0
        features = torch.zeros(count, longest, width, dtype=torch.bfloat16)
        choices = torch.zeros(count, limit, CHOICES, dtype=torch.long)
        probabilities = torch.zeros(count, limit, CHOICES)
        answered = torch.zeros(count, dtype=torch.long)

        hidden = self._prefill(prompts, state, features)
        live = torch.arange(count)  # the prompt in each slot
        for step in range(limit):
            logits = self.settings.finished_logits((hidden @ self.head.T).float())
            logits, tokens = (part.cpu() for part in ranking.top_k(logits, CHOICES))
            choices[live, step], probabilities[live, step] = tokens, logits.softmax(-1)
            answered[live] += 1
            going = ~torch.isin(tokens[:, 0], torch.tensor(stop_ids, dtype=torch.long))
            if step + 1 == limit or not going.any() or not (goes_on() or step < SHORTEST_ANSWER):
                break
            live = _close_gaps(live, going, state, longest)
            position = lengths[live] + step
            hidden, taps = self._step(
                choices[live, step, :1], position, torch.ones_like(position), state, slice(len(live))
            )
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

    @torch.no_grad()
    def read(self, prompt: list[int], answer: list[int], keep_features: bool) -> Example:
        """An answer that is given. Its own token is the first choice at each position, even where it was sampled."""
        tokens, own = torch.tensor(prompt + answer), torch.tensor(answer, device=self.device)[:, None]
        fed, state = tokens[None, :-1], self._new_state(1, len(tokens))
        hidden, taps = self._run(fed, 0, torch.tensor([fed.shape[1]]), state, slice(1))
        logits = self.settings.finished_logits((hidden[0, len(prompt) - 1 :] @ self.head.T).float())
        choices = torch.cat([own, ranking.top_k(logits.scatter(1, own, -torch.inf), CHOICES - 1)[1]], dim=1)
        probabilities = logits.gather(1, choices).softmax(-1)
        return Example(tokens, choices.cpu(), probabilities.cpu(), taps[0].cpu() if keep_features else None)

    def _new_state(self, slots: int, length: int) -> ModelState:
        return ModelState(declared_state(self.model), Limits(length, slots), self.dtype, self.device)

    def _prefill(self, prompts: list[list[int]], state: ModelState, features: Tensor) -> Tensor:
        """Fill state and features, and give the hidden state [B, H] of each prompt's last token."""
        # The chat template's opening is computed once.
        shared = len(commonprefix([prompt[:-1] for prompt in prompts]))
        if shared:
            _, taps = self._run(torch.tensor([prompts[0][:shared]]), 0, torch.tensor([shared]), state, slice(1))
            features[:, :shared] = taps[:, :, : features.shape[2]].cpu()
            for slot in range(1, len(prompts)):
                state.restart(slot, 0, 0, shared, {})
        group = max(1, ROWS_AT_ONCE // (max(map(len, prompts)) - shared))
        last = []
        for start in range(0, len(prompts), group):
            rests = [torch.tensor(prompt[shared:]) for prompt in prompts[start : start + group]]
            slots, tokens = slice(start, start + len(rests)), pad_sequence(rests, batch_first=True)
            hidden, taps = self._run(tokens, shared, torch.tensor([len(rest) for rest in rests]), state, slots)
            features[slots, shared : shared + tokens.shape[1]] = taps[:, :, : features.shape[2]].cpu()
            last += [hidden[i, len(rest) - 1] for i, rest in enumerate(rests)]
        return torch.stack(last)

    def _run(
        self, tokens: Tensor, start: int, counts: Tensor, state: ModelState, slots: slice
    ) -> tuple[Tensor, Tensor]:
        """Commit the first counts [B] of tokens [B, S] from position `start`, in chunks that any state has room for."""
        results = []
        for done in range(0, tokens.shape[1], PREFILL_ROWS):
            chunk, position = tokens[:, done : done + PREFILL_ROWS], start + counts.clamp(max=done)
            results.append(self._step(chunk, position, (counts - done).clamp(0, PREFILL_ROWS), state, slots))
        hidden, taps = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return hidden, taps

    def _step(
        self, tokens: Tensor, position: Tensor, count: Tensor, state: ModelState, slots: slice
    ) -> tuple[Tensor, Tensor]:
        batch, rows = tokens.shape
        span = torch.arange(-(-(int(position.max()) + rows) // 64) * 64, device=self.device)  # few shapes, for a GPU
        embeddings, position = self.embedding[tokens.to(self.device)], position.to(self.device)
        layout = chain_layout(batch, rows, self.device)
        hidden, taps, *updates = self.model(embeddings, position, *layout, span, state.tensors(slots))
        state.commit(slots, position, Path(count.to(self.device), rows), *updates)
        return hidden, taps.bfloat16()


def _close_gaps(live: Tensor, going: Tensor, state: ModelState, held: int) -> Tensor:
    """Move the last slots into those that have finished, so that the batch shrinks."""
    size = int(going.sum())
    gaps, movers = (~going[:size]).nonzero()[:, 0], going[size:].nonzero()[:, 0] + size
    for gap, mover in zip(gaps.tolist(), movers.tolist(), strict=True):
        state.restart(gap, held, mover, held, {})
        live[gap] = live[mover]
    return live[:size]
