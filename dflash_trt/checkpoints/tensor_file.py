"""Reading a safetensors file without mapping it, as its library would. A mapped file that is cut kills the process."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeInt

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import parse_json, refuse_lfs_pointer
from dflash_trt.base.validation import Foreign

MAX_HEADER_BYTES = 100_000_000  # as in the library
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # scales that are powers of two, which other checkpoints store as plain bytes
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _Listed(Foreign):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: list[NonNegativeInt] = Field(min_length=2, max_length=2)


class StoredTensor(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    type: str
    start: int  # in the file

    def read(self) -> torch.Tensor:
        if self.type not in _DTYPES:
            raise DFlashError(f"{self.path} has tensors of the type {self.type:.20}. Use an unquantised checkpoint.")
        tensor = torch.empty(self.shape, dtype=_DTYPES[self.type], device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise DFlashError(f"{self.path} is cut off. Download it again.")
        return tensor


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """List a file's tensors by name, once its header is seen to describe exactly the bytes that follow it."""
    damaged = DFlashError(f"{path} is cut off or damaged. Download it again.")
    with path.open("rb") as file:
        refuse_lfs_pointer(file.peek(64), path)
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= MAX_HEADER_BYTES else b""
    try:
        header = parse_json(text, path)
        listed = {name: _Listed.model_validate(entry) for name, entry in header.items() if name != "__metadata__"}
    except (DFlashError, AttributeError, ValueError):
        raise damaged from None
    tensors, position = {}, 8 + length
    for name, entry in sorted(listed.items(), key=lambda item: item[1].data_offsets):
        start, end = (8 + length + offset for offset in entry.data_offsets)
        dtype = _DTYPES.get(entry.dtype)  # a tensor of another type does no harm unless it is read
        if start != position or (dtype and end - start != math.prod(entry.shape) * dtype.itemsize):
            raise damaged
        tensors[name], position = StoredTensor(path, tuple(entry.shape), entry.dtype, start), end
    if position != path.stat().st_size:
        raise damaged
    return dict(sorted(tensors.items()))
