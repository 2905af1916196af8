"""A reply that is a list of blocks, each opened, grown and closed in turn: reasoning, text, or one call."""

from abc import abstractmethod
from dataclasses import dataclass, field

from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects.base import Exchange, Reply, new_id
from dflash_trt.text.chat.offers import custom_input
from dflash_trt.text.chat.tools import Json, ToolCall
from dflash_trt.text.chat.turns import Part, Text


@dataclass
class Block:
    index: int
    kind: str  # reasoning, content, call, or custom for the call of such a tool
    call: ToolCall | None
    text: str = ""  # of a call, its arguments
    id: str = field(default_factory=lambda: new_id(""))
    logprobs: list[object] = field(default_factory=list)
    is_cut_off: bool = False  # by the limit on tokens


class BlockReply(Reply):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def add(self, index: int, update: Update) -> list[Json]:
        ending = update.result.finish_reason if update.result else None
        parts = update.parts
        if ending and not (parts or self.blocks):  # clients expect some block, even for an empty answer
            parts = [Text("content", "")]
        events = [event for part in parts for event in self._take(part)]
        if not ending:
            return events
        self.blocks[-1].is_cut_off = ending == "length" and not self.blocks[-1].call
        return events + self.closed(self.blocks[-1])

    def _take(self, part: Part) -> list[Json]:
        call, events = part if isinstance(part, ToolCall) else None, []
        kind, text = (part.kind, part.text) if isinstance(part, Text) else ("call", part.arguments_text)
        if call and (tool_input := custom_input(call, self.exchange.query.use)) is not None:
            kind, text = "custom", tool_input
        if call or not self.blocks or self.blocks[-1].kind != kind:
            events += self.closed(self.blocks[-1]) if self.blocks else []
            self.blocks.append(Block(len(self.blocks), kind, call))
            events += self.opened(self.blocks[-1])
        self.blocks[-1].text += text
        return events + self.grew(self.blocks[-1], text)
