"""A checkpoint's files, from a folder or the Hugging Face Hub. None of its Python is ever run."""

import re
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from safetensors import SafetensorError, safe_open

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import inside, read_json_object, read_text, refuse_lfs_pointer
from dflash_trt.base.validation import Foreign, checked, expecting
from dflash_trt.checkpoints.config import Config
from dflash_trt.quant.stated import stated_quantization
from dflash_trt.text.tokenizer import Tokenizer

INDEX = "model.safetensors.index.json"
SHORTLIST, MASK_EMBEDDING = "shortlist.json", "mask_embedding.pt"
MODELOPT_CONFIG = "hf_quant_config.json"
MAX_TOKENIZER_BYTES = 256 << 20
REOPEN_AFTER_BYTES = 64 << 20
_TOKENIZER_FILES = [
    *("tokenizer.json", "vocab.json", "tokenizer.model", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer_config.json", "chat_template.jinja", "config.json"),
]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class _Index(Foreign):
    weight_map: dict[str, str]


class _Stops(Foreign):
    eos_token_id: Annotated[NonNegativeInt | list[NonNegativeInt] | None, expecting("a token id or a list of them")] = (
        None
    )


class _Shortlist(Foreign):
    token_ids: list[NonNegativeInt] = Field(min_length=1)


class _Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    type: str


def is_hub_id(source: str | Path) -> bool:
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


class Checkpoint:
    """Opening one reads only its config, so that a refusal comes before any large download."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.source = str(source)
        path = Path(source).expanduser()
        self.on_hub = is_hub_id(source)
        self.revision = None
        if self.on_hub:
            from huggingface_hub import hf_hub_download

            with self._explaining_hub_errors():
                path = Path(hf_hub_download(self.source, "config.json", revision=revision))
            self.revision = path.parent.name  # the commit, which pins every later download
        elif not path.exists():
            raise DFlashError(f"{source} does not exist. Give a checkpoint's folder, or a hub id like Qwen/Qwen3-8B.")
        elif revision:
            raise DFlashError(f"{source} is a folder, and only a hub id has revisions. Leave the revision out.")
        elif path.is_file() and path.suffix != ".json":
            raise DFlashError(f"{source} is a file. Give the folder with config.json and the safetensors weights.")
        self.config_path = path if path.is_file() else path / "config.json"
        self.folder = self.config_path.parent
        if (self.folder / "adapter_config.json").is_file():
            raise DFlashError(
                f"{source} holds a LoRA adapter, which would be left out. Merge it into the weights with PEFT's "
                "merge_and_unload, and save the result in a folder of its own."
            )
        self.config = Config(self._config_values(), self.source)
        self._open_file: Any = None
        self._open_path: Path | None = None
        self._bytes_read = 0

    def _config_values(self) -> dict[str, Any]:
        """ModelOpt's older checkpoints say how they are quantised only in a file of its own."""
        values, beside = read_json_object(self.config_path), self.folder / MODELOPT_CONFIG
        if stated_quantization(values):
            return values
        self._download([MODELOPT_CONFIG])
        return (
            values | {"quantization_config": stated_quantization(read_json_object(beside))}
            if beside.is_file()
            else values
        )

    @property
    def name(self) -> str:
        """What to call the model in things that are shared: no local path beyond the last part."""
        return self.source if self.on_hub else self.folder.resolve().name

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        self._download([*_TOKENIZER_FILES, _NAMED_TEMPLATES, "generation_config.json"], nested=True)
        if not any((self.folder / name).is_file() for name in _TOKENIZER_FILES[:3]):
            raise self._missing("has no tokenizer. Copy the model's tokenizer.json into it.")
        # Transformers reads only plain UTF-8, so it is given clean copies.
        with tempfile.TemporaryDirectory() as clean:
            for path in filter(
                Path.is_file, [*map(self.folder.joinpath, _TOKENIZER_FILES), *self.folder.glob(_NAMED_TEMPLATES)]
            ):
                data = path.read_bytes() if path.suffix == ".model" else read_text(path, MAX_TOKENIZER_BYTES).encode()
                (copy := Path(clean, path.relative_to(self.folder))).parent.mkdir(exist_ok=True)
                copy.write_bytes(data)
            return Tokenizer(Path(clean), vocab_size, checkpoint=self.source)

    def text_name(self, name: str) -> str:
        """Where a text model's tensor is stored. A multimodal checkpoint has it one level down."""
        is_nested = "model.language_model.embed_tokens.weight" in self.shapes
        return re.sub(r"^model\.(language_model\.)?", "model.language_model.", name) if is_nested else name

    def stop_token_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        path = self.folder / "generation_config.json"
        values, source = (read_json_object(path), path) if path.is_file() else (self.config.values, self.config_path)
        given = checked(_Stops, values, source).eos_token_id
        ids = [given] if isinstance(given, int) else given or []
        if any(token >= tokenizer.vocab_size for token in ids):
            raise DFlashError(
                f"{source}: `eos_token_id` should be below the vocabulary's size, {tokenizer.vocab_size}."
            )
        # A fine-tune often keeps its base model's list, which lacks the end of a turn.
        own = tokenizer.backend.eos_token_id
        return tuple(dict.fromkeys([*ids, *([own] if own is not None and own < tokenizer.vocab_size else [])]))

    def shortlist(self, vocab_size: int) -> list[int] | None:
        """The tokens that training found worth drafting, commonest first, if it recorded them."""
        self._download([SHORTLIST])
        if not (path := self.folder / SHORTLIST).is_file():
            return None
        ids = checked(_Shortlist, read_json_object(path), path).token_ids
        if max(ids) >= vocab_size:
            raise DFlashError(f"{path}: `token_ids` must list token ids below {vocab_size}. Restore or delete it.")
        return list(dict.fromkeys(ids))

    def mask_embedding(self, mask_token_id: int, hidden_size: int) -> torch.Tensor | None:
        """What a drafter learnt for its mask token, if it did not use the target's row."""
        self._download([MASK_EMBEDDING])
        if not (path := self.folder / MASK_EMBEDDING).is_file():
            return None
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # an unpickler raises anything
            raise DFlashError(f"{path} is damaged, or holds more than tensors. Download it again.") from None
        fields = stored if isinstance(stored, dict) else {"embedding": stored}
        row = fields.get("embedding")
        is_a_row = isinstance(row, torch.Tensor) and row.is_floating_point() and row.numel() == hidden_size
        if not is_a_row or fields.get("mask_token_id", mask_token_id) != mask_token_id:
            raise DFlashError(
                f"{path} should hold an `embedding` of {hidden_size} numbers for the mask token {mask_token_id}. "
                "Use the file that was trained with this drafter."
            )
        return torch.as_tensor(row).detach().flatten()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    @cached_property
    def types(self) -> dict[str, str]:
        """As safetensors names them, such as BF16."""
        return {name: entry.type for name, entry in self._entries.items()}

    def tensor(self, name: str) -> torch.Tensor:
        # A file's pages count as our memory for as long as it is mapped. But experts come as tens of thousands
        # of small tensors, and opening the file for each would take minutes.
        path = self._entries[name].path
        if path != self._open_path:
            self._open_file, self._open_path, self._bytes_read = safe_open(path, "pt"), path, 0
        tensor: torch.Tensor = self._open_file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > REOPEN_AFTER_BYTES:
            self._open_file = self._open_path = None
        return tensor

    @cached_property
    def weight_files(self) -> list[Path]:
        self._download(["*.safetensors.index.json", "*.safetensors"])
        # In the order of Transformers, since saving again leaves the files of another layout behind.
        named = self.config.values.get("transformers_weights")
        chosen = [named] if named else ["model.safetensors", INDEX]
        stores = _blob_stores(self.folder)
        if named:
            inside(self.folder, named, self.config_path, stores=stores)
        first = next((self.folder / name for name in chosen if named or (self.folder / name).exists()), None)
        if first and first.suffix == ".json":
            names = checked(_Index, read_json_object(first), first).weight_map.values()
            paths = sorted({inside(self.folder, name, first, stores=stores) for name in names})
        elif first:
            paths = [first]
        else:
            paths = sorted(self.folder.glob("*.safetensors"))
        if not paths:
            raise self._missing(
                "has no safetensors weights. Pickle files (.bin, .pt) can run code and are "
                "not read: convert them, for example with Transformers' save_pretrained."
            )
        if missing := [path.name for path in paths if not path.is_file()]:
            raise self._missing(f"is missing the shard {missing[0]}. Download it again.")
        return paths

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        entries: dict[str, _Entry] = {}
        for path in self.weight_files:
            try:
                with safe_open(path, "pt") as file:
                    slices = {name: file.get_slice(name) for name in file.keys()}
                    own = {name: _Entry(path, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
            except (SafetensorError, OSError) as error:
                with path.open("rb") as damaged:
                    refuse_lfs_pointer(damaged.read(64), path)
                raise DFlashError(f"{path} is cut off or damaged ({error}). Download it again.") from None
            if twice := entries.keys() & own.keys():
                raise DFlashError(f"{self.source} holds `{min(twice)}` in two files. Remove the stale one.")
            entries |= own
        return entries

    def _missing(self, problem: str) -> DFlashError:
        """Without a network, the hub's client gives whatever part of a model it has cached, with no error."""
        hint = " If the model does have these files, they are not cached and the hub may be unreachable."
        return DFlashError(f"{self.source} {problem}{hint if self.on_hub else ''}")

    def _download(self, patterns: list[str], nested: bool = False) -> None:
        if self.on_hub:
            from huggingface_hub import snapshot_download

            with self._explaining_hub_errors():
                snapshot_download(
                    self.source,
                    revision=self.revision,
                    allow_patterns=[*patterns, "config.json"],  # the client warns if nothing matches
                    ignore_patterns=None if nested else "*/*",
                )

    @contextmanager
    def _explaining_hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise DFlashError(
                f"{self.source} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise DFlashError(f"{self.source} has no such revision. Give a branch, tag or commit of it.") from None
        except Exception as error:  # each release of the hub client has another HTTP library's errors
            reason = textwrap.shorten((str(error).strip().splitlines() or [type(error).__name__])[0], 200)
            raise DFlashError(
                f"{self.source} is not a folder here and cannot be fetched from the hub ({reason}). "
                "Check the name, the network and the free disk space; for a private model run `hf auth login`."
            ) from None


def _blob_stores(folder: Path) -> list[Path]:
    """Where the files of a snapshot in the hub's cache link to: its repository's blobs, and the whole cache's."""
    snapshots = folder.resolve().parent
    if snapshots.name != "snapshots":
        return []
    repository = snapshots.parent
    return [repository / "blobs", repository.parent / "blobs"]
