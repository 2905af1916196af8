"""One TensorRT, driven through Polygraphy: parse a graph, check the network, build the engine."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.engines.library import FIRST_WITH_NEW_OPERATORS, RTX, TensorRt, import_tensorrt
from dflash_trt.engines.placeholders import inputs_as_placeholders
from dflash_trt.engines.prepare import Profile


class Toolchain:
    def __init__(self, flavour: str) -> None:
        self.trt = import_tensorrt(flavour)
        self.flavour, self.version = self.trt.__name__, self.trt.__version__
        self.is_rtx = self.flavour == RTX
        self.needs_lowering = TensorRt(self.flavour, self.version).is_older_than(FIRST_WITH_NEW_OPERATORS)
        self._messages: list[str] = []
        self._logger = _collecting_logger(self.trt, self._messages)

    def build(
        self,
        path: Path,
        profiles: list[Profile],
        plugins: int,
        sm: int,
        timing_cache: Path,
        bar: Any,
        streams_weights: bool,
    ) -> Any:
        """Build and serialise the engine of the ONNX file at `path`, which must parse to that many plugin layers."""
        backend = self._polygraphy()
        self._messages.clear()
        with self._explaining_failure():
            parsed = backend.network_from_onnx_path(str(path), strongly_typed=True)
            builder, network, _ = parsed
            if plugins and (found := sum(layer.type.name == "PLUGIN_V3" for layer in network)) != plugins:
                raise DFlashError(f"TensorRT made {found} plugin layers for {plugins} nodes. Use --kv-inject native.")
            is_stripped = inputs_as_placeholders(self.trt, network)
            # TensorRT-RTX times nothing while building, so it has no use for the cache.
            cache = None if self.is_rtx else str(timing_cache)
            with _progress_monitor(self.trt, bar) as monitor:
                options = {
                    "profiles": [_profile(backend, profile) for profile in profiles],
                    "load_timing_cache": cache if timing_cache.exists() else None,
                    "progress_monitor": monitor,
                }
                if self.is_rtx:
                    create = import_module("polygraphy.backend.tensorrt_rtx").CreateConfigRTX
                    config = create(compute_capabilities=[divmod(sm, 10)], **options)(builder, network)
                    if not streams_weights:  # which allocates as it runs, and is never captured
                        config.set_flag(self.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
                    config.clear_flag(self.trt.BuilderFlag.TF32)  # which keeps ten bits of a float32 product
                else:
                    config = backend.CreateConfig(**options)(builder, network)
                if streams_weights:
                    config.set_flag(self.trt.BuilderFlag.WEIGHT_STREAMING)
                if is_stripped:
                    config.set_flag(self.trt.BuilderFlag.STRIP_PLAN)
                    config.set_flag(self.trt.BuilderFlag.REFIT_INDIVIDUAL)
                engine = backend.engine_bytes_from_network(parsed, config, save_timing_cache=cache)
        # The only sign that the parser has dropped part of an operator is this warning.
        if unused := [message for message in self._messages if "unused input" in message.lower()]:
            raise DFlashError(
                f"The engine would ignore an input and compute the wrong thing ({unused[0]}). Use another TensorRT."
            )
        return engine

    def _polygraphy(self) -> Any:
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(self.is_rtx))  # read once, on import
        try:
            backend = import_module("polygraphy.backend.trt")
        except ImportError:
            raise DFlashError("Building engines needs Polygraphy. Run `pip install polygraphy`.") from None
        if self.is_rtx != import_module("polygraphy.config").USE_TENSORRT_RTX:
            raise DFlashError(
                f"Polygraphy is in use with another TensorRT than {self.flavour}. Build in a new process."
            )
        backend.util.TRT_LOGGER = self._logger
        return backend

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        logger = import_module("polygraphy.logger").G_LOGGER
        try:
            with logger.verbosity(logger.CRITICAL + 1):  # it prints to standard output
                yield
        except import_module("polygraphy.exception").PolygraphyException as error:
            reasons = " ".join([*self._messages[-2:], str(error)])
            raise DFlashError(
                f"{self.flavour} {self.version} cannot build this graph: {reasons:.700} "
                "If memory ran out, lower --max-model-len or --max-num-seqs; otherwise try another dtype or TensorRT."
            ) from None


def _profile(backend: Any, shapes: Profile) -> Any:
    profile = backend.Profile()
    for name, (smallest, usual, largest) in shapes.items():
        profile.add(name, smallest, usual, largest)
    return profile


def _collecting_logger(trt: Any, messages: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                messages.append(message)
                log.debug("TensorRT: %s", message)

    return Logger()


@contextmanager
def _progress_monitor(trt: Any, bar: Any) -> Iterator[Any]:
    """Yield a monitor that shows the builder's phases. No exception can cross the builder, so Ctrl-C asks it to end."""
    interrupted = threading.Event()

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            bar.set_postfix_str(name[:40], refresh=False)

        def step_complete(self, name: str, step: int) -> bool:
            bar.update(0)
            return not interrupted.is_set()

        def phase_finish(self, name: str) -> None:
            bar.update(0)

    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGINT, lambda *_: interrupted.set()) if on_main_thread else None
    try:
        yield Monitor()
    finally:
        if on_main_thread:
            signal.signal(signal.SIGINT, usual)
        if interrupted.is_set():
            raise KeyboardInterrupt
