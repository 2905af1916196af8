"""KV injection as one Triton kernel: K-norm, RoPE, and the scatter of K and V to each slot's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor


# The row count changes with every prompt, and is not worth a recompile.
@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def kv_inject_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    norm_weight: tl.tensor,
    rows: tl.tensor,
    cache_rows: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """One program for each (slot and row, head). HALF is half a head, and WIDTH the next power of two."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = token // rows
    lane = tl.arange(0, WIDTH)
    in_head = lane < HALF

    source = key + token * key_stride + head * 2 * HALF + lane
    first = tl.load(source, in_head, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, in_head, other=0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second) / (2 * HALF) + epsilon)
        first *= scale * tl.load(norm_weight + lane, in_head, other=0.0)
        second *= scale * tl.load(norm_weight + HALF + lane, in_head, other=0.0)
    cosine = tl.load(cos + token * HALF + lane, in_head, other=0.0).to(tl.float32)
    sine = tl.load(sin + token * HALF + lane, in_head, other=0.0).to(tl.float32)

    # The position is read here and not on the host, so a CUDA graph replays with the current one.
    row = tl.load(position + slot) + token % rows
    writable = lane < tl.where((row >= 0) & (row < cache_rows), HALF, 0)
    place = ((slot * HEADS + head) * cache_rows + row) * 2 * HALF + lane
    stored = key_cache.dtype.element_ty
    tl.store(key_cache + place, (first * cosine - second * sine).to(stored), writable)
    tl.store(key_cache + place + HALF, (second * cosine + first * sine).to(stored), writable)
    source = value + token * value_stride + head * 2 * HALF + lane
    tl.store(value_cache + place, tl.load(source, in_head), writable)
    tl.store(value_cache + place + HALF, tl.load(source + HALF, in_head), writable)


def kv_inject(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
    norm_weight: Tensor | None,
    epsilon: float,
) -> None:
    """Launch on the current stream. The arguments are those of `ops.kv_inject`."""
    slots, rows, heads, size = key.shape
    cache_shape, rotation_shape = (slots, heads, key_cache.shape[2], size), (slots, rows, size // 2)
    expected = {
        "key_cache": (key_cache, cache_shape, key.dtype),
        "value_cache": (value_cache, cache_shape, key.dtype),
        "value": (value, tuple(key.shape), key.dtype),
        "cos": (cos, rotation_shape, key.dtype),
        "sin": (sin, rotation_shape, key.dtype),
        "position": (position, (slots,), torch.int64),
        **({} if norm_weight is None else {"norm_weight": (norm_weight, (size,), torch.float32)}),
    }
    # Past the launch, a wrong size or stride gives wrong numbers and no error.
    for name, (tensor, shape, dtype) in expected.items():
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, key.device):
            raise ValueError(
                f"{name} must be {dtype} {list(shape)} on {key.device}, not {tensor.dtype} {list(tensor.shape)}"
            )
    if size % 2 or not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError("the head size must be even and the caches contiguous")
    # Keys and values are usually columns of one fused projection, which need no copy.
    key, value = (x.reshape(slots * rows, heads * size) for x in (key, value))
    key, value = (x if x.stride(1) == 1 else x.contiguous() for x in (key, value))
    weight = cos if norm_weight is None else norm_weight.contiguous()
    kv_inject_kernel[(slots * rows, heads)](
        *(key_cache, value_cache, key, value, cos.contiguous(), sin.contiguous(), position.contiguous(), weight),
        *(rows, cache_shape[2], key.stride(0), value.stride(0), epsilon),
        HEADS=heads,
        HALF=size // 2,
        WIDTH=triton.next_power_of_2(size // 2),
        NORM=norm_weight is not None,
        num_warps=1,
    )
