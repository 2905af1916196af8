"""Top-k and then top-p, as the lowest logit that they keep."""

import numpy as np
import torch
from torch import Tensor

from dflash_trt.base.device import is_gpu


@torch.library.custom_op("dflash_trt::thresholds", mutates_args=())
def thresholds(scaled: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Give the lowest logit [B, S, 1] that each row keeps, for each slot's settings [B].

    The largest of the scaled logits [B, S, V] is 0, and `weights` are their exponentials.
    This is one operation to torch, since on a CPU it reads values to decide how much work to do.
    """
    if is_gpu(scaled.device):
        return by_sorting(scaled, weights, top_k, top_p)
    by_slot = zip(scaled.numpy(), weights.numpy(), top_k.tolist(), top_p.tolist(), strict=True)
    lowest = [[_search(x, w, k, p) for x, w in zip(rows, exps, strict=True)] for rows, exps, k, p in by_slot]
    return torch.from_numpy(np.array(lowest, np.float32))[..., None]


def by_sorting(scaled: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Define `thresholds` in fixed shapes. A GPU runs this only if the sampling kernel has failed its check."""
    ordered, order = scaled.sort(descending=True)
    batch, rows, vocab_size = ordered.shape
    last = torch.where(top_k > 0, top_k, vocab_size)[:, None, None].expand(batch, rows, 1) - 1
    mass, share = weights.gather(-1, order).cumsum_(-1), top_p[:, None, None]
    nucleus = torch.searchsorted(mass, share * mass.gather(-1, last))  # the first token that reaches the share
    return ordered.gather(-1, torch.where(share < 1, torch.minimum(nucleus, last), last))


def _search(scaled: np.ndarray, weights: np.ndarray, top_k: int, top_p: float) -> float:
    """Find one row's threshold, sorting only the few tokens that can matter."""
    if top_k:
        ordered = np.sort(np.partition(scaled, -top_k)[-top_k:])[::-1]
        if top_p == 1:
            return float(ordered[-1])
        mass = np.exp(ordered).cumsum(dtype=np.float64)
        return float(ordered[min(top_k - 1, mass.searchsorted(top_p * mass[-1]))])
    total = float(weights.sum())
    if top_p == 1 or not np.isfinite(total):
        return -np.inf
    # Tokens below the second bar cannot add up to what top-p leaves out. Usually those above the first are enough.
    for bar in (1e-3, (1 - top_p) * total / len(weights)):
        ordered = np.sort(scaled[weights >= min(bar, 1)])[::-1]
        mass = np.exp(ordered).cumsum(dtype=np.float64)
        if mass[-1] >= top_p * total:
            break
    return float(ordered[min(len(ordered) - 1, mass.searchsorted(top_p * total))])


@thresholds.register_fake
def _shape_of_thresholds(scaled: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    return scaled.new_empty(*scaled.shape[:2], 1)
