"""DFlash speculative decoding on TensorRT. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dflash_trt.base.telemetry import switch_off_telemetry
from dflash_trt.base.versions import VERSION

if TYPE_CHECKING:
    from dflash_trt.api import build_engines, export_bundle, load
    from dflash_trt.base.errors import BusyError, DFlashError
    from dflash_trt.base.options import Options
    from dflash_trt.runtime.answer import Result, Update
    from dflash_trt.runtime.engine import Engine, Stream
    from dflash_trt.text.chat.tools import ToolCall

switch_off_telemetry()  # here, since every process of ours runs this file before it imports any library

__version__ = VERSION
__all__ = [
    "BusyError",
    "DFlashError",
    "Engine",
    "Options",
    "Result",
    "Stream",
    "ToolCall",
    "Update",
    "build_engines",
    "export_bundle",
    "load",
]

_HOMES = {
    "api": ("build_engines", "export_bundle", "load"),
    "base.errors": ("BusyError", "DFlashError"),
    "runtime.engine": ("Engine", "Stream"),
    "base.options": ("Options",),
    "runtime.answer": ("Result", "Update"),
    "text.chat.tools": ("ToolCall",),
}


def __getattr__(name: str) -> Any:
    """Imports wait for first use, so that the command line starts without torch."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
