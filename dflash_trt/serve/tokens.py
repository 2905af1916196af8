"""The routes that only tokenise, in vLLM's form."""

from functools import partial
from typing import Annotated

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.serve.dialects.base import Call, read_call
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.service import Service
from dflash_trt.serve.visits import Visit
from dflash_trt.text.chat.tools import Json

SPARE_TOKENS = 1 << 16  # that may be decoded beyond a context's worth. No other thread runs meanwhile


class _Tokenize(Foreign):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Detokenize(Foreign):
    tokens: Annotated[list[int], Field(fail_fast=True)]


async def tokenize(service: Service, visit: Visit, body: object) -> Json:
    call = await service.lanes.run(visit.size, partial(checked_request, _Tokenize, body))
    if call.prompt is None:
        ids = await _chat_ids(service, visit, ChatCall, call.model_extra)
    else:
        ids = await service.lanes.run(visit.size, partial(_text_ids, service, call.prompt, call.add_special_tokens))
    pieces = service.engine.tokenizer.backend.convert_ids_to_tokens if call.return_token_strs else lambda _: None
    counted = {"tokens": ids, "count": len(ids), "max_model_len": service.engine.max_model_len}
    return counted | {"token_strs": await service.lanes.run(visit.size, partial(pieces, ids))}


def _text_ids(service: Service, text: str, add_special_tokens: bool) -> list[int]:
    service.engine.require_room(text)
    return service.engine.tokenizer.tokenize(text, add_special_tokens=add_special_tokens)


async def _chat_ids(service: Service, visit: Visit, kind: type[Call], body: object) -> list[int]:
    _, query = await service.lanes.run(visit.size, partial(read_call, kind, body, visit.request.state.key))
    query = await service.with_checked_pictures(query, visit.size)
    return await service.lanes.run(visit.size, partial(service.encode_chat, query))


async def detokenize(service: Service, visit: Visit, body: object) -> Json:
    return await service.lanes.run(visit.size, partial(_detokenized, service, body))


def _detokenized(service: Service, body: object) -> Json:
    ids, tokenizer = checked_request(_Detokenize, body).tokens, service.engine.tokenizer
    if len(ids) > (most := service.engine.max_model_len + SPARE_TOKENS):
        raise RequestError(f"`tokens` is over the limit of {most:,} ids. Send them in parts.", "tokens")
    if not all(0 <= token < tokenizer.vocab_size for token in ids):
        raise RequestError(f"`tokens` must be ids from 0 to {tokenizer.vocab_size - 1}.", "tokens")
    return {"prompt": tokenizer.decode(ids, skip_special=False)}


async def count_tokens(service: Service, visit: Visit, body: object) -> Json:
    return {"input_tokens": len(await _chat_ids(service, visit, MessagesCall, body))}


def tokenizer_info(service: Service) -> Json:
    backend = service.engine.tokenizer.backend
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {"tokenizer_class": type(backend).__name__, **{name: getattr(backend, name) for name in names}}
