"""Exporting a pair as a bundle that is checked before it takes its place."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from dflash_trt.base.errors import require_choice
from dflash_trt.base.progress import log
from dflash_trt.base.staging import carry_over, remove_abandoned, require_replaceable, require_space, staged_folder
from dflash_trt.bundle.hashes import file_records
from dflash_trt.bundle.manifest import DRAFTER_GRAPHS, GRAPH_SUFFIXES, NGRAMS, Bundle, Dtype, is_bundle
from dflash_trt.checkpoints.known import named_drafter
from dflash_trt.export.pair import Pair
from dflash_trt.export.writer import write_files
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.runtime.sizing.plan import Footprint
from dflash_trt.verify.checks import check_export, compiling_our_kernels
from dflash_trt.verify.expected import write_expected

_OPTIONAL_FILES = [NGRAMS, *(graph + suffix for graph in (*DRAFTER_GRAPHS, "tower") for suffix in GRAPH_SUFFIXES)]


def export_pair(
    model: str | Path,
    draft: str | Path | None,
    output: str | Path,
    dtype: str,
    relatives: Iterable[Bundle],
    trust_own_definition: bool = False,
    **options: Any,
) -> Path:
    """Write the bundle with `Pair`'s `options`. One of the `relatives`, of the same target, may lend its weights."""
    require_choice("`dtype`", dtype, get_args(Dtype))
    if options.get("quantize"):
        require_choice("`quantize`", options["quantize"], QUANTIZE_CHOICES)
    output = Path(output).expanduser()
    remove_abandoned(output.resolve().parent)
    require_replaceable(output, is_bundle(output), "a bundle")
    pair = Pair(model, named_drafter(draft), **options)
    manifest = pair.manifest(dtype)
    earlier = next((other for other in relatives if other.manifest.stores_the_target_as(manifest)), None)
    require_space(output, Footprint.of(manifest).weights_bytes, "the bundle")

    with staged_folder(output) as folder:
        with compiling_our_kernels(manifest):
            write_files(folder, pair, manifest, earlier)
        log.info("Comparing the target with Transformers, and checking the graphs.")
        write_expected(Bundle(folder, manifest), pair.model, pair.tokenizer, trust_own_definition)
        manifest.model_copy(update={"files": file_records(folder)}).write(folder)
        check_export(Bundle.open(folder))
        carry_over(output, folder, ours=_OPTIONAL_FILES)
        for checkpoint in filter(None, (pair.model, pair.draft)):
            checkpoint.require_unchanged()
    return output
