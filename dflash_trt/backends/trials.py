"""The trials of the kernels that the torch backend can use, at a model's own sizes."""

from functools import cache, partial

import torch
from torch import Tensor

from dflash_trt.kernels.product import packed_product
from dflash_trt.kernels.trials import Verdict, Work, try_kernel
from dflash_trt.models.layers.attention import Attention, Step
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.tree import chain_layout
from dflash_trt.quant.kinds import FP8, KINDS
from dflash_trt.quant.packed import MatrixFormat, Packed

CONTEXT = 4096


def attention_trial(module: Attention, dtype: torch.dtype, device: torch.device) -> Verdict:
    """A tree and a chunk of a prompt, on random inputs."""

    def case(rows: int, branching: bool) -> Work:
        random = partial(torch.randn, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
        depth, ancestors = chain_layout(1, rows, device)
        if branching:  # every odd row is a leaf beside the chain of the even ones
            ancestors = (ancestors & (depth[:, None] % 2 == 0)) | torch.eye(rows, dtype=torch.bool, device=device)
            depth = ancestors.sum(-1) - 1
        query, key, value = random(1, rows, module.query_size + 2 * module.key_size).split(
            [module.query_size, module.key_size, module.key_size], dim=-1
        )
        angles, state = random(1, rows, module.rotary_size // 2), module.state
        rotation = (angles.cos(), angles.sin())
        caches = random(2, 1, state.kv_heads, state.rows(CONTEXT + 128, 128), state.head_size)
        position, span = torch.full((1,), CONTEXT - 3, device=device), torch.arange(CONTEXT + 128, device=device)
        layout = Step(position, depth, ancestors, span, rotation).layout(state, module.window)

        def work(use_kernel: bool) -> list[Tensor]:
            module.use_kernel = use_kernel
            queries, keys = module.queries(query, rotation), module.keys(key, rotation)
            return [module.write_and_attend(queries, keys, value, layout, iter(caches))]

        return work

    return try_kernel("attention", device, lambda: [case(16, branching=True), case(100, branching=False)])


@cache
def product_trial(format: MatrixFormat, width: int, dtype: torch.dtype, device: torch.device) -> Verdict:
    """The rows of a round and of a prompt, times a random square matrix in that format."""

    def cases() -> list[Work]:
        rng, inputs = torch.Generator().manual_seed(0), -(-width // 128) * 128
        code_bytes, groups = (
            inputs // KINDS[format.kind].in_a_byte,
            inputs // (format.group or inputs),
        )
        codes = torch.randint(256, (width, code_bytes), generator=rng, dtype=torch.uint8)
        codes = codes & 0xBF if format.kind == FP8.name else codes  # which leaves out NaN and the largest values
        scale, zero = (torch.rand(2, width, groups, generator=rng) / 64).to(dtype)
        matrix = Packed(format.kind, codes, scale, (256 * zero).round() if format.has_zeros else None)
        matrix = matrix.map(lambda tensor: tensor.to(device))
        rows = [torch.randn(count, inputs, generator=rng).to(device, dtype) for count in (16, 200)]
        return [partial(_product, x, matrix) for x in rows]

    return try_kernel(f"{format} product", device, cases)


def _product(x: Tensor, matrix: Packed, use_kernel: bool) -> list[Tensor]:
    return [packed_product(x, matrix.kind, matrix.codes, matrix.scale, matrix.zero, use_kernel)]


def experts_trial(matrix: StackedLinear, dtype: torch.dtype, device: torch.device) -> Verdict:
    """The rows of a round and of a prompt, each with a random one of the matrix's own experts."""

    def case(rows: int) -> Work:
        rng = torch.Generator().manual_seed(0)
        x = torch.randn(rows, 1, matrix.in_features, generator=rng).to(device, dtype)
        chosen = torch.randint(matrix.experts, (rows, 1), generator=rng).to(device)

        def work(use_kernel: bool) -> list[Tensor]:
            matrix.use_kernel = use_kernel
            return [matrix.routed(x, chosen)]

        return work

    return try_kernel("experts", device, lambda: [case(matrix.experts), case(20 * matrix.experts)])
