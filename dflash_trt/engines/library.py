"""Which TensorRT is installed, and what it can build."""

import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dflash_trt.base.errors import DFlashError

FULL, RTX = "tensorrt", "tensorrt_rtx"
OLDEST, FIRST_THAT_EMBEDS_PLUGINS, FIRST_WITH_NEW_OPERATORS = (10, 3), (10, 9), (10, 15)


@dataclass(frozen=True)
class TensorRt:
    flavour: str
    version: str
    offline_sms: tuple[int, ...] = ()  # the compute capabilities that TensorRT-RTX builds for, even without their GPU
    has_collectives: bool = True

    @classmethod
    def installed(cls, flavour: str | None = None) -> "TensorRt":
        trt = import_tensorrt(flavour)
        names = trt.ComputeCapability.__members__ if trt.__name__ == RTX else ()
        sms = sorted(int(name[2:]) for name in names if re.fullmatch(r"SM\d+", name))
        return cls(flavour or trt.__name__, trt.__version__, tuple(sms), hasattr(trt, "CollectiveOperation"))

    def is_older_than(self, release: tuple[int, int]) -> bool:
        """Whether it is full TensorRT from before that release."""
        return self.flavour == FULL and tuple(map(int, re.findall(r"\d+", self.version)[:2])) < release


def installed_flavours() -> list[str]:
    return [name for name in (FULL, RTX) if find_spec(name)]


def import_tensorrt(flavour: str | None = None) -> Any:
    """Import that flavour. By default it is full TensorRT if that is installed, else TensorRT-RTX."""
    flavours = [flavour] if flavour else installed_flavours()
    if not flavours:
        raise DFlashError('TensorRT is not installed. In the checkout, run `pip install ".[tensorrt]"` or `".[rtx]"`.')
    try:
        return import_module(flavours[0])
    except (ImportError, OSError) as error:
        raise DFlashError(
            f"{flavours[0]} does not load ({error}). Install it again; see `dflash-trt doctor`."
        ) from None
