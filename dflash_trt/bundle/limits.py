"""The sizes that engines are built for and that the runtime keeps within."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from dflash_trt.base.errors import SettingError
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Cache, LayerState, Recurrent, Ring, caches_among
from dflash_trt.ops.delta.spec import LONGEST_SOLVED
from dflash_trt.ops.rows import DECODE_ROWS

PREFILL_ROWS = 256  # a chunk of a prompt on a CPU
GPU_PREFILL_ROWS = 2048  # with fewer, a GPU waits for the weights, and above all for those of experts
MASKED_PREFILL_ROWS = 1024  # where attention reads a mask, which grows with them
MOST_PACKED = 4  # short prompts that share a chunk on a GPU
LARGE_BATCH = 8  # slots. Engines for more have a profile that is tuned for many rows
MIN_SPAN = 32
MAX_SLOTS = 256
DEFAULT_LENGTH, DEFAULT_SERVING_SLOTS = 4096, 8
# A last round can overshoot the limit by a block, and an idle slot then still takes the widest write.
SPARE_ROWS = 128


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    # The defaults are a CPU's, and those of engines that release 0.1.0 built.
    prefill_rows: int = PREFILL_ROWS  # the most rows of a prefill step, over all its slots
    prefill_slots: int = 1

    @classmethod
    def resolve(cls, model: StackSettings, max_model_len: int | None, max_num_seqs: int) -> "Limits":
        positions = model.max_positions
        length = min(DEFAULT_LENGTH, positions) if max_model_len is None else max_model_len
        if not 2 <= length <= positions:
            raise SettingError(f"--max-model-len is {length}. This model takes from 2 to {positions}.")
        if not 1 <= max_num_seqs <= MAX_SLOTS:
            raise SettingError(f"--max-num-seqs is {max_num_seqs}. Give a number from 1 to {MAX_SLOTS}.")
        return cls(length, max_num_seqs)

    def on_gpu(self, prefill_rows: int = GPU_PREFILL_ROWS) -> "Limits":
        # A prefill profile for one slot, beside a round's for several, makes an engine hold its weights twice.
        return replace(self, prefill_rows=prefill_rows, prefill_slots=min(self.max_num_seqs, MOST_PACKED))

    def without_our_kernels(self, states: Iterable[LayerState]) -> "Limits":
        """On a GPU."""
        is_hybrid = any(isinstance(state, Recurrent) for state in states)
        return self.on_gpu(LONGEST_SOLVED if is_hybrid else MASKED_PREFILL_ROWS)

    @property
    def packed_rows(self) -> int:
        """The most rows of each slot when several are prefilled together."""
        return min(self.prefill_rows // MOST_PACKED, self.cache_rows - SPARE_ROWS)

    def profiles(self, has_state: bool) -> list[str]:
        """An engine's optimisation profiles, in order. A head has no state, and sees only one row of a prompt."""
        has_large_batches = self.prefill_slots > 1 and self.max_num_seqs > LARGE_BATCH
        return ["round", *["prefill"] * has_state, *["large batch"] * has_large_batches]

    @property
    def cache_rows(self) -> int:
        """A multiple of 64, which keeps every slot's address aligned as TensorRT needs."""
        return -(-self.max_model_len // 64) * 64 + SPARE_ROWS

    def rows_of(self, state: Cache | Ring) -> int:
        return state.rows(self.cache_rows, self.prefill_rows + SPARE_ROWS)

    def state_sizes(self, states: Iterable[LayerState]) -> dict[str, int]:
        """The numbers behind the symbols in these states' shapes."""
        return {state.rows_symbol: self.rows_of(state) for state in caches_among(states)}

    def state_bytes(self, states: Sequence[LayerState], dtype: torch.dtype) -> int:
        sizes = self.state_sizes(states)
        return self.max_num_seqs * sum(
            own_dtype.itemsize * math.prod(sizes[size] if isinstance(size, str) else size for size in shape)
            for state in states
            for own_dtype, shape in state.tensors(dtype).values()
        )

    def largest(self, depth: int) -> dict[str, int]:
        """The most that each symbolic size reaches while decoding, for a drafter of that depth."""
        rows = max(DECODE_ROWS, depth + 1)
        return {"B": self.max_num_seqs, "S": rows, "N": self.max_num_seqs * rows, "W": self.cache_rows}

    def largest_prefill(self, depth: int) -> dict[str, int]:
        # TensorRT refuses a profile whose write could be longer than the cache.
        return self.largest(depth) | {
            "B": self.prefill_slots,
            "S": min(self.prefill_rows, self.cache_rows - SPARE_ROWS),
        }
