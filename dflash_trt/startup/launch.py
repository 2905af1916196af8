"""The one loop of a start: build, check, open and start a deployment, or else the next."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from dflash_trt.backends.base import explaining_memory_errors
from dflash_trt.backends.deployment import Deployment
from dflash_trt.base.device import release_memory
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import engine_sets
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.cache.holdings import Listener
from dflash_trt.runtime.engine import Engine
from dflash_trt.runtime.loading import Models
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.autotune import Tuner
from dflash_trt.startup.bundle_cache import CachedBundle
from dflash_trt.startup.machine import Machine
from dflash_trt.startup.resolve import resolve

Started = TypeVar("Started")


def start_engine(bundle: Bundle, args: EngineArgs, listener: Listener | None = None) -> Engine:
    start = partial(
        Models.start,
        speculation=args.speculation,
        verify_rows=args.verify_rows,
        lookup=args.lookup,
        prefix_caching=args.prefix_caching,
        cache_ram=args.cache_ram,
        listener=listener,
        max_queued=args.max_queued,
        serving=args.default_num_seqs is None,
        is_last=True,
    )
    return _launch(bundle, args, start)


def open_models(bundle: Bundle, args: EngineArgs) -> Models:
    """Load the models, for commands that start several engines on them."""
    return _launch(bundle, args, lambda models: models)


def _launch(bundle: Bundle, args: EngineArgs, start: Callable[[Models], Started]) -> Started:
    """Resolve, and take the first deployment that gets through `start`, since engines can fail in their first round."""
    bundle.require_intact()
    machine = Machine.here(args.backend)
    resolution, tuner = resolve(args, bundle, machine, engine_sets(bundle)), Tuner(bundle, machine)
    if resolution.refusal:
        raise DFlashError(resolution.refusal)
    for note in resolution.notes:
        log.warning("%s", note)

    def open_and_start(deployment: Deployment) -> Started:
        with explaining_memory_errors():
            models = Models.on(deployment.open(bundle), bundle, deployment.limits)
        if args.chat_template:
            models.tokenizer.use_chat_template(Path(args.chat_template).expanduser())
        log.info("Running on %s. There is room for %s.", models.backend.description, models.limits)
        return start(models)

    deployments = tuner.without_failures(resolution.deployments) if args.backend == "auto" else resolution.deployments
    return first_that_works(bundle, deployments, tuner, open_and_start)


def first_that_works(
    bundle: Bundle,
    deployments: Sequence[Deployment],
    tuner: Tuner,
    use: Callable[[Deployment], Started],
    model: str | Path | None = None,
) -> Started:
    """Try the deployments from the fastest on. `model` is the checkpoint for a TensorRT-LLM build."""
    if tuner.is_undecided(deployments):
        with _locked(bundle):
            if tuner.is_undecided(deployments):  # another process may have timed them meanwhile
                deployments = tuner.time(deployments)
    deployments = tuner.by_speed(deployments)
    for index, deployment in enumerate(deployments, 1):
        try:
            if deployment.needs_build:
                deployment = _with_engines(bundle, deployment, model)
            started = use(deployment)
        except Exception as error:  # TensorRT, CUDA and Triton each fail in their own way
            tuner.give_up(deployment, error, is_last=index == len(deployments))
        else:
            tuner.note_success(deployment)
            return started
        release_memory()
    raise AssertionError("the last deployment has returned or raised")


def _with_engines(bundle: Bundle, deployment: Deployment, model: str | Path | None) -> Deployment:
    from dflash_trt.startup.building import build  # a deployed runtime loads no exporter

    assert deployment.engines is not None
    with _locked(bundle):
        for engines in engine_sets(bundle) if bundle.is_managed else ():  # which another process may have built by now
            if engines.record.model_copy(update={"files": {}}) == deployment.engines.record and not engines.damaged:
                return replace(deployment, engines=engines)
        return build(bundle, deployment, can_run=True, model=model)


def _locked(bundle: Bundle) -> AbstractContextManager[None]:
    return CachedBundle(bundle.folder).locked() if bundle.is_managed else nullcontext()
