"""Building a deployment's engines, and checking them if their GPU is here."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from dflash_trt.backends.deployment import Deployment
from dflash_trt.backends.trtllm import build as trtllm
from dflash_trt.backends.trtllm.library import import_trtllm
from dflash_trt.base.device import release_memory
from dflash_trt.base.progress import log
from dflash_trt.base.staging import require_space
from dflash_trt.bundle.engine_sets import EngineRecord
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines import formats
from dflash_trt.engines.build import build_engine_set, write_engines
from dflash_trt.export.writer import write_graph_files
from dflash_trt.verify import checks


def build(bundle: Bundle, deployment: Deployment, can_run: bool, model: str | Path | None = None) -> Deployment:
    """Give the deployment with its engines built. `model` is the checkpoint for a TensorRT-LLM target."""
    assert deployment.engines is not None
    manifest, record = bundle.manifest, deployment.engines.record
    build_target = partial(_build_shards, bundle, record) if bundle.whole else None
    if deployment.backend == "trtllm":
        import_trtllm()
        build_target = partial(trtllm.build_target, manifest, model, record.limits)
    size = sum(manifest.files[f"{graph}.weights"].size for graph in manifest.graphs)
    require_space(bundle.folder, int((0.1 if record.stripped else 1.2) * size), "the engines")
    if record.stripped:
        log.info("Host memory is short, so the engines will get their weights from the bundle as they load.")
    if manifest.dtype == "float32":
        log.warning(
            "The bundle is float32, so its engines will be larger and slower on the GPU than in half precision. "
            "To deploy it, export again with --dtype %s.",
            "bfloat16" if record.sm >= 80 else "float16",
        )
    if slowness := formats.slowness(formats.native_formats(manifest, record.kv_inject == "plugin")):
        log.warning("%s", slowness)
    with build_engine_set(bundle, record, build_target) as staged:
        if can_run:
            whole = replace(deployment, limits=record.limits, engines=staged, language_model_only=False)
            checks.check_engines(bundle, whole)
            release_memory()
        else:
            log.info("The engines have not been run. On the device, check them with `dflash-trt verify`.")
    return replace(deployment, engines=replace(staged, folder=deployment.engines.folder))


def _build_shards(bundle: Bundle, record: EngineRecord, folder: Path) -> None:
    """Build each rank's shard of the target, from a graph that is written for as long as that takes."""
    manifest = bundle.manifest.with_stored_formats()
    for rank in range(manifest.ranks):
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            shard = Bundle(Path(temporary), manifest, rank=rank)
            weights = StoredWeights(replace(bundle, rank=rank), "target")
            write_graph_files(shard.folder, "target", weights, manifest, lambda _: None)
            write_engines(shard, record, ["target"], folder)
