"""The tools that a request offers, whichever API it came through."""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema
    strict: bool = False

    @property
    def schema(self) -> Json:
        return {"type": "object", "properties": {}} | self.parameters

    def for_template(self) -> Json:
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": self.schema},
        }

    def properties(self) -> dict[str, Json]:
        """Each parameter's schema, with a plain reference followed."""
        given = self.schema["properties"]
        return {name: self._followed(own) for name, own in given.items()} if isinstance(given, dict) else {}

    def _followed(self, schema: object) -> Json:
        if not isinstance(schema, dict):
            return {}
        if isinstance(choices := schema.get("anyOf"), list):
            return schema | {"anyOf": [self._followed(choice) for choice in choices]}
        section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        named = self.parameters.get(section)
        return named[name] if isinstance(named, dict) and isinstance(named.get(name), dict) else schema


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()  # that the prompt describes
    callable: tuple[Tool, ...] = ()  # that this answer may call
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        """Otherwise calls are only read, which costs the round nothing."""
        is_narrowed = len(self.callable) < len(self.tools)
        return bool(self.callable) and (self.required or is_narrowed or any(tool.strict for tool in self.callable))


NO_TOOLS = ToolUse()


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def for_template(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
