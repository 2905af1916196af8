"""Modules that say where their weights come from, and in which type they are kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]
ReadWeight = Callable[[str], Tensor]
Convert = Callable[[Tensor, Tensor], Tensor]  # a weight as it was read, given its placeholder
Module = TypeVar("Module", bound=nn.Module)
LARGE_WEIGHT = 1 << 20  # elements


def _stacked(*parts: Tensor) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Source:
    """The checkpoint's tensors behind one of our weights, and how they make it."""

    parts: Shapes
    combine: Callable[..., Tensor] = _stacked


class Weighted(nn.Module):
    """A module that describes its weights. By default, as for any other, each is stored as it is, under its name."""

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({name: shape})

    def sections(self, size: int) -> list[int]:
        """Split the axis of that size along which ranks divide the weights. Each rank has a part of every section."""
        return [size]

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Give the type of this module's weights in a model that computes in `dtype`."""
        return dtype


class InFloat32(Weighted):
    """A module whose own weights stay in float32, whatever the model computes in."""

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


def owned_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Weighted]]:
    """Yield each weight's name, the weight, and the module that answers for it."""
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        yield name, weight, owner if isinstance(owner, Weighted) else Weighted()


def sources(model: nn.Module) -> dict[str, Source]:
    return {name: owner.source(name, tuple(weight.shape)) for name, weight, owner in owned_weights(model)}


def without_weights(build: Callable[[], Module], dtype: torch.dtype = torch.float32) -> Module:
    """Build a frozen model on the meta device, whose weights have their shapes and types and take no memory."""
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


def stream_weights(
    model: nn.Module,
    read: ReadWeight,
    convert: Convert = lambda weight, _: weight.float(),
    unused: tuple[str, ...] = (),
    all_at_once: bool = False,
) -> None:
    """Give a model on the meta device its weights, but each large one only while its module runs."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if not name.startswith(unused):
            _stream_weight(model, name, weight, read, convert, all_at_once)


def _stream_weight(
    model: nn.Module, name: str, placeholder: nn.Parameter, read: ReadWeight, convert: Convert, at_once: bool
) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    # Our experts and our streams' mixers use these matrices without calling them.
    is_used_by_its_parent = ".experts." in path or path.endswith("input_mix_weight_up")
    user = model.get_submodule(path.rpartition(".")[0]) if is_used_by_its_parent else module

    def load(*_: object) -> None:
        setattr(module, leaf, nn.Parameter(convert(read(name), placeholder), requires_grad=False))

    if at_once or placeholder.numel() < LARGE_WEIGHT:
        load()
    else:
        user.register_forward_pre_hook(load)
        user.register_forward_hook(lambda *_: setattr(module, leaf, placeholder))
