"""The public functions. Each imports only its own stage, so a deployed runtime loads no exporter."""

from pathlib import Path
from typing import Any

from dflash_trt.backends.deployment import Deployment
from dflash_trt.base.device import default_dtype, find_gpu, gpu_count, is_gpu
from dflash_trt.base.errors import require_choice
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shards import sharded
from dflash_trt.engines.library import FULL, RTX, TensorRt, installed_flavours
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine
from dflash_trt.startup.args import ENGINE_BACKENDS, EngineArgs
from dflash_trt.startup.autotune import Tuner
from dflash_trt.startup.buildable import engines_to_build
from dflash_trt.startup.launch import first_that_works, start_engine
from dflash_trt.startup.machine import Machine
from dflash_trt.startup.preparing import bundle_for


def load(
    bundle: str | Path,
    *,
    draft: str | Path | None = None,
    quantize: str | None = None,
    backend: str = "auto",
    speculation: str = "auto",
    verify_rows: int | None = None,
    lookup: bool | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    max_queued: int = DEFAULT_QUEUE,
    prefix_caching: bool = True,
    threads: int | None = None,
    cuda_graphs: bool = True,
    max_total_tokens: int | None = None,
    kv_cache_dtype: str = "auto",
    cache_ram: float | None = None,
    quantize_activations: bool = False,
    tensor_parallel_size: int = 1,
    revision: str | None = None,
    draft_revision: str | None = None,
    chat_template: str | Path | None = None,
    draft_window: int | None = None,
    language_model_only: bool = False,
) -> Engine:
    """Load a bundle, or a model by its hub id or folder. The arguments are the command line's flags."""
    args = EngineArgs.from_flags(locals())
    return start_engine(bundle_for(bundle, args), args)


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
    draft_window: int | None = None,
    language_model_only: bool = False,
) -> Path:
    """Write a target and its drafter, each a folder or a hub id, as a bundle, and give its folder.

    `draft` may be None.
    `dtype` defaults to bfloat16 with a GPU that has it, float16 with an older one, and float32 with none.
    An earlier bundle at `output` is replaced only once the new one is whole and checked.
    """
    from dflash_trt.startup.exporting import export_pair

    dtype = dtype or default_dtype(find_gpu())
    options: dict[str, Any] = {"block_size": block_size, "draft_vocab": draft_vocab, "quantize": quantize}
    options |= {"draft_window": draft_window, "language_model_only": language_model_only}
    revisions = {"revision": revision, "draft_revision": draft_revision}
    return export_pair(model, draft, output, dtype, (), trust_own_definition, **options, **revisions)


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
    from dflash_trt.startup.building import build

    require_choice("`kv_inject`", kv_inject or "plugin", ("plugin", "native"))
    require_choice("`target_backend`", target_backend, ENGINE_BACKENDS)
    opened, machine = sharded(Bundle.open(bundle), tensor_parallel_size), Machine.here("tensorrt")
    wanted = LimitArgs(max_model_len, max_num_seqs, max_total_tokens, kv_cache_dtype)
    limits, gpu = Limits.from_args(opened.manifest.target, wanted), machine.gpu
    is_absent = not gpu or sm not in (None, gpu.sm)  # only TensorRT-RTX builds for such a GPU
    flavour = FULL if target_backend == "trtllm" else RTX if is_absent and RTX in installed_flavours() else None
    tensorrt = TensorRt.installed(flavour)
    planned = engines_to_build(opened, machine, tensorrt, target_backend, lambda _: limits, sm, kv_inject)
    deployments = [Deployment(target_backend, machine.device, engines.record.limits, engines) for engines in planned]
    opened.require_intact()
    if is_absent or (is_gpu(machine.device) and gpu_count() < tensor_parallel_size):
        built = build(opened, deployments[0], can_run=False, model=model)
    else:
        built = first_that_works(opened, deployments, Tuner(opened, machine), lambda checked: checked, model)
    assert built.engines is not None
    return built.engines.folder
