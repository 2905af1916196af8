"""Checks that both pytest and gpu_check.py run, the second on machines that have no pytest."""

import torch

from dflash_trt.backends.choice import find_gpu
from dflash_trt.bundle.engine_sets import FULL, installed_flavours
from dflash_trt.options import Options
from tests.pairs import recorded

KERNEL_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def can_build_for_this_gpu():
    """TensorRT-RTX, which the tests install, takes only some GPUs."""
    if not (flavours := installed_flavours()):
        return False
    from dflash_trt.engines.toolchain import Toolchain

    return FULL in flavours or find_gpu().sm in Toolchain().offline_targets()


def kv_inject_inputs(dtype, head_size, norm, positions=(0, 13, 5), rows=3, seed=0):
    """Arguments for `kv_inject`, with caches full of values that must stay as they are."""
    rng, slots = torch.Generator().manual_seed(seed), len(positions)
    caches = [torch.randn(slots, 2, 16, head_size, generator=rng).to(dtype) for _ in range(2)]
    fused = torch.randn(slots, rows, 5 * head_size, generator=rng).to(dtype)  # as a fused projection leaves them
    key, value = (part.unflatten(2, (2, head_size)) for part in fused[:, :, head_size:].chunk(2, dim=2))
    angles = torch.rand(slots, rows, head_size // 2, generator=rng) * 6
    weight = torch.rand(head_size, generator=rng) + 0.5 if norm else None
    return [*caches, key, value, angles.cos().to(dtype), angles.sin().to(dtype), torch.tensor(positions), weight]


def check_written_caches(found, expected, inputs):
    before, key, position = inputs[:2], inputs[2], inputs[6]
    offset = torch.arange(before[0].shape[2]) - position[:, None]
    untouched = ((offset < 0) | (offset >= key.shape[1]))[:, None].expand(before[0].shape[:3])
    for cache, wanted, old in zip(found, expected, before, strict=True):
        torch.testing.assert_close(cache.cpu().float(), wanted.float(), atol=KERNEL_TOLERANCES[key.dtype], rtol=0)
        assert torch.equal(cache.cpu()[untouched], old[untouched])
        assert not torch.equal(cache.cpu(), old)


def run_kernel(inputs, device):
    from dflash_trt.kernels.kv_inject import kv_inject

    caches = [cache.to(device, copy=True) for cache in inputs[:2]]
    kv_inject(*caches, *(None if tensor is None else tensor.to(device) for tensor in inputs[2:]), 1e-6)
    return caches


def check_recorded_rounds(models, name, prompts=slice(None)):
    rows = recorded(name)[prompts]
    with models.start("chain") as engine:
        results = list(engine.generate_many([row["prompt"] for row in rows], Options(max_new_tokens=48)))
    for result, row in zip(results, rows, strict=True):
        assert result.prompt_ids == row["prompt_ids"]
        assert result.token_ids == row["token_ids"]
        assert result.rounds[: len(row["rounds"])] == row["rounds"]
        assert sum(result.rounds) == len(result.token_ids) - 1


def check_recorded_tokens_with_trees(models, name):
    rows = recorded(name)
    with models.start("tree") as engine:
        results = list(engine.generate_many([row["prompt"] for row in rows], Options(max_new_tokens=48)))
    assert [result.token_ids for result in results] == [row["token_ids"] for row in rows]
    assert sum(len(result.rounds) for result in results) < sum(len(row["rounds"]) + 1 for row in rows)
