"""The forms in which a TensorRT can build a bundle's engines. Nothing is built or looked up here."""

from collections.abc import Callable

from dflash_trt.backends.trtllm.build import refuse_unsupported
from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.bundle.engine_sets import ENGINES, EngineRecord, EngineSet
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import FORMAT_VERSION, Bundle, Manifest
from dflash_trt.engines import formats
from dflash_trt.engines.library import FIRST_THAT_EMBEDS_PLUGINS, FIRST_WITH_NEW_OPERATORS, OLDEST, RTX, TensorRt
from dflash_trt.runtime.sizing.plan import must_build_without_weights
from dflash_trt.startup.machine import Machine

FIRST_SM_WITH_COLLECTIVES = 80


def engines_to_build(
    bundle: Bundle,
    machine: Machine,
    tensorrt: TensorRt,
    backend: str,
    limits_for: Callable[[bool], Limits],
    sm: int | None = None,
    kv_inject: str | None = None,
) -> list[EngineSet]:
    """Plan engines for each form of attention that `kv_inject` allows, the plugin first.

    `limits_for` gives the limits with our kernels, or without them.
    """
    manifest = bundle.manifest
    if backend == "trtllm" and manifest.ranks == 1:
        refuse_unsupported(manifest)
    # A rank's shard and TensorRT-LLM's weights are in no file of the bundle.
    stripped = must_build_without_weights(bundle, machine.host_memory, backend == "tensorrt" and not bundle.whole)
    sm = _target_sm(tensorrt, sm, machine.gpu.sm if machine.gpu else None)
    if manifest.ranks > 1:
        _require_collectives(manifest, tensorrt, sm, backend)
    forms = _forms_of_attention(tensorrt, machine.has_triton, kv_inject)
    obstacles = {form: formats.obstacle(formats.native_formats(manifest, form == "plugin"), sm) for form, _ in forms}
    if obstacle := obstacles[forms[0][0]]:  # the plugin comes first, and leaves TensorRT the fewest formats
        raise DFlashError(obstacle)
    if limits_for(True).has_int8_cache:  # with none left, `without_pool` says why
        forms = [(form, embedded) for form, embedded in forms if form == "plugin"] or forms

    def planned(form: str, embedded: bool) -> EngineSet:
        is_ours, traits, states = form == "plugin" and backend == "tensorrt", manifest.traits, manifest.all_state
        limits = limits_for(True) if is_ours and traits.attends_in_our_node else limits_for(False).without_pool()
        limits = limits.on_gpu() if is_ours and traits.has_delta_node else limits.without_our_kernels(states)
        record = EngineRecord(
            flavour=tensorrt.flavour,
            version=tensorrt.version,
            sm=sm,
            target_backend=backend,
            kv_inject=form,
            limits=limits,
            graph_hashes=bundle.graph_hashes,
            embedded=embedded,
            ranks=manifest.ranks,
            stripped=stripped,
            files={},
        )
        return EngineSet(bundle.folder / ENGINES / record.folder_name, record, bundle.folder)

    return [planned(form, embedded) for form, embedded in forms if not obstacles[form]]


def _target_sm(tensorrt: TensorRt, wanted: int | None, present: int | None) -> int:
    sm = wanted or present
    if tensorrt.flavour == RTX and sm not in tensorrt.offline_sms:
        cause = f"TensorRT-RTX does not build for sm {sm}" if sm else "There is no GPU here to build for"
        choices = ", ".join(map(str, tensorrt.offline_sms))
        raise DFlashError(f"{cause}. Give --sm with one of {choices}, or use full TensorRT on the device.")
    if sm is None or (tensorrt.flavour != RTX and sm != present):
        raise DFlashError(
            f"Full TensorRT builds only for the GPU at hand, which {f'is sm {present}' if present else 'is absent'}. "
            "Copy the bundle to the device and build there, or use TensorRT-RTX with --sm."
        )
    return sm


def _require_collectives(manifest: Manifest, tensorrt: TensorRt, sm: int, backend: str) -> None:
    if backend != "tensorrt":
        raise SettingError("A TensorRT-LLM target runs on one GPU. Leave out --tensor-parallel-size.")
    if not tensorrt.has_collectives or sm < FIRST_SM_WITH_COLLECTIVES:
        raise DFlashError(
            f"{tensorrt.flavour} {tensorrt.version} cannot add up ranks on sm {sm}. That takes a release with "
            f"DistCollective, and sm {FIRST_SM_WITH_COLLECTIVES} or later. Use --backend torch."
        )
    if manifest.format_version < FORMAT_VERSION:
        raise DFlashError("Engines for several GPUs need a newer bundle. Export it again, or use --backend torch.")


def _forms_of_attention(tensorrt: TensorRt, has_triton: bool, wanted: str | None) -> list[tuple[str, bool]]:
    """List the forms of attention that can be built, each with whether it is a plugin that is stored in the engine."""
    name, refusals = f"TensorRT {tensorrt.version}", {}
    if tensorrt.is_older_than(OLDEST):
        raise DFlashError(f"{name} cannot update a cache in place. Install 10.3 or later.")
    if tensorrt.flavour == RTX:
        refusals["plugin"] = "TensorRT-RTX takes no plugins. Use --kv-inject native, or install full TensorRT."
    elif not has_triton:
        refusals["plugin"] = "Our plugin needs Triton. Run `pip install triton`, or build with --kv-inject native."
    if tensorrt.is_older_than(FIRST_WITH_NEW_OPERATORS):
        refusals["native"] = f"{name} has no in-place cache update. Use --kv-inject plugin, or 10.15 or later."
    stored = [] if tensorrt.is_older_than(FIRST_THAT_EMBEDS_PLUGINS) else [("plugin", True)]
    forms = [*stored, ("plugin", False), ("native", False)]
    if allowed := [(form, embedded) for form, embedded in forms if form not in refusals and wanted in (None, form)]:
        return allowed
    raise DFlashError(refusals[wanted or "plugin"])
