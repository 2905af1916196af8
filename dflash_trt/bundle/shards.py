"""A bundle's manifest as one of several ranks sees it."""

import math
from contextlib import suppress
from dataclasses import replace

from dflash_trt.base.errors import SettingError
from dflash_trt.base.validation import without_nulls
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.checkpoints.packed import SMALLEST_GROUP
from dflash_trt.models.layers.linear import Linear, matrices
from dflash_trt.models.state import declared_state
from dflash_trt.quant.packed import MatrixFormat

MOST_RANKS = 16


def sharded(bundle: Bundle, ranks: int) -> Bundle:
    """Give the bundle as the first of so many ranks sees it, which also holds the head and the drafter."""
    return bundle if ranks == 1 else replace(bundle, manifest=shard_of(bundle.manifest, ranks), whole=bundle.manifest)


def shard_of(whole: Manifest, ranks: int) -> Manifest:
    try:
        return _shard(whole, ranks)
    except SettingError as error:
        *others, last = map(str, sizes_that_work(whole))
        choices = f"{', '.join(others)} or {last}" if others else last
        raise SettingError(f"--tensor-parallel-size is {ranks}, but {error}. This model takes {choices}.") from None


def sizes_that_work(whole: Manifest) -> list[int]:
    sizes = []
    for ranks in range(1, MOST_RANKS + 1):
        with suppress(SettingError):
            _shard(whole, ranks)
            sizes.append(ranks)
    return sizes


def _shard(whole: Manifest, ranks: int) -> Manifest:
    if not (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        raise SettingError(f"there can be from 1 to {MOST_RANKS} ranks")
    if ranks == 1:
        return whole
    bare = whole.model_copy(update={"target": whole.target.shard(ranks), "state": {}})
    module = bare.module("target")
    formats = {name: _regrouped(matrix, whole.quantization) for name, matrix in matrices(module).items()}
    quantised = without_nulls(formats)
    came_quantised = whole.came_quantised | ({"target": quantised} if quantised else {})
    state = whole.state | {"target": declared_state(module)}
    return bare.model_copy(update={"state": state, "came_quantised": came_quantised})


def _regrouped(shard: Linear, quantization: str | None) -> MatrixFormat | None:
    """Give the `came_as` of a matrix's shard. Where a cut crosses a group, both sides keep its scale and its codes."""

    def within(format: MatrixFormat | None) -> MatrixFormat | None:
        if not (format and format.group):
            return format
        if (group := math.gcd(format.group, shard.in_features)) < SMALLEST_GROUP:
            raise SettingError(f"that would cut its groups of {format.kind} weights to under {SMALLEST_GROUP}")
        return format.model_copy(update={"group": group})

    stored = within(shard.format(quantization))
    return stored if shard.keeps_its_codes(quantization) else shard.came_as
