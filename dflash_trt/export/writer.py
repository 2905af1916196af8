"""Writing a pair's graphs, tables and tokenizer into a folder."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from safetensors import SafetensorError
from safetensors.torch import save_file

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_json_object, write_json
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.bundle.graph_io import signatures
from dflash_trt.bundle.manifest import NGRAMS, TABLES, TARGET_GRAPHS, TOKENIZER, Bundle, Manifest
from dflash_trt.bundle.ngram_table import NgramTable, RowLayout
from dflash_trt.export.calibration import Moments, calibrated
from dflash_trt.export.graph import check_graph, write_graph
from dflash_trt.export.ngram_file import write_ngrams
from dflash_trt.export.pair import Pair
from dflash_trt.export.weights_file import EarlierWeights, WeightsFile, converted
from dflash_trt.models.layers.weighted import ReadWeight


def write_graphs(
    folder: Path,
    readers: Mapping[str, ReadWeight],
    manifest: Manifest,
    earlier: Bundle | None = None,
    moments: Moments | None = None,
) -> None:
    """Write the graphs. `earlier` lends the same target's weights, but not its graph, since the taps differ."""
    counts = manifest.weight_counts()
    if earlier:
        log.info("The target's weights are those of %s, so only the drafter is exported.", earlier.folder.name)
        for graph in TARGET_GRAPHS:
            weights = EarlierWeights(earlier, graph, folder)
            write_graph(folder / f"{graph}.onnx", manifest.module(graph), signatures(manifest)[graph], weights)
            check_graph(folder / f"{graph}.onnx")
            del counts[graph]
    with progress_bar("Exporting", sum(counts.values()), unit=" weights", unit_scale=True) as bar:
        for graph in counts:
            write_graph_files(
                folder, graph, readers[graph], manifest, bar.update, moments if graph in TARGET_GRAPHS else None
            )


def write_graph_files(
    folder: Path,
    graph: str,
    read: ReadWeight,
    manifest: Manifest,
    advance: Callable[[int], object],
    moments: Moments | None = None,
) -> None:
    path = folder / f"{graph}.onnx"
    with path.with_suffix(".weights").open("wb") as file:
        weights = WeightsFile(file, read, manifest.quantization, advance, moments or {})
        write_graph(path, manifest.module(graph), signatures(manifest)[graph], weights)
    check_graph(path)
    if errors := weights.recoding_errors:
        log.warning(
            "%d quantised matrices of the %s were recoded to %s, which changes their weights by %.1f%%.",
            *(len(errors), graph, manifest.quantization, 100 * fmean(errors)),
        )


def write_files(folder: Path, pair: Pair, manifest: Manifest, earlier: Bundle | None) -> None:
    ngrams = None
    if (shards := pair.target_weights.ngram_shards) and (layout := RowLayout.of(manifest)):
        if earlier:
            shutil.copyfile(earlier.path(NGRAMS), folder / NGRAMS)
        else:
            write_ngrams(folder, shards, manifest, layout)
        ngrams = NgramTable(layout, layout.mapped(folder / NGRAMS), shards.hash_tables())
    write_graphs(folder, pair.readers(), manifest, earlier, None if earlier else calibrated(pair, manifest, ngrams))
    dtype = manifest.torch_dtype
    tables = {name: converted(name, t, dtype) if t.is_floating_point() else t for name, t in pair.tables().items()}
    try:
        save_file(tables, folder / TABLES)
    except SafetensorError as error:
        raise DFlashError(f"Cannot write {TABLES} ({error}). Is the disk full?") from None
    shutil.copymode(folder / "head.onnx", folder / TABLES)  # the library writes for the owner only

    pair.tokenizer.backend.save_pretrained(folder / TOKENIZER)
    for name in ("config.json", "generation_config.json"):  # Dynamo's frontend reads these
        if (pair.model.folder / name).is_file():
            write_json(folder / TOKENIZER / name, read_json_object(pair.model.folder / name))
