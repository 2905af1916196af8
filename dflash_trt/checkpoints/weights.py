"""Between checkpoints' tensors and our modules' weights, strictly and one tensor at a time."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.errors import DFlashError
from dflash_trt.models.drafter import Drafter, weight_dtype
from dflash_trt.models.settings import DrafterSettings, StackSettings, TargetSettings
from dflash_trt.models.target import Target

Module = TypeVar("Module", bound=nn.Module)
Shapes = dict[str, tuple[int, ...]]
ReadWeight = Callable[[str], Tensor]

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
SELECTOR = ("predecessor_codebook", "successor_codebook", "hidden_projection")


def stored_parts(name: str, shape: tuple[int, ...], settings: StackSettings) -> Shapes:
    """The checkpoint tensors that are stacked to make one of our weights."""
    if name.startswith("rope."):
        return {}
    if not name.startswith("layers."):
        return {name: shape}
    _, index, module, leaf = name.split(".", 3)
    query, key = settings.heads * settings.head_size, settings.kv_heads * settings.head_size
    keys_and_values = {"self_attn.k_proj": key, "self_attn.v_proj": key}
    parts = {
        "qkv_proj": {"self_attn.q_proj": query, **keys_and_values},
        "kv_proj": keys_and_values,
        "gate_up_proj": {"mlp.gate_proj": shape[0] // 2, "mlp.up_proj": shape[0] // 2},
        "down_proj": {"mlp.down_proj": shape[0]},
        **{own: {f"self_attn.{own}": shape[0]} for own in ("q_proj", "o_proj", "q_norm", "k_norm")},
    }.get(module, {module: shape[0]})
    return {f"layers.{index}.{part}.{leaf}": (rows, *shape[1:]) for part, rows in parts.items()}


def weight_shapes(build: Callable[[], nn.Module]) -> Shapes:
    with torch.device("meta"):
        return {name: tuple(weight.shape) for name, weight in build().named_parameters()}


def fill(module: Module, read: ReadWeight, dtype: torch.dtype, device: torch.device | str) -> Module:
    """Give a module that was made on the meta device its weights, frozen."""
    weights = {name: read(name).to(device, weight_dtype(name, dtype)) for name, _ in module.named_parameters()}
    module.load_state_dict(weights, assign=True)
    return module.requires_grad_(False)


def rope_weights(settings: StackSettings) -> dict[str, Tensor]:
    size, rope = settings.head_size, settings.rope
    frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    if rope["rope_type"] != "default":
        from transformers import Qwen3Config
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        # The older spelling, which Transformers 4 and 5 both read.
        spelling = {
            "rope_theta": rope["rope_theta"],
            "rope_scaling": {k: v for k, v in rope.items() if k != "rope_theta"},
        }
        config = Qwen3Config(head_dim=size, max_position_embeddings=settings.max_positions, **spelling)
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, device=torch.device("cpu"))
    return {"rope.frequencies": frequencies.float(), "rope.scale": torch.tensor([float(scale)])}


class _Weights:
    """Reads a module's weights by our names, once the checkpoint holds exactly what is expected."""

    def __init__(self, checkpoint: Checkpoint, settings: StackSettings, shapes: Shapes, prefix: str) -> None:
        self.checkpoint, self.shapes, self._settings, self._prefix = checkpoint, shapes, settings, prefix

    def __call__(self, name: str) -> Tensor:
        if name.startswith("rope."):
            return self._rope[name]
        parts = [self._stored(part) for part in stored_parts(name, self.shapes[name], self._settings)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    @cached_property
    def _rope(self) -> dict[str, Tensor]:
        return rope_weights(self._settings)

    def _stored(self, name: str) -> Tensor:
        return self._float(self._prefix + name)

    def _float(self, name: str) -> Tensor:
        tensor = self.checkpoint.tensor(name)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise DFlashError(f"{self.checkpoint.source}: `{name}` is {tensor.dtype}. Use an unquantised checkpoint.")
        return tensor

    def _check(self, needed: Shapes, optional: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in self.shapes.items():
            needed |= {self._prefix + part: size for part, size in stored_parts(name, shape, self._settings).items()}
        # Old checkpoints saved the RoPE frequencies, which follow from the config.
        found = {name: shape for name, shape in self.checkpoint.shapes.items() if not name.endswith(".inv_freq")}
        known = {**optional, **needed}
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
        super().__init__(checkpoint, settings, weight_shapes(lambda: Target(settings, (), torch.float32)), "model.")
        table = (settings.vocab_size, settings.hidden_size)
        self._check({f"model.{EMBEDDING}": table} | ({} if settings.tied else {HEAD: table}), {HEAD: table})

    def embedding(self) -> Tensor:
        return self._stored(EMBEDDING)

    def head(self) -> Tensor:
        return self._float(HEAD) if HEAD in self.checkpoint.shapes else self.embedding()


class DrafterWeights(_Weights):
    def __init__(self, checkpoint: Checkpoint, settings: DrafterSettings) -> None:
        super().__init__(checkpoint, settings, weight_shapes(lambda: Drafter(settings, torch.float32)), "")
        self.settings = settings
        vocab, hidden = settings.vocab_size, settings.hidden_size
        needed: Shapes = {}
        optional: Shapes = {}
        if settings.dflash2:
            rank = settings.dflash2.selector_rank
            sizes = ((vocab, rank), (vocab, rank), (rank, hidden))
            needed = {self._selector_name(part): size for part, size in zip(SELECTOR, sizes, strict=True)}
        if kept := settings.head_vocab_size:
            optional = {EMBEDDING: (vocab, hidden), HEAD: (kept, hidden), "d2t": (kept,), "t2d": (vocab,)}
            needed |= {"d2t": (kept,)} if kept != vocab else {}
        self._check(needed, optional)

    def _selector_name(self, part: str) -> str:
        """Released files store the codebooks without the `.weight` that saving a module adds."""
        bare = f"candidate_selector.{part}"
        return bare if bare in self.checkpoint.shapes else f"{bare}.weight"

    def _stored(self, name: str) -> Tensor:
        tensor = super()._stored(name)
        if self.settings.interleaved_rope and name.rpartition(".")[0].endswith(
            ("q_proj", "k_proj", "q_norm", "k_norm")
        ):
            # Reordering each head's channels turns interleaved pairs into halves and changes no score.
            return tensor.unflatten(0, (-1, self.settings.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def selector(self) -> dict[str, Tensor]:
        return {part: self._float(self._selector_name(part)) for part in SELECTOR} if self.settings.dflash2 else {}

    def own(self, name: str) -> Tensor | None:
        """The drafter's own EMBEDDING or HEAD, if it has one."""
        return self._float(name) if name in self.checkpoint.shapes else None

    def head_vocabulary(self) -> Tensor | None:
        """The target's id for each row of a reduced head."""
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
