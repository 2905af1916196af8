"""The loss of a batch of answers, and the acceptance length on held-out ones."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from dflash_trt.base.device import is_gpu
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.ops.sampling import ranking
from dflash_trt.ops.tree.trees import Candidates, best_chain
from dflash_trt.train.blocks import Blocks, draft_blocks
from dflash_trt.train.options import TrainOptions
from dflash_trt.train.teacher import Example, Teacher

ROWS_AT_ONCE = 8192  # of blocks, through the drafter
LOGITS_AT_ONCE = 1 << 27  # half a gigabyte in float32
DPACE_FLOOR = 0.5  # of the chance that a draft is counted as having, so that late drafts are never starved


class Objective(nn.Module):
    """Holds the drafter while it learns from features scaled to unit size, channel by channel."""

    def __init__(
        self, drafter: Drafter, teacher: Teacher, options: TrainOptions, feature_scale: Tensor, shortlist: Tensor | None
    ) -> None:
        super().__init__()
        self.drafter, self.teacher, self.options = drafter, teacher, options
        self.feature_scale = feature_scale.to(teacher.device)
        self.shortlist = None if shortlist is None else shortlist.to(teacher.device)
        self.depth, self.candidate_head = drafter.settings.depth, drafter.settings.candidate_head()
        first = self.candidate_head.first_tables(teacher.embedding, torch.Generator().manual_seed(options.seed))
        self.tables = nn.ParameterDict(first).to(teacher.device)

    def backward(self, examples: list[Example], rng: torch.Generator) -> Tensor:
        """Set the gradients of a batch's loss, and give that loss. A few examples at a time bound the activations."""
        rows = [min(self.options.anchors, len(example.choices)) * (self.depth + 1) for example in examples]
        at_once, totals = max(1, ROWS_AT_ONCE // max(rows)), []
        for start in range(0, len(examples), at_once):
            total = self(examples[start : start + at_once], rng)
            total[0].backward()
            totals.append(total.detach())
        loss, weight = torch.stack(totals).sum(0)
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad /= weight
        return loss / weight

    def forward(self, examples: list[Example], rng: torch.Generator) -> Tensor:
        """Give a tensor [2]: the weighted sum of the drafts' losses, and the sum of their weights."""
        options, device = self.options, self.teacher.device
        # An anchor is a token of the answer that has a successor.
        starts = [torch.randperm(len(e.choices) - 1, generator=rng)[: options.anchors].sort().values for e in examples]
        hidden = self._draft(examples, starts, rng)

        choices, shares, inside, previous = [], [], [], []
        for example, start in zip(examples, starts, strict=True):
            rows = start[:, None] + torch.arange(1, self.depth + 1)
            inside.append(rows < len(example.choices))
            rows = rows.clamp(max=len(example.choices) - 1)
            choices.append(example.choices[rows])
            previous.append(example.choices[rows - 1, 0])
            shares.append(example.probabilities[rows] * options.distill)
        labels, share, weight, before = (torch.cat(part).to(device) for part in (choices, shares, inside, previous))
        share[..., 0] += 1 - options.distill

        vocabulary: Tensor | slice = slice(None)
        if self.shortlist is not None:
            # Rare runners-up would fill the batch's vocabulary and teach little.
            labels = torch.where(share > 0.02, labels, labels[..., :1])
            vocabulary, places = torch.cat([labels.flatten(), self.shortlist]).unique(return_inverse=True)
            labels = places[: labels.numel()].view_as(labels)
        if options.weighting == "decay":
            weight = weight * torch.exp(-torch.arange(self.depth, device=device) / options.loss_decay(self.depth + 1))
        head = self.teacher.head[vocabulary]
        blocks = max(1, LOGITS_AT_ONCE // (self.depth * len(head)))
        if len(hidden) <= blocks:
            return self._loss(head, vocabulary, hidden, before, labels, share, weight)
        # All the logits together would take far more memory than the models. Each part's are computed again going back.
        parts = zip(*(tensor.split(blocks) for tensor in (hidden, before, labels, share, weight)), strict=True)
        return torch.stack(
            [checkpoint(self._loss, head, vocabulary, *part, use_reentrant=False) for part in parts]
        ).sum(0)

    def _loss(
        self,
        head: Tensor,
        vocabulary: Tensor | slice,
        hidden: Tensor,
        previous: Tensor,
        labels: Tensor,
        share: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """Give `forward`'s sums for hidden states [blocks, depth, H]. A draft has several labels, each with a share."""
        logits = self.drafter.settings.finished_logits((hidden.to(head.dtype) @ head.T).float())
        bias = self.candidate_head.bias(dict(self.tables), hidden, previous, vocabulary)
        if bias is not None and isinstance(vocabulary, Tensor) and self.shortlist is not None:
            # A rare token is in the vocabulary only when it is right, so its own bias would grow and never shrink.
            bias = torch.where(torch.isin(vocabulary, self.shortlist), bias, bias.detach())
        log_probabilities = (logits if bias is None else logits + bias).log_softmax(-1)
        picked = log_probabilities.gather(-1, labels)

        if self.options.weighting == "dpace":
            # Each draft counts for what it and the drafts after it add to the expected length of a round.
            reached = (DPACE_FLOOR + (1 - DPACE_FLOOR) * picked[..., 0].detach().exp()).cumprod(-1) * weight
            weight, total = reached.flip(-1).cumsum(-1).flip(-1), weight[:, 0].float().sum()
        else:
            if self.options.miss_weight < 1:
                # A row counts at run time only if those before it are right.
                missed = (picked[..., 0] < log_probabilities.detach().amax(-1)).long()
                weight = weight * self.options.miss_weight ** (missed.cumsum(-1) - missed)
            total = weight.sum()

        if self.candidate_head.trains_body_alone:
            picked = (picked + logits.log_softmax(-1).gather(-1, labels)) / 2
        return torch.stack([-((picked * share).sum(-1) * weight).sum(), total])

    def _chain(self, hidden: Tensor, anchors: Tensor) -> Tensor:
        """Give the greedy drafts [blocks, depth] that decoding would make."""
        head, tables = self.candidate_head, dict(self.tables)
        logits = self.drafter.settings.finished_logits((hidden.to(self.teacher.dtype) @ self.teacher.head.T).float())
        if not head.pool_size:
            return ranking.argmax(logits)[1]
        if (exact := head.exact_chain(tables, hidden.float(), logits, anchors)) is not None:
            return exact
        values, tokens = ranking.top_k(logits, head.pool_size)
        scores = head.scores(tables, hidden, values, tokens, anchors)
        return best_chain(anchors, Candidates(tokens, scores)).tokens[:, 1:]

    @torch.no_grad()
    def acceptance_length(self, examples: list[Example]) -> float:
        """Measure a greedy chain's mean tokens a round. This is exact, since the answers are the target's own."""
        lengths = []
        for example in examples:
            answer = example.choices[:, 0].tolist()
            drafts: list[list[int]] = []
            for start in torch.arange(len(answer) - 1).split(256):
                anchors = example.choices[start, 0].to(self.teacher.device)
                drafts += self._chain(self._draft([example], [start], None), anchors).tolist()
            anchor = rounds = 0
            while anchor < len(drafts):
                right = [a == b for a, b in zip(drafts[anchor], answer[anchor + 1 :], strict=False)]
                anchor += [*right, False].index(False) + 1
                rounds += 1
            lengths.append(len(drafts) / rounds)
        return fmean(lengths)

    def _draft(self, examples: list[Example], starts: list[Tensor], rng: torch.Generator | None) -> Tensor:
        """Give the hidden states [blocks, depth, H] for anchors at `starts`, counted within each answer."""
        device, batch = self.teacher.device, []
        for example, start, features in zip(examples, starts, features_of(examples, self.teacher), strict=True):
            anchors, scale = start + example.prompt_length, self.feature_scale
            if rng is not None and (rate := self.options.feature_dropout):
                scale = scale * (torch.rand(scale.shape, generator=rng) >= rate).to(device) / (1 - rate)
            seen = features[: int(anchors[-1])].to(device) * scale
            batch.append(Blocks(seen, anchors.to(device), example.tokens[anchors].to(device)))
        with torch.autocast(device.type, torch.bfloat16, enabled=self.teacher.dtype == torch.bfloat16):
            return draft_blocks(self.drafter, self.teacher.embedding, batch, flex=is_gpu(device))


def features_of(examples: list[Example], teacher: Teacher) -> list[Tensor]:
    if stored := [example.features for example in examples if example.features is not None]:
        return stored
    computed = teacher.features(pad_sequence([example.tokens[:-1] for example in examples], batch_first=True))
    return [rows[: len(example.tokens) - 1] for rows, example in zip(computed, examples, strict=True)]


def feature_scale(examples: Sequence[Example], teacher: Teacher) -> Tensor:
    """Give one over each channel's size in the answers. The prompt's first rows are outliers, and are left out."""
    squares = [features_of([e], teacher)[0][e.prompt_length :].float().square().mean(0) for e in examples]
    return torch.stack(squares).mean(0).clamp(min=1e-8).rsqrt().cpu()


def commonest_tokens(examples: Sequence[Example], vocab_size: int) -> Tensor:
    """Give the tokens that the data holds or the target nearly chose, commonest first."""
    counts = torch.zeros(vocab_size)
    for example in examples:
        counts.index_add_(0, example.tokens, torch.ones(len(example.tokens)))
        counts.index_add_(0, example.choices.flatten(), example.probabilities.flatten())
    return counts.argsort(descending=True, stable=True)[: int((counts > 0.25).sum())]
