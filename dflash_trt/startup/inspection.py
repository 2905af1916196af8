"""What `inspect` shows: the deployment that `serve` would take, a model's settings and its memory on a card."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dflash_trt.base.device import Gpu, default_dtype
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import MANIFEST, Bundle
from dflash_trt.bundle.shards import sharded
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import warn_of_guesses
from dflash_trt.models.drafters.mtp import MTP
from dflash_trt.quant.kinds import ROUNDED_KINDS
from dflash_trt.runtime.sizing import summary as sizing
from dflash_trt.runtime.sizing.choice import largest_limits
from dflash_trt.runtime.sizing.plan import Footprint
from dflash_trt.startup.args import ENGINE_BACKENDS, EngineArgs
from dflash_trt.startup.autotune import Tuner
from dflash_trt.startup.bundle_cache import CachedBundle, Variant, cached_as
from dflash_trt.startup.machine import Machine
from dflash_trt.startup.preparing import planned_bundle, require_as_exported, with_each_drafter
from dflash_trt.startup.resolve import resolve


def inspection(source: str, args: EngineArgs, gpu_bytes: int | None) -> sizing.Summary:
    """Describe a bundle or a checkpoint without reading any weights. `gpu_bytes` stands for another card's memory."""
    machine = Machine.here(args.backend)
    if gpu_bytes and not machine.gpu:  # whose libraries are not known either
        unknown = dict.fromkeys(ENGINE_BACKENDS, "its GPU is not here")
        machine = replace(machine, gpu=Gpu(torch.device("cuda"), 89), shares_host_memory=False, missing=unknown)
    machine, bundle, draft = replace(machine, memory=gpu_bytes or machine.memory), None, None

    if (Path(source).expanduser() / MANIFEST).exists():
        require_as_exported(bundle := Bundle.open(source), replace(args.variant, quantize=None))
        summary, footprint = sizing.describe_bundle(bundle)
        draft = bundle.manifest.drafter_source.name if bundle.manifest.drafter_source else None
    elif not (args.draft or cached_as(source)) and (config := Checkpoint(source, args.revision).config).is_drafter:
        summary, footprint = sizing.describe_drafter(config)
    else:
        variant = next(with_each_drafter(source, args.variant, dtype := default_dtype(machine.gpu)))
        bundle, draft = _cached_or_planned(source, variant, dtype), variant.draft
        summary = sizing.describe_manifest(bundle.manifest)
        footprint = Footprint.of(bundle.manifest.model_copy(update={"dtype": "bfloat16"}))

    if args.quantize in ROUNDED_KINDS:
        footprint = replace(footprint, quantization=args.quantize)
    footprint = footprint.among(args.tensor_parallel_size)
    newest: dict[str, Any] = next(iter(summary.get("engines", {}).values()), {})
    length, slots = args.max_model_len or newest.get("max_model_len"), args.max_num_seqs or newest.get("max_num_seqs")
    if "bundle" not in summary and machine.gpu and not length:
        limits = largest_limits(footprint, machine.memory, args)
    else:
        limits = Limits.from_args(footprint.stack, replace(args, max_model_len=length, max_num_seqs=slots or 1))
    deployment = {"deployment": {"drafter": draft} | _deployment(bundle, args, machine)} if bundle else {}
    return deployment | sizing.describe_memory(footprint, limits, machine.memory if machine.gpu else None) | summary


def _cached_or_planned(model: str, variant: Variant, dtype: str) -> Bundle:
    with suppress(DFlashError):  # once it is exported, it may have engines and timings, and needs no checkpoint
        return replace(Bundle.open(CachedBundle.of(model, variant, dtype).folder), is_managed=True)
    bundle = planned_bundle(model, variant, dtype)
    if variant.draft and variant.draft != MTP:
        warn_of_guesses(bundle.manifest.target, Checkpoint(variant.draft, variant.draft_revision).config)
    return bundle


def _deployment(bundle: Bundle, args: EngineArgs, machine: Machine) -> dict[str, Any]:
    bundle = sharded(bundle, args.tensor_parallel_size)
    resolution = resolve(args, bundle, machine, engine_sets(bundle))
    deployments, is_undecided = resolution.deployments, False
    if len(deployments) > 1:
        tuner = Tuner(bundle, machine)
        deployments = tuner.by_speed(tuner.without_failures(deployments) if args.backend == "auto" else deployments)
        is_undecided = tuner.is_undecided(deployments)
    first, limits = deployments[0], deployments[0].limits
    return {
        "backend": str(first),
        "unless_faster" if is_undecided else "or_else": list(map(str, deployments[1:])),
        "device": "GPU" if machine.gpu else "CPU",
        "dtype": bundle.manifest.dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_total_tokens": limits.max_total_tokens or limits.max_model_len * limits.max_num_seqs,
        "kv_cache_dtype": limits.kv_cache_dtype,
        "total_bytes": resolution.memory[str(first)].total_bytes,
        "refusal": resolution.refusal,
    }
