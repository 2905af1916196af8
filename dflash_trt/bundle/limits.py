"""The sizes that engines are built for and that the runtime keeps within."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from dflash_trt.base.errors import SettingError, require_choice
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Cache, LayerState, PagedCache, Recurrent, sized_by_limits
from dflash_trt.ops.delta.spec import LONGEST_SOLVED
from dflash_trt.ops.launch import ceil_div, power_of_2
from dflash_trt.ops.rows import DECODE_ROWS, LONGEST_ROUND
from dflash_trt.quant.kinds import INT8

PREFILL_ROWS = 256  # a chunk of a prompt on a CPU
GPU_PREFILL_ROWS = 2048  # with fewer, a GPU waits for the weights, and above all for those of experts
MASKED_PREFILL_ROWS = 1024  # where attention reads a mask, which grows with them
CAPTURED_PREFILL_ROWS = 512  # over all slots. A step with no more is a CUDA graph
MOST_PACKED = 4  # short prompts that share a chunk on a GPU
LARGE_BATCH = 8  # slots. Engines for more have a profile that is tuned for many rows
MIN_SPAN = 32
MAX_SLOTS = 256
DEFAULT_LENGTH, DEFAULT_SERVING_SLOTS = 4096, 8
# A last round can overshoot the limit by a block, and an idle slot then still takes the widest write.
SPARE_ROWS = 128
REACH = LONGEST_ROUND + 1  # of the rows that a round can accept or draft from, past a slot's tokens
KV_CACHE_DTYPES = ("auto", INT8.name)
SMALLEST_PAGE, LARGEST_PAGE = 32, 256  # rows. The smallest holds a tile of the attention kernel


@dataclass(frozen=True)
class LimitArgs:
    """The limits that a user has asked for. None leaves one open."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_total_tokens: int | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        require_choice("--kv-cache-dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        if self.max_total_tokens is not None and self.max_total_tokens < 2:
            raise SettingError(f"--max-total-tokens is {self.max_total_tokens}. Give at least 2.")


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    # The defaults are a CPU's, and those of engines that release 0.1.0 built.
    prefill_rows: int = PREFILL_ROWS  # the most rows of a prefill step, over all its slots
    prefill_slots: int = 1
    max_total_tokens: int = 0  # in the pool. With 0 there is none, and each slot has a dense cache
    kv_cache_dtype: str = "auto"
    picture_rows: int = 0  # that a step must be able to take, since a picture's rows see each other

    @classmethod
    def from_args(cls, model: StackSettings, args: LimitArgs) -> "Limits":
        """Fill in the defaults of a bundle that is served. By default the pool has the whole length for each slot."""
        positions, total, max_model_len = model.max_positions, args.max_total_tokens, args.max_model_len
        max_num_seqs = DEFAULT_SERVING_SLOTS if args.max_num_seqs is None else args.max_num_seqs
        length = min(DEFAULT_LENGTH, positions, total or positions) if max_model_len is None else max_model_len
        if not 2 <= length <= positions:
            raise SettingError(f"--max-model-len is {length}. This model takes from 2 to {positions}.")
        if not 1 <= max_num_seqs <= MAX_SLOTS:
            raise SettingError(f"--max-num-seqs is {max_num_seqs}. Give a number from 1 to {MAX_SLOTS}.")
        if total and total < length:
            raise SettingError(
                f"--max-total-tokens is {total}, so one request of {length} tokens would not fit. "
                "Raise it, or lower --max-model-len."
            )
        whole = length * max_num_seqs
        total = min(total or whole, whole)
        picture_rows = ceil_div(model.rows_read_together, 64) * 64
        return cls(length, max_num_seqs, max(PREFILL_ROWS, picture_rows), 1, total, args.kv_cache_dtype, picture_rows)

    def without_pool(self) -> "Limits":
        """Give the limits for a dense cache. Each slot has the whole length, so a smaller pool means fewer slots."""
        if self.has_int8_cache:
            raise SettingError(
                "Only our own attention reads an int8 cache. Use --backend torch, or full TensorRT with "
                "--kv-inject plugin, or leave out --kv-cache-dtype."
            )
        return replace(self.for_slots(self.whole_requests), max_total_tokens=0)

    def __str__(self) -> str:
        parts = [
            f"{self.max_model_len:,} tokens a request (--max-model-len)",
            f"{self.max_num_seqs} at once (--max-num-seqs)",
        ]
        if 0 < self.max_total_tokens < self.max_model_len * self.max_num_seqs:
            parts.append(f"{self.max_total_tokens:,} tokens for all together (--max-total-tokens)")
        return ", ".join(parts) + ", in an int8 cache (--kv-cache-dtype)" * self.has_int8_cache

    def for_slots(self, slots: int) -> "Limits":
        total = min(self.max_total_tokens, self.max_model_len * slots)
        return replace(self, max_num_seqs=slots, prefill_slots=min(self.prefill_slots, slots), max_total_tokens=total)

    @property
    def whole_requests(self) -> int:
        """How many requests of the whole length fit at once."""
        return self.max_total_tokens // self.max_model_len or (1 if self.max_total_tokens else self.max_num_seqs)

    @property
    def has_int8_cache(self) -> bool:
        return self.kv_cache_dtype == INT8.name

    @property
    def page_rows(self) -> int:
        """The rows of a page, and of a block of a dense cache on the host. Long contexts take fewer, larger ones."""
        return min(max(power_of_2(self.max_model_len) // 128, SMALLEST_PAGE), LARGEST_PAGE)

    def pages_for(self, tokens: int) -> int:
        """Count the pages for that many tokens, with room for a round after them."""
        return ceil_div(tokens + REACH, self.page_rows)

    @property
    def usable_pages(self) -> int:
        """The pages that requests need, and one more to copy a page that is shared in part."""
        whole, rest = divmod(self.max_total_tokens, self.max_model_len)
        return whole * self.pages_for(self.cache_rows - SPARE_ROWS) + (rest and self.pages_for(rest)) + 1

    def as_stored(self, state: LayerState) -> LayerState:
        if not (self.max_total_tokens and isinstance(state, Cache)):
            return state
        if self.has_int8_cache and state.head_size % 4:
            raise SettingError("An int8 cache needs heads whose size is a multiple of 4. Leave out --kv-cache-dtype.")
        return PagedCache(kv_heads=state.kv_heads, head_size=state.head_size, rounded=self.has_int8_cache)

    def on_gpu(self, prefill_rows: int = GPU_PREFILL_ROWS) -> "Limits":
        # A prefill profile for one slot, beside a round's for several, makes an engine hold its weights twice.
        slots = min(self.max_num_seqs, MOST_PACKED)
        return replace(self, prefill_rows=max(prefill_rows, self.picture_rows), prefill_slots=slots)

    def without_our_kernels(self, states: Iterable[LayerState]) -> "Limits":
        """Give the limits for a GPU that runs standard operators, whose chunks are shorter."""
        is_hybrid = any(isinstance(state, Recurrent) for state in states)
        return self.on_gpu(LONGEST_SOLVED if is_hybrid else MASKED_PREFILL_ROWS)

    def captured_prefills(self) -> list[tuple[int, int]]:
        """List the slots and the rows of the prefill steps that a server with a pool captures."""
        most = min(CAPTURED_PREFILL_ROWS, self.prefill_rows)
        lengths = [DECODE_ROWS, *range(64, min(most, self.cache_rows - SPARE_ROWS) + 1, 64)]
        return [(slots, rows) for slots in range(1, self.prefill_slots + 1) for rows in lengths if slots * rows <= most]

    def profiles(self, graph: str) -> list[str]:
        """Name an engine's optimisation profiles, in order. A head has no state, and sees only one row of a prompt."""
        if graph == "tower":
            return ["picture"]
        has_large_batches = self.prefill_slots > 1 and self.max_num_seqs > LARGE_BATCH
        return ["round", *["prefill"] * (not graph.endswith("head")), *["large batch"] * has_large_batches]

    @property
    def cache_rows(self) -> int:
        """The rows of a slot's cache: a multiple of 64, which keeps every slot's address aligned as TensorRT needs."""
        return -(-self.max_model_len // 64) * 64 + SPARE_ROWS

    def state_sizes(self, states: Iterable[LayerState]) -> dict[str, int]:
        """Give the numbers behind the symbols in these states' shapes."""
        table_length = ceil_div(self.cache_rows, 64 * self.page_rows) * 64  # which aligns each slot's table
        write_rows = self.prefill_rows + SPARE_ROWS
        rows = {state.rows_symbol: state.rows(self.cache_rows, write_rows) for state in sized_by_limits(states)}
        return {"T": self.page_rows, "M": table_length} | rows

    @property
    def pool_pages(self) -> int:
        """All pages of the pool. The first are spare, one for each slot, and take what a step writes past its pages."""
        return self.max_num_seqs + self.usable_pages

    def state_bytes(self, states: Sequence[LayerState], dtype: torch.dtype) -> int:
        sizes = self.state_sizes(states) | {"B": self.max_num_seqs, "P": self.pool_pages}
        return sum(
            state_dtype.itemsize * math.prod(sizes[size] if isinstance(size, str) else size for size in shape)
            for state in states
            for state_dtype, shape in self.as_stored(state).tensors(dtype).values()
        )

    def largest(self, depth: int) -> dict[str, int]:
        """Give the most that each symbolic size reaches while decoding, for a drafter of that depth."""
        rows = max(DECODE_ROWS, depth + 1)
        slots = self.max_num_seqs
        return {"B": slots, "S": rows, "N": slots * rows, "W": self.cache_rows, "P": self.pool_pages}

    def largest_prefill(self, depth: int) -> dict[str, int]:
        # TensorRT refuses a profile whose write could be longer than the cache.
        rows = min(self.prefill_rows, self.cache_rows - SPARE_ROWS)
        return self.largest(depth) | {"B": self.prefill_slots, "S": rows}
