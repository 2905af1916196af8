"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

from dataclasses import asdict, replace
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config, drafter_for, drafter_settings, target_settings, warn_of_guesses
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.models.state import declared_state
from dflash_trt.runtime.sizing.fit import fit
from dflash_trt.runtime.sizing.plan import Footprint

Summary = dict[str, dict[str, Any]]
PLANNED_DTYPE = torch.bfloat16  # for checkpoints, which have not been exported yet


def describe_bundle(source: str) -> tuple[Summary, Footprint]:
    bundle = Bundle.open(source)
    manifest, shown = bundle.manifest, ("flavour", "version", "sm", "kv_inject")
    summary = {
        "bundle": manifest.model_dump(exclude={"target", "drafter", "state", "came_quantised", "files"}),
        "target": manifest.target.model_dump(),
        "drafter": manifest.drafter.model_dump() if manifest.drafter else {},
        "engines": {
            engines.folder.name: {name: getattr(engines.record, name) for name in shown}
            | asdict(engines.record.limits)
            | {"size_bytes": sum(file.size for file in engines.record.files.values())}
            for engines in engine_sets(bundle)
        },
    }
    return summary, Footprint.of(manifest)


def describe_pair(model: str, draft: str) -> tuple[Summary, Footprint]:
    target = target_settings(config := Checkpoint(model).config)
    drafter = drafter_for(target, drafters_config := Checkpoint(draft).config)
    warn_of_guesses(target, drafters_config)
    footprint = Footprint.of(planned_manifest(config, drafter))
    return {"target": target.model_dump(), "drafter": drafter.model_dump()}, footprint


def describe_checkpoint(source: str) -> tuple[Summary, Footprint]:
    config = Checkpoint(source).config
    if config.is_drafter:
        drafter = without_weights(lambda: Drafter(drafter_settings(config)), PLANNED_DTYPE)
        footprint = Footprint(drafter.settings, [drafter], declared_state(drafter), 0, PLANNED_DTYPE, None)
        return {"drafter": drafter.settings.model_dump()}, footprint
    manifest = planned_manifest(config, None)
    return {"target": manifest.target.model_dump()}, Footprint.of(manifest)


def planned_manifest(target: Config, drafter: DrafterSettings | None, dtype: str = "bfloat16") -> Manifest:
    """With the formats that the config states. Only the tensors can tell for certain."""
    manifest = Manifest.planned(target_settings(target), drafter, dtype)
    return manifest.with_formats(target.quantization.format_of) if target.quantization else manifest


def describe_memory(footprint: Footprint, length: int | None, slots: int, gpu_bytes: int | None) -> Summary:
    limits = Limits.resolve(footprint.stack, length, slots)
    limits = limits.on_gpu() if gpu_bytes else limits
    plan = footprint.plan(limits)
    memory = {
        "dtype": str(footprint.dtype).removeprefix("torch."),
        "quantization": footprint.quantization,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": slots,
        **asdict(plan),
        "total_bytes": plan.total_bytes,
        "each_slot_bytes": footprint.plan(replace(limits, max_num_seqs=1)).caches_bytes,
        "host_memory_to_build_bytes": footprint.build_bytes,
    }
    return {"memory": memory} | ({"fit": asdict(fit(footprint, limits, gpu_bytes))} if gpu_bytes else {})
