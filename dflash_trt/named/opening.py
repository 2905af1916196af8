"""Opening a bundle, or a model by its name."""

from pathlib import Path
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import find_gpu
from dflash_trt.bundle.limits import PoolWishes
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.named.preparing import is_model, prepared
from dflash_trt.named.routes import Routes, Wishes
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine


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
) -> Engine:
    """Load a bundle, or a model by its hub id or folder. The arguments are the command line's flags."""
    pool = PoolWishes(max_total_tokens, kv_cache_dtype)
    wishes = Wishes(backend, max_model_len, max_num_seqs, threads, cuda_graphs, 1, pool, quantize_activations)
    queueing: dict[str, Any] = {"prefix_caching": prefix_caching, "cache_ram": cache_ram, "max_queued": max_queued}
    _, routes = open_routes(bundle, draft, quantize, wishes)
    return routes.start(lambda models: models.start(speculation, verify_rows, lookup=lookup, **queueing))


def open_routes(
    source: str | Path, draft: str | Path | None, quantize: str | None, wishes: Wishes
) -> tuple[Bundle, Routes]:
    gpu = None if wishes.backend == "onnxruntime" else find_gpu()
    if is_model(source):
        sizes = wishes.max_model_len, wishes.slots_to_size_for, wishes.pool
        bundle = prepared(str(source), str(draft) if draft else None, quantize, gpu, *sizes)
    else:
        bundle = Bundle.open(source)
        if draft or quantize:
            raise DFlashError(f"{source} is a bundle, which is exported already. Leave out --draft and --quantize.")
    return bundle, Routes(bundle, is_model(source), gpu, wishes)
