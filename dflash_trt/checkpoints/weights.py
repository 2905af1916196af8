"""From a checkpoint's tensors to our modules' weights, strictly and one weight at a time."""

from functools import partial

import torch
from torch import Tensor, nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_settings
from dflash_trt.checkpoints.joined import JoinedTensors
from dflash_trt.checkpoints.ngram_shards import NgramShards
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.drafters.mtp import MTP, Mtp
from dflash_trt.models.layers.weighted import Shapes, Source, sources, without_weights
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.tower import TowerSettings
from dflash_trt.quant.packed import MatrixFormat, Packed

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


class _Weights:
    """Reads a model's weights by our names, once the checkpoint holds exactly what is expected."""

    _unused_prefixes: tuple[str, ...] = ()

    def __init__(
        self, checkpoint: Checkpoint, model: nn.Module, needed: Shapes, optional: Shapes, target: TargetSettings | None
    ) -> None:
        """Check the checkpoint against the model. `needed` and `optional` are tensors beyond the model's own."""
        self.checkpoint, self.sources = checkpoint, sources(model)
        self._tensors = JoinedTensors(checkpoint, target)
        for source in self.sources.values():
            needed = needed | source.parts
        self._check(*({self._stored_name(name): shape for name, shape in part.items()} for part in (needed, optional)))

    def __call__(self, name: str) -> Tensor:
        source = self.sources[name]
        return source.combine(*map(self._read, source.parts))

    def require_readable(self) -> None:
        """Read everything once, so that a fault shows before an export has begun."""
        for name in self.sources:
            self(name)

    def own(self, name: str) -> Tensor | None:
        """Read the checkpoint's EMBEDDING or HEAD, if it has one."""
        return self._read(name) if self.has(name) else None

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors.shapes

    def format_of(self, name: str) -> MatrixFormat | None:
        """Give a tensor's quantised format, by its path in our modules."""
        return self._tensors.format(self._stored_name(name))

    def packed(self, name: str) -> Packed:
        """Read the checkpoint's own codes, for a matrix that came quantised."""
        source = Source({HEAD: ()}) if name == HEAD else self.sources[name]
        parts = [
            self._tensors.packed(self._stored_name(part)).map(partial(self._ordered, part)) for part in source.parts
        ]
        return Packed.joined(parts, source.combine)

    def input_scale(self, name: str) -> float | None:
        """Give the checkpoint's scale for a matrix's inputs. Parts that are computed as one take their largest."""
        parts = [self._stored_name(part) for part in self.sources[name].parts]
        scales = [scale for part in parts for scale in self._tensors.input_scales(part)]
        return max(filter(None, scales)) if all(scales) else None

    def _stored_name(self, name: str) -> str:
        return name

    def _ordered(self, name: str, by_output: Tensor) -> Tensor:
        """Put a tensor's outputs in our order."""
        return by_output

    def _read(self, name: str) -> Tensor:
        tensor = self._tensors.tensor(stored := self._stored_name(name))
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise DFlashError(
                f"{self.checkpoint.source}: `{stored}` is {tensor.dtype}. "
                "It lacks its scales, or is in a format that is not read. Use an unquantised checkpoint."
            )
        return self._ordered(name, tensor)

    def _is_unused(self, stored: str) -> bool:
        """Whether a tensor is to be ignored. Old checkpoints saved RoPE's frequencies, which follow from the config."""
        return stored.endswith(".inv_freq") or stored.startswith(self._unused_prefixes)

    def _check(self, needed: Shapes, optional: Shapes) -> None:
        found = {name: shape for name, shape in self._tensors.shapes.items() if not self._is_unused(name)}
        known = optional | needed
        faults = [f"`{name}` is missing" for name in needed if name not in found]
        for name, shape in sorted(found.items()):
            if name not in known:
                faults.append(f"`{name}` is not part of this architecture")
            elif shape != known[name]:
                faults.append(f"`{name}` has the shape {list(shape)}, not {list(known[name])}")
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise DFlashError(
                f"The weights of {self.checkpoint.source} do not match its config: {'; '.join(faults[:3])}{more}. "
                "Use the config.json and the weights of one revision of a supported model."
            )


class TargetWeights(_Weights):
    def __init__(self, checkpoint: Checkpoint, settings: TargetSettings) -> None:
        self.settings, self._unused_prefixes = settings, settings.unused_prefixes
        tables: Shapes = dict.fromkeys((EMBEDDING, HEAD), (settings.vocab_size, settings.hidden_size))
        self.ngram_shards = settings.ngrams and NgramShards(checkpoint, settings, settings.ngrams)
        super().__init__(checkpoint, without_weights(lambda: settings.model(())), tables, {}, settings)

    def embedding(self) -> Tensor:
        return self._read(EMBEDDING)

    def head(self) -> Tensor:
        return self._read(HEAD)

    def _stored_name(self, name: str) -> str:
        return self.checkpoint.text_name(self.settings.stored_name(name))

    def _is_unused(self, stored: str) -> bool:
        ngrams = self.settings.ngrams  # whose tensors are checked as they are read
        return super()._is_unused(stored) or bool(ngrams and stored.startswith(self._stored_name(ngrams.stem)))


class TowerWeights(_Weights):
    def __init__(self, checkpoint: Checkpoint, target: TargetSettings, settings: TowerSettings) -> None:
        self.settings = settings
        super().__init__(checkpoint, without_weights(settings.model), {}, {}, target)

    def _stored_name(self, name: str) -> str:
        return self.settings.stored_name(name)

    def _is_unused(self, stored: str) -> bool:
        return super()._is_unused(stored) or not stored.startswith(self.settings.prefixes)


class HeadWeights:
    """The target's head, or some of its rows."""

    def __init__(self, target: TargetWeights, rows: Tensor | slice = slice(None)) -> None:
        self._target, self._rows = target, rows

    def __call__(self, name: str) -> Tensor:
        return self._target.head()[self._rows]

    def packed(self, name: str) -> Packed:
        return self._target.packed(HEAD).rows(self._rows)


class DrafterWeights(_Weights):
    def __init__(self, checkpoint: Checkpoint, settings: DrafterSettings) -> None:
        """Check the checkpoint. `settings` have the target's vocabulary, which may have been resized since training."""
        self.settings, self._tables = settings, settings.candidate_head().stored_tables()
        self._trained_vocab = vocab = drafter_settings(checkpoint.config).vocab_size
        trained, hidden = settings.resized(vocab), settings.hidden_size
        needed: Shapes = dict(trained.candidate_head().stored_tables().values())
        optional: Shapes = (
            dict.fromkeys((EMBEDDING, HEAD), (vocab, hidden)) if settings.may_copy_the_targets_tables else {}
        )
        if kept := trained.head_vocab_size:
            optional = {EMBEDDING: (vocab, hidden), HEAD: (kept, hidden), "d2t": (kept,), "t2d": (vocab,)}
            if kept != vocab:
                needed["d2t"] = (kept,)
        self._unused_prefixes, constants = settings.unused_prefixes, settings.constants()
        optional |= {name: shape for name, (shape, _) in constants.items()}
        super().__init__(checkpoint, without_weights(lambda: Drafter(settings)), needed, optional, None)
        for name, (_, value) in constants.items():
            if name in checkpoint.shapes and checkpoint.tensor(name).ne(value).any():
                raise DFlashError(
                    f"{checkpoint.source}: `{name}` is not {value}, so this drafter computes in a way that is not "
                    "implemented. Use another."
                )

    def require_readable(self) -> None:
        super().require_readable()
        self.checkpoint.mask_embedding(self.settings.mask_token_id, self.settings.hidden_size)
        for read in (self.shortlist, self.head_vocabulary, self.head_tables):
            read()

    def own(self, name: str) -> Tensor | None:
        table = super().own(name)
        is_whole = table is not None and len(table) == self._trained_vocab
        return _with_rows(table, self.settings.vocab_size) if table is not None and is_whole else table

    def shortlist(self) -> list[int] | None:
        listed = self.checkpoint.shortlist(self._trained_vocab)
        return listed and [token for token in listed if token < self.settings.vocab_size]

    def head_tables(self) -> dict[str, Tensor]:
        tables = {table: _with_rows(self._read(name), shape[0]) for table, (name, shape) in self._tables.items()}
        if "successors" in tables and (ids := self.head_vocabulary()) is not None:  # a row for each of the head's
            reduced = tables["successors"]
            tables["successors"] = reduced.new_zeros(self.settings.vocab_size, reduced.shape[1]).index_copy_(
                0, ids, reduced
            )
        return tables

    def head_vocabulary(self) -> Tensor | None:
        """Give the target's id for each row of a reduced head."""
        if "d2t" not in self.checkpoint.shapes:
            return None
        offsets = self.checkpoint.tensor("d2t").long()
        ids = offsets + torch.arange(len(offsets))
        valid = ids.min() >= 0 and ids.max() < self.settings.vocab_size and len(ids.unique()) == len(ids)
        if valid and "t2d" in self.checkpoint.shapes:
            valid = torch.equal(self.checkpoint.tensor("t2d").nonzero()[:, 0], ids)
        if not valid:
            raise DFlashError(
                f"{self.checkpoint.source}: `d2t` is no valid map to the target's tokens. Get a clean copy."
            )
        return ids

    def _stored_name(self, name: str) -> str:
        return next((stored for stored in self.settings.spellings(name) if stored in self.checkpoint.shapes), name)

    def _ordered(self, name: str, by_output: Tensor) -> Tensor:
        is_rotated = name.rpartition(".")[0].endswith(("q_proj", "k_proj", "q_norm", "k_norm"))
        if self.settings.interleaved_rope and is_rotated:
            # Reordering each head's channels turns interleaved pairs into halves and changes no score.
            return by_output.unflatten(0, (-1, self.settings.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return by_output


class MtpWeights(_Weights):
    """The head among a target's tensors. It has no tables and no vocabulary of its own."""

    def __init__(self, checkpoint: Checkpoint, target: TargetSettings, settings: Mtp) -> None:
        checkpoint.require_an_mtp_head()
        self.settings = settings
        super().__init__(checkpoint, without_weights(settings.model), {}, {}, target)

    def _stored_name(self, name: str) -> str:
        return self.settings.stored_name(name)

    def _is_unused(self, stored: str) -> bool:
        return super()._is_unused(stored) or not stored.startswith(f"{MTP}.")


def _with_rows(table: Tensor, rows: int) -> Tensor:
    """Cut or pad a table to that many rows. A token that the drafter never saw gets zeros."""
    return (
        table[:rows] if len(table) >= rows else torch.cat([table, table.new_zeros(rows - len(table), *table.shape[1:])])
    )
