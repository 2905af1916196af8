"""From config.json, in any trainer's spelling, to the settings of a target or a drafter."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Foreign, checked, without_nulls
from dflash_trt.checkpoints.known import DRAFTERS, TRAINED_WITHOUT_THINKING, taps_the_streams_mean
from dflash_trt.models.config import TRAINING_NOTES, not_understood
from dflash_trt.models.drafters import KINDS
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.config import DrafterConfig
from dflash_trt.models.drafters.mtp import Mtp
from dflash_trt.models.targets import FAMILIES
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.qwen4 import Qwen4
from dflash_trt.models.tower import TowerSettings
from dflash_trt.quant.stated import Stated, read_quantization

# These share DFlash's layers and would load, but compute more. Exporters rename architectures, so fields count too.
_LOOK_ALIKES = {
    "MiMo": ("attention_sink_bias", "attention_value_scale"),
    "Laguna": (),
    "Gemma4DSpark": (),
    "EAGLE": ("eagle_config", "eagle_aux_hidden_state_layer_ids"),
    "Medusa": ("medusa_num_heads",),
}
_METAS_DRAFTER = "muse_glimmer_assistant"
RESIZED_SHARE = 0.125  # of a vocabulary. A fine-tune adds a few tokens, or drops the padding
_DRAFTER_ARCHITECTURES = {name: kind for kind, settings in KINDS.items() for name in settings.architectures}


class _Labels(Foreign):
    """The fields that say what a checkpoint is."""

    architectures: list[str] = Field(default_factory=list)
    dflash_config: dict[str, Any] = Field(default_factory=dict)
    text_config: dict[str, Any] = Field(default_factory=dict)


class _Proposal(Foreign):
    speculative_tokens: int | None = None


class _Proposals(Foreign):
    proposal_methods: list[_Proposal] = Field(default_factory=list)


class _Speculators(Foreign):
    """The layout of the `speculators` library."""

    speculators_model_type: Literal["dflash", "dflash2", "dspark"]
    transformer_layer_config: dict[str, Any]
    aux_hidden_state_layer_ids: list[Annotated[int, Field(ge=1)]]  # the embedding counts as entry 0
    draft_vocab_size: int = Field(32000, ge=1)
    target_hidden_size: int | None = None
    sliding_window_non_causal: bool = False
    speculators_config: _Proposals = _Proposals()


@dataclass(frozen=True)
class Config:
    """The content of a config.json, and what to call it in messages."""

    values: dict[str, Any]
    source: str
    image_processor: dict[str, Any] | None = None  # its settings, if the model is to take pictures

    @property
    def labels(self) -> _Labels:
        return checked(_Labels, self.values, self.source)

    @property
    def text_values(self) -> dict[str, Any]:
        """The config of the text model, which a multimodal checkpoint nests."""
        if not (nested := self.labels.text_config):
            return self.values
        outer = {"model_type": f"{self.values.get('model_type')}_text"}
        tying = [part["tie_word_embeddings"] for part in (self.values, nested) if "tie_word_embeddings" in part]
        return outer | nested | ({"tie_word_embeddings": any(tying)} if tying else {})

    @cached_property
    def quantization(self) -> Stated | None:
        return read_quantization(self.text_values | without_nulls(self.values), self.source)

    @property
    def is_drafter(self) -> bool:
        return self.is_dflash or self.look_alike is not None or self.values.get("model_type") == _METAS_DRAFTER

    @property
    def is_dflash(self) -> bool:
        signs = ("dflash_config", "num_target_layers", "speculators_model_type")
        is_named = any(name in _DRAFTER_ARCHITECTURES for name in self.labels.architectures)
        return is_named or any(self.values.get(sign) is not None for sign in signs)

    @property
    def look_alike(self) -> str | None:
        """The name of the unsupported kind of drafter that this is, if it is one."""
        values, architectures = self.values | self.labels.dflash_config, self.labels.architectures
        labels = f"{architectures} {values.get('projector_type')} {values.get('speculators_model_type')}".lower()
        for name, signs in _LOOK_ALIKES.items():
            if name.lower() in labels or any(values.get(sign) for sign in signs):
                return name
        # The first EAGLE-3 drafters are labelled as targets.
        return "EAGLE" if values.get("draft_vocab_size") and not self.is_dflash else None


def target_settings(config: Config) -> TargetSettings:
    if config.is_drafter:
        raise DFlashError(f"{config.source} is a drafter, not a target. Are --model and --draft swapped?")
    name, architectures = config.values.get("model_type"), config.labels.architectures
    family = FAMILIES.get(str(name))
    if family is None:
        raise DFlashError(
            f"{config.source}: targets of type {name!r:.40} ({', '.join(architectures):.80}) are not supported. "
            f"Use a model of one of these types: {', '.join(FAMILIES)}."
        )
    # A copy without the vision parts often keeps the other form's architecture.
    known = family.architectures.values()
    if not set(architectures) <= set(known):
        raise DFlashError(
            f"{config.source}: {', '.join(architectures):.80} is not supported. "
            f"Use a model that writes text, whose `architectures` is {' or '.join(known)}."
        )
    config.quantization  # noqa: B018, which refuses a format that is not read
    parsed = checked(family.config_class, config.text_values, config.source)
    fields = {"family": name, "tied": parsed.tie_word_embeddings, **parsed.stack_fields(), **family.fields_from(parsed)}
    if family.tower_class and config.image_processor is not None:
        fields["tower"] = _tower_settings(family.tower_class, config, config.image_processor, parsed.hidden_size)
    return checked(family, fields, config.source)


def _tower_settings(kind: type[TowerSettings], config: Config, processor: dict[str, Any], size: int) -> TowerSettings:
    fields = kind.fields_from(config.values, processor, config.source)
    return checked(kind, fields | {"processor": processor, "output_size": size}, config.source)


def drafter_settings(config: Config) -> DrafterSettings:
    kind, parsed, layout_fields = _parsed_drafter(config)
    return checked(KINDS[kind], {"kind": kind, **parsed.drafter_fields(), **layout_fields}, config.source)


def _parsed_drafter(config: Config) -> tuple[str, DrafterConfig, dict[str, Any]]:
    """Give a drafter's kind, its config in the authors' spelling, and the settings that only its layout has."""
    kind = _drafter_kind(config)
    config.quantization  # noqa: B018, which refuses a format that is not read
    is_speculators = config.values.get("speculators_model_type") is not None
    values, layout_fields = _speculators_layout(config) if is_speculators else (_authors_layout(config), {})
    config_class = KINDS[kind].config_class
    for other in KINDS.values():
        stated = {name for name, value in values.items() if value}
        if stray := (stated & other.config_class.model_fields.keys()) - config_class.model_fields.keys():
            raise DFlashError(
                f"{config.source} has `{min(stray)}`, so `architectures` must be {other.architectures[0]}."
            )
    others = without_nulls(config.labels.dflash_config).keys() - config_class.model_fields.keys()
    if unknown := [name for name in others if not TRAINING_NOTES.fullmatch(name)]:
        raise DFlashError(f"{config.source}: {not_understood(min(unknown))}.")
    return kind, checked(config_class, values, config.source), layout_fields


def drafter_for(target: TargetSettings, config: Config) -> DrafterSettings:
    defaults = {} if "speculators_model_type" in config.values else target.drafter_defaults()
    if config.source in TRAINED_WITHOUT_THINKING:
        defaults = defaults | {"trained_with_thinking": False}
    drafter = drafter_settings(Config(defaults | without_nulls(config.values), config.source))
    if 0 < abs(target.vocab_size - drafter.vocab_size) <= RESIZED_SHARE * drafter.vocab_size:
        if drafter.mask_token_id >= target.vocab_size:
            raise DFlashError(
                f"The target's vocabulary was cut to {target.vocab_size} tokens, which drops the drafter's mask token "
                f"{drafter.mask_token_id}. Train a drafter for it with `dflash-trt train`, or use none."
            )
        drafter = drafter.resized(target.vocab_size)
    check_pair(target, drafter)
    return drafter


def paired(
    target: TargetSettings, drafter: Config | str | None, window: int | None
) -> tuple[TargetSettings, DrafterSettings | None]:
    """Give the settings with which a target runs with a drafter's config, with its own MTP head, or alone."""
    if drafter is None:
        return target, None
    settings = drafter_for(target, drafter) if isinstance(drafter, Config) else Mtp.of(target)
    if isinstance(target, Qwen4):
        tapped = "streams" if isinstance(drafter, str) else "mean" if taps_the_streams_mean(drafter.source) else "input"
        target = target.model_copy(update={"tapped": tapped})
    return target, settings.with_window(window, target.max_positions)


def warn_of_guesses(target: TargetSettings, config: Config) -> None:
    """Warn of each guess that is made about a drafter, since a wrong one shows only as a slow drafter."""
    _, parsed, _ = _parsed_drafter(config)
    for name, value in parsed.defaults_taken().items():
        log.warning(
            "%s does not state `%s`, so it is taken to be %g. Add it if that is wrong.", config.source, name, value
        )
    if parsed.vocab_size != target.vocab_size:
        log.warning(
            "The target has %d tokens and the drafter was trained with %d. The target is taken to be a resized copy.",
            *(target.vocab_size, parsed.vocab_size),
        )


def check_pair(target: TargetSettings, drafter: DrafterSettings) -> None:
    """Refuse a drafter that cannot have been trained for this target."""
    facts = {
        "hidden size": (drafter.hidden_size, target.hidden_size),
        "vocabulary size": (drafter.vocab_size, target.vocab_size),
        "number of target layers": (drafter.target_layers or target.layers, target.layers),
    }
    faults = [
        f"its {name} is {stated}, the target's {real}" for name, (stated, real) in facts.items() if stated != real
    ]
    if max(drafter.taps) >= target.layers:
        faults.append(f"it taps layer {max(drafter.taps)} of {target.layers}, counted from 0")
    if faults:
        raise DFlashError(
            f"The drafter was not trained for this target: {'; '.join(faults)}. "
            "Use the target that its model card names, or train a drafter with `dflash-trt train`."
        )


def _drafter_kind(config: Config) -> str:
    if config.values.get("model_type") == _METAS_DRAFTER:
        raise DFlashError(
            f"{config.source} is DFlash in Meta's own layout, which this release does not read. "
            f"Use {DRAFTERS['Muse-Glimmer-30B'][0]}, which drafts for the same model."
        )
    if config.look_alike:
        raise DFlashError(
            f"{config.source} is a drafter of the {config.look_alike} kind, whose extra computations are not "
            "implemented. Use a DFlash, DFlash2, DSpark, Domino or DSpine drafter, "
            "or train one with `dflash-trt train`."
        )
    if not config.is_dflash:
        raise DFlashError(
            f"{config.source} is not a DFlash drafter. If it is the target, --model and --draft are "
            "swapped; if it is an EAGLE or other drafter, use a DFlash one."
        )
    architectures = config.labels.architectures
    if set(architectures) - _DRAFTER_ARCHITECTURES.keys():
        raise DFlashError(
            f"{config.source}: `architectures` is {architectures!r:.60}. "
            f"It should be {' or '.join(_DRAFTER_ARCHITECTURES)}."
        )
    values = _authors_layout(config)
    return next((name for name in reversed(KINDS) if KINDS[name].claims(values)), next(iter(KINDS)))


def _authors_layout(config: Config) -> dict[str, Any]:
    return without_nulls(config.values) | without_nulls(config.labels.dflash_config)


def _speculators_layout(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give a `speculators` config in the authors' spelling, and the settings that only this layout has."""
    layout = checked(_Speculators, config.values, config.source)
    layers, others = without_nulls(layout.transformer_layer_config), layout.model_extra or {}
    if layout.target_hidden_size not in (None, layers.get("hidden_size")):
        raise DFlashError(f"{config.source}: `target_hidden_size` should be null or the drafter's hidden size.")
    values = {"block_size": 8} | layers | others
    values["target_layer_ids"] = [entry - 1 for entry in layout.aux_hidden_state_layer_ids]
    values["is_causal"] = False if layout.sliding_window_non_causal else None
    values["causal"] = None
    if "layer_types" in layers:  # a sliding layer slides here even without this switch
        values["use_sliding_window"] = True
    if layout.speculators_model_type == "dspark" and "sample_from_anchor" not in values:
        # Libraries disagree on what its absence means. The number of drafts tells.
        counts = [method.speculative_tokens for method in layout.speculators_config.proposal_methods]
        values["sample_from_anchor"] = not counts or counts[0] is None or counts[0] + 1 != values["block_size"]
    return values, {"head_vocab_size": layout.draft_vocab_size}
