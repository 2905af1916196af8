"""From a request's JSON to prompts and options. A field that cannot be honoured is refused by name."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from dflash_trt.errors import RequestError
from dflash_trt.options import Options
from dflash_trt.prompts import Message, Prompt, message_text

MAX_CHOICES = 16  # n times the number of prompts
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"max_new_tokens", "logprobs", "raw"}
_COMMON = {"model", "max_tokens", "n", "stream", "stream_options", "logprobs", *_OPTIONS}
_CHAT = _COMMON | {"messages", "max_completion_tokens", "top_logprobs"}
_COMPLETION = (_COMMON - {"chat_template_kwargs"}) | {"prompt"}
# These label a request and ask nothing of the answer.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Values that ask for what happens anyway.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "echo": [False],
    "functions": [[]],
    "function_call": ["none"],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Call:
    chat: bool
    model: str | None
    prompts: list[Prompt]
    options: Options
    n: int
    stream: bool
    final_usage: bool
    running_usage: bool


def parse_call(body: object, chat: bool, template_defaults: dict[str, Any]) -> Call:
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    body = {name: value for name, value in body.items() if value is not None}
    for name in body.keys() - (_CHAT if chat else _COMPLETION) - _LABELS:
        if body[name] not in _NEUTRAL.get(name, []):
            raise RequestError(f"`{name:.60}` is not supported with this value. Leave it out.", name[:60])
    prompts: list[Prompt] = [_messages(body)] if chat else _prompts(body)
    n = _typed(body, "n", int, 1)
    if not 1 <= n * len(prompts) <= MAX_CHOICES:
        raise RequestError(f"`n` times the number of prompts must be from 1 to {MAX_CHOICES}.", "n")
    streaming = _typed(body, "stream_options", dict, {})
    if unknown := streaming.keys() - {"include_usage", "continuous_usage_stats", "include_obfuscation"}:
        raise RequestError(f"`stream_options.{min(unknown):.60}` is not supported. Leave it out.", "stream_options")
    return Call(
        chat=chat,
        model=_typed(body, "model", str, None),
        prompts=prompts,
        options=_options(body, chat, template_defaults),
        n=n,
        stream=_typed(body, "stream", bool, False),
        final_usage=bool(streaming.get("include_usage")),
        running_usage=bool(streaming.get("continuous_usage_stats")),
    )


def _typed(body: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    if name in body and type(body[name]) is not kind:
        raise RequestError(f"`{name}` must be {_TYPE_NAMES[kind]}.", name)
    return body.get(name, default)


def _options(body: dict[str, Any], chat: bool, template_defaults: dict[str, Any]) -> Options:
    limit_name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    if chat and body.get("top_logprobs") and not body.get("logprobs"):
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    wants_logprobs = chat and _typed(body, "logprobs", bool, False)
    fields: dict[str, Any] = {
        **{name: body[name] for name in body.keys() & _OPTIONS},
        "max_new_tokens": body.get(
            limit_name, None if chat else max(COMPLETION_TOKENS, _typed(body, "min_tokens", int, 0))
        ),
        "logprobs": (body.get("top_logprobs", 0) if wants_logprobs else None) if chat else body.get("logprobs"),
        "top_k": 0 if body.get("top_k") == -1 else body.get("top_k", 0),  # vLLM's way to say none
        "ignore_eos": _typed(body, "ignore_eos", bool, False),
        "stop_token_ids": _typed(body, "stop_token_ids", list, []),
        "chat_template_kwargs": template_defaults | _typed(body, "chat_template_kwargs", dict, {}),
        "raw": not chat,
    }
    try:
        return Options(**fields)
    except RequestError as error:
        theirs = {"max_new_tokens": limit_name, "logprobs": "top_logprobs" if chat else "logprobs"}
        name = theirs.get(error.field or "", error.field)
        raise RequestError(str(error).replace(f"`{error.field}`", f"`{name}`"), name) from None


def _messages(body: dict[str, Any]) -> list[Message]:
    messages = []
    for number, message in enumerate(_typed(body, "messages", list, [])):
        where = f"messages[{number}]"
        if not isinstance(message, dict) or str(message.get("role")) not in _ROLES:
            raise RequestError(f"`{where}` needs a `role` of {', '.join(_ROLES)}.", "messages")
        if unsupported := [key for key in ("tool_calls", "function_call", "audio") if message.get(key)]:
            raise RequestError(f"`{where}.{unsupported[0]}` is not supported. Leave it out.", "messages")
        if (text := message_text(message.get("content"))) is None:
            raise RequestError(f"`{where}.content` must be a string or a list of text parts.", "messages")
        extras = {key: message[key] for key in ("name", "reasoning_content") if isinstance(message.get(key), str)}
        messages.append({"role": _ROLES[message["role"]], "content": text, **extras})
    if not messages:
        raise RequestError("`messages` must hold at least one message.", "messages")
    return messages


def _prompts(body: dict[str, Any]) -> list[Prompt]:
    """Text, token ids, or a batch of either."""
    value = body.get("prompt")
    batch: list[Any] = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if not all(isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p)) for p in batch):
        raise RequestError("`prompt` must be text, token ids, or a list of either.", "prompt")
    return batch
