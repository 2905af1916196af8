"""The `quantization_config` of a checkpoint that comes quantised. What is not read is refused here, by name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import Field, model_validator

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.validation import Foreign, checked
from dflash_trt.quant.kinds import FP4, FP8, kind_with
from dflash_trt.quant.packed import MatrixFormat

_REMEDY = (
    "Use the unquantised checkpoint with `export --quantize`, "
    "or one in a format that is read: compressed-tensors, AWQ, GPTQ, FP8, NVFP4 or MXFP4."
)
_EVERY_LAYER = "Linear"
_GroupSize = Literal[-1, 16, 32, 64, 128, 256, 512, 1024]  # -1 is a whole row
_Rules = list[tuple[Sequence[str], MatrixFormat]]


@dataclass(frozen=True)
class Stated:
    """The formats that the config states. `checkpoints/layouts.py` reads each matrix's true one from its tensors."""

    rules: _Rules  # patterns of modules' names, with the format of those
    left_out: Sequence[str]
    words: Literal["awq", "gptq", "gptq_v2"] | None = None  # what a `qweight` means
    ngrams: MatrixFormat | None = None  # of a table of n-grams, which the rules do not cover

    def format_of(self, tensor: str) -> MatrixFormat | None:
        module = re.sub(r"experts\.(gate|down)(_up)?_proj", r"experts.0.\1_proj", tensor.removesuffix(".weight"))
        names = (module, module.replace("model.", "model.language_model.", 1))

        def matches(patterns: Sequence[str]) -> bool:
            return any(_matches(pattern, name) for pattern in patterns for name in names)

        return None if matches(self.left_out) else next((f for patterns, f in self.rules if matches(patterns)), None)


def _matches(pattern: str, module: str) -> bool:
    if pattern == _EVERY_LAYER:
        return module != "lm_head"
    with suppress(re.error):
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], module))
    return fnmatchcase(f".{module}.", f"*.{pattern.strip('.')}.*")


def _integers(bits: int, group: int | None, has_zeros: bool) -> MatrixFormat:
    whole_rows = group in (None, -1)
    size = None if whole_rows and bits == 8 and not has_zeros else 128 if whole_rows else min(group or 128, 128)
    return MatrixFormat(kind=kind_with(bits).name, group=size, has_zeros=has_zeros)


class _Method(Foreign):
    modules_to_not_convert: list[str] = Field(default_factory=list)

    def stated(self) -> Stated:
        """Give the formats that the config states. The default is MXFP4's, as gpt-oss has it."""
        return Stated([(["experts"], MatrixFormat(kind=FP4.name, group=32))], self.modules_to_not_convert)


class _BlockFp8(_Method):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: list[_GroupSize] | None = Field(None, min_length=2, max_length=2)

    def stated(self) -> Stated:
        format = MatrixFormat(kind=FP8.name, group=self.weight_block_size[1] if self.weight_block_size else None)
        # Releases list a table of n-grams among what is not converted, and store it in FP8 all the same.
        return Stated([([_EVERY_LAYER], format)], self.modules_to_not_convert, ngrams=MatrixFormat(kind=FP8.name))


class _Awq(_Method):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"

    def stated(self) -> Stated:
        return Stated([([_EVERY_LAYER], _integers(4, self.group_size, True))], self.modules_to_not_convert, "awq")


class _Gptq(_Method):
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    rotation: None = None
    dynamic: dict[str, Any] = Field(default_factory=dict)
    meta: dict[str, Any] = Field(default_factory=dict)  # where GPTQModel keeps `static_groups`

    @model_validator(mode="after")
    def _groups_are_adjacent(self) -> "_Gptq":
        is_static = self.static_groups or self.meta.get("static_groups")
        if self.desc_act and not is_static and self.group_size != -1:
            raise ValueError("With `desc_act`, the inputs of a group are not adjacent")
        return self

    def stated(self) -> Stated:
        left_out = [*self.modules_to_not_convert, *(f"re:{rule[2:]}" for rule in self.dynamic if rule.startswith("-:"))]
        format = _integers(self.bits, self.group_size, not self.sym)
        return Stated([([_EVERY_LAYER], format)], left_out, self.checkpoint_format)


class _AutoRound(_Method):
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    data_type: Literal["int"] = "int"
    packing_format: Literal["auto_round:auto_gptq", "auto_round:auto_awq"]

    def stated(self) -> Stated:
        format = _integers(self.bits, self.group_size, True)  # its negative scales take zeros, even if it is symmetric
        return Stated([([_EVERY_LAYER], format)], [], "awq" if self.packing_format.endswith("awq") else "gptq")


class _Weights(Foreign):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8]
    symmetric: bool = True
    group_size: _GroupSize | None = None
    block_structure: list[_GroupSize] | None = Field(None, min_length=2, max_length=2)
    actorder: Literal["weight", "static", False] = False  # the other orders regroup the inputs at run time

    def format(self) -> MatrixFormat:
        group = self.block_structure[1] if self.block_structure else self.group_size
        if self.type == "int":
            return _integers(self.num_bits, group, not self.symmetric)
        return MatrixFormat(kind=kind_with(self.num_bits, is_float=True).name, group=None if group == -1 else group)


class _Scheme(Foreign):
    """A group of modules' format. Activations are ignored: they are not quantised here, which only loses less."""

    targets: list[str] = Field(default_factory=lambda: [_EVERY_LAYER])
    weights: _Weights | None = None  # a scheme for attention has none


class _CompressedTensors(_Method):
    format: Literal[
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ] = "mixed-precision"
    config_groups: dict[str, _Scheme] = Field(default_factory=dict)
    ignore: list[str] = Field(default_factory=list)
    transform_config: dict[str, Any] = Field(default_factory=dict)
    sparsity_config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_only_quantised(self) -> "_CompressedTensors":
        if self.transform_config:
            raise ValueError("`transform_config` may rotate the hidden states, which a drafter reads")
        if self.sparsity_config.get("format", "dense") != "dense":
            raise ValueError("`sparsity_config` says that the weights are stored sparse")
        return self

    def stated(self) -> Stated:
        # A name stands for that module alone. Hybrids list `linear_attn`, though its matrices are quantised.
        left_out = [name if name.startswith("re:") else rf"re:(.*\.)?{re.escape(name)}$" for name in self.ignore]
        return Stated(self._rules(), left_out)

    def _rules(self) -> _Rules:
        schemes = sorted(self.config_groups.values(), key=lambda scheme: _EVERY_LAYER in scheme.targets)
        return [(scheme.targets, scheme.weights.format()) for scheme in schemes if scheme.weights]


class _ModelOptLayer(Foreign):
    quant_algo: str


def _modelopt_format(algorithm: str) -> MatrixFormat:
    groups = {"NVFP4": 16, "MXFP4": 32, "FP8_PB_WO": 128, "FP8_BLOCK_SCALES": 128}
    kind = FP4 if "FP4" in algorithm else FP8
    return MatrixFormat(kind=kind.name, group=groups.get(algorithm.removeprefix("W4A16_")))


class _ModelOpt(_CompressedTensors):
    """ModelOpt's config, which often names only the algorithm. Those not listed here scale or correct the inputs."""

    quant_algo: Literal[
        "FP8",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_PB_WO",
        "NVFP4",
        "W4A16_NVFP4",
        "MXFP4",
        "W4A16_MXFP4",
        "MIXED_PRECISION",
    ]
    exclude_modules: list[str] = Field(default_factory=list)
    quantized_layers: dict[str, _ModelOptLayer] = Field(default_factory=dict)  # with mixed precision

    def stated(self) -> Stated:
        by_module = {
            module: _modelopt_format(layer.quant_algo)
            for module, layer in self.quantized_layers.items()
            if not re.search(r"experts\.[1-9]", module)  # the first expert stands for all
        }
        rules = self._rules() or [([module], format) for module, format in by_module.items()]
        if not rules and self.quant_algo != "MIXED_PRECISION":
            rules = [([_EVERY_LAYER], _modelopt_format(self.quant_algo))]
        ngrams = next((format for module, format in by_module.items() if module.endswith("ngram_embedding")), None)
        return Stated(rules, [*self.ignore, *self.exclude_modules], ngrams=ngrams)


_METHODS: dict[str, type[_Method]] = {
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
    "awq": _Awq,
    "gptq": _Gptq,
    "auto-round": _AutoRound,
    "fp8": _BlockFp8,
    "mxfp4": _Method,
}


def stated_quantization(values: dict[str, Any]) -> Any:
    return values.get("quantization_config") or values.get("quantization")


def read_quantization(values: dict[str, Any], source: str) -> Stated | None:
    if not (stated := stated_quantization(values)):
        return None
    fields = stated if isinstance(stated, dict) else {}
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)  # its older files name none
    if str(method) not in _METHODS:
        raise DFlashError(f"{source} is already quantised, by the method {method!r:.40}, which is not read. {_REMEDY}")
    try:
        return checked(_METHODS[str(method)], stated, f"The `quantization_config` of {source}").stated()
    except DFlashError as error:
        raise DFlashError(f"{error} {_REMEDY}") from None
