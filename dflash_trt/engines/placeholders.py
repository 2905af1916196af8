"""Engines that are built without their large weights, and get them from the bundle as they load.

The builder then needs little host memory. Each placeholder is named by its offset in the graph's file of weights.
"""

from pathlib import Path
from typing import Any

import numpy as np

from dflash_trt.base.errors import DFlashError

FROM_VALUES = 1 << 13  # smaller tensors stay in the engine, where the builder can fold them
_PREFIX = "stored_at_"


def placeholder_name(offset: int | None, dtype: str) -> str:
    return f"{_PREFIX}{offset}_{dtype}"


def inputs_as_placeholders(trt: Any, network: Any) -> bool:
    """Inputs with such a name become constants with no data. Gives whether there were any."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    stored, layers = {tensor.name: tensor for tensor in inputs if tensor.name.startswith(_PREFIX)}, list(network)
    constants = {}
    for name, tensor in stored.items():
        constant = network.add_constant(tensor.shape, trt.Weights(tensor.dtype, 0, trt.volume(tensor.shape)))
        # Only the layer's own descriptor tells one placeholder from another.
        if constant is None or not network.set_weights_name(constant.weights, name):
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


def refit(trt: Any, engine: Any, logger: Any, path: Path) -> None:
    """From the file of weights at `path`, which is mapped and not read into memory."""
    if not engine.refittable:  # its graph has no large weights
        return
    refitter, data = trt.Refitter(engine, logger), np.memmap(path, np.uint8, "r")

    def give(name: str) -> bool:
        wanted, offset = refitter.get_weights_prototype(name), int(name.removeprefix(_PREFIX).partition("_")[0])
        weights = trt.Weights(wanted.dtype, data.ctypes.data + offset, wanted.size)
        return offset + weights.nbytes <= len(data) and refitter.set_named_weights(name, weights)

    if not (all(map(give, refitter.get_all_weights())) and refitter.refit_cuda_engine()):
        raise DFlashError(f"TensorRT cannot take the weights in {path}; its log above says why. Try --backend torch.")
