"""The routes that only tokenise, in vLLM's form."""

from typing import Annotated

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.service import Service
from dflash_trt.text.chat.tools import Json


class _Tokenize(Foreign):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Detokenize(Foreign):
    tokens: Annotated[list[int], Field(fail_fast=True)]


def tokenize(service: Service, body: object) -> Json:
    call, tokenizer = checked_request(_Tokenize, body), service.engine.tokenizer
    if call.prompt is None:
        ids = service.encode_chat(checked_request(ChatCall, call.model_extra).query())
    else:
        service.engine.require_room(call.prompt)
        ids = tokenizer.tokenize(call.prompt, add_special_tokens=call.add_special_tokens)
    pieces = tokenizer.backend.convert_ids_to_tokens(ids) if call.return_token_strs else None
    return {"tokens": ids, "count": len(ids), "max_model_len": service.engine.max_model_len, "token_strs": pieces}


def detokenize(service: Service, body: object) -> Json:
    ids, tokenizer = checked_request(_Detokenize, body).tokens, service.engine.tokenizer
    if not all(0 <= token < tokenizer.vocab_size for token in ids):
        raise RequestError(f"`tokens` must be ids from 0 to {tokenizer.vocab_size - 1}.", "tokens")
    return {"prompt": tokenizer.decode(ids, skip_special=False)}


def count_tokens(service: Service, body: object) -> Json:
    return {"input_tokens": len(service.encode_chat(checked_request(MessagesCall, body).query()))}


def tokenizer_info(service: Service) -> Json:
    backend = service.engine.tokenizer.backend
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {"tokenizer_class": type(backend).__name__, **{name: getattr(backend, name) for name in names}}
