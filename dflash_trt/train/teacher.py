"""The frozen target as a source of training data: its greedy answers, its choices and its features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.backends.verifier import NO_PICTURES, PictureRows
from dflash_trt.base.options import Options
from dflash_trt.bundle.limits import MOST_PACKED, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.weights import HEAD, HeadWeights, TargetWeights
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN
from dflash_trt.export.ngram_file import table_in_memory
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.ops.sampling import ranking
from dflash_trt.ops.tree.layout import Tree
from dflash_trt.policy.choice import Fixed
from dflash_trt.runtime.answer import Answer, Update
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.sequence import Sequence

CHOICES = 8
SHORTEST_ANSWER = 16  # tokens. However little time there is, no answer is cut shorter
ROWS_AT_ONCE = 768  # over all the prompts that are prefilled together
SLOT_BYTES_A_TOKEN = 24  # of the vocabulary, for a slot's logits, counts and masks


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


class _Recorder(GraphVerifier):
    """A target that also hands over the taps of every row that it runs, with the slot and position of each."""

    def __init__(self, keep: Callable[[int, int, Tensor], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._keep = keep

    def prefill(
        self,
        slots: slice,
        tokens: Tensor,
        position: Tensor,
        count: Tensor,
        span: Tensor,
        wants_logits: bool,
        committed: int | None = None,
        pictures: PictureRows = NO_PICTURES,
    ) -> tuple[Tensor | None, Tensor]:
        logits, taps = super().prefill(slots, tokens, position, count, span, wants_logits, committed, pictures)
        self._hand_over(slots.start, position, taps)
        return logits, taps

    def step(
        self, tree: Tree, position: Tensor, span: Tensor, placement: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, taps = super().step(tree, position, span, placement)
        self._hand_over(0, position, taps)
        return hidden, taps

    def _hand_over(self, first_slot: int, position: Tensor, taps: Tensor) -> None:
        for slot, (start, rows) in enumerate(zip(position.tolist(), taps.bfloat16().cpu(), strict=True), first_slot):
            self._keep(slot, start, rows)


class Teacher:
    def __init__(
        self,
        weights: TargetWeights,
        settings: TargetSettings,
        taps: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.settings, self.taps, self.dtype, self.device = settings, taps, dtype, device
        manifest = Manifest.planned(settings, None, str(dtype).removeprefix("torch."))
        readers: dict[str, ReadWeight] = {"target": weights, "head": HeadWeights(weights)}
        self._backend = TorchBackend(manifest, readers, self._limits(2, 1), device, cuda_graphs=False)
        self._backend.modules["target"].taps = taps  # type: ignore[assignment]
        self.embedding = weights.embedding().to(device, dtype)
        self._ngrams = table_in_memory(weights, manifest, device)
        self.head = self._backend.modules["head"].get_parameter(HEAD).data

    @torch.no_grad()
    def features(self, tokens: Tensor) -> Tensor:
        """Give the taps [B, S, n * H] of tokens [B, S], rounded as the cache on disk rounds them."""
        return torch.cat([taps for _, taps in self._read(tokens)], dim=1)

    def state_bytes(self, length: int) -> int:
        """Give the bytes that answering one prompt takes, up to that length."""
        state = self._limits(length, 1).state_bytes(self._backend.manifest.all_state, self.dtype)
        return state + SLOT_BYTES_A_TOKEN * self.settings.vocab_size

    def answer(
        self,
        prompts: list[list[int]],
        limit: int,
        stop_ids: tuple[int, ...],
        keep_features: bool,
        goes_on: Callable[[], bool] = lambda: True,
    ) -> list[Example]:
        """Answer greedily, all prompts at once, for as long as it `goes_on`. Similar lengths waste the least."""
        options, longest = Options(logprobs=CHOICES), max(map(len, prompts)) + limit
        updates: list[list[Any]] = [[] for _ in prompts]
        sequences = [
            # Each is a call of its own, since rows that it shared with another would give it no features.
            Sequence(Answer(prompt, options, limit, frozenset(stop_ids), lambda _: "", inbox.append), call=object())
            for prompt, inbox in zip(prompts, updates, strict=True)
        ]
        width = len(self.taps) * self.settings.hidden_size
        features = {seq: torch.zeros(longest, width * keep_features, dtype=torch.bfloat16) for seq in sequences}

        def keep(slot: int, start: int, taps: Tensor) -> None:
            if keep_features and (sequence := slots[slot]) and sequence.is_running:
                features[sequence][start : start + len(taps)] = taps[: longest - start]

        with self._backend.active():
            self._backend.limits = self._limits(longest, len(prompts))
            target = _Recorder(keep, self._backend, self.embedding, len(prompts), self._ngrams)
            decoder = Decoder(self._backend, target, None, len(prompts), lookup=False)
            scheduler = Scheduler(decoder, Fixed(PLAIN), Reuse(prefix_caching=False), len(prompts))
            slots = scheduler.slots  # if `keep` held the scheduler, that cycle would keep every batch's cache alive
            scheduler.submit(sequences)
            scheduler.prefill_all()
            while scheduler.has_work and (
                goes_on() or any(sequence.generated < SHORTEST_ANSWER for sequence in scheduler.running())
            ):
                scheduler.step()
            for sequence in sequences:
                sequence.answer.deliver()
        return [
            _example(sequence.prompt, inbox, features[sequence] if keep_features else None)
            for sequence, inbox in zip(sequences, updates, strict=True)
        ]

    @torch.no_grad()
    def read(self, prompt: list[int], answer: list[int], keep_features: bool) -> Example:
        """Make an example of a given answer. Its token is the first choice at each position, even if it was sampled."""
        tokens, given = torch.tensor(prompt + answer), torch.tensor(answer, device=self.device)[:, None]
        hidden, taps = (torch.cat(parts, dim=1)[0] for parts in zip(*self._read(tokens[None, :-1]), strict=True))
        logits = self._backend.target_logits(hidden[None, len(prompt) - 1 :])[0]
        choices = torch.cat([given, ranking.top_k(logits.scatter(1, given, -torch.inf), CHOICES - 1)[1]], dim=1)
        probabilities = logits.gather(1, choices).softmax(-1)
        return Example(tokens, choices.cpu(), probabilities.cpu(), taps.cpu() if keep_features else None)

    def _limits(self, length: int, slots: int) -> Limits:
        return Limits(length, slots, ROWS_AT_ONCE, min(slots, MOST_PACKED))

    def _read(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the hidden states and taps of tokens [B, S], a chunk at a time."""
        slots, self._backend.limits = len(tokens), self._limits(*reversed(tokens.shape))
        target, tokens = GraphVerifier(self._backend, self.embedding, slots, self._ngrams), tokens.to(self.device)
        for start in range(0, tokens.shape[1], ROWS_AT_ONCE):
            chunk, position = tokens[:, start : start + ROWS_AT_ONCE], tokens.new_full((slots,), start)
            span = torch.arange(start + chunk.shape[1], device=self.device)
            _, taps = target.prefill(
                slice(slots), chunk, position, torch.full_like(position, chunk.shape[1]), span, False
            )
            yield target.prefilled, taps.bfloat16()


def _example(prompt: list[int], updates: list[Update | Exception], features: Tensor | None) -> Example:
    answer, choices, logprobs = [], [], []
    for update in updates:
        if isinstance(update, Exception):
            raise update
        for token, entry in zip(update.token_ids, update.logprobs, strict=True):
            ranked = sorted(entry.top, key=lambda choice: choice[0] != token)  # in a tie, its own comes first
            answer.append(token)
            choices.append([choice for choice, _ in ranked])
            logprobs.append([logprob for _, logprob in ranked])
    tokens = torch.tensor(prompt + answer)
    fed = None if features is None else features[: len(tokens) - 1]
    return Example(tokens, torch.tensor(choices), torch.tensor(logprobs).softmax(-1), fed)
