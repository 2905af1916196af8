"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

from dataclasses import asdict
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.checkpoints.config import Config, drafter_for, drafter_settings, target_settings, warn_of_guesses
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.models.state import declared_state
from dflash_trt.runtime.sizing.fit import Fit, fit
from dflash_trt.runtime.sizing.plan import Footprint

Summary = dict[str, dict[str, Any]]
PLANNED_DTYPE = torch.bfloat16  # for checkpoints, which have not been exported yet


def describe_bundle(source: str) -> tuple[Summary, Footprint]:
    bundle = Bundle.open(source)
    manifest, shown = bundle.manifest, ("flavour", "version", "sm", "kv_inject", "ranks")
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


def describe_pair(config: Config, drafters_config: Config) -> tuple[Summary, Footprint]:
    target = target_settings(config)
    drafter = drafter_for(target, drafters_config)
    warn_of_guesses(target, drafters_config)
    footprint = Footprint.of(planned_manifest(config, drafters_config))
    return {"target": target.model_dump(), "drafter": drafter.model_dump()}, footprint


def describe_checkpoint(config: Config) -> tuple[Summary, Footprint]:
    if config.is_drafter:
        drafter = without_weights(lambda: Drafter(drafter_settings(config)), PLANNED_DTYPE)
        footprint = Footprint(drafter.settings, [drafter], declared_state(drafter), 0, PLANNED_DTYPE, None)
        return {"drafter": drafter.settings.model_dump()}, footprint
    manifest = planned_manifest(config, None)
    return {"target": manifest.target.model_dump()}, Footprint.of(manifest)


def planned_manifest(
    target: Config, drafter: Config | None, dtype: str = "bfloat16", quantize: str | None = None
) -> Manifest:
    """With the formats that the configs state. Only the tensors can tell for certain."""
    settings, stated = target_settings(target), target.quantization
    manifest = Manifest.planned(settings, drafter_for(settings, drafter) if drafter else None, dtype)
    in_target = (lambda name: stated.format_of(settings.stored_name(name))) if stated else None
    in_drafter = drafter.quantization.format_of if drafter and drafter.quantization else None
    return manifest.with_formats(in_target, in_drafter).model_copy(update={"quantization": quantize})


def describe_memory(footprint: Footprint, limits: Limits, gpu_bytes: int | None) -> Summary:
    """On a GPU, with our kernels."""
    plan = footprint.plan(limits := limits.on_gpu())
    memory = {
        "dtype": str(footprint.dtype).removeprefix("torch."),
        "quantization": footprint.quantization,
        "tensor_parallel_size": footprint.stack.ranks,
        **{
            name: getattr(limits, name)
            for name in ("max_model_len", "max_num_seqs", "max_total_tokens", "kv_cache_dtype")
        },
        **asdict(plan),
        "total_bytes": plan.total_bytes,
        "each_slot_bytes": footprint.plan(limits.for_slots(1)).caches_bytes,
        "embedding_on_the_host_bytes": footprint.bytes_left_on_the_host,
        "host_memory_to_build_bytes": footprint.build_bytes,
        "bundle_on_disk_bytes": footprint.among(1).weights_bytes,
    }
    each_gpu = _each_gpu(footprint, limits) if footprint.stack.ranks > 1 else {}
    return (
        ({"fit": _verdict_first(fit(footprint, limits, gpu_bytes))} if gpu_bytes else {})
        | {"memory": memory}
        | each_gpu
    )


def _each_gpu(footprint: Footprint, limits: Limits) -> Summary:
    """What is `copied` is all of a GPU's weights beyond an even share of the target's layers."""
    ranks, gpus = footprint.stack.ranks, {}
    even_share = footprint.among(1).of_a_follower().weights_bytes // ranks
    for rank, own in enumerate([footprint, *[footprint.of_a_follower()] * (ranks - 1)]):
        plan = own.plan(limits)
        gpus[f"gpu {rank}"] = asdict(plan) | {
            "total_bytes": plan.total_bytes,
            "copied_bytes": own.weights_bytes - even_share,
        }
    return gpus


def _verdict_first(verdict: Fit) -> dict[str, Any]:
    return {"fits": verdict.fits} | asdict(verdict)
