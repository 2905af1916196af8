"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

from dataclasses import asdict
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.memory import MemoryPlan, memory_plan, scratch_bytes
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_settings, target_settings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.models.state import declared_state
from dflash_trt.models.targets.base import Target

Summary = dict[str, dict[str, Any]]


def bundle_summary(source: str, length: int | None, slots: int) -> Summary:
    bundle = Bundle.open(source)
    manifest, limits = bundle.manifest, Limits.resolve(bundle.manifest.target, length, slots)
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
        "memory": _memory(manifest.dtype, memory_plan(manifest, limits), limits),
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
    limits, states, dtype = Limits.resolve(settings, length, slots), declared_state(model), torch.bfloat16
    plan = MemoryPlan(weights, limits.state_bytes(states, dtype), scratch_bytes(settings, states, limits, dtype))
    return {
        kind: settings.model_dump(),
        "memory": _memory("bfloat16", plan, limits),
    }


def _memory(dtype: str, plan: MemoryPlan, limits: Limits) -> dict[str, Any]:
    sizes = {"max_model_len": limits.max_model_len, "max_num_seqs": limits.max_num_seqs}
    return {"dtype": dtype, **sizes, **asdict(plan), "total_bytes": plan.total_bytes}
