"""manifest.json, and the folder that it describes. docs/bundle.md gives the format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, SerializeAsAny, field_validator, model_validator
from torch import nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import fingerprint, inside, read_json_object, write_json
from dflash_trt.base.validation import Record, checked, one_of, without_nulls
from dflash_trt.bundle import older
from dflash_trt.bundle.hashes import FileRecord, changed_files
from dflash_trt.bundle.limits import Limits
from dflash_trt.checkpoints.config import check_pair
from dflash_trt.models.drafters import KINDS
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.body import ContextOnly, Drafter
from dflash_trt.models.layers.linear import Head, matrices
from dflash_trt.models.layers.weighted import sources, without_weights
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, declared_state, stateful_modules
from dflash_trt.models.targets import FAMILIES
from dflash_trt.models.targets.base import Target, TargetSettings
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.quant.packed import MatrixFormat

FORMAT, FORMAT_VERSION = "dflash-trt-bundle", 3
MANIFEST, TABLES, EXPECTED, TOKENIZER = "manifest.json", "tables.safetensors", "expected.safetensors", "tokenizer"
TARGET_GRAPHS, DRAFTER_GRAPHS = ("target", "head"), ("drafter", "context", "draft_head")
GRAPH_SUFFIXES = (".onnx", ".weights")
DEPTH_WITHOUT_DRAFTER = 15

Dtype = Literal["float32", "float16", "bfloat16"]
Quantization = Annotated[str, one_of(QUANTIZE_CHOICES)]
FormatOf = Callable[[str], MatrixFormat | None]
_AGAIN = "Copy the bundle again, or make it anew with `dflash-trt export`."


class Source(Record):
    """A hub id with its commit, or an absolute folder."""

    name: str
    revision: str | None

    @property
    def shared_name(self) -> str:
        """For things that are passed on, which should hold no local path beyond its last part."""
        return self.name if self.revision else Path(self.name).name


class Manifest(Record):
    format_version: Literal[1, 2, 3] = 3
    dtype: Dtype
    quantization: Quantization | None
    target: SerializeAsAny[TargetSettings]
    drafter: SerializeAsAny[DrafterSettings] | None
    target_source: Source
    drafter_source: Source | None
    stop_token_ids: tuple[int, ...]
    draft_vocab_size: int | None  # set if the drafter has a head of its own
    state: dict[str, tuple[LayerState, ...]] = Field(default_factory=dict)  # for each graph that has any, by layer
    # For each graph, the matrices that came quantised. `Linear.format` says which of them stay so.
    came_quantised: dict[str, dict[str, MatrixFormat]] = Field(default_factory=dict)
    files: dict[str, FileRecord] = Field(default_factory=dict)

    @field_validator("target", "drafter", mode="before")
    @classmethod
    def _as_its_own_class(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        own = FAMILIES.get(str(value.get("family"))) or KINDS.get(str(value.get("kind")))
        if own is None:
            raise ValueError("This release does not know such a model. Upgrade dflash-trt")
        return own.model_validate(value)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Manifest":
        if self.drafter:
            check_pair(self.target, self.drafter)
        layers = {graph: stack.layers for graph, stack in self._stacks.items()}
        if self.state and {graph: len(states) for graph, states in self.state.items()} != layers:
            raise ValueError("`state` should have an entry for each layer of both models")
        tokens = (*self.stop_token_ids, (self.draft_vocab_size or 1) - 1)
        if not all(0 <= token < self.target.vocab_size for token in tokens):
            raise ValueError("`stop_token_ids` and `draft_vocab_size` should be within the vocabulary")
        return self

    @classmethod
    def planned(cls, target: TargetSettings, drafter: DrafterSettings | None, dtype: Any) -> "Manifest":
        """For a pair of which only the configs are known."""
        nowhere = Source(name="none", revision=None)
        return cls(
            dtype=dtype,
            quantization=None,
            target=target,
            drafter=drafter,
            target_source=nowhere,
            drafter_source=nowhere if drafter else None,
            stop_token_ids=(),
            draft_vocab_size=drafter.head_vocab_size if drafter else None,
        ).with_declared_state()

    @property
    def _stacks(self) -> dict[str, StackSettings]:
        return {"target": self.target, **({"drafter": self.drafter} if self.drafter else {})}

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose outputs the target's graph gives. With no drafter there is one, for `verify` to check."""
        return self.drafter.taps if self.drafter else ((self.target.layers - 1) // 2,)

    @property
    def tap_width(self) -> int:
        return len(self.taps) * self.target.hidden_size

    @property
    def depth(self) -> int:
        """The drafts in a usual round, which engines are tuned for."""
        return self.drafter.depth if self.drafter else DEPTH_WITHOUT_DRAFTER

    @property
    def ranks(self) -> int:
        return self.target.ranks

    @property
    def traits(self) -> older.GraphTraits:
        return older.TRAITS[self.format_version]

    @property
    def graphs(self) -> tuple[str, ...]:
        if not self.drafter:
            return TARGET_GRAPHS
        optional = {"context": self.traits.has_context_graph, "draft_head": self.draft_vocab_size}
        return (*TARGET_GRAPHS, "drafter", *(graph for graph, exists in optional.items() if exists))

    @property
    def all_state(self) -> list[LayerState]:
        return [state for layers in self.state.values() for state in layers]

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantization or self.came_quantised)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def module(self, graph: str) -> nn.Module:
        """The torch definition of a graph, without its weights."""
        drafter: Any = self.drafter  # it is there if its graphs are
        builders = {
            "target": lambda: Target(self.target, self.taps),
            "head": lambda: Head(self.target.hidden_size, self.target.vocab_size),
            "drafter": lambda: Drafter(drafter),
            "context": lambda: ContextOnly(drafter),
            "draft_head": lambda: Head(self.target.hidden_size, self.draft_vocab_size or 0),
        }
        module = without_weights(builders[graph], self.torch_dtype)
        # The list decides, since format 1 has a full cache where a layer would now declare a ring.
        for layer, state in zip(stateful_modules(module), self.state.get(graph, ()), strict=False):
            layer.state = state
        formats = self.came_quantised.get(graph, {})
        for name, matrix in matrices(module).items():
            matrix.came_as = formats.get(name)
        return module

    def with_declared_state(self) -> "Manifest":
        bare = self.model_copy(update={"state": {}})
        return self.model_copy(update={"state": {g: declared_state(bare.module(g)) for g in self._stacks}})

    def with_stored_formats(self) -> "Manifest":
        """For writing its target again from a bundle, with the codes that are there and nothing rounded anew."""
        formats = {name: own.format(self.quantization) for name, own in matrices(self.module("target")).items()}
        changes = {
            "format_version": FORMAT_VERSION,
            "quantization": None,
            "came_quantised": {"target": without_nulls(formats)},
        }
        return self.model_copy(update=changes)

    def as_stored(self, limits: Limits) -> "Manifest":
        """With the state that a backend keeps within those limits."""
        state = {graph: tuple(map(limits.as_stored, layers)) for graph, layers in self.state.items()}
        return self.model_copy(update={"state": state})

    def with_formats(self, in_target: FormatOf | None, in_drafter: FormatOf | None) -> "Manifest":
        """Each says how its checkpoint holds a tensor, given its path in our modules."""
        came_quantised = {}
        for graph in sorted(self.graphs):
            if (format_of := in_drafter if graph in ("drafter", "context") else in_target) is None:
                continue
            module = self.module(graph)
            parts = {name: source.parts for name, source in sources(module).items()}
            formats = {
                name: MatrixFormat.common_to(list(map(format_of, parts[f"{name}.weight"]))) for name in matrices(module)
            }
            if any(formats.values()):
                came_quantised[graph] = {name: format for name, format in formats.items() if format}
        return self.model_copy(update={"came_quantised": came_quantised})

    def weight_counts(self) -> dict[str, int]:
        return {graph: sum(weight.numel() for weight in self.module(graph).parameters()) for graph in self.graphs}

    def stores_the_target_as(self, other: "Manifest") -> bool:
        same = {"format_version", "dtype", "quantization", "target", "target_source"}
        return self.model_dump(include=same) == other.model_dump(include=same) and all(
            self.came_quantised.get(graph) == other.came_quantised.get(graph) for graph in TARGET_GRAPHS
        )

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json")
        write_json(folder / MANIFEST, {"format": FORMAT, "checksum": _checksum(values), **values})


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    whole: Manifest | None = None  # as it is stored, if `manifest` is that of a rank's share
    rank: int = 0

    @classmethod
    def open(cls, folder: str | Path) -> "Bundle":
        """Read the manifest, and check that every file is there at its recorded size."""
        folder = Path(folder).expanduser()
        bundle = cls(folder, _read_manifest(folder))
        listed = bundle.manifest.files
        graph_files = [name + suffix for name in bundle.manifest.graphs for suffix in GRAPH_SUFFIXES]
        if unlisted := {TABLES, EXPECTED, *graph_files} - listed.keys():
            raise DFlashError(f"{folder / MANIFEST} does not list {min(unlisted)}. {_AGAIN}")
        for name, record in listed.items():
            path = bundle.path(name)
            if not path.is_file():
                raise DFlashError(f"{path} is missing. {_AGAIN}")
            if (size := path.stat().st_size) != record.size:
                raise DFlashError(f"{path} has {size:,} bytes, not {record.size:,}: it is cut off or changed. {_AGAIN}")
        return bundle

    def path(self, name: str) -> Path:
        return inside(self.folder, name, self.folder / MANIFEST)

    def graph_hash(self, graph: str) -> str:
        return fingerprint([self.manifest.files[graph + suffix].sha256 for suffix in GRAPH_SUFFIXES])

    def require_intact(self, afresh: bool = False) -> None:
        if changed := changed_files(self.folder, self.manifest.files, afresh):
            raise DFlashError(f"{self.path(changed[0])} has changed since export: its hash differs. {_AGAIN}")


def is_bundle(folder: Path) -> bool:
    """Other programs write a manifest.json too, so its content decides. If it is damaged, the other files do."""
    try:
        return read_json_object(folder / MANIFEST).get("format") == FORMAT
    except DFlashError:
        return all((folder / name).is_file() for name in (TABLES, EXPECTED, "target.weights"))


def _checksum(values: dict[str, Any]) -> str:
    """Of the settings that the graphs were written with. Where the checkpoints are may be edited."""
    left_out = ("format_version", "files", "target_source", "drafter_source")
    return fingerprint({key: value for key, value in values.items() if key not in left_out})


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        kind = "does not exist" if not folder.exists() else f"has no {MANIFEST}"
        raise DFlashError(f"{folder} is not a bundle: it {kind}. Make one with `dflash-trt export`.")
    try:
        values = read_json_object(path)
    except DFlashError as error:
        raise DFlashError(f"{error} {_AGAIN}") from None
    if values.pop("format", None) != FORMAT:
        raise DFlashError(f"{path} is not the manifest of a bundle. Make one with `dflash-trt export`.")
    if (version := values.get("format_version")) not in list(older.TRAITS):
        raise DFlashError(
            f"{path} has format version {version!r:.20}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade dflash-trt."
        )
    if values.pop("checksum", None) != _checksum(values):
        raise DFlashError(
            f"The settings in {path} have changed since export, so they no longer describe the graphs. {_AGAIN}"
        )
    try:
        return checked(Manifest, older.adapted_manifest(values), path)
    except DFlashError as error:
        raise DFlashError(f"{error} {_AGAIN}") from None
