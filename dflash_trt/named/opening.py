"""Opening a bundle, or a model by its name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_trt.api import default_dtype
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_text
from dflash_trt.base.machine import devices_for
from dflash_trt.bundle.limits import PoolWishes
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shares import shared_among
from dflash_trt.named.cache import Variant
from dflash_trt.named.preparing import is_model, prepared
from dflash_trt.named.routes import Routes, Wishes
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine
from dflash_trt.runtime.sizing.choice import chosen_limits
from dflash_trt.text.tokenizer import MAX_TEMPLATE_BYTES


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
) -> Engine:
    """Load a bundle, or a model by its hub id or folder. The arguments are the command line's flags."""
    pool = PoolWishes(max_total_tokens, kv_cache_dtype)
    wishes = Wishes(backend, max_model_len, max_num_seqs, threads, cuda_graphs, 1, pool, quantize_activations)
    template = Path(chat_template).expanduser() if chat_template else None
    wishes = replace(wishes, chat_template=template, tensor_parallel_size=tensor_parallel_size)
    queueing: dict[str, Any] = {"prefix_caching": prefix_caching, "cache_ram": cache_ram, "max_queued": max_queued}
    _, routes = open_routes(bundle, Variant(str(draft) if draft else None, quantize, revision, draft_revision), wishes)
    return routes.start(lambda models: models.start(speculation, verify_rows, lookup=lookup, is_last=True, **queueing))


def open_routes(source: str | Path, variant: Variant, wishes: Wishes) -> tuple[Bundle, Routes]:
    if wishes.chat_template:  # a wrong path shows before the long load
        read_text(wishes.chat_template, MAX_TEMPLATE_BYTES)
    if (gpu := wishes.gpu()) and type(wishes.tensor_parallel_size) is int:
        devices_for(wishes.tensor_parallel_size, gpu.device)
    bundle = shared_among(bundle_of(source, variant, wishes), wishes.tensor_parallel_size)
    return bundle, Routes(bundle, is_model(source), gpu, wishes)


def bundle_of(source: str | Path, variant: Variant, wishes: Wishes) -> Bundle:
    if is_model(source):
        gpu = wishes.gpu()
        sizes = gpu, wishes.max_model_len, wishes.slots_to_size_for, wishes.pool
        dtype = default_dtype() if gpu else "float32"
        ranks = wishes.tensor_parallel_size
        return prepared(str(source), variant, lambda footprint: chosen_limits(footprint.among(ranks), *sizes), dtype)
    bundle = Bundle.open(source)
    if variant.flags:
        raise DFlashError(f"{source} is a bundle, which is exported already. Leave out {' and '.join(variant.flags)}.")
    return bundle
