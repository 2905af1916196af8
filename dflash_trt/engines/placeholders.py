"""Engines that are built without their large weights, and get them from the bundle as they load.

The builder then needs little host memory. Each placeholder is named by its offset in the graph's file of weights.
"""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dflash_trt.base.errors import DFlashError

FROM_VALUES = 1 << 13  # smaller tensors stay in the engine, where the builder can fold them
_PREFIX = "stored_at_"


def placeholder_name(offset: int | None, dtype: str) -> str:
    return f"{_PREFIX}{offset}_{dtype}"


def inputs_as_placeholders(trt: Any, network: Any) -> bool:
    """Turn the inputs that stand for weights into constants with no data, and say whether there were any."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    stored, layers = {tensor.name: tensor for tensor in inputs if tensor.name.startswith(_PREFIX)}, list(network)
    constants = {}
    for name, tensor in stored.items():
        constant = network.add_constant(tensor.shape, trt.Weights(tensor.dtype, 0, trt.volume(tensor.shape)))
        # Only the layer's own descriptor tells one placeholder from another.
        is_named = constant is not None and network.set_weights_name(constant.weights, name)
        if not (is_named and network.mark_weights_refittable(name)):  # only marked weights are stripped and refitted
            raise DFlashError(
                "This TensorRT builds only with all weights in memory. Upgrade it, or use --backend torch."
            )
        constants[name] = constant.get_output(0)
    for layer in layers:
        for index in range(layer.num_inputs):
            if (tensor := layer.get_input(index)) is not None and tensor.name in constants:
                layer.set_input(index, constants[tensor.name])
    for tensor in stored.values():
        network.remove_tensor(tensor)
    return bool(stored)


def has_placeholders(module: nn.Module) -> bool:
    return any(weight.numel() >= FROM_VALUES for weight in module.parameters())


def refit(trt: Any, engine: Any, logger: Any, path: Path) -> None:
    """Give an engine its weights from the file at `path`, which is mapped and not read into memory."""
    if not (engine.refittable and (refitter := trt.Refitter(engine, logger)).get_all_weights()):
        raise DFlashError(f"This TensorRT has built an engine that cannot take {path.name}. Use --backend torch.")
    data = np.memmap(path, np.uint8, "r")

    def give(name: str) -> bool:
        wanted, offset = refitter.get_weights_prototype(name), int(name.removeprefix(_PREFIX).partition("_")[0])
        weights = trt.Weights(wanted.dtype, data.ctypes.data + offset, wanted.size)
        return offset + weights.nbytes <= len(data) and refitter.set_named_weights(name, weights)

    if not (all(map(give, refitter.get_all_weights())) and refitter.refit_cuda_engine()):
        raise DFlashError(f"TensorRT cannot take the weights in {path}; its log above says why. Try --backend torch.")
