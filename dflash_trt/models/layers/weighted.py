"""Modules that say where their weights come from, and in which type they are kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]
ReadWeight = Callable[[str], Tensor]
Module = TypeVar("Module", bound=nn.Module)


def _stacked(*parts: Tensor) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Source:
    """The checkpoint's tensors behind one of our weights, and how they make it."""

    parts: Shapes
    combine: Callable[..., Tensor] = _stacked


class Weighted(nn.Module):
    """The defaults also hold for any other module: the checkpoint has the weight as it is, under the same name."""

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({name: shape})

    def sections(self, size: int) -> list[int]:
        """Of the axis, of that size, along which ranks divide its weights. Each rank has a part of every section."""
        return [size]

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of this module's weights in a model that computes in `dtype`."""
        return dtype


def owned_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Weighted]]:
    """Each weight's name, the weight, and the module that answers for it."""
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        yield name, weight, owner if isinstance(owner, Weighted) else Weighted()


def sources(model: nn.Module) -> dict[str, Source]:
    return {name: owner.source(name, tuple(weight.shape)) for name, weight, owner in owned_weights(model)}


def without_weights(build: Callable[[], Module], dtype: torch.dtype = torch.float32) -> Module:
    """A frozen model on the meta device, whose weights have their shapes and types and take no memory."""
    with torch.device("meta"):
        model = build().requires_grad_(False).eval()
    for _, weight, owner in owned_weights(model):
        weight.data = weight.data.to(owner.weight_dtype(dtype))
    return model


def fill(model: Module, read: ReadWeight, device: torch.device | str) -> Module:
    """Give a model from `without_weights` its weights."""
    weights = {name: read(name).to(device, weight.dtype) for name, weight in model.named_parameters()}
    model.load_state_dict(weights, assign=True)
    return model
