"""One-sided SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each matrix's inputs.

It is for runs that are short of compute: a step costs two matrix products more than AdamW's.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MAX_WIDTH = 1024  # a wider matrix is rotated in slices of its inputs
MOMENTUM, DECAY = 0.9, 0.98
REFRESH_EVERY = 20


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(list(groups), {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state, gradient = self.state[weight], weight.grad
                state["step"] = state.get("step", 0) + 1
                update = _rotated_update(state, gradient) if gradient.dim() == 2 else _adam(state, gradient)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _adam(state: dict[Any, Any], gradient: Tensor) -> Tensor:
    if (step := state["step"]) == 1:
        state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    mean: Tensor = state["mean"].lerp_(gradient, 1 - MOMENTUM)
    square: Tensor = state["square"].mul_(DECAY).addcmul_(gradient, gradient, value=1 - DECAY)
    return (mean / square.sqrt().add_(1e-10)).mul_((1 - DECAY**step) ** 0.5 / (1 - MOMENTUM**step))


def _rotated_update(state: dict[Any, Any], gradient: Tensor) -> Tensor:
    """Give a matrix's Adam update, keeping both moments in the rotated space, as [slices, outputs, width]."""
    step, inputs = state["step"], gradient.shape[1]
    width = max(size for size in range(1, MAX_WIDTH + 1) if inputs % size == 0)
    slices = gradient.unflatten(1, (-1, width)).transpose(0, 1)
    if step == 1:
        state["covariance"] = slices.mT @ slices
        state["basis"] = torch.linalg.eigh(state["covariance"].double()).eigenvectors.flip(2).float()
    elif step % 4 == 0 or step < REFRESH_EVERY:
        state["covariance"].baddbmm_(slices.mT, slices, beta=0.9, alpha=0.1)
        if step in (4, 10) or step % REFRESH_EVERY == 0:
            _refresh_basis(state)
    update: Tensor = _adam(state, slices @ state["basis"]) @ state["basis"].mT
    return update.transpose(0, 1).flatten(1)


def _refresh_basis(state: dict[Any, Any]) -> None:
    """Refresh the basis by one power iteration. Each direction moves little, so the second moment stays valid."""
    old = state["basis"]
    pushed = state["covariance"] @ old
    order = (old * pushed).sum(1, keepdim=True).argsort(descending=True)
    state["basis"] = torch.linalg.qr(pushed.take_along_dim(order, 2)).Q
    state["mean"] = state["mean"] @ old.mT @ state["basis"]
    state["square"] = state["square"].take_along_dim(order, 2)
