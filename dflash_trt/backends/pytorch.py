"""The torch definition itself: compiled and captured on a GPU, and the oracle on a CPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dflash_trt.backends.base import Backend
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.decoder import DecoderLayer
from dflash_trt.models.layers.weighted import ReadWeight, fill
from dflash_trt.progress import log


class TorchBackend(Backend):
    name = "torch"

    def __init__(
        self,
        manifest: Manifest,
        readers: Mapping[str, ReadWeight],
        limits: Limits,
        device: torch.device,
        threads: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        super().__init__(manifest, limits, device, cuda_graphs)
        self.threads = threads or torch.get_num_threads()
        self.modules = {graph: self._load(manifest.module(graph), read) for graph, read in readers.items()}
        if device.type == "cuda" and "target" in self.modules:
            self.compile()

    @property
    def description(self) -> str:
        return super().description + ("" if self.runner.stream else f", {self.threads} threads")

    def _load(self, module: nn.Module, read: ReadWeight) -> nn.Module:
        return fill(module, read, self.device)

    def compile(self, **options: Any) -> None:
        """Fuse the small operations of the target's layers. All layers share the compiled code."""
        for name in ("start", "finish"):
            compiled = _compiled(getattr(DecoderLayer, name), options)
            for layer in self.modules["target"].modules():
                if isinstance(layer, DecoderLayer):
                    setattr(layer, name, compiled.__get__(layer))

    def run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        with self.phases(f"{graph} graph"):
            result = self.modules[graph](*inputs, *([state] if state else []))
        return result if isinstance(result, tuple) else (result,)

    @contextmanager
    def active(self) -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with super().active():
                yield
        finally:
            torch.set_num_threads(usual)


def _compiled(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """The compiled function, or the plain one from the moment that compiling fails."""
    from torch._dynamo.exc import TorchDynamoException

    current = torch.compile(function, dynamic=True, **options)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except TorchDynamoException as error:  # a Jetson often has no C compiler for Triton
            log.warning("torch.compile failed, so the target runs uncompiled, more slowly: %.200s", error)
            current = function
            return function(*arguments)

    return call
