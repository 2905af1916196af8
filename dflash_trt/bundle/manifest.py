"""manifest.json, and the folder that it describes. docs/bundle.md gives the format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, SerializeAsAny, field_validator, model_validator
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
from dflash_trt.models.drafters.mtp import MTP, Mtp
from dflash_trt.models.layers.linear import Head, Linear, matrices
from dflash_trt.models.layers.weighted import sources, without_weights
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, declared_state, stateful_modules
from dflash_trt.models.targets import FAMILIES
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.quant.kinds import FP4, INT4, INT8, NO_ROUNDING, ROUNDED_KINDS
from dflash_trt.quant.packed import MatrixFormat

FORMAT, FORMAT_VERSION = "dflash-trt-bundle", 3
MANIFEST, TABLES, EXPECTED, TOKENIZER = "manifest.json", "tables.safetensors", "expected.safetensors", "tokenizer"
NGRAMS = "ngrams.weights"
TARGET_GRAPHS, DRAFTER_GRAPHS = ("target", "head"), ("drafter", "context", "draft_head")
GRAPH_SUFFIXES = (".onnx", ".weights")
DEPTH_WITHOUT_DRAFTER = 15

Dtype = Literal["float32", "float16", "bfloat16"]
Quantization = Annotated[str, one_of(ROUNDED_KINDS)]
FormatOf = Callable[[str], MatrixFormat | None]
_AGAIN = "Copy the bundle again, or make it anew with `dflash-trt export`."


class NewerBundleError(DFlashError):
    """A bundle is not damaged, but was written by a release that knows more than this one."""


class Source(Record):
    """A hub id with its commit, or an absolute folder."""

    name: str
    revision: str | None

    @property
    def shared_name(self) -> str:
        """The name for things that are passed on, which should hold no local path beyond its last part."""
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
    # For those of the target's layers, the scales of their inputs, where the checkpoint has them.
    input_scales: dict[str, PositiveFloat] = Field(default_factory=dict)
    ngrams_came_as: MatrixFormat | None = None  # if the target has a table of n-grams that came quantised
    draft_quantization: Quantization | None = None  # of the drafter's graphs, if `quantization` is None
    files: dict[str, FileRecord] = Field(default_factory=dict)

    @field_validator("target", "drafter", mode="before")
    @classmethod
    def _as_settings_of_its_family(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        settings_class = FAMILIES.get(str(value.get("family"))) or (KINDS | {MTP: Mtp}).get(str(value.get("kind")))
        if settings_class is None:
            raise ValueError("This release does not know such a model. Upgrade dflash-trt")
        return settings_class.model_validate(value)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Manifest":
        if self.drafter:
            check_pair(self.target, self.drafter)
        layers = {graph: stack.layers for graph, stack in self._stacks.items()}
        is_whole = self.state.keys() == layers.keys() and all(len(self.state[g]) >= layers[g] for g in layers)
        if self.state and not is_whole:
            raise ValueError("`state` should have an entry for each layer of both models")
        tokens = (*self.stop_token_ids, (self.draft_vocab_size or 1) - 1)
        if not all(0 <= token < self.target.vocab_size for token in tokens):
            raise ValueError("`stop_token_ids` and `draft_vocab_size` should be within the vocabulary")
        return self

    @classmethod
    def planned(cls, target: TargetSettings, drafter: DrafterSettings | None, dtype: Any) -> "Manifest":
        """Make the manifest of a pair of which only the configs are known."""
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
        return len(self.taps) * self.target.tap_size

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
        has_context_graph = self.traits.has_context_graph and not isinstance(self.drafter, Mtp)
        drafters = {"drafter": True, "context": has_context_graph, "draft_head": self.draft_vocab_size}
        optional = (drafters if self.drafter else {}) | {"tower": self.target.tower}
        return (*TARGET_GRAPHS, *(graph for graph, exists in optional.items() if exists))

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
        """Build the torch definition of a graph, without its weights."""
        drafter: Any = self.drafter  # each is there if its graphs are
        tower: Any = self.target.tower
        builders = {
            "target": lambda: self.target.model(self.taps),
            "head": lambda: Head(self.target.hidden_size, self.target.vocab_size),
            "drafter": lambda: drafter.model() if isinstance(drafter, Mtp) else Drafter(drafter),
            "context": lambda: ContextOnly(drafter),
            "draft_head": lambda: Head(self.target.hidden_size, self.draft_vocab_size or 0),
            "tower": lambda: tower.model(),
        }
        module = without_weights(builders[graph], self.torch_dtype)
        # The list decides, since format 1 has a full cache where a layer would now declare a ring.
        for layer, state in zip(stateful_modules(module), self.state.get(graph, ()), strict=False):
            layer.state = state
        formats = self.came_quantised.get(graph, {})
        for name, matrix in matrices(module).items():
            matrix.came_as = formats.get(name)
            matrix.input_scale = self.input_scales.get(name) if graph == "target" else None
            matrix.rounded_to = self.draft_quantization if graph in DRAFTER_GRAPHS else None
        return module

    def ngram_matrix(self, settings: NgramSettings) -> Linear:
        """Give the table of n-grams as a matrix without weights, since it is quantised by the same rules."""
        matrix = without_weights(lambda: Linear(settings.row_size, 1))
        matrix.came_as = self.ngrams_came_as
        matrix.may_be_quantised = bool(self.ngrams_came_as) or settings.row_size % 16 == 0
        return matrix

    def with_declared_state(self) -> "Manifest":
        bare = self.model_copy(update={"state": {}})
        return self.model_copy(update={"state": {g: declared_state(bare.module(g)) for g in self._stacks}})

    def with_stored_formats(self) -> "Manifest":
        """Give the manifest for writing the target again from a bundle, with the codes that are there."""
        formats = {name: matrix.format(self.quantization) for name, matrix in matrices(self.module("target")).items()}
        changes = {"quantization": None, "came_quantised": {"target": without_nulls(formats)}}
        return self.model_copy(update=changes | {"format_version": FORMAT_VERSION})

    def as_stored(self, limits: Limits) -> "Manifest":
        """Give the manifest with the state that a backend keeps within those limits."""
        state = {graph: tuple(map(limits.as_stored, layers)) for graph, layers in self.state.items()}
        return self.model_copy(update={"state": state})

    def with_formats(self, in_target: FormatOf | None, in_drafter: FormatOf | None) -> "Manifest":
        """Note which matrices came quantised. Each function gives a checkpoint's format for a weight's name."""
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

    def with_rounding(self, quantize: str | None) -> "Manifest":
        """Apply `--quantize`. Without it, a target that came quantised gets a rounded drafter, which keeps the text."""
        kinds = {format.kind for format in self.came_quantised.get("target", {}).values()}
        if quantize or not (kinds and self.drafter):
            return self.model_copy(update={"quantization": None if quantize == NO_ROUNDING else quantize})
        fits_groups = all(matrix.in_features % 16 == 0 for matrix in matrices(self.module("drafter")).values())
        kind = INT4 if fits_groups and kinds & {INT4.name, FP4.name} else INT8
        # The drafter gets its own copy of a head that is not quantised.
        rows = self.draft_vocab_size or (None if "head" in self.came_quantised else self.target.vocab_size)
        return self.model_copy(update={"draft_quantization": kind.name, "draft_vocab_size": rows})

    def weight_counts(self) -> dict[str, int]:
        return {graph: sum(weight.numel() for weight in self.module(graph).parameters()) for graph in self.graphs}

    def stores_the_target_as(self, other: "Manifest") -> bool:
        same = {"format_version", "dtype", "quantization", "target_source", "ngrams_came_as"}
        # The target's weights hold RoPE's frequencies, which have three axes only beside a tower.
        is_alike = self.target.is_like(other.target) and self.target.rope_axes == other.target.rope_axes
        came_alike = all(self.came_quantised.get(graph) == other.came_quantised.get(graph) for graph in TARGET_GRAPHS)
        return is_alike and came_alike and self.model_dump(include=same) == other.model_dump(include=same)

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json")
        write_json(folder / MANIFEST, {"format": FORMAT, "checksum": _checksum(values), **values})


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    whole: Manifest | None = None  # as it is stored, if `manifest` is that of a rank's shard
    rank: int = 0
    is_managed: bool = False  # a start exported it, and so also sizes its limits and builds its engines

    @classmethod
    def open(cls, folder: str | Path) -> "Bundle":
        """Read the manifest, and check that every file is there at its recorded size."""
        folder = Path(folder).expanduser()
        bundle = cls(folder, _read_manifest(folder))
        listed = bundle.manifest.files
        graph_files = [name + suffix for name in bundle.manifest.graphs for suffix in GRAPH_SUFFIXES]
        tables = [TABLES, NGRAMS] if bundle.manifest.target.ngrams else [TABLES]
        if unlisted := {*tables, EXPECTED, *graph_files} - listed.keys():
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

    @property
    def graph_hashes(self) -> dict[str, str]:
        """A hash of each graph with its weights. A bundle that is only planned has none."""
        files, graphs = self.manifest.files, self.manifest.graphs if self.manifest.files else ()
        return {graph: fingerprint([files[graph + suffix].sha256 for suffix in GRAPH_SUFFIXES]) for graph in graphs}

    def require_intact(self, afresh: bool = False) -> None:
        if changed := changed_files(self.folder, self.manifest.files, afresh):
            raise DFlashError(f"{self.path(changed[0])} has changed since export: its hash differs. {_AGAIN}")


def is_bundle(folder: Path) -> bool:
    """Whether a folder is a bundle, by its manifest's content, or by the other files if the manifest is damaged."""
    try:
        return read_json_object(folder / MANIFEST).get("format") == FORMAT
    except DFlashError:
        return all((folder / name).is_file() for name in (TABLES, EXPECTED, "target.weights"))


def _checksum(values: dict[str, Any]) -> str:
    """Hash the settings that the graphs were written with. Where the checkpoints are may be edited."""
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
        raise (NewerBundleError if type(version) is int and version > FORMAT_VERSION else DFlashError)(
            f"{path} has format version {version!r:.20}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade dflash-trt."
        )
    if values.pop("checksum", None) != _checksum(values):
        raise DFlashError(
            f"The settings in {path} have changed since export, so they no longer describe the graphs. {_AGAIN}"
        )
    try:
        return checked(Manifest, older.adapted_manifest(values), path)
    except DFlashError as error:  # the checksum holds, so some release wrote these settings
        raise NewerBundleError(f"{error} {_AGAIN}") from None
