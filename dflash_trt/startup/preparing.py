"""From a model's name to a bundle that is ready to run. Each step is done once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from dflash_trt.base.device import default_dtype, devices_for, find_gpu
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_text
from dflash_trt.base.progress import log
from dflash_trt.bundle.manifest import MANIFEST, Bundle, Manifest, NewerBundleError
from dflash_trt.bundle.shards import sharded
from dflash_trt.checkpoints.checkpoint import Checkpoint, is_hub_id
from dflash_trt.checkpoints.config import drafter_for, target_settings
from dflash_trt.checkpoints.known import SHIPPED_DRAFTER, known_drafters, named_drafter
from dflash_trt.checkpoints.weights import DrafterWeights, MtpWeights
from dflash_trt.models.drafters.mtp import MTP, Mtp
from dflash_trt.models.targets.qwen3_5 import Qwen35
from dflash_trt.runtime.sizing.summary import planned_manifest
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.bundle_cache import CachedBundle, Variant, bundles_of_target, target_identity
from dflash_trt.startup.machine import Machine
from dflash_trt.startup.resolve import resolve
from dflash_trt.text.tokenizer import MAX_TEMPLATE_BYTES


def is_model(source: str | Path) -> bool:
    """Whether the source is a hub id or a checkpoint's folder. Anything else is taken for a bundle."""
    folder = Path(source).expanduser()
    return is_hub_id(source) or ((folder / "config.json").is_file() and not (folder / MANIFEST).exists())


def bundle_for(source: str | Path, args: EngineArgs) -> Bundle:
    """Open a bundle, or export a model by its name. With several ranks, this is the first rank's view of it."""
    if args.chat_template:  # a wrong path shows before the long load
        read_text(Path(args.chat_template).expanduser(), MAX_TEMPLATE_BYTES)
    gpu = None if args.backend == "onnxruntime" else find_gpu()
    if gpu and type(args.tensor_parallel_size) is int:
        devices_for(args.tensor_parallel_size, gpu.device)
    if is_model(source):
        bundle = _prepared(str(source), args, default_dtype(gpu))
    else:
        require_as_exported(bundle := Bundle.open(source), args.variant)
    _warn_without_a_window(bundle, args)
    return sharded(bundle, args.tensor_parallel_size)


def require_as_exported(bundle: Bundle, variant: Variant) -> None:
    if flags := variant.flags:
        raise DFlashError(f"{bundle.folder} is a bundle, which is exported already. Leave out {' and '.join(flags)}.")
    window = (bundle.manifest.drafter and bundle.manifest.drafter.window) or 0
    if variant.draft_window not in (None, window):
        raise DFlashError(
            f"{bundle.folder} is a bundle, whose graphs have --draft-window {window}. Leave it out, or export with it."
        )


def _warn_without_a_window(bundle: Bundle, args: EngineArgs) -> None:
    """Tell the user of a bundle from before drafters had windows how to give it one."""
    drafter = bundle.manifest.drafter
    if drafter and drafter.window is None and args.speculation != "off" and not all(m.window for m in drafter.masks):
        remedy = f"run `dflash-trt cache clear {bundle.folder.name}`" if bundle.is_managed else "export it again"
        log.warning(
            "This bundle's drafter has no window, so it guesses poorly in long prompts. To mend that, %s.", remedy
        )


def with_each_drafter(model: str, variant: Variant, dtype: str) -> Iterator[Variant]:
    """Yield the variant with each drafter that the model may get, the best first and at last with none."""
    if variant.draft is not None:
        yield replace(variant, draft=named_drafter(variant.draft))
        return
    *known, own_head, alone = _default_variants(model, variant)
    cached = cached_defaults(model, variant, dtype)
    # The cache needs no network and no download. But the MTP head may be there only since a download once failed.
    yield from (each for each in known or [own_head] if each in cached)
    try:
        target = target_settings((checkpoint := Checkpoint(model, variant.revision)).config)
    except DFlashError:
        if not cached:
            raise
        yield from cached
    else:
        for each in known:
            with _going_on_without(each.draft):
                drafter_for(target, Checkpoint(each.draft or "", each.draft_revision).config)
                yield each
        with _going_on_without(MTP):
            if own_head in cached or (isinstance(target, Qwen35) and checkpoint.has_an_mtp_head()):
                yield own_head
    yield alone


def _default_variants(model: str, variant: Variant) -> list[Variant]:
    known = [replace(variant, draft=draft) for draft in known_drafters(model)]
    own_head = replace(variant, draft=MTP, draft_revision=None)
    return [*known, own_head, replace(own_head, draft=None, draft_window=None)]


def cached_defaults(model: str, variant: Variant, dtype: str) -> list[Variant]:
    """List the cached variants that a start with no --draft may take, the best first."""
    return [each for each in _default_variants(model, variant) if CachedBundle.of(model, each, dtype).folder.exists()]


@contextmanager
def _going_on_without(draft: str | None) -> Iterator[None]:
    try:
        yield
    except DFlashError as error:
        log.warning("Going on without the drafter %s. %s", draft, error)


def planned_bundle(model: str, variant: Variant, dtype: str) -> Bundle:
    """Give the bundle that an export would write, from the configs alone."""
    checkpoint, draft = Checkpoint(model, variant.revision), variant.draft
    target = checkpoint.config_of_a_target(variant.language_model_only)
    drafter = Checkpoint(draft, variant.draft_revision).config if draft and draft != MTP else draft
    window = variant.draft_window if drafter else None
    manifest = planned_manifest(target, drafter, dtype, variant.quantize, window)
    if draft == MTP and checkpoint.has_weights:
        checkpoint.require_an_mtp_head()
    return Bundle(CachedBundle.of(model, variant, dtype).folder, manifest, is_managed=True)


def _prepared(model: str, args: EngineArgs, dtype: str) -> Bundle:
    """Give a model's bundle in the cache, with the first of its drafters whose weights can be loaded."""
    for variant in with_each_drafter(model, args.variant, dtype):
        with (cached := CachedBundle.of(model, variant, dtype)).locked():
            if not (bundle := _opened(cached)):
                can_do_without = args.draft is None and cached_defaults(model, args.variant, dtype)
                with _going_on_without(variant.draft) if can_do_without else nullcontext():
                    bundle = _exported(model, variant, args, dtype)
        if bundle:
            break
    assert bundle is not None
    names = {str(SHIPPED_DRAFTER): "the drafter that comes with dflash-trt", MTP: "the model's own MTP head"}
    drafts = names.get(variant.draft or "", variant.draft)
    log.info("Drafts come from %s.", f"{drafts}, and from lookup" if drafts else "lookup alone")
    return replace(bundle, is_managed=True)


def _exported(model: str, variant: Variant, args: EngineArgs, dtype: str) -> Bundle | None:
    """Export into the cache. A model that cannot run here is refused before its weights are downloaded."""
    from dflash_trt.startup.exporting import export_pair  # a deployed runtime loads no exporter

    planned = planned_bundle(model, variant, dtype)
    if refusal := resolve(args, sharded(planned, args.tensor_parallel_size), Machine.here(args.backend)).refusal:
        raise DFlashError(refusal)
    if args.draft is None and not _drafter_loads(model, variant, planned.manifest):
        return None
    cached, target, relatives = CachedBundle(planned.folder), target_identity(model), bundles_of_target(model)
    log.info("Exporting %s into %s. This is done once.", model, cached.folder)
    export_pair(model, output=cached.folder, dtype=dtype, relatives=relatives, **vars(variant))
    bundle = Bundle.open(cached.folder)
    cached.note_target(target)
    cached.remove_outdated()
    return bundle


def _drafter_loads(model: str, variant: Variant, planned: Manifest) -> bool:
    with _going_on_without(variant.draft):
        if isinstance(planned.drafter, Mtp):
            MtpWeights(Checkpoint(model, variant.revision), planned.target, planned.drafter).require_readable()
        elif planned.drafter and variant.draft:
            DrafterWeights(Checkpoint(variant.draft, variant.draft_revision), planned.drafter).require_readable()
        return True
    return False


def _opened(cached: CachedBundle) -> Bundle | None:
    if not cached.folder.exists():
        return None
    try:
        bundle = Bundle.open(cached.folder)
        bundle.require_intact()
    except NewerBundleError:
        raise DFlashError(
            f"{cached.folder} was written by a newer release, and is left as it is. Upgrade dflash-trt, set "
            f"DFLASH_TRT_CACHE to another folder, or remove it with `dflash-trt cache clear {cached.folder.name}`."
        ) from None
    except DFlashError:
        log.warning("The cached bundle is damaged, and is made again.")
        cached.remove()
        return None
    return bundle
