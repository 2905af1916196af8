"""Opening a bundle, or a model by its name."""

from pathlib import Path

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.named.preparing import is_model, prepared
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine
from dflash_trt.runtime.loading import Models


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
) -> Engine:
    """Load a bundle, or a model by its hub id or folder. The arguments are the command line's flags."""
    _, models = open_models(bundle, draft, quantize, backend, max_model_len, max_num_seqs, threads, cuda_graphs)
    return models.start(speculation, verify_rows, lookup=lookup, prefix_caching=prefix_caching, max_queued=max_queued)


def open_models(
    source: str | Path,
    draft: str | Path | None,
    quantize: str | None,
    backend: str,
    max_model_len: int | None,
    max_num_seqs: int | None,
    threads: int | None,
    cuda_graphs: bool,
    default_slots: int | None = 1,
) -> tuple[Bundle, Models]:
    """With no `default_slots`, there are as many as serving takes."""
    if not is_model(source):
        bundle = Bundle.open(source)
        if draft or quantize:
            raise DFlashError(f"{source} is a bundle, which is exported already. Leave out --draft and --quantize.")
        return bundle, Models.open(bundle, backend, max_model_len, max_num_seqs, threads, cuda_graphs, default_slots)

    # The limits are chosen for serving, so that one build does for every command.
    wanted_slots = max_num_seqs or (default_slots if default_slots != 1 else None)
    bundle, limits = prepared(
        str(source), str(draft) if draft else None, quantize, backend, max_model_len, wanted_slots
    )
    length, slots = limits.max_model_len, max_num_seqs or default_slots or limits.max_num_seqs
    log.info(
        "There is room for %s tokens a request (--max-model-len), %d at once (--max-num-seqs).", f"{length:,}", slots
    )
    return bundle, Models.open(bundle, backend, length, slots, threads, cuda_graphs)
