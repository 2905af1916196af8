"""A checkpoint's files, from a folder or the Hugging Face Hub. None of its Python is ever run."""

import re
import tempfile
import textwrap
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import inside, read_json_object, read_text
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Foreign, checked, expecting
from dflash_trt.checkpoints.config import Config, target_settings
from dflash_trt.checkpoints.tensor_file import StoredTensor, stored_tensors
from dflash_trt.models.drafters.mtp import MTP
from dflash_trt.quant.stated import stated_quantization
from dflash_trt.text.tokenizer import Tokenizer

INDEX = "model.safetensors.index.json"
SHORTLIST, MASK_EMBEDDING = "shortlist.json", "mask_embedding.pt"
TRAINING_RECORD = "training.json"
MODELOPT_CONFIG = "hf_quant_config.json"
PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
PROCESSORS_TEMPLATE = "chat_template.json"
MAX_TOKENIZER_BYTES = 256 << 20
_TOKENIZER_FILES = [
    *("tokenizer.json", "vocab.json", "tokenizer.model", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer_config.json", "chat_template.jinja", "config.json"),
]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
COMPAT_TOKENIZER = "tokenizer-compat"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class _Index(Foreign):
    weight_map: dict[str, str]


class _Stops(Foreign):
    eos_token_id: Annotated[NonNegativeInt | list[NonNegativeInt] | None, expecting("a token id or a list of them")] = (
        None
    )


class _Template(Foreign):
    chat_template: str


class _Shortlist(Foreign):
    token_ids: list[NonNegativeInt] = Field(min_length=1)


class _Training(Foreign):
    command: str
    answers: PositiveInt
    answer_tokens: PositiveInt


def is_hub_id(source: str | Path) -> bool:
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


class Checkpoint:
    """A model's files. Opening reads only the config, so that a refusal comes before any large download."""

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
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self.config = Config(self._config_values(), self.source)

    def _config_values(self) -> dict[str, Any]:
        """Read the config, adding the quantisation that ModelOpt's older checkpoints state only in a separate file."""
        values = read_json_object(self._watched(self.config_path))
        if not stated_quantization(values) and (beside := self._optional_file(MODELOPT_CONFIG)):
            values["quantization_config"] = stated_quantization(read_json_object(beside))
        if "trained_length" not in values and (length := self._length_of_our_training()):
            values["trained_length"] = length
        return values

    def _length_of_our_training(self) -> int | None:
        """Estimate it for a drafter that release 0.3.0 or an earlier one trained. They recorded only the answers."""
        with suppress(DFlashError):
            record = checked(_Training, read_json_object(self.folder / TRAINING_RECORD), TRAINING_RECORD)
            if "--init" not in record.command:  # whose start may have learnt from longer texts
                return 2 * record.answer_tokens // record.answers
        return None

    def config_of_a_target(self, language_model_only: bool) -> Config:
        """Give the config with the image processor's, if the model has a vision tower that can be run."""
        if language_model_only or "vision_config" not in self.config.values:
            return self.config
        target_settings(self.config)  # whose faults are no reason to go on
        config = replace(self.config, image_processor=self._image_processor())
        try:
            target_settings(config)
        except DFlashError as error:
            log.warning("Going on without pictures. %s", error)
            return self.config
        return config

    def _image_processor(self) -> dict[str, Any] | None:
        if (path := self._optional_file(PROCESSOR)) and isinstance(
            nested := read_json_object(path).get("image_processor"), dict
        ):
            return nested
        return read_json_object(path) if (path := self._optional_file(IMAGE_PROCESSOR)) else None

    @property
    def name(self) -> str:
        """What to call the model in things that are shared: no local path beyond the last part."""
        return self.source if self.on_hub else self.folder.resolve().name

    def tokenizer(self, vocab_size: int) -> Tokenizer:
        """Load the tokenizer and its template. Qwen4's main one needs remote code, so its plain copy comes first."""
        names = [*_TOKENIZER_FILES, _NAMED_TEMPLATES]
        wanted = [*names, *(f"{COMPAT_TOKENIZER}/{name}" for name in names), "generation_config.json"]
        self._download(wanted, nested=True)
        for folder in (self.folder / COMPAT_TOKENIZER, self.folder):
            if any((folder / name).is_file() for name in _TOKENIZER_FILES[:3]):
                break
        else:
            raise self._missing("has no tokenizer. Copy the model's tokenizer.json into it.")
        # Transformers reads only plain UTF-8, so it is given clean copies.
        with tempfile.TemporaryDirectory() as clean:
            for path in filter(Path.is_file, [*map(folder.joinpath, _TOKENIZER_FILES), *folder.glob(_NAMED_TEMPLATES)]):
                self._watched(path)
                data = path.read_bytes() if path.suffix == ".model" else read_text(path, MAX_TOKENIZER_BYTES).encode()
                (copy := Path(clean, path.relative_to(folder))).parent.mkdir(exist_ok=True)
                copy.write_bytes(data)
            # It knows pictures, and the tokenizer's own may not.
            if not (template := Path(clean, "chat_template.jinja")).exists() and (
                stated := self._processors_template()
            ):
                template.write_text(stated, encoding="utf-8")
            return Tokenizer(Path(clean), vocab_size, checkpoint=self.source)

    def _processors_template(self) -> str | None:
        path = self._optional_file(PROCESSORS_TEMPLATE) if "vision_config" in self.config.values else None
        return checked(_Template, read_json_object(path), path).chat_template if path else None

    def text_name(self, name: str) -> str:
        """Give the name that a text model's tensor is stored under. A multimodal checkpoint has it one level down."""
        return re.sub(r"^model\.((language|text)_model\.)?", self._text_prefix, name)

    @cached_property
    def _text_prefix(self) -> str:
        nested = ("model.language_model.", "model.text_model.")
        return next(
            (prefix for prefix in nested for name in self.shapes if name.startswith(f"{prefix}layers.")), r"\g<0>"
        )

    def has_an_mtp_head(self) -> bool:
        """Judge by the names of its tensors, since a config states one even where a fine-tune has dropped it."""
        return any(name.removeprefix("model.").startswith(f"{MTP}.layers.0.") for name in self._tensor_names())

    def require_an_mtp_head(self) -> None:
        if not self.has_an_mtp_head():
            raise DFlashError(
                f"{self.source} has no `mtp.` tensors. Saving a model through Transformers drops them. "
                "Give --draft a drafter, or none."
            )

    @property
    def has_weights(self) -> bool:
        """Whether there is more than a config, which is enough for `inspect`."""
        return self.on_hub or any(self.folder.glob("*.safetensors"))

    def _tensor_names(self) -> Collection[str]:
        """List them without downloading any weights."""
        if index := self._optional_file(INDEX):
            return checked(_Index, read_json_object(index), index).weight_map
        if not self.on_hub or any(self.folder.glob("*.safetensors")):
            return self.shapes
        from huggingface_hub import get_safetensors_metadata

        with self._explaining_hub_errors():
            return get_safetensors_metadata(self.source, revision=self.revision).weight_map

    def stop_token_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        path = self._watched(self.folder / "generation_config.json")
        values, source = (read_json_object(path), path) if path.is_file() else (self.config.values, self.config_path)
        given = checked(_Stops, values, source).eos_token_id
        ids = [given] if isinstance(given, int) else given or []
        if any(token >= tokenizer.vocab_size for token in ids):
            raise DFlashError(
                f"{source}: `eos_token_id` should be below the vocabulary's size, {tokenizer.vocab_size}."
            )
        # A fine-tune often keeps its base model's list, which lacks the end of a turn.
        eos = tokenizer.backend.eos_token_id
        return tuple(dict.fromkeys([*ids, *([eos] if eos is not None and eos < tokenizer.vocab_size else [])]))

    def shortlist(self, vocab_size: int) -> list[int] | None:
        """Read the tokens that training found worth drafting, commonest first, if it recorded them."""
        if not (path := self._optional_file(SHORTLIST)):
            return None
        ids = checked(_Shortlist, read_json_object(path), path).token_ids
        if max(ids) >= vocab_size:
            raise DFlashError(f"{path}: `token_ids` must list token ids below {vocab_size}. Restore or delete it.")
        return list(dict.fromkeys(ids))

    def mask_embedding(self, mask_token_id: int, hidden_size: int) -> torch.Tensor | None:
        """Read the embedding that a drafter learnt for its mask token, if it did not use the target's row."""
        if not (path := self._optional_file(MASK_EMBEDDING)):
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
        """Each tensor's type as safetensors names it, such as BF16."""
        return {name: entry.type for name, entry in self._entries.items()}

    def tensor(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        with self._reading(entry.path):
            return entry.read()

    def require_unchanged(self) -> None:
        """Raise an error if any file is no longer as it was when it was first read."""
        for path in self._stamps:
            self._require_unchanged(path)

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
            names = checked(_Index, read_json_object(self._watched(first)), first).weight_map.values()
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
    def _entries(self) -> dict[str, StoredTensor]:
        entries: dict[str, StoredTensor] = {}
        for path in self.weight_files:
            with self._reading(path):
                in_file = stored_tensors(path)
            if twice := entries.keys() & in_file.keys():
                raise DFlashError(f"{self.source} holds `{min(twice)}` in two files. Remove the stale one.")
            entries |= in_file
        return entries

    def _watched(self, path: Path) -> Path:
        """Note the state of a file that is about to be read, unless it has been read before."""
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)
        return path

    def _require_unchanged(self, path: Path) -> None:
        if _stamp(path) != self._stamps[path]:
            raise DFlashError(
                f"{path} was changed, replaced or removed while the checkpoint was being read. "
                "Run the command again once nothing writes to it."
            ) from None

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """Check the file after the block has read it. A change is reported in place of any fault that it caused."""
        self._watched(path)
        try:
            yield
        except OSError as error:
            raise DFlashError(f"Cannot read {path}: {error.strerror}. Check the file and its disk.") from None
        finally:
            self._require_unchanged(path)

    def _missing(self, problem: str) -> DFlashError:
        """Make the error for missing files. Offline, the hub's client silently gives whatever part it has cached."""
        hint = " If the model does have these files, they are not cached and the hub may be unreachable."
        return DFlashError(f"{self.source} {problem}{hint if self.on_hub else ''}")

    def _optional_file(self, name: str) -> Path | None:
        self._download([name])
        return self._watched(path) if (path := self.folder / name).is_file() else None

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


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Give a file's identity, size and time of writing, or None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _blob_stores(folder: Path) -> list[Path]:
    """Give the folders that a snapshot in the hub's cache links to: its repository's blobs, and the whole cache's."""
    snapshots = folder.resolve().parent
    if snapshots.name != "snapshots":
        return []
    repository = snapshots.parent
    return [repository / "blobs", repository.parent / "blobs"]
