"""The tensors that a round looks things up in."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dflash_trt.base.device import within_reach
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.manifest import NGRAMS, Bundle
from dflash_trt.bundle.ngram_table import NgramTable, RowLayout


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise DFlashError(f"{path} is damaged ({error}). Copy the bundle again, or export it anew.") from None


def ngram_table(bundle: Bundle, tables: Mapping[str, Tensor], device: torch.device) -> NgramTable | None:
    """Open the bundle's table of n-grams, if it has one. A CPU reads it from its file as it needs it."""
    if (layout := RowLayout.of(bundle.manifest)) is None:
        return None
    return NgramTable(layout, within_reach(layout.mapped(bundle.path(NGRAMS)), device), tables)
