"""What comes before and after the experts' products: choosing the experts, and mixing their results."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.launch import ceil_div, kernels_of, power_of_2

_SCORES_AT_ONCE, _COLUMNS = 4096, 256


@dataclass(frozen=True)
class Addends:
    """What is added to the mix of a row's experts."""

    shared: Tensor | None = None  # [N, H], the result of an expert that every row takes
    x: Tensor | None = None  # [N, H], that expert's input
    gate: Tensor | None = None  # [1, H]. The sigmoid of its product with the input is that expert's share
    total: Tensor | None = None  # [N, H], the residual stream

    def added_to(self, mixed: Tensor) -> Tensor:
        if self.shared is not None and self.x is not None and self.gate is not None:
            mixed = mixed + F.linear(self.x.float(), self.gate.float()).sigmoid().to(mixed.dtype) * self.shared
        return mixed if self.total is None else self.total + mixed


def choose(scores: Tensor, count: int, fused: bool) -> tuple[Choices, Tensor]:
    """Choose each row's `count` best experts by float32 scores [N, E], and give their scores [N, count] too."""
    rows, experts = scores.shape
    if not fused:
        best, chosen = scores.topk(count)
        return Choices(chosen, experts), best
    chosen, best = scores.new_empty(rows, count, dtype=torch.long), scores.new_empty(rows, count)
    lists, counts = (scores.new_empty(shape, dtype=torch.int32) for shape in ((experts, rows * count), (experts,)))
    width = power_of_2(experts)
    sizes = {"EXPERTS": experts, "CHOSEN": count, "WIDTH": width, "BLOCK": min(32, max(1, _SCORES_AT_ONCE // width))}
    kernels_of("experts").choose_kernel[(experts,)](scores.contiguous(), chosen, best, lists, counts, rows, **sizes)
    return Choices(chosen, experts, listed=(lists, counts)), best


def shares_of(weights: Tensor, are_scores: bool) -> Tensor:
    return weights.softmax(-1) if are_scores else weights


def mix(results: Tensor, weights: Tensor, are_scores: bool, addends: Addends, fused: bool) -> Tensor:
    """Mix results [N, k, H] into [N, H] by float32 weights [N, k], which are shares or else the scores for them."""
    if not fused:
        return addends.added_to((results * shares_of(weights, are_scores)[:, :, None]).sum(1).to(results.dtype))
    rows, chosen, size = results.shape
    mixed = results.new_empty(rows, size)
    given = (results, weights, addends.shared, addends.x, addends.gate, addends.total)
    kernels_of("experts").mix_kernel[(rows, ceil_div(size, _COLUMNS))](
        *(mixed if tensor is None else tensor.contiguous() for tensor in given),  # one that is absent is not read
        mixed,
        SIZE=size,
        LANES=power_of_2(size),
        CHOSEN=chosen,
        PAIRS=power_of_2(chosen),
        ARE_SCORES=are_scores,
        HAS_SHARED=addends.shared is not None,
        HAS_TOTAL=addends.total is not None,
        BLOCK=_COLUMNS,
    )
    return mixed
