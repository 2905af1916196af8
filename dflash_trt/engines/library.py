"""Which TensorRT is installed, and which of a bundle's engines it can run."""

import shlex
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.engine_sets import EngineSet, engine_sets
from dflash_trt.bundle.limits import DEFAULT_POOL, PoolWishes
from dflash_trt.bundle.manifest import Bundle

FULL, RTX = "tensorrt", "tensorrt_rtx"


def installed_flavours() -> list[str]:
    return [name for name in (FULL, RTX) if find_spec(name)]


def flavour_for(sm: int | None, present_sm: int | None) -> str | None:
    """TensorRT-RTX for a GPU that is not here, since only it can build for one. None leaves the choice open."""
    return RTX if sm not in (None, present_sm) and RTX in installed_flavours() else None


def import_tensorrt(flavour: str | None = None) -> Any:
    """Full TensorRT if it is installed, else TensorRT-RTX."""
    flavours = [flavour] if flavour else installed_flavours()
    if not flavours:
        raise DFlashError('TensorRT is not installed. In the checkout, run `pip install ".[tensorrt]"` or `".[rtx]"`.')
    try:
        return import_module(flavours[0])
    except (ImportError, OSError) as error:
        raise DFlashError(
            f"{flavours[0]} does not load ({error}). Install it again; see `dflash-trt doctor`."
        ) from None


def find_engines(
    bundle: Bundle, target_backend: str, sm: int, length: int | None, slots: int | None, pool: PoolWishes = DEFAULT_POOL
) -> EngineSet:
    """The newest engines that fit this machine, or an error with the command that builds them."""
    import_tensorrt()
    versions = {flavour: import_tensorrt(flavour).__version__ for flavour in installed_flavours()}
    reasons = []
    for engines in engine_sets(bundle):
        if engines.record.target_backend == target_backend:
            if not (faults := engines.faults(bundle, versions, sm, length or 0, slots or 0, pool)):
                return engines
            reasons.append(f"{engines.folder.name}: {'; '.join(faults)}")
    flags = {"--max-model-len": length, "--max-num-seqs": slots, "--target-backend": target_backend}
    flags |= {"--max-total-tokens": pool.max_total_tokens, "--kv-cache-dtype": pool.kv_cache_dtype}
    flags |= {"--tensor-parallel-size": bundle.manifest.ranks if bundle.whole else None}
    words = [f"{flag} {value}" for flag, value in flags.items() if value not in (None, "tensorrt", "auto")]
    command = " ".join(["dflash-trt build", shlex.quote(str(bundle.folder)), *words])
    found = f" that fit ({' | '.join(reasons)})" if reasons else ""
    raise DFlashError(f"{bundle.folder} has no {target_backend} engines{found}. Run `{command}`.")
