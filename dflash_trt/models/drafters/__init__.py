"""The kinds of drafter. A new one is a file here and a line in this table."""

from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.dflash import DFlash
from dflash_trt.models.drafters.dflash2 import DFlash2

# The first is taken for a config that names no architecture.
KINDS: dict[str, type[DrafterSettings]] = {
    "dflash": DFlash,
    "dflash2": DFlash2,
}
