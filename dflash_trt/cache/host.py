"""Copies of the device's state in host memory. On a GPU they are queued, and the host never waits for one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.base.device import current_stream, new_stream, on_stream
from dflash_trt.ops.launch import power_of_2

PIECE_BYTES = 4 << 20  # torch rounds pinned memory up to a power of 2, and reuses only pieces of the same size


@dataclass(frozen=True, eq=False)
class HostCopy:
    pieces: list[list[Tensor]]  # for each of some tensors, its bytes
    nbytes: int


class Offloader:
    """Copies state to the host and back. Saving has its own stream, so the next rounds run beside the last copy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, new_stream(device)
        self._leaving: list[Tensor] = []  # which must live until that stream has read them

    def save(self, views: Sequence[Tensor]) -> HostCopy:
        self._catch_up()
        snapshots = [view.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for view in views]
        if self._stream is None:
            return HostCopy([[snapshot] for snapshot in snapshots], sum(map(len, snapshots)))
        self._leaving = snapshots
        self._stream.wait_stream(current_stream(self._device))
        with on_stream(self._stream):
            pieces = [[part.to("cpu", non_blocking=True) for part in data.split(PIECE_BYTES)] for data in snapshots]
        return HostCopy(pieces, sum(power_of_2(len(piece)) for parts in pieces for piece in parts))

    def restore(self, views: Sequence[Tensor], copy: HostCopy) -> None:
        self._catch_up()
        for view, pieces in zip(views, copy.pieces, strict=True):
            data = pieces[0]
            if self._stream:
                data = torch.empty(view.nbytes, dtype=torch.uint8, device=self._device)
                for part, piece in zip(data.split(PIECE_BYTES), pieces, strict=True):
                    part.copy_(piece, non_blocking=True)
            view.copy_(data.view(view.dtype).view(view.shape))

    def _catch_up(self) -> None:
        if self._stream:
            current_stream(self._device).wait_stream(self._stream)
            self._leaving = []
