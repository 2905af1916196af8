"""Running a model that is larger than memory on a CPU, with one large weight in memory at a time."""

from typing import Any

from torch import Tensor, nn

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.models.layers.weighted import ReadWeight, stream_weights


class StreamingBackend(TorchBackend):
    """A torch backend that holds one large weight at a time, so that a model larger than memory can run."""

    largest = 0.0  # of the values that any layer has passed on

    def _load(self, module: nn.Module, read: ReadWeight) -> None:
        stream_weights(module, read)
        for layer in getattr(module, "layers", ()):
            layer.register_forward_hook(self._note_size)

    def _note_size(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        passed_on = output if isinstance(output, Tensor) else output[1].settled()  # with several streams
        self.largest = max(self.largest, float(passed_on.abs().max()))
