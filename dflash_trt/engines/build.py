"""Building a bundle's engines into a new folder of it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import psutil

from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.base.files import cache_folder
from dflash_trt.base.onnx_builder import DOMAIN
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.base.staging import PREPARED_GRAPHS, require_space, staged_folder
from dflash_trt.bundle.engine_sets import ENGINES, EngineRecord, EngineSet, engine_stem
from dflash_trt.bundle.hashes import file_records
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import FORMAT_VERSION, Bundle, Manifest
from dflash_trt.engines import embedded_plugin, formats, plugin
from dflash_trt.engines.library import FULL, flavour_for
from dflash_trt.engines.prepare import allow_unfused_attention, prepared_graph, profiles
from dflash_trt.engines.toolchain import Toolchain

FIRST_SM_WITH_COLLECTIVES = 80


def possible_builds(
    bundle: Bundle,
    limits: Limits,
    sm: int | None,
    present_sm: int | None,
    kv_inject: str | None,
    target_backend: str,
    stripped: bool = False,
) -> list[EngineRecord]:
    """A record for each form of attention that this TensorRT can build and that `kv_inject` allows."""
    manifest = bundle.manifest
    toolchain = Toolchain(flavour_for(sm, present_sm) if target_backend == "tensorrt" else FULL)
    sm = _choose_sm(toolchain, sm, present_sm)
    if manifest.ranks > 1:
        _require_collectives(manifest, toolchain, sm, target_backend)
    forms = _forms_that_run(manifest, _forms_of_attention(toolchain, kv_inject), sm)
    bundle.require_intact()
    sizes = [manifest.files[f"{graph}.weights"].size for graph in manifest.graphs]
    require_space(bundle.folder, int((0.1 if stripped else 1.2) * sum(sizes)), "the engines")
    common: dict[str, Any] = {
        "flavour": toolchain.flavour,
        "version": toolchain.version,
        "sm": sm,
        "target_backend": target_backend,
        "ranks": manifest.ranks,
        "stripped": stripped,
        "graph_hashes": {graph: bundle.graph_hash(graph) for graph in manifest.graphs},
    }

    def limits_of(form: str) -> Limits:
        is_ours = form == "plugin" and target_backend == "tensorrt"
        own = limits if is_ours and manifest.traits.attends_in_our_node else limits.without_pool()
        return (
            own.on_gpu() if is_ours and manifest.traits.has_delta_node else own.without_our_kernels(manifest.all_state)
        )

    if limits.rounds_cache:  # with none left, `limits_of` says why
        forms = [form for form in forms if form[0] == "plugin"] or forms

    return [
        EngineRecord(**common, limits=limits_of(form), kv_inject=form, embedded=embedded, files={})
        for form, embedded in forms
    ]


def _require_collectives(manifest: Manifest, toolchain: Toolchain, sm: int, target_backend: str) -> None:
    if target_backend != "tensorrt":
        raise SettingError("A TensorRT-LLM target runs on one GPU. Leave out --tensor-parallel-size.")
    if not hasattr(toolchain.trt, "CollectiveOperation") or sm < FIRST_SM_WITH_COLLECTIVES:
        raise DFlashError(
            f"{toolchain.flavour} {toolchain.version} cannot add up ranks on sm {sm}. That takes a release with "
            f"DistCollective, and sm {FIRST_SM_WITH_COLLECTIVES} or later. Use --backend torch."
        )
    if manifest.format_version < FORMAT_VERSION:
        raise DFlashError("Engines for several GPUs need a newer bundle. Export it again, or use --backend torch.")


def _forms_that_run(manifest: Manifest, forms: list[tuple[str, bool]], sm: int) -> list[tuple[str, bool]]:
    native = {form: formats.native_formats(manifest, with_plugin=form == "plugin") for form, _ in forms}
    best = native[forms[0][0]]  # the plugin comes first, and leaves TensorRT the fewest
    if obstacle := formats.obstacle(best, sm):
        raise DFlashError(obstacle)
    if slowness := formats.slowness(best):
        log.warning("%s", slowness)
    return [form for form in forms if not formats.obstacle(native[form[0]], sm)]


def _forms_of_attention(toolchain: Toolchain, wanted: str | None) -> list[tuple[str, bool]]:
    """Each form, and whether it is a plugin that is stored in the engine."""
    native = [] if toolchain.needs_lowering else [("native", False)]
    if wanted == "native" and not native:
        raise DFlashError(
            f"TensorRT {toolchain.version} has no in-place cache update. Use --kv-inject plugin, or 10.15 or later."
        )
    if wanted == "native":
        return native
    try:
        plugin.register(toolchain.trt)
    except DFlashError:
        if wanted or not native:
            raise
        return native
    plugins = [("plugin", True)] if toolchain.embeds_plugins else []
    return [*plugins, ("plugin", False), *([] if wanted else native)]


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
    plugins = sum(node.domain == DOMAIN for node in model.graph)
    timing_cache = cache_folder() / f"timing-{record.flavour}-{record.version}-sm{record.sm}.cache"
    if not toolchain.is_rtx:
        timing_cache.parent.mkdir(parents=True, exist_ok=True)
    path = bundle.folder / f".{graph}.{os.getpid()}.onnx"  # beside the weights, where the parser looks for them

    def build() -> Any:
        try:
            ir.save(model, path)
            return toolchain.build(
                path, profiles(bundle.manifest, graph, record), plugins, record.sm, timing_cache, bar
            )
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
