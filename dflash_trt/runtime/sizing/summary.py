"""What a bundle or a checkpoint is, and how much memory it takes, without reading any weights."""

from dataclasses import asdict
from typing import Any

import torch

from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.checkpoints.config import Config, drafter_settings, paired, target_settings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.models.state import declared_state
from dflash_trt.runtime.sizing.fit import fit
from dflash_trt.runtime.sizing.plan import Footprint

Summary = dict[str, dict[str, Any]]
PLANNED_DTYPE = torch.bfloat16  # for checkpoints, which have not been exported yet
_SHOWN_LIMITS = ("max_model_len", "max_num_seqs", "max_total_tokens", "kv_cache_dtype")


def describe_bundle(bundle: Bundle) -> tuple[Summary, Footprint]:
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


def describe_manifest(manifest: Manifest) -> Summary:
    return {"target": manifest.target.model_dump()} | (
        {"drafter": manifest.drafter.model_dump()} if manifest.drafter else {}
    )


def describe_drafter(config: Config) -> tuple[Summary, Footprint]:
    drafter = without_weights(lambda: Drafter(drafter_settings(config)), PLANNED_DTYPE)
    footprint = Footprint(drafter.settings, [drafter], declared_state(drafter), 0, PLANNED_DTYPE, None)
    return {"drafter": drafter.settings.model_dump()}, footprint


def planned_manifest(
    target: Config,
    drafter: Config | str | None,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    window: int | None = None,
) -> Manifest:
    """Plan a manifest with the formats that the configs state. Only the tensors can tell those for certain."""
    manifest, stated = Manifest.planned(*paired(target_settings(target), drafter, window), dtype), target.quantization
    settings = manifest.target
    in_target = (lambda name: stated.format_of(settings.stored_name(name))) if stated else None
    # Quantised releases mostly leave their MTP head as it is, and not all say so.
    in_drafter = drafter.quantization.format_of if isinstance(drafter, Config) and drafter.quantization else None
    ngrams = settings.ngrams and (settings.ngrams.stated_format or (stated and stated.ngrams))
    manifest = manifest.model_copy(update={"ngrams_came_as": ngrams})
    return manifest.with_formats(in_target, in_drafter).with_rounding(quantize)


def describe_memory(footprint: Footprint, limits: Limits, gpu_bytes: int | None) -> Summary:
    """Report the memory that the models take on a GPU with our kernels, and whether they fit `gpu_bytes`."""
    plan = footprint.plan(limits := limits.on_gpu())
    memory = {
        "dtype": str(footprint.dtype).removeprefix("torch."),
        "quantization": footprint.quantization,
        "tensor_parallel_size": footprint.stack.ranks,
        **{name: getattr(limits, name) for name in _SHOWN_LIMITS},
        **asdict(plan),
        "total_bytes": plan.total_bytes,
        "each_slot_bytes": footprint.plan(limits.for_slots(1)).caches_bytes,
        "embedding_on_the_host_bytes": footprint.embedding_on_the_host_bytes,
        **({"ngrams_on_the_host_bytes": footprint.ngrams_on_the_host_bytes} if footprint.ngram_bytes else {}),
        **({"tower_on_the_host_bytes": size} if (size := footprint.tower_on_the_host_bytes) else {}),
        "host_memory_to_build_bytes": footprint.build_bytes,
        "bundle_on_disk_bytes": footprint.among(1).weights_bytes,
    }
    each_gpu = _each_gpu(footprint, limits) if footprint.stack.ranks > 1 else {}
    verdict = {"fit": fit(footprint, limits, gpu_bytes)} if gpu_bytes else {}
    return verdict | {"memory": memory} | each_gpu


def _each_gpu(footprint: Footprint, limits: Limits) -> Summary:
    """Report each GPU's memory. What is `copied` is all of its weights beyond an even shard of the target's layers."""
    ranks, gpus = footprint.stack.ranks, {}
    even_share = footprint.among(1).of_a_worker().weights_bytes // ranks
    for rank, shard in enumerate([footprint, *[footprint.of_a_worker()] * (ranks - 1)]):
        plan, copied = shard.plan(limits), shard.weights_bytes - even_share
        gpus[f"gpu {rank}"] = asdict(plan) | {"total_bytes": plan.total_bytes, "copied_bytes": copied}
    return gpus
