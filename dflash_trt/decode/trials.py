"""The trials of the kernels that a round can use, at a model's own vocabulary."""

from functools import cache

import torch
from torch import Tensor

from dflash_trt.base.options import Options
from dflash_trt.decode import lookup, sampling, trees
from dflash_trt.decode.slots import Slots
from dflash_trt.kernels.trials import Verdict, Work, try_kernel

ROWS, DEPTH, HISTORY = 16, 7, 5000
_REQUESTS = (
    Options(temperature=0.8, top_p=0.9),
    Options(temperature=1.2, top_k=40, min_p=0.01, repetition_penalty=1.2, presence_penalty=0.5, min_tokens=9),
    Options(frequency_penalty=0.5, logit_bias={1: 9.0}),
)


@cache
def round_trials(vocab_size: int, device: torch.device) -> dict[str, Verdict]:
    return {
        "sampling": try_kernel("sampling", device, lambda: [_sampling_case(vocab_size, device)]),
        "tree": try_kernel("tree", device, lambda: [_tree_case(parents, device) for parents in (1, ROWS)]),
        "lookup": try_kernel("lookup", device, lambda: [_lookup_case(device)]),
    }


def _sampling_case(vocab_size: int, device: torch.device) -> Work:
    rng, slots = torch.Generator().manual_seed(0), Slots.empty(len(_REQUESTS), vocab_size, device)
    logits = 4 * torch.randn(len(_REQUESTS), ROWS, vocab_size, generator=rng).to(device)
    likely = logits.topk(2).indices[..., 0]
    for slot, options in enumerate(_REQUESTS):
        slots.configure(slot, options, slot, likely[slot, :4].tolist(), likely[slot, 4:6].tolist())
    chain = trees.chain_of(likely)

    def work(fused: bool) -> list[Tensor]:
        tokens, best = sampling.choose(logits, chain, slots, sampling.EVERYTHING, fused)
        return [tokens, best, sampling.gumbel(slots.seed, chain.depth, likely[:, :, None], fused)[..., 0]]

    return work


def _tree_case(parents: int, device: torch.device) -> Work:
    rng = torch.Generator().manual_seed(0)
    scores = (3 * torch.randn(2, DEPTH, parents, ROWS, generator=rng)).log_softmax(-1)
    scores[:, 0] = scores[:, 0, :1]  # the anchor is every first draft's parent
    tokens = torch.rand(2, DEPTH, 99, generator=rng).argsort()[..., :ROWS]
    candidates, anchor = trees.Candidates(tokens.to(device), scores.to(device)), torch.arange(2, device=device)
    best = trees.best_chain(anchor, candidates).tokens.roll(-1, 1)

    def work(fused: bool) -> list[Tensor]:
        tree = trees.best_tree(anchor, candidates, ROWS, fused)
        path = trees.accept_tree(tree, best.gather(1, tree.depth), DEPTH + 1, fused)
        return [*vars(tree).values(), path.count, path.take(tree.tokens)]

    return work


def _lookup_case(device: torch.device) -> Work:
    """With so few different tokens, matches are long and the drafter often agrees with them."""
    rng, slots = torch.Generator().manual_seed(0), Slots.empty(2, 2, device, HISTORY)
    slots.history.copy_(torch.randint(3, (2, HISTORY), generator=rng))
    slots.length.copy_(torch.tensor([HISTORY - 9, 40]))
    slots.match_chances.copy_(torch.rand(slots.match_chances.shape, generator=rng))
    tokens = torch.rand(2, DEPTH, 5, generator=rng).argsort()[..., :4].to(device)
    drafts = trees.Candidates(tokens, torch.randn(2, DEPTH, 4, 4, generator=rng).log_softmax(-1).to(device))
    count = torch.tensor([3, 1], device=device)

    def work(fused: bool) -> list[Tensor]:
        lookup.note_tokens(slots, tokens[:, 0], count, fused)
        merged = lookup.with_continuation(drafts, slots, ROWS - 1, fused)
        return [slots.match.clone(), merged.tokens, merged.scores.exp()]

    return work
