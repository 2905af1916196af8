"""From a model's name to a bundle that is ready to run. Each step is done once."""

from pathlib import Path

from dflash_trt.api import default_dtype, export_bundle
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import Gpu
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import PoolWishes
from dflash_trt.bundle.manifest import MANIFEST, Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint, is_hub_id
from dflash_trt.checkpoints.config import drafter_for, target_settings
from dflash_trt.checkpoints.known import SHIPPED_DRAFTER, known_drafter
from dflash_trt.named.cache import CachedBundle
from dflash_trt.runtime.sizing.choice import chosen_limits
from dflash_trt.runtime.sizing.plan import Footprint
from dflash_trt.runtime.sizing.summary import planned_manifest

NO_DRAFTER = "none"


def is_model(source: str | Path) -> bool:
    """Anything else is taken for a bundle."""
    folder = Path(source).expanduser()
    return is_hub_id(source) or ((folder / "config.json").is_file() and not (folder / MANIFEST).exists())


def prepared(
    model: str,
    draft: str | None,
    quantize: str | None,
    gpu: Gpu | None,
    length: int | None,
    slots: int | None,
    pool: PoolWishes,
) -> Bundle:
    """Its bundle in the cache, for that GPU or else for the CPU."""
    dtype = default_dtype() if gpu else "float32"
    draft = _drafter_of(model, quantize, dtype) if draft is None else None if draft == NO_DRAFTER else draft
    cached = CachedBundle.of(model, draft, quantize, dtype)
    with cached.locked():
        if (bundle := _opened(cached)) is None:
            chosen_limits(
                _planned(model, draft, quantize, dtype), gpu, length, slots, pool
            )  # refuses before any download
            log.info("Exporting %s into %s. This is done once.", model, cached.folder)
            bundle = Bundle.open(export_bundle(model, draft, cached.folder, dtype=dtype, quantize=quantize))
            cached.remove_outdated()
    drafts = "the drafter that comes with dflash-trt" if draft == str(SHIPPED_DRAFTER) else draft
    log.info("Drafts come from %s.", f"{drafts}, and from lookup" if draft else "lookup alone")
    return bundle


def _drafter_of(model: str, quantize: str | None, dtype: str) -> str | None:
    """The known one, if it can be had and suits the model. A cached bundle shows that without the network."""
    draft = known_drafter(model)
    if draft is None or CachedBundle.of(model, draft, quantize, dtype).folder.exists():
        return draft
    target = target_settings(Checkpoint(model).config)
    try:
        drafter_for(target, Checkpoint(draft).config)
    except DFlashError as error:
        log.warning("Going on without the drafter %s. %s", draft, error)
        return None
    return draft


def _opened(cached: CachedBundle) -> Bundle | None:
    if not cached.folder.exists():
        return None
    try:
        bundle = Bundle.open(cached.folder)
        bundle.require_intact()
    except DFlashError:
        log.warning("The cached bundle is damaged, and is made again.")
        cached.remove()
        return None
    return bundle


def _planned(model: str, draft: str | None, quantize: str | None, dtype: str) -> Footprint:
    return Footprint.of(
        planned_manifest(Checkpoint(model).config, Checkpoint(draft).config if draft else None, dtype, quantize)
    )
