"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

import math
from dataclasses import asdict
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import FORMAT_VERSION, TABLES, Bundle
from dflash_trt.checkpoints import refusals
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_settings, target_settings
from dflash_trt.checkpoints.weights import weight_shapes
from dflash_trt.models.drafter import Drafter
from dflash_trt.models.settings import DrafterSettings, StackSettings
from dflash_trt.models.target import Target

Summary = dict[str, dict[str, Any]]


def bundle_summary(source: str, length: int | None, slots: int) -> Summary:
    bundle = Bundle.open(source)
    manifest, limits = bundle.manifest, Limits.resolve(bundle.manifest.target, length, slots)
    weights = sum(file.size for name, file in manifest.files.items() if name == TABLES or name.endswith(".weights"))
    general = ("dtype", "quantization", "target_source", "drafter_source", "stop_token_ids", "draft_vocab_size")
    recorded = asdict(manifest)
    return {
        "bundle": {"format_version": FORMAT_VERSION, **{name: recorded[name] for name in general}},
        "target": recorded["target"],
        "drafter": recorded["drafter"],
        "engines": {
            engines.folder.name: {
                name: getattr(engines.record, name) for name in ("flavour", "version", "sm", "kv_inject")
            }
            | asdict(engines.record.limits)
            for engines in engine_sets(bundle)
        },
        "memory": _memory(manifest.dtype, weights, [manifest.target, manifest.drafter], limits),
    }


def checkpoint_summary(source: str, length: int | None, slots: int) -> Summary:
    config = Checkpoint(source).config
    settings = drafter_settings(config) if refusals.is_drafter(config) else target_settings(config)
    if isinstance(settings, DrafterSettings):
        kind, tables = "drafter", 0
        shapes = weight_shapes(lambda: Drafter(settings, torch.bfloat16))
    else:
        kind, tables = "target", 2 * settings.vocab_size * settings.hidden_size
        shapes = weight_shapes(lambda: Target(settings, (), torch.bfloat16))
    weights = 2 * (tables + sum(map(math.prod, shapes.values())))
    return {
        kind: asdict(settings),
        "memory": _memory("bfloat16", weights, [settings], Limits.resolve(settings, length, slots)),
    }


def _memory(dtype: str, weights: int, stacks: list[StackSettings], limits: Limits) -> dict[str, Any]:
    """Without the backend's own scratch space, which only building it tells."""
    caches = limits.cache_bytes(stacks, dtype)
    return {
        "dtype": dtype,
        **asdict(limits),
        "weights_bytes": weights,
        "caches_bytes": caches,
        "total_bytes": weights + caches,
    }
