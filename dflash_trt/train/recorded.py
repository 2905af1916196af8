"""The tokens of an answer that a file records, as the target wrote them."""

from collections.abc import Mapping
from typing import Any

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.prompts import Entry, Message
from dflash_trt.text.tokenizer import as_messages


def recorded_answer(
    entry: Entry, prompt_ids: list[int], chat: ChatModel, stop_ids: tuple[int, ...], options: Mapping[str, Any]
) -> list[int]:
    if not entry.answer:
        raise DFlashError(
            f"{entry.origin} has no answer. End its messages with the assistant's, give it a key `answer`, "
            "or leave out --use-answers."
        )
    tokenizer, format, ending = chat.tokenizer, chat.format, chat.tokenizer.backend.eos_token_id
    prompt = tokenizer.decode(prompt_ids, skip_special=False)
    answer = entry.answer
    # Bare text cannot follow a prompt that has opened the reasoning, or that awaits a message's header.
    needs_markup = format.message_ends or prompt.rstrip().endswith(format.reasoning[0].strip())
    if isinstance(answer, str) and needs_markup and format.reasoning[1] not in answer and as_messages(entry.prompt):
        answer = {"role": "assistant", "content": answer}
    if not isinstance(answer, str):
        answer = _as_the_template_writes(entry, answer, prompt, chat, options)
    ids = tokenizer.continuation(answer)
    stops = {*stop_ids, *(token for token, text in tokenizer.special_tokens.items() if text in format.stops)}
    if answer != entry.answer and (end := next((at + 1 for at, token in enumerate(ids) if token in stops), None)):
        return ids[:end]
    return [*ids, *([ending] if ending in stop_ids else stop_ids[:1])]


def _as_the_template_writes(
    entry: Entry, turn: Message, prompt: str, chat: ChatModel, options: Mapping[str, Any]
) -> str:
    thought = turn.get("reasoning_content")
    messages = [*as_messages(entry.prompt), turn | ({"thinking": thought} if thought else {})]
    try:
        ids = chat.prompter.encode(messages, (), entry.template_options(options), keep_text=True, opens_an_answer=False)
    except RequestError as error:
        raise DFlashError(f"{entry.origin}: {error}") from None
    whole = chat.tokenizer.decode(ids, skip_special=False)
    if not whole.startswith(prompt):
        raise DFlashError(
            f"{entry.origin}: the chat template does not write this answer as it would follow its prompt. "
            "Give --thinking if the answers have reasoning, and leave it out if they have none."
        )
    written = whole[len(prompt) :]
    names = [call.get("function", call).get("name", "") for call in turn.get("tool_calls", ())]
    if not all(str(part).strip() in written for part in (thought or "", turn["content"], *names)):
        raise DFlashError(
            f"{entry.origin}: the chat template leaves out this answer's reasoning, text or calls. "
            "Give the whole answer as the model wrote it, in its `content`."
        )
    return written
