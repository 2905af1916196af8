"""Export and build. Each imports only its own stage, so a deployed runtime loads no exporter."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import find_gpu
from dflash_trt.base.progress import log
from dflash_trt.base.staging import carry_over, remove_abandoned, require_replaceable, require_space, staged_folder
from dflash_trt.bundle.hashes import file_records
from dflash_trt.bundle.limits import DEFAULT_SERVING_SLOTS, Limits, PoolWishes
from dflash_trt.bundle.manifest import DRAFTER_GRAPHS, GRAPH_SUFFIXES, Bundle, Dtype, is_bundle
from dflash_trt.bundle.shares import shared_among
from dflash_trt.checkpoints.known import named_drafter
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.runtime.sizing.plan import Footprint


def export_bundle(
    model: str | Path,
    draft: str | Path | None,
    output: str | Path,
    *,
    dtype: str | None = None,
    block_size: int | None = None,
    quantize: str | None = None,
    draft_vocab: int | None = None,
    revision: str | None = None,
    draft_revision: str | None = None,
    trust_own_definition: bool = False,
) -> Path:
    """Write a target and its drafter, each a folder or a hub id, as a bundle, and give its folder.

    `draft` may be None.
    `dtype` defaults to bfloat16 with a GPU that has it, float16 with an older one, and float32 with none.
    An earlier bundle at `output` is replaced only once the new one is whole and checked.
    """
    options = {"block_size": block_size, "draft_vocab": draft_vocab, "quantize": quantize}
    revisions = {"revision": revision, "draft_revision": draft_revision}
    return export_pair(model, draft, output, dtype or default_dtype(), (), trust_own_definition, **options, **revisions)


def export_pair(
    model: str | Path,
    draft: str | Path | None,
    output: str | Path,
    dtype: str,
    relatives: Iterable[Bundle],
    trust_own_definition: bool = False,
    **options: Any,
) -> Path:
    """`relatives` were made from the same files of the target, and one may lend its weights. `options` are `Pair`'s."""
    from dflash_trt.export.pair import Pair
    from dflash_trt.export.writer import write_files
    from dflash_trt.verify.checks import check_export, compiling_our_kernels
    from dflash_trt.verify.expected import write_expected

    _require_choice("dtype", dtype, get_args(Dtype))
    _require_choice("quantize", options.get("quantize"), QUANTIZE_CHOICES)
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
        carry_over(output, folder, ours=[graph + suffix for graph in DRAFTER_GRAPHS for suffix in GRAPH_SUFFIXES])
    return output


def build_engines(
    bundle: str | Path,
    *,
    sm: int | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_inject: str | None = None,
    target_backend: str = "tensorrt",
    model: str | Path | None = None,
    max_total_tokens: int | None = None,
    kv_cache_dtype: str = "auto",
    tensor_parallel_size: int = 1,
) -> Path:
    """Build TensorRT engines inside a bundle, verify them if their GPU is here, and give their folder.

    `sm` names another GPU's compute capability, such as 89. `model` is the target's checkpoint, for a
    TensorRT-LLM build on a machine where the bundle's recorded source is not to be found.
    """
    from dflash_trt.verify.building import Builds

    _require_choice("kv_inject", kv_inject, ("plugin", "native"))
    _require_choice("target_backend", target_backend, ("tensorrt", "trtllm"))
    opened = shared_among(Bundle.open(bundle), tensor_parallel_size)
    slots = DEFAULT_SERVING_SLOTS if max_num_seqs is None else max_num_seqs
    limits = Limits.resolve(opened.manifest.target, max_model_len, slots, PoolWishes(max_total_tokens, kv_cache_dtype))
    return Builds(opened, limits, find_gpu(), target_backend, sm, kv_inject, model).build()


def default_dtype() -> str:
    gpu = find_gpu()
    return "float32" if not gpu else "bfloat16" if gpu.sm >= 80 else "float16"


def _require_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value and value not in choices:
        raise DFlashError(f"`{name}` is {value!r}. Choose from {', '.join(choices)}.")
