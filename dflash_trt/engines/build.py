"""Building all of a bundle's engines into a new folder of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from dflash_trt.bundle.builder import KV_INJECT
from dflash_trt.bundle.engine_sets import ENGINES, FULL, TRTLLM_FOLDER, EngineRecord, EngineSet, flavour_for
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Bundle, file_records
from dflash_trt.engines import trt_llm
from dflash_trt.engines.plugin import register
from dflash_trt.engines.prepare import prepared_graph, profiles
from dflash_trt.engines.toolchain import Toolchain
from dflash_trt.errors import DFlashError
from dflash_trt.files import cache_folder, require_space, staged_folder
from dflash_trt.progress import log, progress_bar


@contextmanager
def build_engine_set(
    bundle: Bundle,
    limits: Limits,
    sm: int | None,
    present_sm: int | None,
    kv_inject: str | None,
    target_backend: str,
    model: str | Path | None,
) -> Iterator[EngineSet]:
    """Yield the engines in a temporary folder, which takes its final name if the block succeeds."""
    manifest, with_trtllm = bundle.manifest, target_backend == "trtllm"
    if with_trtllm:
        trt_llm.refuse_unsupported(manifest)
    toolchain = Toolchain(FULL if with_trtllm else flavour_for(sm, present_sm))
    sm = _choose_sm(toolchain, sm, present_sm)
    kv_inject = kv_inject or ("native" if toolchain.is_rtx else "plugin")
    if kv_inject == "plugin":
        register(toolchain.trt)
    elif toolchain.needs_lowering:
        raise DFlashError(
            f"TensorRT {toolchain.version} has no in-place cache update. Use --kv-inject plugin, or 10.15 or later."
        )
    bundle.require_intact()
    # An engine with two profiles holds some weights twice.
    needed = 2 * sum(manifest.files[f"{graph}.weights"].size for graph in manifest.graphs)
    require_space(bundle.folder, needed, "the engines")

    hashes = {graph: bundle.graph_hash(graph) for graph in manifest.graphs}
    record = EngineRecord(
        flavour=toolchain.flavour,
        version=toolchain.version,
        sm=sm,
        target_backend=target_backend,
        kv_inject=kv_inject,
        limits=limits,
        graph_hashes=hashes,
        files={},
    )
    log.info("Building with %s %s for sm %d, with %s KV injection.", record.flavour, record.version, sm, kv_inject)
    timing_cache = cache_folder() / f"timing-{record.flavour}-{record.version}-sm{sm}.cache"
    if not toolchain.is_rtx:
        timing_cache.parent.mkdir(parents=True, exist_ok=True)
    with staged_folder(bundle.folder / ENGINES / record.folder_name) as folder:
        with progress_bar("Building", len(manifest.graphs), unit="engine") as bar:
            for graph in manifest.graphs:
                if graph == "target" and with_trtllm:
                    trt_llm.build_target(manifest, model, limits, folder / TRTLLM_FOLDER)
                else:
                    engine = _build_graph(toolchain, bundle, graph, record, timing_cache, bar)
                    (folder / f"{graph}.engine").write_bytes(engine)
                    del engine  # before the next build needs the memory
                bar.update()
        record = record.model_copy(update={"files": file_records(folder)})
        record.write(folder)
        yield EngineSet(folder, record)


def _build_graph(
    toolchain: Toolchain, bundle: Bundle, graph: str, record: EngineRecord, timing_cache: Path, bar: Any
) -> Any:
    plugin = record.kv_inject == "plugin"
    model = prepared_graph(bundle, graph, record.limits, plugin=plugin, lowered=toolchain.needs_lowering)
    plugins = sum(node.op_type == KV_INJECT for node in model.graph) if plugin else 0
    path = bundle.folder / f".{graph}.{os.getpid()}.onnx"  # beside the weights, where the parser looks for them
    try:
        ir.save(model, path)
        return toolchain.build(
            path, profiles(bundle.manifest, graph, record.limits), plugins, record.sm, timing_cache, bar
        )
    finally:
        path.unlink(missing_ok=True)


def _choose_sm(toolchain: Toolchain, wanted: int | None, present: int | None) -> int:
    sm, offline = wanted or present, toolchain.offline_targets()
    if toolchain.is_rtx and sm not in offline:
        cause = f"TensorRT-RTX does not build for sm {sm}" if sm else "There is no GPU here to build for"
        raise DFlashError(
            f"{cause}. Give --sm with one of {', '.join(map(str, offline))}, or use full TensorRT on the device."
        )
    if sm is None or (not toolchain.is_rtx and sm != present):
        here = f"is sm {present}" if present else "is absent"
        raise DFlashError(
            f"Full TensorRT builds only for the GPU at hand, which {here}. "
            "Copy the bundle to the device and build there, or use TensorRT-RTX with --sm."
        )
    return sm
