"""What the round needs from a backend: run this graph on these tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dflash_trt.backends.cuda_graphs import CudaGraphs
from dflash_trt.backends.phases import Phases
from dflash_trt.bundle.graph_io import Signature
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.errors import DFlashError


class Backend(ABC):
    name: str
    min_rows = 1  # the fewest rows that a graph takes
    tree_barrier = 0  # if set, a tree's cache rows must not cross a multiple of it

    def __init__(self, manifest: Manifest, limits: Limits, device: torch.device, cuda_graphs: bool = True) -> None:
        self.manifest, self.limits, self.device = manifest, limits, device
        self.dtype: torch.dtype = getattr(torch, manifest.dtype)
        self.phases = Phases(device)
        on_gpu = device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if on_gpu else None
        self.graphs = CudaGraphs(self.stream) if self.stream and cuda_graphs else None

    @abstractmethod
    def run(self, graph: str, inputs: Sequence[Tensor], caches: Tensor | None = None) -> Sequence[Tensor]:
        """Run a graph on inputs in its signature's order, updating caches [layers, 2, B, ...] in place.

        The results may be views of buffers that the graph's next run overwrites.
        """

    @property
    def description(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{self.name} on {where}"

    @contextmanager
    def active(self) -> Iterator[None]:
        """The setting for all work with this backend, entered by the thread that does it."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.default_stream(self.device))  # which filled the weights
        with torch.no_grad(), torch.cuda.stream(self.stream), explaining_memory_errors():
            yield

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The fastest way to call a function of fixed shapes and addresses again and again."""
        return self.graphs.capture(function) if self.graphs else function


class Buffers:
    """A graph's inputs and outputs, allocated once. Each shape is a view of their beginnings."""

    def __init__(self, signature: Signature, backend: Backend) -> None:
        self.signature = signature
        depth, limits = backend.manifest.drafter.depth, backend.limits
        sizes = (limits.largest(depth), limits.largest_prefill(depth))
        self._ports = [*signature.inputs.values(), *signature.outputs.values()]
        self._storage = [
            torch.empty(max(math.prod(port.sized(s)) for s in sizes), dtype=port.dtype, device=backend.device)
            for port in self._ports
        ]

    def views(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Where inputs of these shapes go, and where the outputs will be."""
        sizes: dict[str, int] = {}
        for port, tensor in zip(self.signature.inputs.values(), inputs, strict=True):
            sizes |= {name: size for name, size in zip(port.shape, tensor.shape, strict=True) if isinstance(name, str)}
        shapes = [port.sized(sizes) for port in self._ports]
        views = [flat[: math.prod(shape)].view(shape) for flat, shape in zip(self._storage, shapes, strict=True)]
        return views[: len(inputs)], views[len(inputs) :]


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DFlashError(
            "The GPU is out of memory. Lower --max-num-seqs or --max-model-len (with engines, by building again), "
            "or export with --quantize; `dflash-trt inspect` shows what each needs."
        ) from None


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
