"""Rounding to int4 with error feedback, as in GPTQ (Frantar et al., 2022).

A matrix's inputs are correlated. So the error of rounding the weights of one input can be made up for, in part, by
moving those of the inputs that are not rounded yet. That is done within blocks of adjacent inputs, all blocks at
once. A short text tells too little about longer blocks, which did worse.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, BATCH = 128, 16  # inputs. The errors of a batch are passed on to the later ones in one product
DAMPING = 0.03  # of the inputs' mean square, which is added to each one's
LARGEST_ROW = 4  # times the median. A text's first token has huge values, and would count for more than all the rest


def input_moments(x: Tensor) -> Tensor:
    """Give the products of the inputs within each block, [blocks, BLOCK, BLOCK], summed over rows x [N, inputs]."""
    size = x.norm(dim=1, keepdim=True).clamp(min=1e-20)
    blocks = _in_blocks(x * (LARGEST_ROW * size.median() / size).clamp(max=1))
    return blocks @ blocks.mT


def _in_blocks(rows: Tensor, filler: float = 0) -> Tensor:
    """Lay [N, inputs] out as [blocks, BLOCK, N]."""
    return F.pad(rows, (0, -rows.shape[1] % BLOCK), value=filler).T.unflatten(0, (-1, BLOCK))


class ErrorFeedback:
    def __init__(self, moments: Tensor, inputs: int) -> None:
        mean_square = moments.diagonal(dim1=1, dim2=2).sum() / inputs + 1e-30
        moments = moments.double() / mean_square + DAMPING * torch.eye(BLOCK)
        squares = moments.diagonal(dim1=1, dim2=2)
        self.importance = squares.flatten()[:inputs].float()  # of each input's weights

        # The largest inputs go first, while most others can still make up for them.
        self._blocks, self._order = torch.arange(len(moments))[:, None], squares.argsort(descending=True, stable=True)
        in_order = moments[self._blocks[:, :, None], self._order[:, :, None], self._order[:, None]]
        factor = torch.linalg.cholesky(torch.linalg.inv(in_order))
        # [blocks, j, i]: how much of input i's error is taken off the weights of input j.
        self._shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).float()

    def codes(self, weights: Tensor, steps: Tensor) -> Tensor:
        """Round weights [outputs, inputs] to int8 codes from -8 to 7, given the scale of each in `steps`."""
        inputs = weights.shape[1]
        weights, steps = (_in_blocks(part, filler=1)[self._blocks, self._order] for part in (weights, steps))
        codes = torch.empty_like(weights, dtype=torch.int8)
        for start in range(0, BLOCK, BATCH):
            end = start + BATCH
            for index in range(start, end):  # a rounded input's place then holds its error
                weight, step = weights[:, index], steps[:, index]
                weight -= (self._shares[:, index, None, start:index] @ weights[:, start:index])[:, 0]
                codes[:, index] = code = (weight / step).round_().clamp_(-8, 7)
                weight -= code.mul_(step)
            weights[:, end:] -= self._shares[:, end:, start:end] @ weights[:, start:end]
        return codes[self._blocks, self._order.argsort()].flatten(0, 1)[:inputs].T
