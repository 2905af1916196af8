"""Building a bundle's engines into a new folder of it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import psutil

from dflash_trt.base.digests import is_intact, write_digest
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder
from dflash_trt.base.onnx_builder import DOMAIN
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.base.staging import PREPARED_GRAPHS, staged_folder
from dflash_trt.bundle.engine_sets import ENGINES, EngineRecord, EngineSet, engine_stem
from dflash_trt.bundle.hashes import file_records
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.engines import embedded_plugin, plugin
from dflash_trt.engines.prepare import allow_unfused_attention, prepared_graph, profiles
from dflash_trt.engines.toolchain import Toolchain


@contextmanager
def build_engine_set(
    bundle: Bundle, record: EngineRecord, build_target: Callable[[Path], None] | None
) -> Iterator[EngineSet]:
    """Yield the engines in a temporary folder, which takes its final name if the block succeeds.

    `build_target` writes the target's engines there, if they are another library's or one for each rank.
    """
    log.info("Building with %s %s for sm %d, with %s.", record.flavour, record.version, record.sm, record.attention)
    for path in bundle.folder.glob(PREPARED_GRAPHS):  # of builds that were killed
        if (owner := path.suffixes[-2:][0][1:]).isdecimal() and not psutil.pid_exists(int(owner)):
            path.unlink(missing_ok=True)
    with staged_folder(bundle.folder / ENGINES / record.folder_name) as folder:
        graphs = list(bundle.manifest.graphs)
        if build_target:
            build_target(folder)
            graphs.remove("target")
        yield build_graphs(bundle, record, graphs, folder)


def write_engines(bundle: Bundle, record: EngineRecord, graphs: Sequence[str], folder: Path) -> None:
    toolchain = Toolchain(record.flavour)
    if record.kv_inject == "plugin":
        plugin.register(toolchain.trt)
    if record.embedded:
        embedded_plugin.register(toolchain.trt)
    with progress_bar("Building", len(graphs), unit="engine") as bar:
        for graph in graphs:
            engine = _build_graph(toolchain, bundle, graph, record, bar)
            (folder / f"{engine_stem(graph, bundle.rank)}.engine").write_bytes(engine)
            bar.update()


def build_graphs(bundle: Bundle, record: EngineRecord, graphs: Sequence[str], folder: Path) -> EngineSet:
    write_engines(bundle, record, graphs, folder)
    record = record.model_copy(update={"files": file_records(folder)})
    record.write(folder)
    return EngineSet(folder, record, bundle.folder)


def _build_graph(toolchain: Toolchain, bundle: Bundle, graph: str, record: EngineRecord, bar: Any) -> Any:
    model = prepared_graph(bundle, graph, record, lowered=toolchain.needs_lowering)
    shapes = profiles(bundle.manifest, graph, record)
    plugins = sum(node.domain == DOMAIN for node in model.graph)
    timing_cache = cache_folder() / f"timing-{record.flavour}-{record.version}-sm{record.sm}.cache"
    if not toolchain.is_rtx:
        timing_cache.parent.mkdir(parents=True, exist_ok=True)
        if not is_intact(timing_cache):
            timing_cache.unlink(missing_ok=True)  # or Polygraphy would merge it into the new one
    path = bundle.folder / f".{graph}.{os.getpid()}.onnx"  # beside the weights, where the parser looks for them

    def build() -> Any:
        try:
            ir.save(model, path)
            engine = toolchain.build(
                path, shapes, plugins, record.sm, timing_cache, bar, streams_weights=graph == "tower"
            )
            if timing_cache.exists():
                write_digest(timing_cache)
            return engine
        finally:
            path.unlink(missing_ok=True)

    if bundle.manifest.dtype == "float32":  # which has no fused attention kernel on any GPU
        allow_unfused_attention(model)
        return build()
    try:
        return build()
    except DFlashError as error:
        if not allow_unfused_attention(model):
            raise
        log.warning("Trying again with unfused attention, which is slower at long contexts. %s", error)
        return build()
