"""What a family's vision tower provides. It turns the patches of one tile into embeddings for the target.

A tile has N rows in the prompt, and each row is made of m patches of D values, which lie side by side.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from json import dumps, loads
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.validation import Record
from dflash_trt.models.settings import HeadCount, HeadSize, Width
from dflash_trt.text.chat.sight import Written
from dflash_trt.text.pictures import Grid, Tile
from dflash_trt.text.pixels import probe_picture

Patches = tuple[Tensor, Tensor]  # the values [N, m, D], and as `places_in` gives them, their places [N, m, 4]


class TowerSettings(Record):
    """A tower's settings. Each family's is a subclass."""

    processor_class: ClassVar[str]  # in Transformers, as "folder.Class"
    prefixes: ClassVar[tuple[str, ...]]  # of its tensors in a checkpoint
    placement_width: ClassVar[int] = 0  # the numbers that the target takes for each row. See `placement`

    image_token: NonNegativeInt
    processor: dict[str, Any]  # the checkpoint's settings for it
    output_size: Width
    hidden_size: Width
    intermediate_size: Width = 1
    layers: NonNegativeInt = 0
    heads: HeadCount = 1
    head_size: HeadSize = 2
    patch_size: Width  # in pixels
    merge: Width  # the side of the square of patches that makes one row

    @classmethod
    @abstractmethod
    def fields_from(cls, config: dict[str, Any], processor: dict[str, Any], source: str) -> dict[str, Any]:
        """Give the settings that a checkpoint's whole config and that of its image processor imply."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the module, which takes `Patches` and gives embeddings [N, H]."""

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """Give the checkpoint's name for a tensor, from its path in our modules."""

    @property
    @abstractmethod
    def most_rows(self) -> int:
        """The rows of the largest tile."""

    @abstractmethod
    def written(self, width: int, height: int) -> Written:
        """Give what stands in a prompt for a picture of that size."""

    @abstractmethod
    def patches(self, processed: Any) -> list[Patches]:
        """Arrange what the image processor has given for one picture, by tile."""

    def processed(self, image: Any, **changes: Any) -> Any:
        return self.image_processor([image], return_tensors="pt", **changes)

    def probe(self, image: Any) -> Any:
        """Process a picture for a check, into a single tile that is as small as can be."""
        return self.processed(image)

    def require_its_processor(self, source: str) -> None:
        """Refuse settings with which the image processor fails, or gives what the tower does not take."""
        try:
            ((patches, _),) = self.patches(self.probe(picture := probe_picture()))
            self.written(*picture.size)
        except Exception as error:  # it checks little, and fails in any way
            raise DFlashError(f"{source}: its image processor fails ({error!r:.120}).") from None
        if patches.shape[1:] != (self.merge**2, self.patch_values):
            raise DFlashError(f"{source}: its image processor and its `vision_config` state different patches.")

    def for_transformers(self, processed: Any) -> dict[str, Tensor]:
        """Give what Transformers' own tower takes for that."""
        return dict(processed)

    @property
    def image_processor(self) -> Any:
        return _image_processor(self.processor_class, dumps(self.processor))

    @property
    def template_markers(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (), ()

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def rows_read_together(self) -> int:
        """The most rows that must be prefilled in one step, or 0 if a step may end inside a picture."""
        return 0

    def placement(self, tiles: Sequence[Tile], rows: Tensor) -> Tensor:
        """Give what the target must know [S, placement width] about the prompt's rows [S] among those tiles."""
        return rows.new_zeros(len(rows), 0)

    def offset(self, tiles: Sequence[Tile]) -> int:
        """Give the placement of every row after those tiles."""
        return 0


@cache
def _image_processor(path: str, settings: str) -> Any:
    """Make Transformers' processor that needs only Pillow. Release 4 has it under the plain name."""
    folder, name = path.split(".")
    package = import_module(f"transformers.models.{folder}")
    return (getattr(package, f"{name}Pil", None) or getattr(package, name)).from_dict(loads(settings))


def places_in(grid: Grid, merge: int) -> Tensor:
    """Give each patch's row and column and the tile's height and width, all in patches, as [N, m, 4]."""
    height, width = grid.height * merge, grid.width * merge
    places = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    return by_square(torch.cat([places, torch.tensor([[height, width]]).expand_as(places)], dim=1), grid, merge)


def by_square(patches: Tensor, grid: Grid, merge: int) -> Tensor:
    """Regroup patches [N * m, D] that lie in reading order as [N, m, D]."""
    squares = patches.view(grid.height, merge, grid.width, merge, -1).transpose(1, 2)
    return squares.reshape(grid.height * grid.width, merge * merge, -1)
