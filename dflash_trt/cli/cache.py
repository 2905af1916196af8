"""`cache`."""

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder
from dflash_trt.cli import common

_FINGERPRINT = "[0-9a-f]" * 16
# Whole names, since DFLASH_TRT_CACHE may be a folder that holds the user's own files too.
_KERNELS_AND_MEASUREMENTS = (f"kernels/{_FINGERPRINT}.so*", f"results/*-{_FINGERPRINT}.json", "timing-*-sm*.cache*")


@click.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List or clear the models that were prepared when they were run by name."""
    if context.invoked_subcommand is None:
        context.invoke(list_bundles)


@cache.command("list")
def list_bundles() -> None:
    """Show each cached model, and the disk space that it takes."""
    from dflash_trt.bundle.manifest import Bundle, NewerBundleError
    from dflash_trt.startup.bundle_cache import bundles_folder, cached_bundles

    rows = []
    for cached in cached_bundles():
        try:
            manifest = Bundle.open(cached.folder).manifest
        except DFlashError as error:
            description = "(from a newer release)" if isinstance(error, NewerBundleError) else "(damaged)", "-", "-"
        else:
            drafter = manifest.drafter_source.shared_name if manifest.drafter_source else "none"
            description = manifest.target_source.name, drafter, manifest.quantization or manifest.dtype
        rows.append((*description, f"{cached.size / 1e9:.2f} GB", cached.folder.name))
    if rows:
        common.print_table(str(bundles_folder()), ("Model", "Drafter", "Weights", "Size", "Folder"), rows)
    else:
        click.echo(f"There are no models in {bundles_folder()}.")


@cache.command()
@click.argument("model", required=False)
def clear(model: str | None) -> None:
    """Remove one model, as `list` names it or its folder, or else all, with our compiled kernels and measurements.

    Hugging Face's own downloads stay.
    """
    from dflash_trt.startup.bundle_cache import cached_as, cached_bundles

    chosen = cached_bundles() if model is None else cached_as(model)
    if model is not None and not chosen:
        raise DFlashError(f"{model} is not in the cache. `dflash-trt cache list` shows what is.")
    freed = 0
    for cached in chosen:
        with cached.locked():
            if cached.folder.exists():
                freed += cached.size
                cached.remove()
    for pattern in _KERNELS_AND_MEASUREMENTS if model is None else ():
        for path in cache_folder().glob(pattern):
            freed += path.stat().st_size
            path.unlink()
    click.echo(f"Freed {freed / 1e9:.2f} GB.")
