"""From a model's name to a bundle that is ready to run. Each step is done once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dflash_trt.api import export_pair
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.manifest import MANIFEST, Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint, is_hub_id
from dflash_trt.checkpoints.config import drafter_for, target_settings
from dflash_trt.checkpoints.known import SHIPPED_DRAFTER, known_drafter, named_drafter
from dflash_trt.named.cache import CachedBundle, Variant, bundles_of_target, target_identity
from dflash_trt.runtime.sizing.plan import Footprint
from dflash_trt.runtime.sizing.summary import planned_manifest


def is_model(source: str | Path) -> bool:
    """Anything else is taken for a bundle."""
    folder = Path(source).expanduser()
    return is_hub_id(source) or ((folder / "config.json").is_file() and not (folder / MANIFEST).exists())


def prepared(model: str, variant: Variant, require_room: Callable[[Footprint], object], dtype: str) -> Bundle:
    """Its bundle in the cache. `require_room` can refuse it before any download."""
    draft = _drafter_of(model, variant, dtype) if variant.draft is None else named_drafter(variant.draft)
    variant = replace(variant, draft=draft)
    cached = CachedBundle.of(model, variant, dtype)
    with cached.locked():
        if (bundle := _opened(cached)) is None:
            require_room(_planned(model, variant, dtype))
            log.info("Exporting %s into %s. This is done once.", model, cached.folder)
            relatives = bundles_of_target(target := target_identity(model))
            bundle = Bundle.open(
                export_pair(model, output=cached.folder, dtype=dtype, relatives=relatives, **vars(variant))
            )
            cached.note_target(target)
            cached.remove_outdated()
    drafts = "the drafter that comes with dflash-trt" if draft == str(SHIPPED_DRAFTER) else draft
    log.info("Drafts come from %s.", f"{drafts}, and from lookup" if draft else "lookup alone")
    return bundle


def _drafter_of(model: str, variant: Variant, dtype: str) -> str | None:
    """The known one, if it can be had and suits the model. A cached bundle shows that without the network."""
    draft = known_drafter(model)
    if draft is None or CachedBundle.of(model, replace(variant, draft=draft), dtype).folder.exists():
        return draft
    target = target_settings(Checkpoint(model, variant.revision).config)
    try:
        drafter_for(target, Checkpoint(draft, variant.draft_revision).config)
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


def _planned(model: str, variant: Variant, dtype: str) -> Footprint:
    target = Checkpoint(model, variant.revision).config
    drafter = Checkpoint(variant.draft, variant.draft_revision).config if variant.draft else None
    return Footprint.of(planned_manifest(target, drafter, dtype, variant.quantize))
