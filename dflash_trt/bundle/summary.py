"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import TABLES, Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_settings, target_settings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.models.state import LayerState, declared_state
from dflash_trt.models.targets.base import Target

Summary = dict[str, dict[str, Any]]


def bundle_summary(source: str, length: int | None, slots: int) -> Summary:
    bundle = Bundle.open(source)
    manifest, limits = bundle.manifest, Limits.resolve(bundle.manifest.target, length, slots)
    weights = sum(file.size for name, file in manifest.files.items() if name == TABLES or name.endswith(".weights"))
    return {
        "bundle": manifest.model_dump(exclude={"target", "drafter", "state", "files"}),
        "target": manifest.target.model_dump(),
        "drafter": manifest.drafter.model_dump(),
        "engines": {
            engines.folder.name: {
                name: getattr(engines.record, name) for name in ("flavour", "version", "sm", "kv_inject")
            }
            | asdict(engines.record.limits)
            for engines in engine_sets(bundle)
        },
        "memory": _memory(manifest.dtype, weights, manifest.all_state, limits),
    }


def checkpoint_summary(source: str, length: int | None, slots: int) -> Summary:
    config = Checkpoint(source).config
    model: Drafter | Target
    if config.is_drafter:
        model = without_weights(lambda: Drafter(drafter_settings(config)))
        kind, tables = "drafter", 0
    else:
        model = without_weights(lambda: Target(target_settings(config), ()))
        kind, tables = "target", 2 * model.settings.vocab_size * model.settings.hidden_size
    settings = model.settings
    weights = 2 * (tables + sum(weight.numel() for weight in model.parameters()))
    return {
        kind: settings.model_dump(),
        "memory": _memory("bfloat16", weights, declared_state(model), Limits.resolve(settings, length, slots)),
    }


def _memory(dtype: str, weights: int, states: Sequence[LayerState], limits: Limits) -> dict[str, Any]:
    """Without the backend's own scratch space, which only building it tells."""
    caches = limits.state_bytes(states, getattr(torch, dtype))
    return {
        "dtype": dtype,
        **asdict(limits),
        "weights_bytes": weights,
        "caches_bytes": caches,
        "total_bytes": weights + caches,
    }
