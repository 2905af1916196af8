"""The kinds of drafter. A new one is a file here and a line in this table."""

from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.dflash import DFlash
from dflash_trt.models.drafters.dflash2 import DFlash2
from dflash_trt.models.drafters.domino import Domino
from dflash_trt.models.drafters.dspark import DSpark
from dflash_trt.models.drafters.dspine import DSpine

# A config is of the last kind that claims it, and otherwise of the first.
KINDS: dict[str, type[DrafterSettings]] = {
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
    "domino": Domino,
    "dspine": DSpine,
}
